"""What every reader yields or raises: a row with its place, or a fault of the whole file."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

from megatrain_cli.data.row_errors import BadRowError, Row
from megatrain_cli.errors import InputError

# Far above real use, so that a wrong or runaway file is refused before it fills the memory.
MAX_ROW_CHARACTERS = 64_000_000
MAX_DEPTH = 100

TOO_LARGE = f"this row is over {MAX_ROW_CHARACTERS:,} characters, the limit. Split it up."
TOO_DEEP = f"this JSON is nested too deeply. The limit is {MAX_DEPTH} levels."


class Place(NamedTuple):
    """Where a row stands."""

    file: str
    number: int  # from 1
    unit: Literal["line", "row"] = "line"
    line: int | None = None  # of a row in a JSON array, where many may share one

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.number}" + (f" (line {self.line})" if self.line else "")


class Record(NamedTuple):
    """A row, or what is wrong with it."""

    place: Place
    row: Row | BadRowError
    size: int = 0  # roughly, in characters


class SourceError(InputError):
    """A fault of a file, a folder or a hub id. Whoever knows the key or flag that named it adds that by `labelled`."""


@contextmanager
def labelled(label: str) -> Iterator[None]:
    try:
        yield
    except SourceError as error:
        raise InputError(f"{label}: {error}") from error


@contextmanager
def explaining_read_errors(what: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SourceError(f"{what} cannot be read: {error.strerror or error}.") from error
    except UnicodeDecodeError as error:
        raise SourceError(f"{what} is not valid {error.encoding} ({error.reason}). Save it as UTF-8.") from error
