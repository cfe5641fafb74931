"""Bytes as text, and text as lines of a bounded length."""

import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from megatrain_cli.data.readers.limits import MAX_ROW_CHARACTERS, TOO_LARGE, BlankLines
from megatrain_cli.data.records import Place, explaining_read_errors, labelled
from megatrain_cli.errors import InputError

# A table's empty row still has its separators.
_CONTENT = re.compile(r'[^\s\ufeff,;|"]')
_LONGEST_LINE_SKIPPED = 4 * MAX_ROW_CHARACTERS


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
