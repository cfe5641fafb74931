"""Numbers and lists as people read them."""

from collections.abc import Sequence

MIB = 2**20
GIB = 2**30


def format_bytes(count: float) -> str:
    if count >= 2**40:
        return f"{count / 2**40:.2f} TiB"
    for name, size in (("GiB", GIB), ("MiB", MIB), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:.1f} {name}"
    return f"{count:.0f} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(names: Sequence[str], most: int = 8) -> str:
    """The first few names, for a message."""
    more = len(names) - most
    return ", ".join(names[:most]) + (f" and {more:,} more" if more > 0 else "")
