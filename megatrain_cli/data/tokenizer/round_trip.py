"""The check, before each run, that a sample of the user's text comes back from its tokens."""

import os
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path

from megatrain_cli.data.encoders.long_texts import token_ids
from megatrain_cli.data.formats.checks import values_in
from megatrain_cli.data.readers.text_decoding import find_undecoded
from megatrain_cli.data.records import BadRowError, shorten
from megatrain_cli.data.sources.resolve import Source
from megatrain_cli.data.tokenizer.load import DEFINITION, is_remote_code, load_tokenizer, read_definition
from megatrain_cli.errors import InputError, MegatrainError

_ROWS_A_SOURCE = 32
_TEXTS_A_ROW = 16
_CHARACTERS_A_TEXT = 1000
_CHARACTERS_A_SOURCE = 2**20
# A special token may well be meant to swallow the space beside it.
_SPACE_BETWEEN_WORDS = re.compile(r"\w \w")


def check_sample(sources: list[Source], model_folder: Path, trust_remote_code: bool) -> None:
    """Checks the first rows of each source. They are read anew, so tokens from the cache are covered too."""
    check_texts([text for source in sources for text in _sample(source)], model_folder, trust_remote_code)


def check_texts(texts: list[str], model_folder: Path, trust_remote_code: bool) -> None:
    """Refuses a tokenizer that drops the spaces of these texts, or reads them otherwise than its tokenizer.json."""
    texts = [text[:_CHARACTERS_A_TEXT] for text in texts]
    texts = [text for text in texts if find_undecoded(text) is None]
    if not texts:
        return
    try:
        tokenizer = load_tokenizer(model_folder, trust_remote_code)
    except InputError:  # the first row that needs a tokenizer reports this
        return
    returned = [
        str(tokenizer.decode(ids.tolist(), clean_up_tokenization_spaces=False)) for ids in token_ids(tokenizer, texts)
    ]
    spaced = [(text, back) for text, back in zip(texts, returned, strict=True) if _SPACE_BETWEEN_WORDS.search(text)]
    if spaced and not any(" " in back.strip() for _, back in spaced):
        text, back = spaced[0]
        raise InputError(
            f"The tokenizer in {model_folder} drops every space: {shorten(text)!r} comes back as "
            f"{shorten(back)!r}. Copy the original model's {DEFINITION} and tokenizer_config.json there."
        )
    if is_remote_code(tokenizer) or not (model_folder / DEFINITION).is_file():
        return
    defined = read_definition(model_folder)
    # tokenizer_config.json may add tokens.
    known = defined.get_added_tokens_decoder()
    defined.add_tokens([token for token_id, token in tokenizer.added_tokens_decoder.items() if token_id not in known])
    for text, back in zip(texts, returned, strict=True):
        expected = defined.decode(defined.encode(text, add_special_tokens=False).ids, skip_special_tokens=False)
        if back != expected:
            start = max(0, len(os.path.commonprefix([back, expected])) - 20)  # noqa: RUF071  # these are no paths
            raise InputError(
                f"The tokenizer in {model_folder} gives {shorten(back[start:])!r} for text of the data "
                f"that its {DEFINITION} gives as {shorten(expected[start:])!r}. Its other files, such as "
                f"tokenizer_config.json, must agree with {DEFINITION}. Copy them from the original model."
            )


def _sample(source: Source) -> list[str]:
    if not all(path.is_file() for path in source.files):  # a pipe can be read only once
        return []
    texts: list[str] = []
    characters = 0
    with suppress(MegatrainError):  # tokenizing reports the data's faults, in their order
        for record in islice(source.records(lambda _: None, is_sample=True), _ROWS_A_SOURCE):
            if not isinstance(record.row, BadRowError) and "input_ids" not in record.row:
                found = (value[:_CHARACTERS_A_TEXT] for value in values_in(record.row) if isinstance(value, str))
                texts += islice(found, _TEXTS_A_ROW)
            characters += record.size
            if characters > _CHARACTERS_A_SOURCE:
                break
    return texts
