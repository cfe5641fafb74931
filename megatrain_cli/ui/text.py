"""Other people's text, made safe to show on a terminal."""

import re

from rich.cells import cell_len

_CONTROLS = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f"  # C0 but for tab and newline, DEL, C1
    r"\u2028-\u202e\u2066-\u2069"  # line separators; bidirectional embeddings, overrides and isolates
    r"\ud800-\udfff]"  # lone surrogates, which no encoding can write
)


def printable(text: str) -> str:
    """Spells out control characters as backslash escapes. Newlines and tabs stay."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def single_line(text: str) -> str:
    """As `printable`, for a name that has to keep to its place in a line."""
    return printable(text).replace("\n", r"\n").replace("\t", r"\t")


def shortened(name: str, width: int) -> str:
    """The name within that width. It loses its middle, since names tend to differ at their ends."""
    keep = width
    short = name
    while cell_len(short) > width and keep > 0:
        keep -= 1
        short = name[: keep // 2] + "…" + name[len(name) - (keep + 1) // 2 :]
    return short
