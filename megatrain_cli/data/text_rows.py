"""Documents from plain text."""

from collections.abc import Iterator
from typing import Literal, TextIO

from megatrain_cli.data.files import bounded_lines, find_undecoded
from megatrain_cli.data.records import MAX_ROW_CHARACTERS, Place, Record
from megatrain_cli.data.rows import BadRowError
from megatrain_cli.errors import InputError


def read_plain_text(
    file: TextIO, name: str, unit: Literal["file", "paragraph", "line"], column: str = "text"
) -> Iterator[Record]:
    lines: list[str] = []
    first = size = 0
    for number, line in enumerate(bounded_lines(file), start=1):
        # Files that were joined with `cat` each bring their byte-order mark.
        line = line.lstrip("\ufeff")
        is_blank = not line.strip()
        if lines and (unit == "line" or (unit == "paragraph" and is_blank)):
            yield _document(name, first, lines, column)
            lines, size = [], 0
        if lines or not is_blank:
            first = first if lines else number
            lines.append(line)
            size += len(line)
        if size > MAX_ROW_CHARACTERS:
            raise InputError(
                f"{Place(name, first)}: this {unit} is over {MAX_ROW_CHARACTERS:,} characters, the limit for one "
                "document. Split it up, or choose smaller documents with data.text_rows."
            )
    if lines:
        yield _document(name, first, lines, column)


def _document(name: str, first: int, lines: list[str], column: str) -> Record:
    for number, line in enumerate(lines, start=first):
        if "\0" in line:
            return Record(Place(name, number), BadRowError("this holds a NUL character. Remove it, and save as UTF-8."))
        if find_undecoded(line) is not None:
            return Record(Place(name, number), BadRowError("this is not valid Unicode text. Save the file as UTF-8."))
    # Whether a file ends in a line break is up to the editor that saved it.
    while not lines[-1].strip():
        lines.pop()
    text = "".join(lines).removesuffix("\n")
    return Record(Place(name, first), {column: text}, len(text))
