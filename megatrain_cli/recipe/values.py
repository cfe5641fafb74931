"""Numbers, flags and sizes as people type them. Each parser returns None for text of another kind."""

import math
import re
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

_DIGITS = "[0-9]+(?:_[0-9]+)*"
_DECIMAL = rf"(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})"
_EXPONENT = "[eE][-+]?[0-9]+"
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_UNITS = {
    "TiB": 2**40,
    "TB": 10**12,
    "GiB": 2**30,
    "GB": 10**9,
    "MiB": 2**20,
    "MB": 10**6,
    "KiB": 2**10,
    "KB": 10**3,
    "B": 1,
}
_TIME_UNITS = {"d": 86400, "h": 3600, "min": 60, "s": 1}
_TIME_SPELLINGS = {"d": "d|days?", "h": "h|hrs?|hours?", "min": "m|mins?|minutes?", "s": "s|secs?|seconds?"}


@dataclass(frozen=True)
class Seconds:
    """A time, where a bare number would mean steps."""

    count: float


def parse_flag(text: str) -> bool | None:
    return _FLAGS.get(text.lower())


def looks_like_number(text: str) -> bool:
    return re.fullmatch(rf"[-+]?(?:{_DECIMAL}(?:{_EXPONENT})?|\.?(?i:nan|inf|infinity))", text) is not None


def parse_number(text: str) -> float | None:
    if not re.fullmatch(rf"[-+]?{_DECIMAL}(?:{_EXPONENT})?", text):
        return None
    return float(text) if math.isfinite(float(text)) else None


def parse_whole(text: str) -> int | None:
    """Also takes `1e3` and `2.0`, but not `2.000`, which is two thousand in much of the world."""
    if not re.fullmatch(rf"[-+]?(?:{_DIGITS}(?:\.0)?|{_DECIMAL}[eE][-+]?[0-9]{{1,2}})", text):
        return None
    exact = Decimal(text)
    return int(exact) if -(2**63) <= exact < 2**63 and exact == int(exact) else None


def parse_size(text: str) -> int | None:
    """Bytes, rounded down. The unit is required: a bare `24` or `24G` could mean several things."""
    match = re.fullmatch(rf"({_DECIMAL})\s*([a-zA-Z]+)", text)
    units = {name.lower(): size for name, size in _UNITS.items()}
    if match is None or match[2].lower() not in units or len(text) > 40:
        return None
    return int(Decimal(match[1]) * units[match[2].lower()])


def format_size(count: int) -> str:
    """Exact, in the largest unit that divides it."""
    return next(f"{count // size}{name}" for name, size in _UNITS.items() if count % size == 0)


def parse_date(text: str) -> date | None:
    try:
        return date.fromisoformat(text)
    except ValueError:
        return None


def parse_time(text: str) -> Seconds | None:
    for unit, spellings in _TIME_SPELLINGS.items():
        if len(text) <= 40 and (match := re.fullmatch(rf"({_DECIMAL})\s*(?i:{spellings})", text)):
            return Seconds(float(Decimal(match[1]) * _TIME_UNITS[unit]))
    return None


def format_time(time: Seconds) -> str:
    whole = (f"{int(time.count // size)}{name}" for name, size in _TIME_UNITS.items() if time.count % size == 0)
    return next(whole, f"{Decimal(repr(time.count)):f}s")
