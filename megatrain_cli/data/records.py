"""What every reader yields: a row, or what is wrong with it, and where it stands."""

from typing import Literal, NamedTuple

from megatrain_cli.data.row_errors import BadRowError, Row

# Far above real use, so that a wrong or runaway file is refused before it fills the memory.
MAX_ROW_CHARACTERS = 64_000_000
MAX_DEPTH = 100

TOO_LARGE = f"this row is over {MAX_ROW_CHARACTERS:,} characters, the limit. Split it up."
TOO_DEEP = f"this JSON is nested too deeply. The limit is {MAX_DEPTH} levels."


class Place(NamedTuple):
    file: str
    number: int  # from 1
    unit: Literal["line", "row"] = "line"
    line: int | None = None  # of a row in a JSON array, where many may share one

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.number}" + (f" (line {self.line})" if self.line else "")


class Record(NamedTuple):
    place: Place
    row: Row | BadRowError
    size: int = 0  # roughly, in characters
