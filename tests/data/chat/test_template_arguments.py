"""A chat template's arguments: given in the recipe or a row, or found for an answer, and kept by the trained model."""

import json
from datetime import date

import pytest
from transformers import AutoTokenizer

from megatrain_cli.data.load import encode_prompt, prompt_config
from megatrain_cli.data.records import BadRowError
from megatrain_cli.data.tokenizer.export import with_template_defaults
from megatrain_cli.data.tokenizer.load import load_tokenizer
from megatrain_cli.errors import InputError
from megatrain_cli.run_files import result_of
from tests.support.data.chat_fixtures import write_jsonl
from tests.support.data.chat_targets import (
    OFF_BY_DEFAULT,
    ON_BY_DEFAULT,
    answer,
    question,
    shown,
    targets,
    write_model_folder,
)
from tests.support.data.data_loading import load, notices
from tests.support.tiny import save_model, train

THINKING = "<|ask|>Q<|tell|><think>⟦R</think>A</s>⟧"
NOT_THINKING = "<|ask|>Q<|tell|></think>⟦A</s>⟧"
EMPTY_THOUGHT = "<|ask|>Q<|tell|><think>⟦</think>A</s>⟧"


def loaded(folder, template, row, events=None, **settings):
    size = write_model_folder(folder / "model", template)
    path = write_jsonl(folder / "rows.jsonl", [row])
    examples = load(path, folder / "model", events, vocab_size=size, **settings).train
    return [shown(load_tokenizer(folder / "model"), examples[index]) for index in range(len(examples))]


@pytest.mark.parametrize("template", [OFF_BY_DEFAULT, ON_BY_DEFAULT], ids=["off", "on"])
@pytest.mark.parametrize(
    ("said", "expected"),
    [(answer(), NOT_THINKING), (answer(reasoning="R"), THINKING), (answer("<think>R</think>A"), THINKING)],
)
def test_the_switch_is_found_for_each_answer(tmp_path, template, said, expected):
    assert targets(tmp_path, template, question(), said) == [expected]


@pytest.mark.parametrize("switch", ["thinking", "thinking_mode == 'enabled'", "reasoning_effort == 'high'"])
def test_other_usual_switches(tmp_path, switch):
    template = OFF_BY_DEFAULT.replace("enable_thinking", switch)
    assert targets(tmp_path, template, question(), answer(reasoning="R")) == [THINKING]


def test_a_switch_that_was_found_is_named(tmp_path):
    loaded(tmp_path, ON_BY_DEFAULT, {"messages": [question(), answer()]}, events := [])
    assert "Answers without reasoning get the template argument enable_thinking: false." in notices(events)


def test_training_on_every_token_keeps_the_last_reasoning(tmp_path):
    [text] = targets(tmp_path, OFF_BY_DEFAULT, question(), answer(reasoning="R"), train_on="all")
    assert text == "⟦<|ask|>Q<|tell|><think>R</think>A</s>⟧"


@pytest.mark.parametrize("said", [answer(reasoning="R"), answer("<think>R</think>A")])
def test_a_switch_that_the_user_set_is_kept_and_named_as_the_cure(tmp_path, said):
    with pytest.raises(BadRowError, match=r"Switch thinking on in data\.template_arguments"):
        targets(tmp_path, OFF_BY_DEFAULT, question(), said, template_arguments={"enable_thinking": False})


@pytest.mark.parametrize("given", [{"enable_thinking": True, "other": None}, '{"enable_thinking": true}'])
def test_a_rows_arguments_come_before_the_recipes(tmp_path, given):
    row = {"messages": [question(), answer()], "chat_template_kwargs": given}
    assert loaded(tmp_path, ON_BY_DEFAULT, row, template_arguments={"enable_thinking": False}) == [EMPTY_THOUGHT]


@pytest.mark.parametrize(
    ("name", "complaint"),
    [("enable_thinkng", "never reads `enable_thinkng`.*mentions enable_thinking"), ("messages", "is set by megatrain")],
)
def test_an_argument_that_cannot_apply_is_refused(tmp_path, name, complaint):
    with pytest.raises(InputError, match=complaint):
        targets(tmp_path, ON_BY_DEFAULT, question(), answer(), template_arguments={name: False})


