"""Text is tokenized as the model's tokenizer.json says, whichever class its other files name."""

import json

import pytest
from tokenizers import Tokenizer, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.integrations.mistral import tokenizer as mistral_integration
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

from megatrain_cli.data.load import encode_prompt, prompt_config
from megatrain_cli.data.tokenizer.export import with_faithful_tokenizer
from megatrain_cli.data.tokenizer.load import load_tokenizer
from megatrain_cli.errors import InputError
from megatrain_cli.models.source.auxiliary_files import read_auxiliary_files
from megatrain_cli.models.source.location import locate
from tests.support.data.chat_fixtures import CHATML, chat, write_jsonl, write_tiny_tokenizer
from tests.support.data.data_loading import load, notices
from tests.support.data.small_tokenizers import KINDS, write_tokenizer
from tests.support.tiny import save_model, train

TEXT = "the tide is High at 12345\n\n  cafe\u0301 潮汐 <s>six Ωß"


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def loaded_ids(folder, text=TEXT):
    return load(write_jsonl(folder / "rows.jsonl", [{"text": text}]), folder).train.input_ids.tolist()


def exported(folder, destination, events):
    destination.mkdir()
    files = with_faithful_tokenizer(read_auxiliary_files(locate(str(folder))), folder, False, events.append)
    for name, content in files.items():
        (destination / name).write_bytes(content)
    return destination


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_tokenizer_is_accepted_though_it_normalises(tmp_path, kind):
    defined = write_tokenizer(tmp_path, kind)
    assert loaded_ids(tmp_path) == [*defined.encode(TEXT).ids, 2]


@pytest.mark.parametrize(
    ("kind", "tokenizer_class"),
    [
        ("llama3", "LlamaTokenizerFast"),
        ("llama2", "LlamaTokenizer"),
        ("llama3", "GPT2Tokenizer"),
        ("mistral", "GPT2TokenizerFast"),
        ("gpt2", "GemmaTokenizer"),
    ],
)
def test_the_class_does_not_override_the_file(tmp_path, kind, tokenizer_class):
    model = tmp_path / "model"
    expected = write_tokenizer(model, kind, tokenizer_class).encode(TEXT).ids
    assert loaded_ids(model) == [*expected, 2]
    assert encode_prompt(TEXT, prompt_config(model, 320, raw=True, trust_remote_code=False), print).tolist() == expected
    events = []
    result = AutoTokenizer.from_pretrained(exported(model, tmp_path / "export", events))
    assert result.encode(TEXT) == expected and result.eos_token == "</s>" and not events


def test_an_export_keeps_its_spaces_and_the_eos_that_only_the_class_named(tmp_path):
    model = tmp_path / "model"
    save_model(model, vocab_size=320)
    defined = write_tokenizer(model, "llama3")
    (model / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizerFast"}')
    train(tmp_path, model, [{"text": "the tide is High"}])
    result = AutoTokenizer.from_pretrained(tmp_path / "run" / "model")
    assert result.encode("at six\n") == defined.encode("at six\n").ids
    assert result.eos_token_id == 2


def test_files_whose_class_agrees_are_exported_unchanged(tmp_path):
    write_tokenizer(tmp_path, "gpt2", "GPT2Tokenizer", "gpt2")
    files = read_auxiliary_files(locate(str(tmp_path)))
    assert with_faithful_tokenizer(files, tmp_path, False, print) == files


def test_a_class_that_transformers_forces_on_the_export_is_named(tmp_path):
    model = tmp_path / "model"
    expected = write_tokenizer(model, "mistral", model_type="qwen2").encode(TEXT).ids
    assert loaded_ids(model) == [*expected, 2]
    events = []
    export = exported(model, tmp_path / "export", events)
    assert "always takes Qwen2Tokenizer" in notices(events, only_warnings=True)[0]
    assert PreTrainedTokenizerFast.from_pretrained(export).encode(TEXT) == expected


def test_a_file_that_itself_drops_every_space_is_refused(tmp_path):
    """As when a tokenizer that was loaded with the wrong class is saved again."""
    damaged = write_tokenizer(tmp_path, "gpt2")
    damaged.pre_tokenizer = pre_tokenizers.Metaspace()
    damaged.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(InputError, match="drops every space: 'at six' comes back as 'atsix'"):
        loaded_ids(tmp_path, "at six")
    with pytest.raises(InputError, match=r"^The tokenizer in .* drops every space"):
        encode_prompt("at six", prompt_config(tmp_path, 320, raw=True, trust_remote_code=False), print)


def test_settings_that_change_the_text_are_refused(tmp_path):
    write_tokenizer(tmp_path, "gpt2")
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder={1: {"content": "<s>", "rstrip": True}})
    with pytest.raises(InputError, match=r"gives 'at<s>six' for .* tokenizer.json gives as 'at<s> six'"):
        loaded_ids(tmp_path, "at<s> six")


