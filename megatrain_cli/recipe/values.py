"""The types of a recipe's values. pydantic reads each from the text that was typed, and writes it back as plain data.

A type that is a path asks the validation's context, a `PathFinder`, where it leads.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    FiniteFloat,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    ValidationError,
)

from megatrain_cli.recipe.paths import place_output
from megatrain_cli.recipe.syntax import KeyPath, Quoted, map_scalars

_DIGITS = "[0-9]+(?:_[0-9]+)*"
_DECIMAL = rf"(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})"
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_BINARY_UNITS = {"TiB": 2**40, "GiB": 2**30, "MiB": 2**20, "KiB": 2**10}
_SIZE_UNITS = _BINARY_UNITS | {"TB": 10**12, "GB": 10**9, "MB": 10**6, "KB": 10**3, "B": 1}
_TIME_UNITS = {"d": 86400, "h": 3600, "min": 60, "s": 1}
_TIME_SPELLINGS = {"d": "d|days?", "h": "h|hrs?|hours?", "min": "m|mins?|minutes?", "s": "s|secs?|seconds?"}
_INTEGER = TypeAdapter[int](Annotated[int, Field(ge=-(2**63), lt=2**63)])
_FINITE = TypeAdapter(FiniteFloat)


class Accepts(str):
    """What a type accepts, in words that complete "must be ..."."""


class BadValueError(ValueError):
    """A mistake of which a validator can say more than its key's `Accepts` does. `path` leads into the value."""

    def __init__(self, expected: str, typed: Any, path: KeyPath = ()) -> None:
        super().__init__(expected)
        self.typed = typed
        self.path = path


@dataclass(frozen=True, order=True)
class Seconds:
    """A time, where a bare number would mean steps."""

    count: float


def parse_flag(text: str) -> bool | None:
    return _FLAGS.get(text.lower())


def looks_like_number(text: str) -> bool:
    return re.fullmatch(rf"[-+]?(?:{_DECIMAL}(?:[eE][-+]?[0-9]+)?|\.?(?i:nan|inf|infinity))", text) is not None


def _parse_whole(text: str) -> int | None:
    """A 64-bit integer. Unlike pydantic, this takes `1e3` but not `2.000`, which many read as two thousand."""
    if not re.fullmatch(rf"[-+]?(?:{_DIGITS}(?:\.0)?|{_DECIMAL}[eE][-+]?[0-9]{{1,2}})", text):
        return None
    exact = Decimal(text)
    return int(exact) if -(2**63) <= exact < 2**63 and exact == int(exact) else None


def parse_size(text: str) -> int | None:
    """Bytes, rounded down. Unlike `pydantic.ByteSize`, this refuses `24` and `24G`, which could mean several things."""
    for unit, size in _SIZE_UNITS.items():
        if len(text) <= 40 and (match := re.fullmatch(rf"({_DECIMAL})\s*(?i:{unit})", text)):
            return int(Decimal(match[1]) * size)
    return None


def _format_size(count: int) -> str:
    """The exact size, in the largest unit that divides it."""
    size, unit = max((size, unit) for unit, size in _SIZE_UNITS.items() if count % size == 0)
    return f"{count // size}{unit}"


def _parse_time(text: str) -> Seconds | None:
    for unit, spellings in _TIME_SPELLINGS.items():
        if len(text) <= 40 and (match := re.fullmatch(rf"({_DECIMAL})\s*(?i:{spellings})", text)):
            count = float(Decimal(match[1]) * _TIME_UNITS[unit])
            return Seconds(count) if count > 0 else None
    return None


def _format_time(time: Seconds) -> str:
    whole = (f"{int(time.count // size)}{unit}" for unit, size in _TIME_UNITS.items() if time.count % size == 0)
    return next(whole, f"{Decimal(repr(time.count)):f}s")


def read_text(typed: Any) -> str:
    if not isinstance(typed, str) or not typed.strip() or "\0" in typed:
        raise ValueError("not text")
    return str(typed)


def _read_by_spelling(text: str, path: KeyPath) -> str | float:
    """A scalar whose type no schema gives: its spelling decides, and quotes make it text."""
    if isinstance(text, Quoted):
        return str(text)
    if not looks_like_number(text):
        flag = parse_flag(text)
        return text if flag is None else flag
    try:
        return (_INTEGER if re.fullmatch("[-+]?[0-9_]+", text) else _FINITE).validate_python(text)
    except ValidationError:
        raise BadValueError("a finite number that fits in 64 bits, or text in quotes", text, path) from None


def _check_tokens(tokens: tuple[str, ...] | Literal[False]) -> tuple[str, ...] | Literal[False]:
    for token in tokens or ():
        if parse_flag(token) is not None or token != token.strip():
            raise BadValueError("a token with no space around it, such as <|tool|>, or a list of them", token)
    return tokens


