"""Loads the model's tokenizer, such that it follows the model's tokenizer.json."""

import functools
import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import tokenizers
import xxhash

from megatrain_cli.data.examples import Examples
from megatrain_cli.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Importing transformers takes seconds, which rows of token ids need not wait for.
Tokenizer: TypeAlias = "PreTrainedTokenizerBase"

DEFINITION = "tokenizer.json"

_MODEL_SETTINGS = (
    *("unk_token", "fuse_unk", "byte_fallback", "ignore_merges"),
    *("continuing_subword_prefix", "end_of_word_suffix", "max_input_chars_per_word"),
)
_VOCABULARY_FILES = ("tokenizer.json", "tekken.json", "vocab.json", "vocab.txt", "*.model", "*.tiktoken")
_DECIDING_FILES = (
    *("config.json", "*token*", "*vocab*", "*merges*", "tekken.json", "*.model", "*.spm", "*bpe*", "*.py"),
    *("chat_template*", "additional_chat_templates/*", "processor_config.json"),
    "generation_config.json",  # its stop ids decide where an answer ends
)
_FIX = "Copy the model's tokenizer files there, or give rows of `input_ids`, which need none."

# Without `verbose`, transformers warns of each text that is longer than the model's context, before it is cut.
WHOLE_TEXT: dict[str, Any] = {"truncation": False, "return_attention_mask": False, "verbose": False}


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _VOCABULARY_FILES)


def tokenizer_digest(folder: Path) -> str:
    """A hash of the files that a tokenizer, its templates and its stop ids are made from."""
    digest = xxhash.xxh3_128()
    for path in sorted({path for pattern in _DECIDING_FILES for path in folder.glob(pattern)}):
        with suppress(OSError), path.open("rb") as file:  # loading says what is wrong, if the file matters
            digest.update(ascii((path.name, path.stat().st_size)).encode())
            while content := file.read(2**23):
                digest.update(content)
    return digest.hexdigest()


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> Tokenizer:
    """The model's tokenizer. It is shared among the callers, so none may change it."""
    # From config.json alone, transformers builds a tokenizer with no words, which turns any text into nothing.
    if not has_tokenizer(folder) and not _needs_remote_code(folder):
        raise InputError(f"The model's folder {folder} holds no tokenizer, and the data is text. {_FIX}")
    return _load(folder, trust_remote_code, tokenizer_digest(folder))[0]


def needs_generic_class(folder: Path, trust_remote_code: bool) -> bool:
    """Whether the class that transformers picks for this folder would depart from its tokenizer.json."""
    return _load(folder, trust_remote_code, tokenizer_digest(folder))[1]


@functools.lru_cache(maxsize=1)
def _load(folder: Path, trust_remote_code: bool, _digest: str) -> tuple[Tokenizer, bool]:
    """A tokenizer, and whether it stands in for a class that would depart from its tokenizer.json."""
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    if not trust_remote_code and _needs_remote_code(folder):
        raise InputError(
            f"The tokenizer in {folder} is Python code that comes with the model. Read that code, and if "
            "you trust it, set model.trust_remote_code=true."
        )
    try:
        # Where mistral-common is installed, transformers would hand it a tekken.json, and it has no Jinja template.
        tokenizer: Any = AutoTokenizer.from_pretrained(
            folder, local_files_only=True, trust_remote_code=trust_remote_code, mistral_format=False
        )
        declared = _declared_class(folder) if type(tokenizer) is PreTrainedTokenizerFast else None
        if not tokenizer.eos_token and declared is not None and issubclass(declared, PreTrainedTokenizerFast):
            # transformers has passed over the class that the files name, and with it that class's default EOS.
            tokenizer = declared.from_pretrained(folder, local_files_only=True)
        replaces_a_class = departs_from_its_file(tokenizer, folder)
        if replaces_a_class:
            # A class brings defaults for the EOS and the like, which the files then need not name.
            defined = read_definition(folder)
            named: dict[str, Any] = {name: str(token) for name, token in tokenizer.special_tokens_map.items()}
            named = {name: token for name, token in named.items() if defined.token_to_id(token) is not None}
            tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, local_files_only=True, **named)
    except Exception as error:  # tokenizers raises the base class
        reason = " ".join(str(error).split())
        raise InputError(f"The tokenizer in {folder} cannot be loaded ({reason}). {_FIX}") from error
    if not tokenizer.decode(tokenizer.encode("a", add_special_tokens=False), skip_special_tokens=True).strip():
        raise InputError(f"The tokenizer in {folder} has no vocabulary. {_FIX}")
    if not tokenizer.chat_template:
        tokenizer.chat_template = processor_template(folder)
    return tokenizer, replaces_a_class


