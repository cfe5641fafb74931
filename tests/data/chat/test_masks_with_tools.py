"""Masks under templates that call tools, rewrite history or leave a turn open."""

import json
import random

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from megatrain_cli.data.chat.template import ChatTemplate
from megatrain_cli.data.encoders.chat import ChatEncoder
from megatrain_cli.data.records import BadRowError
from megatrain_cli.data.tokenizer.load import load_tokenizer
from megatrain_cli.recipe.schema import DataSettings
from tests.support.data.chat_fixtures import CHATML, chat, trained_texts
from tests.support.data.tool_templates import TEMPLATES, write_family_tokenizer

TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds"}}]
CALL = {"name": "find", "arguments": {"city": "Rome"}}
RESULT = {"role": "tool", "content": "Sunny"}


def calling(*calls, **fields):
    return {"role": "assistant", "content": None, "tool_calls": list(calls), **fields}


def using(answer):
    return [*chat("Hi"), answer, RESULT, {"role": "assistant", "content": "Yes"}]


def encode(folder, template, rows, **settings):
    write_family_tokenizer(folder, template)
    encoder = ChatEncoder(load_tokenizer(folder), folder, DataSettings(path=folder, **settings))
    return [encoder.encode(encoder.prepare(row)) for row in rows]


def trained(folder, template, messages, train_on="assistant", **columns):
    """The trained texts of each example."""
    [examples] = encode(folder, template, [{"messages": messages, **columns}], train_on=train_on)
    tokenizer = load_tokenizer(folder)
    return [trained_texts(tokenizer, example) for example in examples]


def model_writes(family, content, thought, cities):
    """What a model of the family generates, spelt out with no help from the template."""

    def calls(before="", after=""):
        return "".join(f'{before}find{{"city": "{city}"}}{after}' for city in cities)

    match family:
        case "llama3":
            return f"{content}{calls()}<|eot_id|>"
        case "qwen3":
            return f"<think>\n{thought}\n</think>\n\n{content}{calls('<tool_call>')}<|im_end|>"
        case "gemma":
            return content + calls("call:") + ("<|tool_response|>" if cities else "<|end|>")
        case "mistral":
            return f"{content}{calls('[CALL]')}</s>"
        case "glm":
            listed = "".join(f"<tool_call>find<city>{city}</tool_call>" for city in cities)
            return f"\n<think>{thought}</think>{content}{listed}" + ("<|observation|>" if cities else "<|user|>")
        case "deepseek":
            return (calls(after="<|call|>") + "<|calls_end|>" if cities else content) + "</s>"
    analysis = f"<|channel|>analysis<|message|>{thought}<|end|><|start|>assistant" if thought else ""
    if cities:
        return f'{analysis} to=find<|message|>{{"city": "{cities[0]}"}}<|call|>'
    return f"{analysis}<|channel|>final<|message|>{content}<|return|>"


def random_chat(rng, family):
    """A row as people write it, its messages as the template needs them, and what is written for each answer."""

    def text():
        return "".join(rng.choices(["Hello", "a b", "user", "None", "é🙂", "<s>", "<|system|>"], k=rng.randrange(4)))

    given = []
    native = []
    written = {}

    def answer(content, cities):
        thought = rng.choice(["", "Hmm" + text()]) if family in ("qwen3", "glm", "gpt-oss") else ""
        written[len(native)] = model_writes(family, content, thought, cities)
        ours = {"role": "assistant", "content": content, "thinking": thought, "reasoning_content": thought}
        theirs = {"role": "gpt", "content": content, rng.choice(["thinking", "reasoning_content"]): thought}
        ids = [f"id{len(native):04}{place:03}" for place in range(len(cities))]
        for id_, city in zip(ids, cities, strict=True):
            forms = [{"city": city}, f'{{"city": "{city}"}}']
            function = {"name": "find", "arguments": forms[family == "deepseek"]}
            ours.setdefault("tool_calls", []).append({"id": id_, "function": function})
            theirs.setdefault("tool_calls", []).append({"id": id_, "name": "find", "arguments": rng.choice(forms)})
        if cities and not content:
            ours["content"] = None if family == "deepseek" else ""
            theirs["content"] = rng.choice([None, ""])
        given.append(theirs)
        native.append(ours)
        for id_ in ids:
            given.append({"role": "observation", "content": text()})
            native.append(given[-1] | {"role": "tool", "name": "find", "tool_call_id": id_})

    system = rng.choice([None, "Be kind."])
    native += chat(system=system)
    # Mistral's template has no place for a system prompt after a result.
    most_rounds = 0 if family == "mistral" and system else 2
    for _ in range(rng.randint(1, 3)):
        question = text()
        given += chat(question)
        native += chat(question)
        for _ in range(rng.randint(0, most_rounds)):
            cities = rng.sample(["Rome", "Köln", "007"], 1 if family in ("llama3", "gpt-oss") else rng.randint(1, 2))
            answer(text() if family in ("qwen3", "glm", "mistral") else "", cities)
        answer(rng.choice([question, text()]), [])
    tools = None if family == "deepseek" else rng.choice([None, TOOLS])
    return {"messages": given, "system": system, "tools": json.dumps(tools)}, native, tools, written