def test_grpo_prompts_get_the_arguments(tmp_path):
    settings = {"objective": "grpo", "template_arguments": {"enable_thinking": False}}
    assert loaded(tmp_path, ON_BY_DEFAULT, {"prompt": "Q"}, **settings) == ["<|ask|>Q<|tell|></think>"]


@pytest.mark.parametrize("template", [OFF_BY_DEFAULT, ON_BY_DEFAULT], ids=["off", "on"])
def test_a_pair_shares_its_prompt_when_only_one_answer_has_reasoning(tmp_path, template):
    row = {"prompt": [question()], "chosen": [answer(reasoning="R")], "rejected": [answer()]}
    assert loaded(tmp_path, template, row, objective="dpo") == [THINKING, EMPTY_THOUGHT]


@pytest.mark.parametrize(
    ("template", "answers", "arguments", "tag"),
    [
        (OFF_BY_DEFAULT, [answer()], {"enable_thinking": True}, "<think>"),
        (ON_BY_DEFAULT, [answer()], {}, "</think>"),
        (ON_BY_DEFAULT, [answer(), answer(reasoning="R")], {}, "<think>"),
    ],
    ids=["given", "found", "mixed"],
)
def test_the_trained_model_builds_the_prompt_that_was_trained(tmp_path, template, answers, arguments, tag):
    size = write_model_folder(tmp_path / "model", template)
    save_model(tmp_path / "model", vocab_size=size, num_hidden_layers=1)
    rows = [{"messages": [question(), said]} for said in answers]
    train(tmp_path, tmp_path / "model", rows, {"data.template_arguments": arguments})
    exported = AutoTokenizer.from_pretrained(tmp_path / "run" / "model")
    prompt = exported.apply_chat_template([question()], add_generation_prompt=True, tokenize=False)
    assert prompt == f"<|ask|>Q<|tell|>{tag}"
    generating_from = result_of(tmp_path / "run", "Generating from", lambda _: None)
    ids = encode_prompt("Q", prompt_config(generating_from, size, raw=False, trust_remote_code=False), print)
    assert exported.decode(ids) == prompt


def test_defaults_change_nothing_else_and_give_way_to_the_caller(tmp_path):
    source = "\n  {% macro show() %}{{ note | tojson }}{% endmacro %}{{ show() }}{{ messages[0].content }}"
    note = {"a": [None, 1.5, True], "b": 'é "%}" \\ {{ x }}\n'}
    files = {"chat_template.jinja": source.encode()}
    files["tokenizer_config.json"] = json.dumps({"chat_template": [{"name": "default", "template": source}]}).encode()
    changed = with_template_defaults(files, {"note": note})
    assert with_template_defaults(changed, {"note": note}) == changed
    in_config = json.loads(changed["tokenizer_config.json"])["chat_template"][0]["template"]
    assert in_config == changed["chat_template.jinja"].decode()
    write_model_folder(tmp_path, None)

    def render(template, **arguments):
        tokenizer = load_tokenizer(tmp_path)
        return tokenizer.apply_chat_template([question()], chat_template=template, tokenize=False, **arguments)

    assert render(in_config) == render(source, note=note)
    assert render(in_config, note=7) == render(source, note=7)


@pytest.mark.parametrize("written", ["%d %b %Y", "%Y-%m-%d %H:%M", "%A, %B %-d", "100%% on %j, %%d", "today"])
def test_the_template_is_given_the_recipes_date(tmp_path, written):
    day = date(2025, 3, 4)
    template = f"{{{{ strftime_now('{written}') if strftime_now is defined }}}}{OFF_BY_DEFAULT}"
    assert targets(tmp_path, template, question(), answer(), template_date=day) == [
        day.strftime(written) + NOT_THINKING
    ]


def test_a_syntax_error_in_a_template_with_a_date_names_the_right_line(tmp_path):
    with pytest.raises(InputError, match="line 2, is not valid Jinja"):
        targets(tmp_path, "{{ strftime_now('%Y') }}\n{% for %}", question(), answer())
