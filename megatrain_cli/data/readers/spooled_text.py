"""A text that is too long to hold in memory, and lies in a nameless file."""

from typing import Self

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.data.cache.token_cache import TokenCache
from megatrain_cli.data.mapped import Spool, take
from megatrain_cli.data.records import Row

LONGEST_IN_MEMORY = 2**20
_OPENING_CHARACTERS = 2**16
# Four bytes for every character, so that any stretch can be found.
_ENCODING = "utf-32-le"


def quiet_spool() -> Spool:
    """A spool in the token cache. Where that cannot be written, saving the tokens says so."""
    return TokenCache(lambda _: None).spool()


class SpooledText(str):
    """A long text. As a `str` it is the opening, which is enough to judge a row by. `whole` gives any stretch."""

    whole: "Characters"

    def __new__(cls, characters: NDArray[np.uint32]) -> Self:
        whole = Characters(characters)
        text = super().__new__(cls, whole[:_OPENING_CHARACTERS])
        text.whole = whole
        return text


class Characters:
    """Slices as a `str` does, and reads only what is asked for."""

    def __init__(self, array: NDArray[np.uint32]) -> None:
        self.array = array

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, span: slice) -> str:
        start, stop, _ = span.indices(len(self))
        return take(self.array, start, stop).tobytes().decode(_ENCODING, "surrogatepass")


class TextBuilder:
    """Joins parts, in memory while they are short."""

    def __init__(self) -> None:
        self.size = 0
        self._parts: list[str] = []
        self._spool: Spool | None = None

    def add(self, part: str) -> None:
        self._parts.append(part)
        self.size += len(part)
        if self.size > LONGEST_IN_MEMORY:
            self._spool = self._spool or quiet_spool()
            self._spool.add("".join(self._parts).encode(_ENCODING, "surrogatepass"))
            self._parts.clear()

    def finish(self, length: int) -> str:
        """The first `length` characters."""
        if self._spool is None:
            return "".join(self._parts)[:length]
        return SpooledText(self._spool.finish(np.uint32)[:length])


def has_spooled_text(row: Row) -> bool:
    return any(isinstance(value, SpooledText) for value in row.values())


def in_memory(row: Row) -> Row:
    """The row with its spooled text read whole."""
    return {key: value.whole[:] if isinstance(value, SpooledText) else value for key, value in row.items()}