def test_a_token_that_only_the_settings_add_is_accepted(tmp_path):
    size = write_tokenizer(tmp_path, "llama2").get_vocab_size()
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder={size: {"content": "<new>"}})
    path = write_jsonl(tmp_path / "rows.jsonl", [{"text": "at <new> six"}])
    assert size in load(path, tmp_path, vocab_size=size + 1).train.input_ids


def test_the_sample_is_checked_when_the_tokens_are_cached_too(tmp_path, monkeypatch):
    write_tokenizer(tmp_path, "gpt2")
    loaded_ids(tmp_path)
    monkeypatch.setattr(PreTrainedTokenizerFast, "decode", lambda *_, **__: "other text")
    with pytest.raises(InputError, match="gives 'other text'"):
        loaded_ids(tmp_path)


def test_mistral_common_is_not_used(tmp_path, monkeypatch):
    write_tiny_tokenizer(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    (tmp_path / "tekken.json").write_text("{}")
    monkeypatch.setattr(mistral_integration, "is_mistral_common_available", lambda: True)
    monkeypatch.setitem(TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    defined = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert loaded_ids(tmp_path, "Hello there")[:-1] == defined.encode("Hello there").ids


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_a_template_in_the_processors_files_is_used_and_exported(tmp_path, name):
    model = tmp_path / "model"
    write_tiny_tokenizer(model, None)
    (model / "config.json").write_text('{"model_type": "llama"}')
    path = write_jsonl(tmp_path / "rows.jsonl", [{"messages": chat("Hello", "Yes")}])
    for opening in ("", "One"):  # the second must not be served the first's cached tokens
        (model / name).write_text(json.dumps({"chat_template": opening + CHATML}))
        text = load_tokenizer(model).decode(load(path, model).train.input_ids)
        assert text.startswith(f"{opening}<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\nYes<|im_end|>")
    assert AutoTokenizer.from_pretrained(exported(model, tmp_path / "export", [])).chat_template == "One" + CHATML


def test_the_processors_template_is_exported_with_the_template_arguments(tmp_path):
    model = tmp_path / "model"
    save_model(model, vocab_size=write_tiny_tokenizer(model, None), num_hidden_layers=2)
    (model / "chat_template.json").write_text(json.dumps({"chat_template": "{{ motto }}" + CHATML}))
    train(tmp_path, model, [{"messages": chat("Hello", "Yes")}] * 2, {"data.template_arguments": {"motto": "One"}})
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run" / "model")
    assert tokenizer.apply_chat_template(chat("Hello"), tokenize=False).startswith("One<|im_start|>")


def test_the_tokenizers_own_template_comes_before_the_processors(tmp_path):
    write_tiny_tokenizer(tmp_path)
    (tmp_path / "chat_template.json").write_text('{"chat_template": "other"}')
    assert load_tokenizer(tmp_path).chat_template == CHATML
