"""Documents from plain text. It is read in blocks, since a document may have millions of lines."""

import re
from collections.abc import Iterator
from typing import Literal, TextIO

from megatrain_cli.data.expansion import Blanks
from megatrain_cli.data.files import find_undecoded
from megatrain_cli.data.records import MAX_ROW_CHARACTERS, Place, Record
from megatrain_cli.data.rows import BadRowError
from megatrain_cli.errors import InputError

Unit = Literal["file", "paragraph", "line"]

_BLOCK_CHARACTERS = 2**18
_BYTE_ORDER_MARKS = re.compile(r"^\ufeff+", re.MULTILINE)
_BLANK_LINES = re.compile(r"\s*\n|\s*\Z")
# Each is the empty place after a document's last line.
_ENDS = {"line": re.compile(r"(?<=\n)"), "paragraph": re.compile(r"(?<=\n)(?=[^\S\n]*\n)")}


def read_plain_text(file: TextIO, name: str, unit: Unit, column: str = "text") -> Iterator[Record]:
    blanks = Blanks(name)
    parts: list[str] = []
    first = size = 0
    number = 1
    for block in _blocks(file):
        start = 0
        while start < len(block):
            blank = _BLANK_LINES.match(block, start)
            if parts and (unit == "line" or (unit == "paragraph" and blank)):
                yield _document(name, first, parts, column)
                blanks.saw_content()
            if blank and not parts:
                end = blank.end()
                blanks.passed_over(block.count("\n", start, end), end - start, number)
            else:
                if not parts:
                    first = number
                    size = 0
                found = None if unit == "file" else _ENDS[unit].search(block, start + 1)
                end = found.start() if found else len(block)
                parts.append(block[start:end])
                size += end - start
            if max(size, end - start) > MAX_ROW_CHARACTERS:
                raise InputError(
                    f"{Place(name, first if parts else number)}: this {unit} is over {MAX_ROW_CHARACTERS:,} "
                    "characters, the limit for one document. Split it up, or choose smaller documents with "
                    "data.text_rows."
                )
            number += block.count("\n", start, end)
            start = end
    if parts:
        yield _document(name, first, parts, column)


def _blocks(file: TextIO) -> Iterator[str]:
    """Of whole lines, unless a line is over the limit."""
    while block := file.read(_BLOCK_CHARACTERS):
        block += file.readline(MAX_ROW_CHARACTERS + 1)
        # Files that were joined with `cat` each bring their byte-order mark.
        yield _BYTE_ORDER_MARKS.sub("", block) if "\ufeff" in block else block


def _document(name: str, first: int, parts: list[str], column: str) -> Record:
    """Empties `parts`, so that the text is not held twice."""
    # Whether a file ends in a line break is up to the editor that saved it.
    while parts[-1].isspace():
        parts.pop()
    line_end = parts[-1].find("\n", len(parts[-1].rstrip()))
    if line_end >= 0:
        parts[-1] = parts[-1][:line_end]
    fault = _first_fault(name, first, parts)
    text = "".join(parts)
    parts.clear()
    return fault or Record(Place(name, first), {column: text}, len(text))


def _first_fault(name: str, number: int, parts: list[str]) -> Record | None:
    for part in parts:
        faults = []
        if (position := part.find("\0")) >= 0:
            faults.append((part.count("\n", 0, position), "this holds a NUL character. Remove it, and save as UTF-8."))
        if (undecoded := find_undecoded(part)) is not None:
            faults.append((part.count("\n", 0, undecoded), "this is not valid Unicode text. Save the file as UTF-8."))
        if faults:
            lines_before, problem = min(faults)
            return Record(Place(name, number + lines_before), BadRowError(problem))
        number += part.count("\n")
    return None
