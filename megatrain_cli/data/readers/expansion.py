"""Limits on what a file may expand to, so that a small one cannot keep a reader busy for minutes."""

import math

from megatrain_cli.data.records import Place, SourceError
from megatrain_cli.errors import InputError

# Text shrinks 3 to 20 times, and rows that share a long prompt a few hundred times.
MOST_EXPANSION = 1000
# Parquet and zip are compressed already, and are unpacked on a disk.
MOST_EXPANSION_ON_DISK = 100
_BYTES_ALWAYS_ALLOWED = 2**28
# Each row costs time, however short it is. Rows that differ take more than a byte each.
_MOST_ROWS_A_BYTE = 10
_ROWS_ALWAYS_ALLOWED = 3_000_000

# A spreadsheet may be saved with its million empty rows.
MOST_BLANK_LINES = 3_000_000
_BLANK_LINES_A_ROW = 100
_CHARACTERS_A_BLANK_LINE = 64


class Allowance:
    """The bytes that a file may unpack to, through all of its layers. A pipe has no size, and so no limit."""

    def __init__(self, name: str, file_bytes: int | None, times: int = MOST_EXPANSION) -> None:
        self.name = name
        self.file_bytes = file_bytes
        self.limit = math.inf if file_bytes is None else max(_BYTES_ALWAYS_ALLOWED, times * file_bytes)
        self._times = times
        self._spent = 0

    def check(self, byte_count: int) -> None:
        """Refuses a size past the limit, such as one that the file declares before it is unpacked."""
        if byte_count > self.limit:
            raise SourceError(
                f"{self.name} unpacks to more than {self._times:,} times its size, the limit. If it is "
                "meant to, unpack it, or save its rows as plain JSONL."
            )

    def check_rows(self, count: int) -> None:
        if self.file_bytes is not None and count > max(_ROWS_ALWAYS_ALLOWED, _MOST_ROWS_A_BYTE * self.file_bytes):
            raise SourceError(
                f"{self.name} unpacks to more than {_MOST_ROWS_A_BYTE} rows or lines for each of its bytes, "
                "the limit. If it is meant to, unpack it, or save its rows as plain JSONL."
            )

    def spend(self, byte_count: int) -> None:
        self._spent += byte_count
        self.check(self._spent)


class BlankLines:
    """Counts the lines that a reader passes over, since no limit on a row applies to those."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._left = MOST_BLANK_LINES

    def saw_content(self) -> None:
        self._left += _BLANK_LINES_A_ROW

    def passed_over(self, lines: int, characters: int, line_number: int) -> None:
        self._left -= lines + characters // _CHARACTERS_A_BLANK_LINE
        if self._left < 0:
            raise InputError(
                f"{Place(self._name, line_number)}: up to here the file is almost all blank, past the limit of "
                f"{MOST_BLANK_LINES:,} blank lines or as much white space. Remove those."
            )
