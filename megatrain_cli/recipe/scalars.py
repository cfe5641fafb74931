"""Numbers, flags and sizes as people type them. Each parser returns None for text of another kind."""

import math
import re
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
