"""Bars, sparklines and lists."""

from collections.abc import Sequence

from rich.cells import cell_len
from rich.text import Text

SEPARATOR = " · "
_LEVELS = "▁▂▃▄▅▆▇█"
_AS_ASCII = str.maketrans(f"━─·…{_LEVELS}", "#-|~_.:-=+*#")


def bar(fraction: float, width: int, style: str = "cyan") -> Text:
    cells = min(width, max(round(fraction * width), 1)) if fraction > 0 else 0
    return Text.assemble(("━" * cells, style), ("─" * (width - cells), "dim"))


def sparkline(values: Sequence[float]) -> Text:
    low = min(values)
    high = max(values)
    top = len(_LEVELS) - 1
    heights = (round((value - low) / (high - low) * top) if high > low else top // 2 for value in values)
    return Text("".join(_LEVELS[height] for height in heights), "cyan")


def listed(parts: Sequence[str], width: int, style: str = "") -> Text:
    """As many of the parts as fit, whole: half a number would mislead."""
    shown = list(parts)
    while len(shown) > 1 and cell_len(SEPARATOR.join(shown)) > width:
        shown.pop()
    return Text(SEPARATOR, "dim").join(Text(part, style) for part in shown)


def shortened(name: str, width: int) -> str:
    """The name within that width. It loses its middle, since names tend to differ at their ends."""
    keep = width
    short = name
    while cell_len(short) > width and keep > 0:
        keep -= 1
        short = name[: keep // 2] + "…" + name[len(name) - (keep + 1) // 2 :]
    return short


def block(lines: list[Text], encoding: str) -> Text:
    """The lines as one text that never wraps, with a stand-in for each character that the encoding lacks."""
    text = Text("\n", no_wrap=True, overflow="crop").join(lines)
    if not encoding.startswith("utf"):
        text.plain = text.plain.translate(_AS_ASCII).encode(encoding, "replace").decode(encoding)
    return text
