"""A model's tokenizer.json, and whether a loaded tokenizer follows it.

Most of transformers' classes take only the vocabulary from that file, and bring their own rules for splitting text.
Given a byte-level vocabulary, Llama's class then drops every space.
"""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

DEFINITION = "tokenizer.json"

_MODEL_SETTINGS = (
    *("unk_token", "fuse_unk", "byte_fallback", "ignore_merges"),
    *("continuing_subword_prefix", "end_of_word_suffix", "max_input_chars_per_word"),
)


def read_definition(folder: Path) -> Any:
    tokenizer = Tokenizer.from_file(str(folder / DEFINITION))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def is_own_code(tokenizer: "PreTrainedTokenizerBase") -> bool:
    return not type(tokenizer).__module__.startswith("transformers.")


def departs_from_its_file(tokenizer: "PreTrainedTokenizerBase", folder: Path) -> bool:
    """Code that comes with the model, and is trusted, has the last word."""
    from transformers import PreTrainedTokenizerFast

    if not (folder / DEFINITION).is_file() or is_own_code(tokenizer) or type(tokenizer) is PreTrainedTokenizerFast:
        return False
    if not isinstance(tokenizer, PreTrainedTokenizerFast):
        return True
    return _rules(tokenizer.backend_tokenizer) != _rules(read_definition(folder))


def _rules(tokenizer: Any) -> list[Any]:
    """All that decides how text becomes tokens and comes back, but for the vocabulary."""
    decoder = _settings(tokenizer.decoder)
    return [
        type(tokenizer.model),
        [getattr(tokenizer.model, name, None) or None for name in _MODEL_SETTINGS],
        _settings(tokenizer.normalizer),
        _settings(tokenizer.pre_tokenizer),
        "ByteLevel" if decoder and decoder["type"] == "ByteLevel" else decoder,  # which ignores its settings
    ]


def _settings(step: Any) -> Any:
    def without_offsets(settings: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in settings.items() if name != "trim_offsets"}

    return None if step is None else json.loads(step.__getstate__(), object_hook=without_offsets)
