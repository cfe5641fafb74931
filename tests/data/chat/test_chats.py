"""Chats as people have them."""

import json
import re
from datetime import datetime
from decimal import Decimal

import pytest

from megatrain_cli.data.chat.messages import read_chat
from megatrain_cli.data.records import BadRowError
from tests.support.data.chat_fixtures import chat

FUNCTION = {"name": "find", "parameters": {"type": "object"}}
CALL = {"name": "find", "arguments": {"city": "Köln"}}
READ_CALL = {"type": "function", "id": "call00001", "function": {"name": "find", "arguments": '{"city": "Köln"}'}}


def messages_of(*messages, **columns):
    return read_chat({"messages": list(messages), **columns}).messages


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


@pytest.mark.parametrize(
    ("role", "names"),
    [
        ("system", ["System", "developer"]),
        ("user", ["human", " USER "]),
        ("assistant", ["gpt", "Bot", "model"]),
        ("tool", ["function", "Observation", "ipython"]),
    ],
)
def test_role_names(role, names):
    assert messages_of(*(said(name, "Hi") for name in names)) == [said(role, "Hi")] * len(names)


def test_text_parts_are_joined():
    parts = [{"type": "text", "text": "One, ", "image_url": None}, "two, ", {"text": "three"}]
    assert messages_of(said("user", parts)) == chat("One, two, three")


@pytest.mark.parametrize("nothing", [None, "", " \n", []])
def test_an_empty_system_prompt_is_none(nothing):
    assert messages_of(said("system", nothing), *chat("Hi"), system=nothing) == chat("Hi")


def test_a_system_column_opens_the_chat_once_and_messages_keep_their_places():
    expected = chat("Hi", system="Be kind.")
    assert messages_of(*expected, system="Be kind.") == expected
    read = read_chat({"messages": chat("Hi", system=""), "system": "Be kind."})
    assert (read.messages, [turn.field for turn in read.turns]) == (expected, ["system", "messages[1]"])


@pytest.mark.parametrize("key", ["tools", "functions"])
@pytest.mark.parametrize(
    "tools",
    [
        [FUNCTION],
        FUNCTION,
        json.dumps([{"type": "function", "function": FUNCTION}]),
        [json.dumps(FUNCTION)],
        [{"function": {"name": "find"}, "parameters": {"type": "object"}}],
        [{"type": "function", "name": "find", "parameters": '{"type": "object"}', "strict": None}],
    ],
)
def test_tools_in_any_form(key, tools):
    assert read_chat({"messages": [], key: tools}).tools == [{"type": "function", "function": FUNCTION}]


@pytest.mark.parametrize(
    "message",
    [
        said("assistant", None, tool_calls=[{"type": "function", "function": CALL, "id": None}]),
        said("assistant", "", tool_calls=json.dumps([CALL])),
        {"role": "assistant", "function_call": CALL | {"arguments": '{"city": "Köln"}'}},
        said("function_call", json.dumps(CALL)),
        said("Function_Call", [CALL]),
        said("gpt", "", toolCalls=[CALL]),
        said("gpt", None, function_calls=json.dumps([CALL])),
        said("gpt", "", tool_calls=[CALL], function_call=CALL),
        said("gpt", "", tool_calls=[{"function": {"name": "find"}, "arguments": CALL["arguments"]}]),
        said("gpt", "", tool_calls=[CALL | {"function": {"name": "find", "arguments": ""}}]),
    ],
)
def test_calls_in_any_form_and_the_row_is_left_as_it_was(message):
    before = json.dumps(message)
    assert messages_of(message) == [said("assistant", "", tool_calls=[READ_CALL])]
    assert json.dumps(message) == before


def test_results_find_their_calls_by_id_or_name_or_order():
    calls = [{"name": "a"}, {"name": "b"}, {"name": "c", "id": "mine"}]
    results = [said("tool", "", name="b"), said("tool", ""), said("tool", "", tool_call_id="mine")]
    _, *read = messages_of(said("assistant", None, tool_calls=calls), *results)
    assert [(m["name"], m["tool_call_id"]) for m in read] == [("b", "call00002"), ("a", "call00001"), ("c", "mine")]


@pytest.mark.parametrize(
    ("content", "text"),
    [(None, ""), (0, "0"), ({"a": None}, '{"a": null}'), ([1], "[1]"), ([{"type": "text", "text": "Hi"}], "Hi")],
)
def test_a_result_becomes_text(content, text):
    assert messages_of(said("tool", content)) == [said("tool", text)]