@pytest.mark.parametrize("family", TEMPLATES)
def test_each_answer_is_trained_once_after_the_prompt_of_inference(tmp_path, family):
    rng = random.Random(family)
    chats = [random_chat(rng, family) for _ in range(40)]
    encoded = encode(tmp_path, TEMPLATES[family], [row for row, *_ in chats])
    tokenizer = load_tokenizer(tmp_path)
    for examples, (_, native, tools, written) in zip(encoded, chats, strict=True):
        found = []
        for example in examples:
            is_trained = (example.labels != -100).tolist()
            assert example.labels[is_trained].tolist() == example.input_ids[is_trained].tolist()
            starts = [i for i in range(1, len(is_trained)) if is_trained[i] and not is_trained[i - 1]]
            prompts = [tokenizer.decode(example.input_ids[:start]) for start in starts]
            found += zip(prompts, trained_texts(tokenizer, example), strict=True)
        # Unlike apply_chat_template, this keeps the null content that DeepSeek's template needs beside a call.
        options = {"chat_template": TEMPLATES[family], "add_generation_prompt": True, **tokenizer.special_tokens_map}
        expected, _ = render_jinja_template([native[:index] for index in written], tools, **options)
        assert found == list(zip(expected, written.values(), strict=True))


@pytest.mark.parametrize(
    ("family", "count"),
    [("llama3", 1), ("glm", 1), ("deepseek", 1), ("qwen3", 2), ("gemma", 2), ("mistral", 2), ("gpt-oss", 2)],
)
def test_a_chat_is_split_only_where_history_is_rewritten(tmp_path, family, count):
    assert len(trained(tmp_path, TEMPLATES[family], chat("One", "two", "three", "four", system="Be kind."))) == count


def test_an_ordinary_chat_is_rendered_twice_an_answer(tmp_path, monkeypatch):
    write_family_tokenizer(tmp_path, CHATML)
    encoder = ChatEncoder(load_tokenizer(tmp_path), tmp_path, DataSettings(path=tmp_path))
    row = {"messages": chat(*"abcdef", system="Be kind.")}
    encoder.prepare(row)
    render = ChatTemplate.render
    renderings = []
    monkeypatch.setattr(ChatTemplate, "render", lambda *args, **kw: renderings.append(args) or render(*args, **kw))
    encoder.prepare(row)
    assert len(renderings) == 6


def test_a_borrowed_terminator_closes_the_whole_chat_too(tmp_path):
    expected = "<|user|>\nHi<|assistant|>\n<think></think>Yes<|user|>"
    assert trained(tmp_path, TEMPLATES["glm"], chat("Hi", "Yes"), "all") == [[expected]]


def test_a_think_block_in_the_content_becomes_the_templates_own(tmp_path):
    messages = chat("Hi", "<think>\nHmm\n</think>\n\nYes")
    assert trained(tmp_path, TEMPLATES["glm"], messages) == [["\n<think>Hmm</think>Yes<|user|>"]]


def test_a_prompt_that_opens_the_think_block_which_the_template_cuts(tmp_path):
    template = TEMPLATES["deepseek"] + "{{ '<think>\\n' if add_generation_prompt }}"
    messages = chat("One", "<think>\nHmm</think>two", "three", "<think>Ah</think>four")
    assert trained(tmp_path, template, messages) == [["Hmm</think>two</s>"], ["Ah</think>four</s>"]]
    assert trained(tmp_path, template, chat("One", "two")) == [["</think>two</s>"]]
    assert trained(tmp_path, template, chat("One", "<think></think>two")) == [["</think>two</s>"]]


