"""Documents from plain text. It is read in blocks, since a document may have millions of lines."""

import re
from collections.abc import Iterator
from typing import Literal, TextIO

from megatrain_cli.data.readers.expansion import Blanks
from megatrain_cli.data.readers.spooled_text import TextBuilder
from megatrain_cli.data.readers.text_decoding import find_undecoded
from megatrain_cli.data.records import MAX_ROW_CHARACTERS, Place, Record
from megatrain_cli.data.row_errors import BadRowError
from megatrain_cli.errors import InputError

Unit = Literal["file", "paragraph", "line"]

_BLOCK_CHARACTERS = 2**18
_BYTE_ORDER_MARKS = re.compile(r"^\ufeff+", re.MULTILINE)
_BLANK_LINES = re.compile(r"\s*\n|\s*\Z")
# Each is the empty place after a document's last line.
_ENDS = {"line": re.compile(r"(?<=\n)"), "paragraph": re.compile(r"(?<=\n)(?=[^\S\n]*\n)")}


def read_plain_text(file: TextIO, name: str, unit: Unit, column: str = "text") -> Iterator[Record]:
    blanks = Blanks(name)
    document: _Document | None = None
    number = 1
    for block in _blocks(file):
        start = 0
        while start < len(block):
            is_line_start = document is None or document.ends_a_line
            blank = _BLANK_LINES.match(block, start) if is_line_start else None
            if document and is_line_start and (unit == "line" or (unit == "paragraph" and blank)):
                yield document.finish(column)
                document = None
                blanks.saw_content()
            if blank and not document:
                end = blank.end()
                blanks.passed_over(block.count("\n", start, end), end - start, number)
            else:
                document = document or _Document(Place(name, number))
                found = None if unit == "file" else _ENDS[unit].search(block, start + 1)
                end = found.start() if found else len(block)
                document.add(block[start:end], number)
                if document.text.size > MAX_ROW_CHARACTERS:
                    raise InputError(
                        f"{document.place}: this {unit} is over {MAX_ROW_CHARACTERS:,} characters, the limit for one "
                        "document. Split it up, or choose smaller documents with data.text_rows."
                    )
            number += block.count("\n", start, end)
            start = end
    if document:
        yield document.finish(column)


def _blocks(file: TextIO) -> Iterator[str]:
    """Each ends with a whole line, unless that line is longer than a block."""
    before = "\n"
    while block := file.read(_BLOCK_CHARACTERS):
        block += file.readline(_BLOCK_CHARACTERS)
        if block.rpartition("\n")[2].replace("\ufeff", " ").isspace():  # only its end tells whether the line is blank
            block += file.readline(MAX_ROW_CHARACTERS)
        # Files that were joined with `cat` each bring their byte-order mark, at the start of a line.
        yield _BYTE_ORDER_MARKS.sub("", before + block)[1:] if "\ufeff" in block else block
        before = "\n" if block.endswith("\n") else " "


class _Document:
    def __init__(self, place: Place) -> None:
        self.place = place
        self.text = TextBuilder()
        self.ends_a_line = False
        # Where the last line that is not blank ends. Whether a line break follows it is up to the editor.
        self._end: int | None = None
        self._fault: Record | None = None

    def add(self, part: str, number: int) -> None:
        """`number` is that of the line on which the part begins."""
        self._fault = self._fault or _first_fault(self.place.file, number, part)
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


def _first_fault(name: str, number: int, part: str) -> Record | None:
    faults = []
    if (position := part.find("\0")) >= 0:
        faults.append((part.count("\n", 0, position), "this holds a NUL character. Remove it, and save as UTF-8."))
    if (undecoded := find_undecoded(part)) is not None:
        faults.append((part.count("\n", 0, undecoded), "this is not valid Unicode text. Save the file as UTF-8."))
    if not faults:
        return None
    lines_before, problem = min(faults)
    return Record(Place(name, number + lines_before), BadRowError(problem))
