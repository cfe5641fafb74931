"""After the prompt of inference, the trained tokens run to the first stop and no further, with think tags balanced."""

import json

import pytest

from megatrain_cli.data.records import BadRowError
from megatrain_cli.data.tokenizer.load import load_tokenizer
from tests.support.data.chat_fixtures import CHATML, QWEN3, template_stop_ids
from tests.support.data.chat_targets import CALL, KEEPS_ALL, TOOLS, answer, question, targets, write_model_folder
from tests.support.tiny import save_model, train

RESULT = {"role": "tool", "content": "R"}
# One token closes both the reasoning and the answer.
SHARED_CLOSER = (
    "{% for m in messages %}<|im_start|>{{ m.role }}"
    "{% if m.reasoning %}<|muse|>{{ m.reasoning }}<|part|><|im_start|>assistant{% endif %}"
    "<|say|>{{ m.content }}<|part|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{% endif %}"
)


def template(said, prompt):
    """`said` is what the template writes for an answer."""
    turn = "{% if m.role == 'assistant' %}" + said + "{% else %}<|ask|>{{ m.content }}{% endif %}"
    return "{% for m in messages %}" + turn + "{% endfor %}{% if add_generation_prompt %}" + prompt + "{% endif %}"


def stop_tokens(folder):
    return load_tokenizer(folder).convert_ids_to_tokens(template_stop_ids(folder))


@pytest.mark.parametrize(
    ("said", "prompt", "expected"),
    [
        ("<|tell|></think>{{ m.content }}</s>", "<|tell|><think></think>", "<|tell|><think></think>⟦A</s>⟧"),
        ("<|tell|><think>{{ m.content }}</s>", "<|tell|><think>", "<|tell|><think>⟦</think>A</s>⟧"),
        ("<|tell|>{{ m.content }}</s>", "<|tell|><think>", "<|tell|><think>⟦</think>A</s>⟧"),
        ("<|tell|>{{ m.content }}</s>", "<|tell|>[THINK]", "<|tell|>[THINK]⟦[/THINK]A</s>⟧"),
        ("<|tell|>{{ m.content }}</s>", "<|tell|><think>\n</think>", "<|tell|><think>\n</think>⟦A</s>⟧"),
        (
            "<|tell|>{{ m.reasoning + '[final]' if m.reasoning }}{{ m.content }}</s>",
            "<|tell|>Steps:",
            "<|tell|>Steps:⟦[final]A</s>⟧",
        ),
        ("<|tell|>{{ m.content }}</s>", "", "⟦<|tell|>A</s>⟧"),
        ("<|tell|>{{ m.content }}[end]\n", "<|tell|>", "<|tell|>⟦A[end]</s>⟧"),
        ("<|ask|>bot:{{ m.content }}\n", "<|ask|>bot:", "<|ask|>bot:⟦A</s>⟧"),
    ],
    ids=[
        *("closed twice", "never closed", "opened by the prompt", "other tags", "switched off", "opened in words"),
        *("no generation prompt", "plain terminator", "no terminator"),
    ],
)
def test_a_plain_answer(tmp_path, said, prompt, expected):
    assert targets(tmp_path, template(said, prompt), question(), answer()) == [f"<|ask|>Q{expected}"]


@pytest.mark.parametrize("reasoned", [answer(reasoning="R"), answer("<think>R</think>A"), answer("R</think>A")])
@pytest.mark.parametrize("said", ["{{ m.content.split('</think>')[-1] }}", "<think>{{ m.content }}"])
def test_reasoning_goes_in_the_block_that_the_prompt_opens(tmp_path, said, reasoned):
    source = template(f"<|tell|>{said}</s>", "<|tell|><think>")
    assert targets(tmp_path, source, question(), reasoned) == ["<|ask|>Q<|tell|><think>⟦R</think>A</s>⟧"]


@pytest.mark.parametrize(
    ("switch", "expected"),
    [
        ("{{ '\n</think>' if enable_thinking is false }}", "<think>\n\n</think>⟦A</s>⟧"),
        ("", "<think>\n⟦</think>A</s>⟧"),
    ],
    ids=["switch", "none"],
)
def test_an_empty_think_block_shares_no_token_with_the_prompt(tmp_path, switch, expected):
    source = template(
        "<|tell|><think>\n{{ m.reasoning }}\n</think>{{ m.content }}</s>", "<|tell|><think>{{ '\n' }}" + switch
    )
    assert targets(tmp_path, source, question(), answer()) == [f"<|ask|>Q<|tell|>{expected}"]


