"""A model that is converted from its hub id tokenises as its tokenizer.json says."""

from dataclasses import replace

from transformers import AutoTokenizer

from megatrain_cli.commands import convert as conversion
from megatrain_cli.models.source.location import locate
from tests.support.converting import convert
from tests.support.data.small_tokenizers import write_tokenizer
from tests.support.tiny import save_model


def test_a_conversion_from_a_hub_id_keeps_the_spaces(tmp_path, monkeypatch):
    model = save_model(tmp_path / "model", vocab_size=320, num_hidden_layers=1)
    defined = write_tokenizer(model, "llama3", "LlamaTokenizerFast")
    monkeypatch.setattr(conversion, "locate", lambda name, **_: replace(locate(str(model)), hub_id=name))
    result = AutoTokenizer.from_pretrained(convert("some/model", tmp_path / "result", "hf"))
    assert result.encode("the tide is High") == defined.encode("the tide is High").ids
