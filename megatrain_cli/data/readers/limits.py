"""The limits on a row, and on the blank lines between rows. Those on unpacking are in `compression`."""

from megatrain_cli.data.records import Place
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
