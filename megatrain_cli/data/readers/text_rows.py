"""Documents from plain text. It is read in blocks, and one that is too long for memory waits in a file."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import Literal, Self, TextIO

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.data.cache.token_cache import TokenCache
from megatrain_cli.data.examples import Spool, take
from megatrain_cli.data.readers.text_decoding import MAX_ROW_CHARACTERS, BlankLines
from megatrain_cli.data.records import BadRowError, Place, Record, Row
from megatrain_cli.errors import InputError

LONGEST_IN_MEMORY = 2**20
_OPENING_CHARACTERS = 2**16
# Four bytes for every character, so that any stretch can be found.
_ENCODING = "utf-32-le"
Unit = Literal["file", "paragraph", "line"]

_BLOCK_CHARACTERS = 2**18
_BYTE_ORDER_MARKS = re.compile(r"^\ufeff+", re.MULTILINE)
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # a NUL, or what `as_text` makes of a bad byte
_FILLED_LINE = r"[^\S\n]*\S.*\n?"
# A block's first line stands alone, since it may be the end of a line that is not blank.
_LINE_OR_BLANK_LINES = r"(?<=\n)\s*\n|.+\n?|\n"
# Each finds the text of a document, as far as it lies in the block, or else what lies between documents.
_PARTS = {
    "line": re.compile(_LINE_OR_BLANK_LINES),
    "paragraph": re.compile(rf"(?:{_FILLED_LINE})+|{_LINE_OR_BLANK_LINES}"),
    "file": re.compile(rf"{_FILLED_LINE}(?s:.*)|{_LINE_OR_BLANK_LINES}"),
}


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


def read_plain_text(file: TextIO, name: str, unit: Unit, column: str = "text") -> Iterator[Record]:
    blanks = BlankLines(name)
    document: _Document | None = None
    number = 1
    for part in chain.from_iterable(map(_PARTS[unit].findall, _blocks(file))):
        if document and document.ends_a_line and (unit == "line" or (unit == "paragraph" and part.isspace())):
            yield document.finish(column)
            document = None
            blanks.saw_content()
        if document is None and part.isspace():
            blanks.passed_over(part.count("\n"), len(part), number)
        else:
            document = document or _Document(Place(name, number))
            document.add(part, number)
            if document.text.size > MAX_ROW_CHARACTERS:
                smaller = "" if unit == "line" else ", or choose smaller documents with data.text_rows"
                raise InputError(
                    f"{document.place}: this {unit} is over {MAX_ROW_CHARACTERS:,} characters, the limit for one "
                    f"document. Split it up{smaller}."
                )
        number += part.count("\n")
    if document:
        yield document.finish(column)


def _blocks(file: TextIO) -> Iterator[str]:
    """The text in blocks. Each ends with a whole line, unless that line is longer than a block."""
    before = "\n"
    while block := file.read(_BLOCK_CHARACTERS):
        block += file.readline(_BLOCK_CHARACTERS)
        if block.rpartition("\n")[2].replace("\ufeff", " ").isspace():  # only its end tells whether the line is blank
            block += file.readline(MAX_ROW_CHARACTERS)
        # Files that were joined with `cat` each bring their byte-order mark, at the start of a line.
        yield _BYTE_ORDER_MARKS.sub("", before + block)[1:] if "\ufeff" in block else block
        before = "\n" if block.endswith("\n") else " "


class _Document:
    """A document that is being read."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.text = TextBuilder()
        self.ends_a_line = False
        # Where the last line that is not blank ends. Whether a line break follows it is up to the editor.
        self._end: int | None = None
        self._fault: Record | None = None

    def add(self, part: str, number: int) -> None:
        """Adds a part that begins on line `number`."""
        if self._fault is None and (found := _NOT_TEXT.search(part)):
            problem = "holds a NUL character. Remove it, and" if found[0] == "\0" else "is not valid Unicode, so"
            place = Place(self.place.file, number + part.count("\n", 0, found.start()))
            self._fault = Record(place, BadRowError(f"this {problem} save the file as UTF-8."))
        filled = len(part.rstrip())
        if filled or self._end is None:
            line_end = part.find("\n", filled)
            self._end = self.text.size + line_end if line_end >= 0 else None
        self.text.add(part)
        self.ends_a_line = part.endswith("\n")

    def finish(self, column: str) -> Record:
        length = self.text.size if self._end is None else self._end
        text = self.text.finish(length)
        return self._fault or Record(self.place, {column: text}, length)
