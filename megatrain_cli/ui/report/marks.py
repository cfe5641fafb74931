"""Lines and text for a panel, whatever the number of steps and whatever the characters."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties, findfont, get_font

from megatrain_cli.ui.report.curves import Column
from megatrain_cli.ui.text import single_line

_MOST_POINTS = 300
_MOST_DOTS = 40


def stretch(count: int) -> int:
    """How many of `count` values share a point."""
    return max(1, -(-count // _MOST_POINTS))


def means(values: Column) -> Column:
    starts = np.arange(0, len(values), stretch(len(values)))
    return np.asarray(np.add.reduceat(values, starts) / np.diff(starts, append=len(values)))


def draw_line(axes: Axes, steps: Column, values: Column, colour: str, label: str) -> None:
    """A long series becomes its means, in a band from least to greatest so that no spike is lost."""
    known = ~np.isnan(values)
    if not known.any():
        return
    steps = steps[known]
    values = values[known]
    dots = "o" if len(steps) <= _MOST_DOTS else ""
    axes.plot(means(steps), means(values), color=colour, label=label, marker=dots, markersize=4, linewidth=1.5)
    if (length := stretch(len(steps))) > 1:
        starts = np.arange(0, len(steps), length)
        least = np.minimum.reduceat(values, starts)
        greatest = np.maximum.reduceat(values, starts)
        axes.fill_between(means(steps), least, greatest, color=colour, alpha=0.25, linewidth=0.7)


def say_instead(axes: Axes, text: str) -> None:
    axes.text(0.5, 0.5, text, transform=axes.transAxes, ha="center", va="center", color="dimgray")
    axes.set_yticks([])
    axes.grid(False)


def drawable(text: str) -> str:
    """Spells out the characters that the font lacks, which would all look alike."""
    glyphs = get_font(findfont(FontProperties())).get_charmap()
    return "".join(
        each if ord(each) in glyphs else each.encode("unicode_escape").decode() for each in single_line(text)
    )