def processor_template(folder: Path) -> str | None:
    """The chat template of a model that also reads images or sound, which transformers gives only to its processor."""
    for path in (folder / "processor_config.json", folder / "chat_template.json"):
        if not path.is_file():
            continue
        try:
            template = json.loads(path.read_bytes()).get("chat_template")
        except (OSError, ValueError, AttributeError) as error:
            raise InputError(f"{path} cannot be read as a JSON object. Copy it again.") from error
        if isinstance(template, dict):
            template = template.get("default")
        if isinstance(template, str) and template:
            return template
    return None


def _needs_remote_code(folder: Path) -> bool:
    """Whether the tokenizer is code that comes with the model. Denied that, transformers silently uses another."""
    settings = read_settings(folder / "tokenizer_config.json")
    classes = settings.get("auto_map")
    has_code = classes.get("AutoTokenizer") if isinstance(classes, dict) else classes
    # Bloom's class is gone, and its files still load.
    is_bloom = settings.get("tokenizer_class") in ("BloomTokenizer", "BloomTokenizerFast")
    return bool(has_code) and not is_bloom and _declared_class(folder) is None


def _declared_class(folder: Path) -> Any:
    """The class of transformers that tokenizer_config.json names, or None."""
    import transformers

    name = read_settings(folder / "tokenizer_config.json").get("tokenizer_class")
    return getattr(transformers, str(name).removesuffix("Fast"), None)


def read_settings(path: Path) -> dict[str, Any]:
    """One of a model's JSON files. Empty if it is missing or damaged, which whatever loads the model reports."""
    with suppress(OSError, ValueError):
        if isinstance(settings := json.loads(path.read_bytes()), dict):
            return settings
    return {}


def end_at_eos(text: str, tokenizer: Tokenizer) -> str:
    """The text, less the white space after a final EOS. Templates write a line break there, which would hide it."""
    trimmed = text.rstrip()
    return trimmed if trimmed.endswith(str(tokenizer.eos_token)) else text


def read_definition(folder: Path) -> Any:
    """The tokenizer just as its tokenizer.json defines it."""
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / DEFINITION))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def is_remote_code(tokenizer: Tokenizer) -> bool:
    return not type(tokenizer).__module__.startswith("transformers.")


def departs_from_its_file(tokenizer: Tokenizer, folder: Path) -> bool:
    """Whether the tokenizer splits text by other rules than those of its tokenizer.json.

    Most of transformers' classes take only the vocabulary from that file, and bring their own rules. Given a byte-level
    vocabulary, Llama's class then drops every space. Trusted code that comes with the model has the last word.
    """
    from transformers import PreTrainedTokenizerFast

    if not (folder / DEFINITION).is_file() or is_remote_code(tokenizer) or type(tokenizer) is PreTrainedTokenizerFast:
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


def special_tokens_used(examples: Examples, model_folder: Path, trust_remote_code: bool) -> dict[int, str]:
    """The added tokens that the data uses, by id. They need not be special: `<think>` often is not."""
    try:
        added = load_tokenizer(model_folder, trust_remote_code).added_tokens_decoder
    except InputError:  # then the rows were token ids, which need no tokenizer
        return {}
    used = np.intersect1d(list(added), examples.summary.distinct_ids).astype(int).tolist()
    return {token_id: added[token_id].content for token_id in used}
