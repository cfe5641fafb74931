"""Bytes as text, and text as lines, within the limits on a row."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from megatrain_cli.data.records import Place, explaining_read_errors, labelled
from megatrain_cli.errors import InputError

# Far above real use, so that a wrong or runaway file is refused before it fills the memory.
MAX_ROW_CHARACTERS = 64_000_000
MAX_DEPTH = 100

TOO_LARGE = f"this row is over {MAX_ROW_CHARACTERS:,} characters, the limit. Split it up."
TOO_DEEP = f"this JSON is nested too deeply. The limit is {MAX_DEPTH} levels."

# A spreadsheet may be saved with its million empty rows.
_MOST_BLANK_LINES = 3_000_000
_BLANK_LINES_A_ROW = 100
_CHARACTERS_A_BLANK_LINE = 64
# A table's empty row still has its separators.
_CONTENT = re.compile(r'[^\s\ufeff,;|"]')
_LONGEST_LINE_SKIPPED = 4 * MAX_ROW_CHARACTERS


class BlankLines:
    """Counts the lines that a reader passes over, since no limit on a row applies to those."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._left = _MOST_BLANK_LINES

    def saw_content(self) -> None:
        self._left += _BLANK_LINES_A_ROW

    def passed_over(self, lines: int, characters: int, line_number: int) -> None:
        self._left -= lines + characters // _CHARACTERS_A_BLANK_LINE
        if self._left < 0:
            raise InputError(
                f"{Place(self._name, line_number)}: up to here the file is almost all blank, past the limit of "
                f"{_MOST_BLANK_LINES:,} blank lines or as much white space. Remove those."
            )


def read_text(path: Path, label: str) -> str:
    with labelled(label), explaining_read_errors(path), path.open("rb") as stream, as_text(stream) as file:
        return file.read()


def as_text(stream: io.BufferedReader) -> TextIO:
    """Decodes UTF-8, UTF-16 or UTF-32. Bad bytes become lone surrogates, so that their line can be named."""
    encoding = json.detect_encoding(stream.peek(4))
    return io.TextIOWrapper(stream, encoding, "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass")


def find_undecoded(text: str) -> int | None:
    """Where the first byte is that `as_text` could not decode."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


def bounded_lines(file: TextIO, name: str) -> Iterator[str]:
    """The lines of a file. One that is over MAX_ROW_CHARACTERS is cut just past that, and its rest is skipped."""
    blanks = BlankLines(name)
    number = 0
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if _CONTENT.search(line):
            blanks.saw_content()
        else:
            blanks.passed_over(1, len(line), number)
        yield line
        length = len(line)
        while line and not line.endswith("\n"):
            line = file.readline(2**20)
            length += len(line)
            if length > _LONGEST_LINE_SKIPPED:
                raise InputError(f"{Place(name, number)}: {TOO_LARGE} It is too long even to skip.")