def test_a_models_template_for_tools_is_used_for_rows_with_tools(tmp_path):
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text(TEMPLATES["llama3"])
    assert trained(tmp_path, CHATML, chat("Hi", "Yes"), tools=TOOLS) == [["Yes<|eot_id|>"]]
    assert trained(tmp_path, CHATML, chat("Hi", "Yes")) == [["Yes<|im_end|>"]]


@pytest.mark.parametrize("train_on", ["assistant", "last", "all"])
@pytest.mark.parametrize(
    ("template", "row", "complaint"),
    [
        (TEMPLATES["deepseek"], {"messages": using(calling(CALL)), "tools": TOOLS}, "^tools: .* out these tools"),
        (CHATML, {"messages": using(calling(CALL))}, r"cannot write tool calls \(it leaves them out"),
        (TEMPLATES["gpt-oss"], {"messages": using(calling(CALL, CALL))}, r"tool_calls\[1\]: .* leaves out this call"),
        (TEMPLATES["llama3"], {"messages": using(calling(CALL, CALL))}, "One call at a time"),
        (
            TEMPLATES["qwen3"].replace("in messages", "in messages if m.role != 'tool'"),
            {"messages": using(calling(CALL))},
            r"^messages\[2\]: .* leaves out this tool result",
        ),
        (TEMPLATES["mistral"], {"messages": using(calling(CALL)), "system": "Rules"}, "^system: .* this system prompt"),
    ],
    ids=["tools", "calls", "second call", "raises", "result", "system"],
)
def test_what_a_template_drops_is_refused(tmp_path, template, row, complaint, train_on):
    with pytest.raises(BadRowError, match=complaint):
        encode(tmp_path, template, [row], train_on=train_on)


@pytest.mark.parametrize(
    ("template", "answer", "complaint"),
    [
        (TEMPLATES["llama3"], calling(CALL, content="Rome"), r"messages\[1\].content: .* text beside a call"),
        (TEMPLATES["qwen3"].replace("{{ c.function.name }}", ""), calling(CALL), "this call's name"),
        (
            TEMPLATES["deepseek"].replace("<|calls_end|>", "").replace("eos_token", "eos_token if m.content"),
            calling(CALL),
            "a terminator to stop at",
        ),
        (CHATML, {"role": "assistant", "content": "Yes", "thinking": "Yes"}, r"\[1\].thinking: .* this reasoning"),
        (TEMPLATES["deepseek"], {"role": "assistant", "content": "<think>Hm</think>Yes"}, "leaves out or rewrites"),
        (TEMPLATES["gemma"], {"role": "assistant", "content": "<think>Hm</think>Yes"}, "has thinking off"),
        (
            CHATML.replace("m.content", "('</think>' if m.role == 'assistant' else '') + m.content"),
            {"role": "assistant", "content": "<think>Hm</think>Yes"},
            "closes a think block before",
        ),
    ],
    ids=["text", "name", "open call", "reasoning", "cut block", "thinking off", "two blocks"],
)
def test_an_answer_that_would_be_trained_amiss_is_refused(tmp_path, template, answer, complaint):
    with pytest.raises(BadRowError, match=complaint):
        trained(tmp_path, template, [*chat("Hi"), answer])


def test_text_and_parallel_call_messages_are_one_turn(tmp_path):
    call = {"role": "tool_call", "content": json.dumps(CALL)}
    messages = [*chat("Hi", "Wait"), call, call, RESULT, RESULT, {"role": "assistant", "content": "Yes"}]
    written = '[CALL]find{"city": "Rome"}'
    assert trained(tmp_path, TEMPLATES["mistral"], messages) == [[f"Wait{written}{written}</s>", "Yes</s>"]]


@pytest.mark.parametrize("system", ["", "Be kind."])
def test_tools_in_the_system_message_are_written_once_or_refused(tmp_path, system):
    messages = [{"role": "system", "content": system, "tools": json.dumps(TOOLS)}, *chat("Hi", "Yes")]
    reads_them_there = CHATML.replace("m.content", "m.content + m.get('tools', '')")
    for template in (TEMPLATES["qwen3"], reads_them_there, "{{ tools | tojson if tools }}" + reads_them_there):
        [[text]] = trained(tmp_path, template, messages, "all")
        assert text.count("Finds") == 1
    with pytest.raises(BadRowError, match="leaves out these tools"):
        trained(tmp_path, CHATML, messages)
