"""A tokenizer that comes with Python code of its own."""

import json
import sys

import pytest
from transformers import dynamic_module_utils

from megatrain_cli.data.tokenizer.load import load_tokenizer
from megatrain_cli.errors import InputError
from tests.support.data.chat_fixtures import write_jsonl, write_tiny_tokenizer
from tests.support.data.data_loading import listed, load

CODE = """
from transformers import PreTrainedTokenizerFast

class Shouting(PreTrainedTokenizerFast):
    def __call__(self, texts, **options):
        return super().__call__([text.upper() for text in texts], **options)
"""


def write_model(folder, tokenizer_class):
    write_tiny_tokenizer(folder)
    (folder / "config.json").write_text('{"model_type": "llama"}')
    (folder / "shouting.py").write_text(CODE)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config |= {"tokenizer_class": tokenizer_class, "auto_map": {"AutoTokenizer": [None, "shouting.Shouting"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return write_jsonl(folder / "rows.jsonl", [{"text": "Hello"}])


def test_its_code_runs_only_when_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    path = write_model(tmp_path, "Shouting")
    ((ids, _),) = listed(load(path, tmp_path, trust_remote_code=True).train)
    assert load_tokenizer(tmp_path, True).decode(ids) == "HELLO<|im_end|>"
    with pytest.raises(InputError, match=r"set model\.trust_remote_code=true"):
        load(path, tmp_path)


def test_one_that_transformers_has_too_needs_no_trust(tmp_path):
    ((ids, _),) = listed(load(write_model(tmp_path, "PreTrainedTokenizerFast"), tmp_path).train)
    assert load_tokenizer(tmp_path).decode(ids) == "Hello<|im_end|>"