@pytest.mark.parametrize(
    ("message", "complaint"),
    [
        (said("narrator", "Hi"), '.role: expected system, user, assistant or tool, found "narrator"'),
        (said(["user"], "Hi"), ".role: expected system"),
        ({"role": "user"}, ".content: missing"),
        (said("assistant", None), ".content: expected text in quotes, found null"),
        (
            said("user", ["Hi", {"type": "image_url"}]),
            '.content[1]: only text is trained, and this part is "image_url"',
        ),
        (
            said("user", [{"text": "Hi", "audio": "a.wav"}]),
            '.content[0]: only text is trained, and this part is "audio"',
        ),
        (said("tool", [{"type": "image"}]), ".content[0]: only text is trained"),
        (said("user", [{"type": "text"}]), ".content[0].text: expected text"),
        (said("user", "Hi", tool_calls=[CALL]), ".role: only the assistant calls tools"),
        (said("function_call", "find(city)"), '.content: "find(city)" is not valid JSON'),
        (said("function_call", ""), ".content: expected a call"),
        (said("gpt", "", tool_calls=[{"arguments": {}}]), ".tool_calls[0].name: missing"),
        (said("gpt", "", tool_calls=[{"name": "f", "args": {"a": 1}}]), ".tool_calls[0].arguments: missing"),
        (said("gpt", "", tool_calls=[CALL | {"arguments": "[1]"}]), ".tool_calls[0].arguments: expected an object"),
        (said("gpt", "", tool_calls=[{"function": {"name": "f"}, "args": {"a": 1}}]), ".tool_calls[0].arguments: miss"),
        (said("gpt", "", tool_calls=[{"function": CALL, "arguments": {"a": 1}}]), ".tool_calls[0].arguments: this dif"),
        (
            said("gpt", "", tool_calls=[{"name": "f", "arguments": {}, "input": {"a": 1}}]),
            ".tool_calls[0].arguments: empty, while `input` is not",
        ),
        (said("gpt", "", tool_calls=[7]), ".tool_calls[0]: expected an object"),
        (said("gpt", "Hi", tool_responses=[{}]), ".tool_responses[0]: expected an object with the tool's"),
        (said("gpt", "", function_calls="f(a=1)"), '.function_calls: "f(a=1)" is not valid JSON'),
        (said("gpt", "Yes", refusal="No"), ".refusal: this answer has other text"),
        (said("gpt", " ", parts=["Yes"]), ".content: empty, and `parts` is not read"),
        (said("gpt", "Hi", tools=[FUNCTION]), ".tools: tools cannot be added once the answers begin"),
        (said("gpt", "Hi", weight=0.5), ".weight: expected 0, 1, true or false, found 0.5"),
    ],
)
def test_a_bad_message_is_named(message, complaint):
    with pytest.raises(BadRowError, match=re.escape(f"messages[1]{complaint}")):
        messages_of(*chat("Hi"), message, system="Be kind.")


@pytest.mark.parametrize(
    ("columns", "complaint"),
    [
        ({"system": "Be brief."}, "system: the messages open with another system prompt"),
        ({"system": 7}, "system: expected text"),
        ({"tools": "[{"}, "tools: .* is not valid JSON"),
        ({"documents": ["a"]}, "documents: documents are not passed"),
    ],
)
def test_a_bad_column_is_named(columns, complaint):
    with pytest.raises(BadRowError, match=complaint):
        messages_of(*chat("Hi", system="Be kind."), **columns)


@pytest.mark.parametrize(
    "calling", [lambda call: said("tool_call", json.dumps(call)), lambda call: said("gpt", None, tool_calls=[call])]
)
def test_calls_join_the_answer_before_them_and_keep_their_results(calling):
    calls = [calling({"name": name}) for name in "fgh"]
    results = [said("tool_response", name) for name in "fgh"]
    read = read_chat({"messages": [*chat("Hi", "Let me look"), *calls[:2], *results[:2], calls[2], results[2]]})
    assert [turn.field for turn in read.turns] == [f"messages[{index}]" for index in (0, 1, 4, 5, 6, 7)]
    answers = [m for m in read.messages if m["role"] == "assistant"]
    assert [(m["content"], [call["function"]["name"] for call in m["tool_calls"]]) for m in answers] == [
        ("Let me look", ["f", "g"]),
        ("", ["h"]),
    ]
    assert [(m["content"], m["name"], m["tool_call_id"]) for m in read.messages if m["role"] == "tool"] == [
        ("f", "f", "call00001"),
        ("g", "g", "call00002"),
        ("h", "h", "call00003"),
    ]


def test_joined_calls_lose_no_text():
    parts = said("gpt", "One", thinking="Hm"), said("gpt", "Two", thinking="Ah", tool_calls=[CALL])
    assert messages_of(*parts) == [said("assistant", "One\n\nTwo", thinking="Hm\n\nAh", tool_calls=[READ_CALL])]


def test_a_result_finds_its_call_across_a_remark():
    assert messages_of(said("tool_call", [CALL]), said("gpt", "Wait"), said("tool", "Sunny"))[2]["name"] == "find"


@pytest.mark.parametrize("content", [{}, {"content": None}, {"content": ""}, {"content": "No"}])
def test_a_refusal_is_the_answer(content):
    assert messages_of({"role": "assistant", "refusal": "No", **content}) == [said("assistant", "No")]


def test_camel_case_results_find_their_calls():
    answer = said("gpt", "", toolCalls=[{"name": "f", "id": "1"}, {"name": "g", "id": "2"}])
    assert messages_of(answer, said("tool", "", toolCallId="2"))[1]["name"] == "g"


@pytest.mark.parametrize("key", ["tools", "functions"])
@pytest.mark.parametrize("column", [None, [FUNCTION]])
@pytest.mark.parametrize("system", ["", "Be kind."])
def test_tools_in_the_system_message_are_the_chats(key, column, system):
    read = read_chat({"messages": [said("system", system, **{key: json.dumps([FUNCTION])})], "tools": column})
    assert (read.messages, read.tools) == (chat(system=system or None), [{"type": "function", "function": FUNCTION}])


@pytest.mark.parametrize("value", [datetime(2024, 1, 1), b"a", Decimal("1.5"), {b"key": 1}])
def test_a_value_that_json_lacks_is_named(value):
    rows = {
        "messages[0].tool_calls[0].arguments": {
            "messages": [said("gpt", "", tool_calls=[CALL | {"arguments": {"a": value}}])]
        },
        "messages[0].content": {"messages": [said("tool", value)]},
        "tools[0]": {"messages": [], "tools": [FUNCTION | {"parameters": {"default": value}}]},
    }
    for field, row in rows.items():
        with pytest.raises(BadRowError, match=rf"^{re.escape(field)}: .*JSON has no form for.*Store it as text"):
            read_chat(row)
