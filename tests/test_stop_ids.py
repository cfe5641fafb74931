"""A model that is given a chat template stops where the template's answers end."""

import json

import pytest
from transformers import AutoTokenizer, GenerationConfig

from megatrain_cli.data.template_habits import find_stop_ids
from megatrain_cli.data.tokenizer import load_tokenizer
from megatrain_cli.errors import InputError
from megatrain_cli.models.companions import with_stop_ids
from megatrain_cli.models.location import Location
from tests.chat_fixtures import CHATML, LLAMA2, chat
from tests.tiny import save_model, train
from tests.tool_templates import TEMPLATES, write_family_tokenizer

NAME = "generation_config.json"


@pytest.mark.parametrize(
    ("template", "tokens"),
    [
        (CHATML, ["<|im_end|>"]),
        (LLAMA2, ["</s>"]),
        (CHATML.replace("<|im_end|>", "<|end|></s>"), ["</s>"]),
        (CHATML.replace("<|im_end|>", "[end]"), []),
        (TEMPLATES["glm"], ["<|user|>", "<|observation|>"]),
        (TEMPLATES["gpt-oss"], ["<|return|>", "<|call|>"]),
    ],
    ids=["chatml", "llama2", "two tokens", "plain text", "glm", "gpt-oss"],
)
def test_a_templates_stop_ids(tmp_path, template, tokens):
    write_family_tokenizer(tmp_path, None)
    (tmp_path / "mine.jinja").write_text(template)
    assert load_tokenizer(tmp_path).convert_ids_to_tokens(find_stop_ids(tmp_path, tmp_path / "mine.jinja")) == tokens


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        (None, {"bos_token_id": 0, "eos_token_id": [1, 4]}),
        ({"top_k": 5, "_from_model_config": True}, {"top_k": 5, "eos_token_id": [1, 4]}),
        ({"eos_token_id": [2, 3]}, {"eos_token_id": [2, 3, 4]}),
        ({"eos_token_id": 4}, {"eos_token_id": 4}),
    ],
)
def test_the_models_own_stop_ids_are_kept(tmp_path, own, expected):
    source = Location(tmp_path, None, {"bos_token_id": 0, "text_config": {"eos_token_id": 1, "bos_token_id": None}})
    files = {} if own is None else {NAME: json.dumps(own).encode()}
    assert json.loads(with_stop_ids(files, [4], source)[NAME]) == expected


def train_base_model(folder, generation_config):
    model = folder / "model"
    save_model(model, vocab_size=write_family_tokenizer(model, None))
    (model / NAME).write_text(generation_config)
    (folder / "mine.jinja").write_text(CHATML)
    train(folder, model, [{"messages": chat("Hi", "Yes")}], {"data.chat_template": str(folder / "mine.jinja")})
    return folder / "run" / "model"


def test_the_export_stops_at_the_terminator_even_with_settings_that_transformers_would_not_save(tmp_path):
    export = train_base_model(tmp_path, '{"eos_token_id": 1, "do_sample": false, "top_p": 0.5}')
    settings = GenerationConfig.from_pretrained(export)
    assert load_tokenizer(export).convert_ids_to_tokens(settings.eos_token_id) == ["</s>", "<|im_end|>"]
    assert (export / "model.safetensors").exists()
    with pytest.raises(ValueError, match="top_p"):
        settings.save_pretrained(tmp_path / "again")


def test_a_generation_config_that_is_not_json_is_refused_before_training(tmp_path):
    with pytest.raises(InputError, match=r"generation_config\.json is not a JSON object"):
        train_base_model(tmp_path, '{"eos_token_id": 1,')
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def test_finding_stop_ids_does_not_load_the_tokenizer_again(tmp_path, monkeypatch):
    write_family_tokenizer(tmp_path, None)
    (tmp_path / "mine.jinja").write_text(CHATML)
    stop_id = load_tokenizer(tmp_path).convert_tokens_to_ids("<|im_end|>")
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", None)
    assert find_stop_ids(tmp_path, tmp_path / "mine.jinja") == [stop_id]
