"""Bars, sparklines and lists, in the characters that the terminal's encoding has."""

from collections.abc import Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.text import Text


@dataclass(frozen=True)
class Pen:
    encoding: str
    filled: str
    empty: str
    levels: str
    separator: str
    ellipsis: str

    def bar(self, fraction: float, width: int, style: str = "cyan") -> Text:
        cells = min(width, max(round(fraction * width), 1)) if fraction > 0 else 0
        return Text.assemble((self.filled * cells, style), (self.empty * (width - cells), "dim"))

    def sparkline(self, values: Sequence[float]) -> Text:
        low = min(values, default=0.0)
        high = max(values, default=0.0)
        top = len(self.levels) - 1
        heights = (round((value - low) / (high - low) * top) if high > low else top // 2 for value in values)
        return Text("".join(self.levels[height] for height in heights), "cyan")

    def listed(self, parts: Sequence[str], width: int, style: str = "") -> Text:
        """As many of the parts as fit, whole: half a number would mislead."""
        kept = list(parts)
        while len(kept) > 1 and cell_len(self.separator.join(kept)) > width:
            kept.pop()
        return Text(self.separator, "dim").join(Text(part, style) for part in kept)

    def writable(self, text: str) -> str:
        """The text as it will reach the screen, so that its width can be measured."""
        return text.encode(self.encoding, "backslashreplace").decode(self.encoding)

    def shortened(self, name: str, width: int) -> str:
        """Loses the middle, since names tend to differ at their ends."""
        name = self.writable(name)
        keep = width
        short = name
        while cell_len(short) > width and keep > 0:
            keep -= 1
            short = name[: keep // 2] + self.ellipsis + name[len(name) - (keep + 1) // 2 :]
        return short


def pen_for(encoding: str) -> Pen:
    if encoding.lower().startswith("utf"):
        return Pen(encoding, filled="━", empty="─", levels="▁▂▃▄▅▆▇█", separator=" · ", ellipsis="…")
    return Pen(encoding, filled="#", empty="-", levels="_.:=+*#", separator=" | ", ellipsis="...")
