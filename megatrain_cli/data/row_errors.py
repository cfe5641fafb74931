"""What is wrong with a row, said so that its author can find it."""

import json
import math
from dataclasses import dataclass
from typing import Any

from megatrain_cli.errors import InputError
from megatrain_cli.events import Event, Notice, Report
from megatrain_cli.recipe.sources import Suspicion

Row = dict[str, Any]

_SHOWN_CHARACTERS = 60


class BadRowError(Exception):
    """One row cannot be used. Whoever catches this knows the file and the line."""

    def __init__(self, problem: str, field: str | None = None) -> None:
        super().__init__(problem if field is None else f"{field}: {problem}")
        self.problem = problem
        self.field = field


class RefusedRowError(BadRowError):
    """A row that stops the run until the recipe says what to do with it. data.bad_rows=skip does not say that."""


def shorten(text: str) -> str:
    shown = text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "..."
    # A lone surrogate could not be printed.
    return shown.encode(errors="backslashreplace").decode()


def describe(value: object) -> str:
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
    return ", ".join(names) + (" and more" if len(fields) > len(names) else "") if names else "no keys"


@dataclass(frozen=True, kw_only=True)
class SuspectData(Notice):
    """A notice that only a `refusing_suspect_data` report should be given."""

    kind: Suspicion
    advice: str

    def refusal(self) -> str:
        if self.kind == "unread_columns":  # naming the one column is safer than allowing them all
            return f"{self.text} {self.advice}"
        return f"{self.text} {self.advice} {how_to_allow(self.kind)}"


def how_to_allow(kind: Suspicion) -> str:
    return f"If it is meant, add {kind} to data.allow."


def refusing_suspect_data(report: Report, allowed: tuple[Suspicion, ...]) -> Report:
    """Wraps `report`, so that a doubt becomes a warning if it is allowed, and otherwise an error."""

    def judge(event: Event) -> None:
        if not isinstance(event, SuspectData):
            report(event)
        elif event.kind in allowed:
            report(Notice(event.text, warning=True))
        else:
            raise InputError(event.refusal())

    return judge