def _parsed_by(parse: Callable[[str], Any]) -> BeforeValidator:
    """A step that parses the text. Where that gives None, pydantic refuses the value."""
    return BeforeValidator(lambda typed: parse(read_text(typed).strip()))


def _as_list(typed: Any) -> list[Any]:
    """A lone item stands for a list of it. Null is what is left when a list's entries are commented out."""
    if typed is None:
        return []
    return typed if isinstance(typed, list) else [typed]


ONE_OR_MANY = BeforeValidator(_as_list)
SORTED_SET = AfterValidator(lambda items: tuple(sorted(set(items))))
NULL_IS_EMPTY = BeforeValidator(lambda typed: {} if typed is None else typed)
_BY_SPELLING = AfterValidator(lambda typed: map_scalars(_read_by_spelling, typed))

Auto = Literal["auto"]
Text = Annotated[str, BeforeValidator(read_text), Accepts("text")]
Texts = Annotated[tuple[Text, ...], ONE_OR_MANY, Accepts("a name, or a list of them")]
Patterns = Annotated[Texts, Accepts("a glob pattern, or a list of them")]
Flag = Annotated[bool, _parsed_by(parse_flag), Accepts("true or false")]
Date = Annotated[date, _parsed_by(date.fromisoformat), Accepts("a date, such as 2025-01-31")]
Mapping = Annotated[dict[str, Any], NULL_IS_EMPTY, _BY_SPELLING, Accepts("a mapping, such as {name: value}")]

Whole = Annotated[int, Field(ge=0), _parsed_by(_parse_whole), Accepts("a whole number, 0 or more")]
Count = Annotated[Whole, Field(ge=1), Accepts("a whole number, 1 or more")]
Rank = Annotated[Count, Field(le=4096), Accepts("a whole number from 1 to 4,096")]
Steps = Annotated[tuple[Count, ...], ONE_OR_MANY, SORTED_SET, Accepts("a step's number, 1 or more, or a list of them")]
NotNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), Accepts("a number, 0 or more")]
Positive = Annotated[NotNegative, Field(gt=0), Accepts("a number above 0")]
Fraction = Annotated[NotNegative, Field(lt=1), Accepts("a number from 0 to below 1, such as 0.05")]
Share = Annotated[Positive, Field(le=1), Accepts("a number above 0, up to 1, such as 0.1")]
# An int where it is whole, so that it is written as one, and so that a large one is exact.
Times = Annotated[Count | Positive, Field(union_mode="left_to_right"), Accepts("a number above 0, such as 1.5")]
Betas = Annotated[tuple[Fraction, Fraction], Accepts("two numbers, each from 0 to below 1, such as [0.9, 0.95]")]

Size = Annotated[
    int,
    Field(gt=0),
    _parsed_by(parse_size),
    PlainSerializer(_format_size),
    Accepts("a size above 0 with its unit, such as 24GiB or 500MB"),
]
Time = Annotated[Seconds, _parsed_by(_parse_time), PlainSerializer(_format_time)]
StepsOrTime = Annotated[Count | Time, Accepts("a number of steps, or a time such as 30min or 2h")]
Interval = Count | Literal["epoch"]  # `StepOrder.is_due` says which steps end one
Timeout = Annotated[Time, Field(ge=Seconds(10.0)), Accepts("a time of 10s or more, such as 30min")]

DeviceName = Annotated[
    str,
    Field(pattern="^(auto|cpu|cuda(:(0|[1-9][0-9]{0,2}))?)$"),
    _parsed_by(str),
    Accepts("auto, cpu, cuda or cuda:N"),
]
Loggers = Annotated[
    tuple[Literal["tensorboard", "wandb"], ...],
    ONE_OR_MANY,
    AfterValidator(lambda names: tuple(dict.fromkeys(names))),
    Accepts("tensorboard, wandb or a list of them"),
]

ModelPath = Annotated[
    Text, AfterValidator(lambda text, info: info.context.model(text)), Accepts("a folder or a hub id")
]
# Once loaded: an absolute file or folder, or else `chatml` or a hub id.
Template = Annotated[
    Path | str,
    PlainValidator(lambda typed, info: info.context.template(read_text(typed))),
    PlainSerializer(str, return_type=str),
    Accepts("a file, chatml, a model's folder or hub id"),
]
Tokens = Annotated[
    Annotated[Literal[False], _parsed_by(parse_flag)] | Texts,
    Field(union_mode="left_to_right"),
    AfterValidator(_check_tokens),
    Accepts("false, or a token, or a list of them"),
]
OutputFolder = Annotated[
    Path, BeforeValidator(lambda typed: place_output(read_text(typed))), Accepts("the path of a folder")
]
