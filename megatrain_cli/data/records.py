"""What every reader yields or raises: a row with its place, or what is wrong with the row or its file."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from megatrain_cli.errors import InputError
from megatrain_cli.events import Event, Notice, Report
from megatrain_cli.recipe.sources import Suspicion

Row = dict[str, Any]

_SHOWN_CHARACTERS = 60


class BadRowError(Exception):
    """One row cannot be used. Whoever catches this knows the file and the line.

    `field` is where in the row the fault lies, such as `messages[2].role`. `recipe_advice` is a last sentence that
    names a recipe's key, and so is left out for `megatrain generate`.
    """

    def __init__(self, problem: str, field: str | None = None, recipe_advice: str = "") -> None:
        self.problem = f"{problem} {recipe_advice}" if recipe_advice else problem
        self.problem_without_advice = problem
        self.field = field
        super().__init__(self.problem if field is None else f"{field}: {self.problem}")


class RefusedRowError(BadRowError):
    """A row that stops the run until the recipe says what to do with it. data.bad_rows=skip does not say that."""


def shorten(text: str) -> str:
    shown = text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "..."
    # A lone surrogate could not be printed.
    return shown.encode(errors="backslashreplace").decode()


def describe(value: object) -> str:
    """A short account of a value, for a message."""
    if isinstance(value, dict):
        return "an object"
    if isinstance(value, list):
        return "a list" if value else "an empty list"
    if value is not None and not isinstance(value, str | int | float):  # Parquet has more types than JSON
        return f"a value of type {type(value).__name__}"
    return shorten(json.dumps(value, ensure_ascii=False))


def is_filled(value: object) -> bool:
    if isinstance(value, str):
        return bool(value.strip())
    if isinstance(value, float):  # pandas writes NaN for nothing
        return not math.isnan(value)
    return bool(value) if isinstance(value, list | dict) else value is not None


def require_text(value: object, field: str) -> str:
    if not isinstance(value, str):
        raise BadRowError(f"expected text in quotes, found {describe(value)}.", field)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        half = shorten(value[error.start])
        raise BadRowError(f"{half} is half of a character (a lone surrogate). Remove it.", field) from None
    return value


def list_keys(fields: Row) -> str:
    names = [f"`{shorten(key)}`{' (null)' if value is None else ''}" for key, value in list(fields.items())[:8]]
    more = " and more" if len(fields) > len(names) else ""
    return ", ".join(names) + more if names else "no keys"


@dataclass(frozen=True, kw_only=True)
class SuspectData(Notice):
    """Data that looks like a mistake. Report it through `refusing_suspect_data`, which applies data.allow."""

    kind: Suspicion
    advice: str


def how_to_allow(kind: Suspicion) -> str:
    return f"If it is meant, add {kind} to data.allow."


def refusing_suspect_data(report: Report, allowed: tuple[Suspicion, ...]) -> Report:
    """Wraps `report`, so that suspect data gives a warning if its kind is allowed, and otherwise an error."""

    def judge(event: Event) -> None:
        if not isinstance(event, SuspectData):
            report(event)
        elif event.kind in allowed:
            report(Notice(event.text, warning=True))
        elif event.kind == "unread_columns":  # naming the one column is safer than allowing them all
            raise InputError(f"{event.text} {event.advice}")
        else:
            raise InputError(f"{event.text} {event.advice} {how_to_allow(event.kind)}")

    return judge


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