def test_what_follows_a_header_that_is_always_written_is_trained(tmp_path):
    source = (
        "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}"
        "{% if m.tool_calls %}<|act|>{{ m.tool_calls[0].function | tojson }}"
        "{% else %}{{ '<|say|>' if m.role == 'assistant' else ':' }}{{ m.content }}{% endif %}</s>"
        "{% endfor %}<|im_start|>assistant"
    )
    [text] = targets(tmp_path, source, question(), answer("", tool_calls=[CALL]), RESULT, answer())
    header = "<|im_start|>assistant"
    call = f"{header}⟦<|act|>{json.dumps(CALL)}</s>⟧"
    assert text == f"<|im_start|>user:Q</s>{call}<|im_start|>tool:R</s>{header}⟦<|say|>A</s>⟧{header}"


def test_a_token_that_closes_the_reasoning_is_no_stop(tmp_path):
    [text] = targets(tmp_path, SHARED_CLOSER, question(), answer(reasoning="R"))
    assert text.endswith("assistant⟦<|muse|>R<|part|><|im_start|>assistant<|say|>A<|part|></s>⟧")
    assert stop_tokens(tmp_path) == ["</s>"]


def test_the_terminator_is_the_token_after_the_one_that_closes_the_reasoning(tmp_path):
    source = SHARED_CLOSER.replace("{% endfor %}", "<|im_end|>{% endfor %}")
    assert targets(tmp_path, source, question(), answer())[0].endswith("⟦<|say|>A<|part|><|im_end|>⟧")
    assert stop_tokens(tmp_path) == ["<|im_end|>"]


def test_an_answer_ends_at_the_first_of_the_models_own_stops(tmp_path):
    source = template("<|tell|>{{ m.content }}<|im_end|></s>", "<|tell|>")
    assert targets(tmp_path, source, question(), answer()) == ["<|ask|>Q<|tell|>⟦A<|im_end|></s>⟧"]
    stop_ids = load_tokenizer(tmp_path).convert_tokens_to_ids(["</s>", "<|im_end|>"])
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": stop_ids}))
    assert targets(tmp_path, source, question(), answer()) == ["<|ask|>Q<|tell|>⟦A<|im_end|>⟧</s>"]


def test_the_trained_model_loses_a_stop_id_that_closes_the_reasoning(tmp_path):
    model = tmp_path / "model"
    save_model(model, vocab_size=write_model_folder(model, SHARED_CLOSER), num_hidden_layers=1)
    stop_ids = load_tokenizer(model).convert_tokens_to_ids(["</s>", "<|part|>"])
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": stop_ids}))
    train(tmp_path, model, [{"messages": [question(), answer(reasoning="R")]}])
    exported = json.loads((tmp_path / "run" / "model" / "generation_config.json").read_text())
    assert exported["eos_token_id"] == stop_ids[:1]


def test_reasoning_that_the_models_own_stop_would_cut_off_is_refused(tmp_path):
    with pytest.raises(BadRowError, match=r"as the chat template writes it, holds <\|part\|>"):
        targets(tmp_path, SHARED_CLOSER, question(), answer(reasoning="R"), eos="<|part|>")


@pytest.mark.parametrize(
    ("source", "said", "complaint"),
    [
        (KEEPS_ALL, answer("One</s>Two"), "holds </s>, where generation would stop"),
        (KEEPS_ALL, answer("<think>Unfinished"), "<think> is never closed"),
        (KEEPS_ALL, answer("Hm</think>A"), "</think> closes a block that is not open"),
        (template("<|tell|></think>{{ m.content }}</s>", "<|tell|>"), answer(), "closes a block that is not open"),
    ],
)
def test_a_target_that_breaks_the_rule_is_refused(tmp_path, source, said, complaint):
    with pytest.raises(BadRowError, match=complaint):
        targets(tmp_path, source, question(), said)


