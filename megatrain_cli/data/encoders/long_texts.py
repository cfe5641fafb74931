"""Texts of any length become tokens. The tokenizer takes some 200 bytes a character, so it gets a window at a time.

Neighbouring windows overlap, and are joined at a seam: a stretch, far from either's edge, where both give the same
tokens. So the result is what the tokenizer gives for the whole text. Where there is no seam, the window widens.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from tokenizers.models import Unigram

from megatrain_cli.data.readers.text_rows import Characters
from megatrain_cli.data.tokenizer.load import WHOLE_TEXT, Tokenizer

WINDOW_CHARACTERS = 2**16
# A seam is this long, and this far from the end of one window and from the start of the next.
_SEAM_CHARACTERS = 512
# In a long run of one character, tokens line up only from some starts. No token is expected to be longer than this.
_STARTS_TRIED = 256
# Unigram breaks ties by the rounding of a sum over the whole word, so its words stay whole up to this length.
_LONGEST_UNIGRAM_WORD = 2**19

Ids = NDArray[np.int32]


class Tokens(NamedTuple):
    """A text's token ids, and where each stands in it."""

    ids: Ids
    offsets: NDArray[np.int32]  # [tokens, 2]: the span of characters that each stands for

    def between(self, start: int, end: int) -> "Tokens":
        """The tokens that begin in this span of characters."""
        first, last = np.searchsorted(self.offsets[:, 0], [start, end])
        return Tokens(self.ids[first:last], self.offsets[first:last])


def joined(pieces: list[Tokens]) -> Tokens:
    if len(pieces) == 1:
        return pieces[0]
    return Tokens(np.concatenate([piece.ids for piece in pieces]), np.concatenate([piece.offsets for piece in pieces]))


def token_ids(tokenizer: Tokenizer, texts: list[str], *, add_special_tokens: bool = False) -> list[Ids]:
    # A tokenizer that is written in Python gives no offsets to find a seam by.
    is_long = [tokenizer.is_fast and len(text) > WINDOW_CHARACTERS for text in texts]
    short = [text for text, long in zip(texts, is_long, strict=True) if not long]
    rows = iter(tokenizer(short, add_special_tokens=add_special_tokens, **WHOLE_TEXT)["input_ids"] if short else [])
    return [
        np.concatenate(list(id_blocks(tokenizer, text, add_special_tokens=add_special_tokens)))
        if long
        else np.array(next(rows), dtype=np.int32)
        for text, long in zip(texts, is_long, strict=True)
    ]


def tokens_with_offsets(tokenizer: Tokenizer, texts: list[str]) -> list[Tokens]:
    """The tokens of each text, with no special tokens added. The tokenizer must be a fast one."""
    short = iter(_encode(tokenizer, [text for text in texts if len(text) <= WINDOW_CHARACTERS]))
    return [next(short) if len(text) <= WINDOW_CHARACTERS else joined([*_pieces(tokenizer, text)]) for text in texts]


def id_blocks(tokenizer: Tokenizer, text: str | Characters, *, add_special_tokens: bool) -> Iterator[Ids]:
    """The ids of a long text, a window's worth at a time."""
    if not tokenizer.is_fast:
        yield from token_ids(tokenizer, [text[:]], add_special_tokens=add_special_tokens)
        return
    before, after = added_ids(tokenizer) if add_special_tokens else (np.empty(0, np.int32), np.empty(0, np.int32))
    yield before
    for piece in _pieces(tokenizer, text):
        yield piece.ids
    yield after


def added_ids(tokenizer: Tokenizer) -> tuple[Ids, Ids]:
    """The special tokens, such as a BOS, that the tokenizer adds before a text and after it."""
    whole = tokenizer.encode("a")
    bare = tokenizer.encode("a", add_special_tokens=False)
    start = whole.index(bare[0])
    return np.array(whole[:start], dtype=np.int32), np.array(whole[start + len(bare) :], dtype=np.int32)


def _pieces(tokenizer: Tokenizer, text: str | Characters) -> Iterator[Tokens]:
    done = 0
    start = 0
    end = WINDOW_CHARACTERS
    window = _window(tokenizer, text, start, end)
    while end < len(text):
        seam = end - 2 * _SEAM_CHARACTERS
        stays_whole = end - start < _LONGEST_UNIGRAM_WORD and _is_inside_a_unigram_word(tokenizer, text, seam)
        following = None if stays_whole else _next_window(tokenizer, text, window, seam)
        if following is None:
            end += end - start
            window = _window(tokenizer, text, start, end)
        else:
            yield window.between(done, seam)
            done = seam
            start, window = following
            end = start + WINDOW_CHARACTERS
    yield window.between(done, len(text) + 1)


def _next_window(tokenizer: Tokenizer, text: str | Characters, window: Tokens, seam: int) -> tuple[int, Tokens] | None:
    """The start and the tokens of a window that agrees with this one in the seam that begins at `seam`."""
    expected = window.between(seam, seam + _SEAM_CHARACTERS)
    if not len(expected.ids):
        return None

    def agrees(other: Tokens) -> bool:
        return all(map(np.array_equal, other.between(seam, seam + _SEAM_CHARACTERS), expected))

    latest = seam - _SEAM_CHARACTERS
    for start in range(latest, latest - _STARTS_TRIED, -1):
        # The trial ends a character sooner, which exposes tokens that are counted off from the end of the text.
        if agrees(_window(tokenizer, text, start, seam + 2 * _SEAM_CHARACTERS - 1)):
            following = _window(tokenizer, text, start, start + WINDOW_CHARACTERS)
            return (start, following) if agrees(following) else None
    return None


def _is_inside_a_unigram_word(tokenizer: Tokenizer, text: str | Characters, seam: int) -> bool:
    if not isinstance(tokenizer.backend_tokenizer.model, Unigram):
        return False
    words = tokenizer(text[seam : seam + _SEAM_CHARACTERS], add_special_tokens=False, **WHOLE_TEXT).word_ids()
    return len(set(words)) < 3  # the first and the last may be parts of words


def _window(tokenizer: Tokenizer, text: str | Characters, start: int, end: int) -> Tokens:
    """The tokens of one span, with offsets in the whole text."""
    (tokens,) = _encode(tokenizer, [text[start:end]])
    return Tokens(tokens.ids, tokens.offsets + start)


def _encode(tokenizer: Tokenizer, texts: list[str]) -> list[Tokens]:
    if not texts:
        return []
    batch = tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, **WHOLE_TEXT)
    return [
        Tokens(np.array(ids, dtype=np.int32), np.array(offsets, dtype=np.int32).reshape(-1, 2))
        for ids, offsets in zip(batch["input_ids"], batch["offset_mapping"], strict=True)
    ]
