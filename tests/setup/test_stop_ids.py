"""A model that is trained on chats stops where the template's answers end."""

import json

import pytest
import torch
from transformers import AutoTokenizer, GenerationConfig

from megatrain_cli.data.tokenizer.load import load_tokenizer
from megatrain_cli.errors import InputError, RunError
from megatrain_cli.generation.sampler import Sampler
from megatrain_cli.models.source.auxiliary_files import with_stop_ids
from megatrain_cli.models.source.location import Location
from tests.support.data.chat_fixtures import CHATML, LLAMA2, chat, template_stop_ids
from tests.support.data.data_loading import notices
from tests.support.data.tool_templates import TEMPLATES, write_family_tokenizer
from tests.support.generating import generate
from tests.support.tiny import edit_config, read_metrics, save_model, train

NAME = "generation_config.json"


@pytest.mark.parametrize(
    ("template", "tokens"),
    [
        (CHATML, ["<|im_end|>"]),
        (LLAMA2, ["</s>"]),
        (CHATML.replace("<|im_end|>", "<|end|></s>"), ["</s>"]),
        (CHATML.replace("<|im_end|>", "[end]"), ["</s>"]),
        (TEMPLATES["glm"], ["<|user|>", "<|observation|>"]),
        (TEMPLATES["gpt-oss"], ["<|return|>", "<|call|>"]),
    ],
    ids=["chatml", "llama2", "two tokens", "plain text", "glm", "gpt-oss"],
)
def test_a_templates_stop_ids(tmp_path, template, tokens):
    write_family_tokenizer(tmp_path, None)
    (tmp_path / "mine.jinja").write_text(template)
    stop_ids = template_stop_ids(tmp_path, tmp_path / "mine.jinja")
    assert load_tokenizer(tmp_path).convert_ids_to_tokens(stop_ids) == tokens


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (None, {"bos_token_id": 0, "eos_token_id": [1, 4]}),
        ({"top_k": 5, "_from_model_config": True}, {"top_k": 5, "eos_token_id": [1, 4]}),
        ({"eos_token_id": [2, 3]}, {"eos_token_id": [2, 3, 4]}),
        ({"eos_token_id": 4}, {"eos_token_id": 4}),
    ],
)
def test_the_models_own_stop_ids_are_kept(tmp_path, written, expected):
    source = Location(tmp_path, None, {"bos_token_id": 0, "text_config": {"eos_token_id": 1, "bos_token_id": None}})
    files = {} if written is None else {NAME: json.dumps(written).encode()}
    assert json.loads(with_stop_ids(files, [4], source)[NAME]) == expected


def train_base_model(folder, generation_config):
    model = folder / "model"
    save_model(model, vocab_size=write_family_tokenizer(model, None))
    (model / NAME).write_text(generation_config)
    (folder / "mine.jinja").write_text(CHATML)
    train(folder, model, [{"messages": chat("Hi", "Yes")}], {"data.chat_template": str(folder / "mine.jinja")})
    return folder / "run" / "model"


def test_the_export_stops_at_the_terminator_and_keeps_settings_that_contradict_each_other(tmp_path):
    export = train_base_model(tmp_path, '{"eos_token_id": 1, "do_sample": false, "top_p": 0.5}')
    settings = GenerationConfig.from_pretrained(export)
    assert load_tokenizer(export).convert_ids_to_tokens(settings.eos_token_id) == ["</s>", "<|im_end|>"]
    assert (export / "model.safetensors").exists()
    assert (settings.do_sample, settings.top_p) == (False, 0.5)


def test_another_template_keeps_an_eos_that_only_the_tokenizer_names(tmp_path):
    model = tmp_path / "model"
    save_model(model, vocab_size=write_family_tokenizer(model, None), num_hidden_layers=1)
    (model / NAME).write_text("{}")
    edit_config(model, eos_token_id=None)
    (tmp_path / "mine.jinja").write_text(CHATML)
    train(tmp_path, model, [{"messages": chat("Hi", "Yes")}], {"data.chat_template": str(tmp_path / "mine.jinja")})
    stop_ids = GenerationConfig.from_pretrained(tmp_path / "run" / "model").eos_token_id
    assert load_tokenizer(model).convert_ids_to_tokens(stop_ids) == ["</s>", "<|im_end|>"]


