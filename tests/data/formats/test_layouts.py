"""Other tools' layouts give the examples that the same rows give in our formats."""

import json

import pytest

from megatrain_cli.errors import InputError
from tests.support.data.chat_fixtures import chat, write_tiny_tokenizer
from tests.support.data.data_loading import listed, load, notices
from tests.support.data.tool_templates import TEMPLATES, write_family_tokenizer

QUESTION, GOOD = chat("When?", "At six.")
BAD = GOOD | {"content": "Never."}
CHAT = {"messages": [QUESTION, GOOD]}
PAIR = {"prompt": [QUESTION], "chosen": [GOOD], "rejected": [BAD]}
VERTEX = {
    "contents": [{"role": "user", "parts": [{"text": "When?"}]}, {"role": "model", "parts": [{"text": "At six."}]}]
}
OPENAI = {"input": {"messages": [QUESTION]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]}
TOOL = {"name": "tide", "description": "Tides", "parameters": {"type": "object", "properties": {}}}
SKIP = "data.bad_rows=skip"


def in_parts(*messages):
    return [message | {"content": [{"type": "text", "value": message["content"]}]} for message in messages]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_tiny_tokenizer(folder)
    return folder


@pytest.fixture
def read(tmp_path, model):
    def read(rows, events=None, model=model, **settings):
        path = tmp_path / ("rows.csv" if isinstance(rows, str) else "rows.jsonl")
        path.write_text(rows if isinstance(rows, str) else "".join(json.dumps(row) + "\n" for row in rows))
        return load(path, model, events, vocab_size=1000, **settings).train

    return read


@pytest.mark.parametrize(
    ("theirs", "columns", "ours", "objective"),
    [
        ({"question": "When?", "answer": "At six."}, {}, CHAT, "sft"),
        ({"Query": "When?", "Response": "At six.", "id": 4}, {}, CHAT, "sft"),
        ({"messages": in_parts(QUESTION, GOOD)}, {}, CHAT, "sft"),
        (VERTEX, {}, CHAT, "sft"),
        (VERTEX, {"messages": "contents"}, CHAT, "sft"),
        (VERTEX | {"systemInstruction": {"parts": [{"text": "Be brief."}]}}, {}, CHAT | {"system": "Be brief."}, "sft"),
        ({"contents": VERTEX["contents"][:1]}, {}, {"prompt": "When?"}, "grpo"),
        (OPENAI, {}, PAIR, "dpo"),
        (OPENAI, {"prompt": "input", "chosen": "preferred_output", "rejected": "non_preferred_output"}, PAIR, "dpo"),
        (CHAT | {"rejected_response": "Never."}, {}, PAIR, "dpo"),
        (CHAT | {"rejected_response": "Never."}, {"rejected": "rejected_response"}, PAIR, "dpo"),
        (CHAT | {"rejected_messages": [QUESTION, BAD]}, {}, PAIR, "dpo"),
        (CHAT | {"rejected_response": "Never."}, {}, CHAT, "sft"),
        ({"query": "When?", "response": "At six.", "rejected_response": "Never."}, {}, PAIR, "dpo"),
        ({"chosen_messages": in_parts(QUESTION, GOOD), "rejected_messages": in_parts(QUESTION, BAD)}, {}, PAIR, "dpo"),
        ({"question": "Not this", "answer": "Nor this", "text": "Hello"}, {}, {"text": "Hello"}, "sft"),
        ({"question": "Not this", "answer": "6", "prompt": "When?"}, {}, {"prompt": "When?"}, "grpo"),
    ],
)
def test_a_layout_gives_the_examples_of_our_format(read, theirs, columns, ours, objective):
    assert listed(read([theirs], columns=columns, objective=objective)) == listed(read([ours], objective=objective))


def test_tables_are_read_and_the_rewards_keep_the_answer(read):
    events = []
    table = "Tides\nid;Question;Answer\n1;When?;At six.\n"
    assert listed(read(table, events)) == listed(read([CHAT]))
    assert "`Question` is read as `prompt`, and `Answer` as `completion`." in notices(events)
    assert read(table, objective="grpo").prompt_row(0)[1:3] == ("When?", {"answer": "At six.", "id": "1"})
    cells = ",".join('"' + json.dumps(value).replace('"', '""') + '"' for value in OPENAI.values())
    assert listed(read(f"{','.join(OPENAI)}\n{cells}\n", objective="dpo")) == listed(read([PAIR], objective="dpo"))


def test_tools_are_read_from_vertex_and_openai(read, tmp_path):
    write_family_tokenizer(tmp_path / "tools", TEMPLATES["llama3"])
    question, answer = VERTEX["contents"]
    call = {"role": "model", "parts": [{"functionCall": {"name": "tide", "args": {"port": "Hull"}}}]}
    result = {"role": "user", "parts": [{"functionResponse": {"name": "tide", "response": {"at": 6}}}]}
    theirs = {"contents": [question, call, result, answer], "tools": [{"functionDeclarations": [TOOL]}]}
    our_call = {"role": "assistant", "tool_calls": [{"name": "tide", "arguments": {"port": "Hull"}}]}
    ours = {"messages": [QUESTION, our_call, {"role": "tool", "content": {"at": 6}}, GOOD], "tools": [TOOL]}
    assert listed(read([theirs], model=tmp_path / "tools")) == listed(read([ours], model=tmp_path / "tools"))
    rows = (OPENAI | {"input": {"messages": [QUESTION], "tools": [TOOL]}}, PAIR | {"tools": [TOOL]}, PAIR)
    theirs, ours, plain = (listed(read([row], model=tmp_path / "tools", objective="dpo")) for row in rows)
    assert theirs == ours != plain


@pytest.mark.parametrize(
    ("rows", "complaint"),
    [
        ([{"question": "When?", "answer": 6}], "line 1: answer: expected text"),
        ([{"question": "When?", "answer": "B", "choices": ["Five", "Six"]}], "set data.columns"),
        ([{"question": "When?", "answer": "Six", "context": "High tide is at six."}], "`context` is not read"),
        (
            [{"contents": [{"role": "user", "parts": [{"fileData": {"fileUri": "a"}}]}]}],
            r"contents\[0\].parts.*fileData",
        ),
        ([OPENAI], "needs objective.name=dpo"),
        ([{"prompt": "When?", "answer": "6"}], "needs objective.name=grpo"),
        (
            [{"prompt": "Q", "completion": "A"}, {"question": "When?", "answer": "Six"}],
            "line 2: this row has `question`",
        ),
        ("question,answer,answer\nWhen?,Six,Seven\n", "two columns are named `answer`"),
    ],
)
def test_rows_that_would_mean_something_else_are_refused(read, rows, complaint):
    with pytest.raises(InputError, match=complaint):
        read(rows)


def test_skipping_is_advised_only_if_it_leaves_a_row(read):
    bad = {"messages": [{"role": "nobody", "content": "Hi"}]}
    unanswered = {"messages": [QUESTION]}
    for rows, is_advised in (
        ([bad] * 3, False),
        ([bad, unanswered], False),
        ([bad, bad, CHAT], True),
        ([CHAT, bad], True),
    ):
        with pytest.raises(InputError, match=f"line {rows.index(bad) + 1}: messages") as raised:
            read(rows)
        assert (SKIP in str(raised.value)) == is_advised