def test_think_tags_are_text_to_a_template_that_has_none(tmp_path):
    assert "⟦Write <think> first<|im_end|>⟧" in targets(tmp_path, CHATML, question(), answer("Write <think> first"))[0]


def test_a_fault_is_named_rightly_where_thinking_can_be_switched_off(tmp_path):
    source = QWEN3 + "{{ '<think>\\n\\n</think>\\n\\n' if add_generation_prompt and enable_thinking is false }}"
    with pytest.raises(BadRowError, match="<think> is never closed"):
        targets(tmp_path, source, question(), answer("Write <think> first"))


def test_a_template_that_insists_on_reasoning(tmp_path):
    demand = "{% for m in messages if m.role == 'assistant' and m.reasoning_content is not defined %}"
    source = demand + "{{ raise_exception('give reasoning') }}{% endfor %}" + KEEPS_ALL
    assert targets(tmp_path, source, question(), answer(thinking="R"))[0].endswith("⟦<think>R</think>A</s>⟧")
    for plain in (answer(thinking=""), answer()):
        assert targets(tmp_path, source, question(), plain)[0].endswith("⟦<think></think>A</s>⟧")
    with pytest.raises(BadRowError, match="give reasoning"):
        targets(tmp_path, source.replace("is not defined", "| length == 0"), question(), answer())


def test_reasoning_that_the_template_leaves_out_is_refused(tmp_path):
    with pytest.raises(BadRowError, match="open the content with it"):
        targets(tmp_path, CHATML, question(), answer(reasoning="R"))
    assert "⟦<think>R</think>A<|im_end|>⟧" in targets(tmp_path, CHATML, question(), answer("<think>R</think>A"))[0]
    with pytest.raises(BadRowError, match="leaves out this reasoning"):
        source = template("<|tell|><think></think>{{ m.content }}</s>", "<|tell|>")
        targets(tmp_path, source, question(), answer(reasoning="R"))


def test_a_template_that_reads_only_parts(tmp_path):
    source = template("<|tell|>{{ m.content }}</s>", "<|tell|>").replace("m.content", "m.content[0].text")
    assert targets(tmp_path, source, question(), answer()) == ["<|ask|>Q<|tell|>⟦A</s>⟧"]


@pytest.mark.parametrize(
    "turn",
    [
        answer(tool_calls=[CALL], tool_responses=[{"name": "tide", "response": "R"}], reasoning="Hm"),
        answer(
            [
                {"type": "thinking", "thinking": "Hm"},
                {"type": "tool_use", "id": "1", "name": "tide", "input": CALL["arguments"]},
                {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "R"}]},
                {"type": "text", "text": "A"},
            ]
        ),
    ],
    ids=["tool_responses", "parts"],
)
def test_a_turn_that_holds_call_result_and_answer(tmp_path, turn):
    [text] = targets(tmp_path, KEEPS_ALL, question(), turn, columns={"tools": TOOLS})
    call = '⟦<think>Hm</think><|act|>tide{"port": "Wick"}</s>⟧'
    assert text.endswith(f"assistant:{call}<|im_start|>tool:R</s><|im_start|>assistant:⟦A</s>⟧")


def test_a_template_that_writes_call_result_and_answer_as_one_turn(tmp_path):
    source = (
        "{% for m in messages %}{% if m.role == 'user' %}{{ '</s>' if not loop.first }}<|ask|>{{ m.content }}"
        "{% elif m.role == 'tool' %}[{{ m.content }}]{% else %}{{ '<|tell|>' if loop.previtem.role == 'user' }}"
        "{{ m.content }}{% if m.tool_calls %}{{ m.tool_calls | map(attribute='function') | list | tojson }}<|act|>"
        "{% endif %}{% endif %}{% endfor %}{{ '<|tell|>' if add_generation_prompt }}"
    )
    [text] = targets(tmp_path, source, question(), answer("", tool_calls=[CALL]), RESULT, answer())
    assert text == f"<|ask|>Q<|tell|>⟦{json.dumps([CALL])}<|act|>⟧[R]<|tell|>⟦A</s>⟧"
    assert stop_tokens(tmp_path) == ["</s>", "<|act|>"]