def test_a_generation_config_that_is_not_json_is_refused_before_training(tmp_path):
    with pytest.raises(InputError, match=r"generation_config\.json is not a JSON object"):
        train_base_model(tmp_path, '{"eos_token_id": 1,')
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def test_finding_stop_ids_does_not_load_the_tokenizer_again(tmp_path, monkeypatch):
    write_family_tokenizer(tmp_path, None)
    (tmp_path / "mine.jinja").write_text(CHATML)
    stop_id = load_tokenizer(tmp_path).convert_tokens_to_ids("<|im_end|>")
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", None)
    assert template_stop_ids(tmp_path, tmp_path / "mine.jinja") == [stop_id]


@pytest.fixture
def base_with_template(tmp_path):
    model = tmp_path / "model"
    save_model(model, vocab_size=write_family_tokenizer(model, CHATML), num_hidden_layers=1)
    (model / NAME).write_text('{"eos_token_id": 1}')
    return model


def said(events, text):
    return any(text in notice for notice in notices(events))


@pytest.mark.parametrize("row", [{"messages": chat("Hi", "Yes")}, {"text": "Hi there"}], ids=["chats", "text"])
def test_the_models_own_terminator_is_added_if_the_data_holds_it(tmp_path, base_with_template, row):
    train(tmp_path, base_with_template, [row], events=(events := []))
    export = tmp_path / "run" / "model"
    is_chat = "messages" in row
    terminator = load_tokenizer(export).convert_tokens_to_ids("<|im_end|>")
    assert GenerationConfig.from_pretrained(export).eos_token_id == ([1, terminator] if is_chat else 1)
    assert said(events, "so it is added") == is_chat


@pytest.mark.parametrize("raw", [False, True])
def test_generate_stops_at_the_templates_terminator(monkeypatch, base_with_template, raw):
    terminator = load_tokenizer(base_with_template).convert_tokens_to_ids("<|im_end|>")
    monkeypatch.setattr(Sampler, "__call__", lambda _, logits, _sequences: torch.full([len(logits)], terminator))
    assert generate(base_with_template, [[9]], raw=raw, max_new_tokens=3) == [[terminator] * (3 if raw else 1)]


@pytest.mark.parametrize("in_config", [None, "<|im_end|>"])
def test_stop_ids_from_the_config_or_the_tokenizer_count(tmp_path, base_with_template, in_config):
    ids = load_tokenizer(base_with_template).get_vocab()
    (base_with_template / NAME).write_text("{}")
    edit_config(base_with_template, eos_token_id=ids.get(in_config))
    train(tmp_path, base_with_template, [{"messages": chat("Hi", "Yes")}], events=(events := []))
    written = json.loads((tmp_path / "run" / "model" / NAME).read_text())
    assert written.get("eos_token_id") == (None if in_config else [ids["</s>"], ids["<|im_end|>"]])
    assert said(events, "so it is added") == (not in_config)


def test_grpo_stops_at_the_models_own_terminator(tmp_path, monkeypatch, base_with_template):
    terminator = load_tokenizer(base_with_template).convert_tokens_to_ids("<|im_end|>")
    monkeypatch.setattr(Sampler, "__call__", lambda _, logits, _sequences: torch.full([len(logits)], terminator))
    settings = {"objective.name": "grpo", "objective.rewards": ["pattern:a"], "objective.max_new_tokens": 5}
    with pytest.raises(RunError, match="unequal rewards"):  # every completion is the same
        train(tmp_path, base_with_template, [{"prompt": "Hi"}], settings)
    assert [(line["completion_tokens"], line["cut_off"]) for line in read_metrics(tmp_path / "run")] == [(1, 0)]
