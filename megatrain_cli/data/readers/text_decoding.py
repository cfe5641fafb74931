"""Text, in whichever encoding it was saved."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from megatrain_cli.data.readers.expansion import Blanks
from megatrain_cli.data.records import MAX_ROW_CHARACTERS, TOO_LARGE, Place
from megatrain_cli.errors import InputError

# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_BYTE_ORDER_MARKS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}
# A table's empty row still has its separators.
_CONTENT = re.compile(r'[^\s\ufeff,;|"]')
_LONGEST_LINE_SKIPPED = 4 * MAX_ROW_CHARACTERS


@contextmanager
def open_text(path: Path, setting: str) -> Iterator[TextIO]:
    with explaining_read_errors(f"{setting}: {path}"), path.open("rb") as raw, as_text(raw) as file:
        yield file


@contextmanager
def as_text(stream: io.BufferedReader) -> Iterator[TextIO]:
    """Lines end at LF, CRLF or CR alone. Undecodable bytes become lone surrogates, so that their line can be named."""
    encoding = detect_encoding(stream.peek(4))
    file = io.TextIOWrapper(stream, encoding, "surrogateescape" if encoding == "utf-8-sig" else "surrogatepass")
    try:
        yield file
    finally:
        file.detach()  # the stream is its opener's to close


@contextmanager
def explaining_read_errors(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{what} cannot be read: {error.strerror or error}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{what} is not valid {error.encoding} ({error.reason}). Save it as UTF-8.") from error


def detect_encoding(head: bytes) -> str:
    for marks, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(marks):
            return encoding
    # JSON, Jinja and a table's header open with an ASCII character, which UTF-16 pairs with a zero byte.
    if len(head) > 1 and head[:2].count(0) == 1:
        return "utf-16-be" if head[0] == 0 else "utf-16-le"
    return "utf-8-sig"


def bounded_lines(file: TextIO, name: str) -> Iterator[str]:
    """A line that is over MAX_ROW_CHARACTERS is cut just past that, and the rest is read only if more is asked for."""
    blanks = Blanks(name)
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


def find_undecoded(text: str) -> int | None:
    """Where the first byte is that `as_text` could not decode."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None
