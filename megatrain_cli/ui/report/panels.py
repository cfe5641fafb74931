"""What each panel of the report shows."""

from collections.abc import Callable
from functools import partial
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import TABLEAU_COLORS
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.ticker import NullFormatter, PercentFormatter, StrMethodFormatter
from numpy.typing import ArrayLike

from megatrain_cli.ui.figures import format_number
from megatrain_cli.ui.report.curves import Column, Curves
from megatrain_cli.ui.results import EACH_REWARD
from megatrain_cli.ui.text import single_line

Panel = Callable[[Axes, Curves], None]
Several = Callable[[dict[str, str], Axes, Curves], None]  # takes each field's label first

_BLUE = "tab:blue"
_ORANGE = "tab:orange"
_GREEN = "tab:green"
_MOST_POINTS = 300
_MOST_DOTS = 40
_SLOW_START = 2  # times the usual step
_WIDE_RANGE = 30  # greatest over least, from which an axis is logarithmic


def panels_for(curves: Curves) -> list[tuple[str, Panel]]:
    def optional(title: str, labels: dict[str, str], draw: Several = _several) -> list[tuple[str, Panel]]:
        return [(title, partial(draw, labels))] if any(map(curves.has, labels)) else []

    each_reward = {field: drawable(field) for field in curves.columns if field.startswith(EACH_REWARD)}
    phases = {f"{phase}_seconds": phase for phase in ("sampling", "scoring", "update")}
    return [
        *optional("Reward", {"reward": "reward", "eval_reward": "eval reward", "reward_std": "standard deviation"}),
        *optional("Each reward", each_reward),
        *optional(
            "Equal groups and cut-off completions", {"equal_groups": "equal groups", "cut_off": "cut off"}, _parts
        ),
        *optional("Completion length, in tokens", {"completion_tokens": "mean length"}),
        *optional("KL from the starting weights", {"kl": "kl"}),
        ("Loss", _loss),
        *optional("Accuracy", {"accuracy": "accuracy", "eval_accuracy": "eval accuracy"}, _parts),
        *optional("Margin", {"margin": "margin", "eval_margin": "eval margin"}),
        ("Gradient norm, before clipping", _gradient_norm),
        ("Learning rate", _learning_rate),
        *optional("Step time", phases, _phases),
        ("Throughput", _throughput),
        ("Link use", _link),
        ("GPU waits for" if curves.has("h2d_gb_per_s") else "CPU waits for", _waits),
    ]


def _single(field: str, axes: Axes, curves: Curves) -> None:
    draw_line(axes, curves.columns["step"], curves.columns[field], _BLUE, field)
    if not curves.has(field):
        say_instead(axes, "Not measured")


def _several(labels: dict[str, str], axes: Axes, curves: Curves, shown: slice = slice(None)) -> None:
    for (field, label), colour in zip(labels.items(), cycle(TABLEAU_COLORS)):
        if curves.has(field):
            draw_line(axes, curves.columns["step"][shown], curves.columns[field][shown], colour, label)
    if len(labels) > 1 and axes.lines:
        # These curves rise, into the legend's corner.
        low, high = axes.get_ylim()
        axes.set_ylim(low, high + 0.15 * (high - low))
        _legend(axes)


def _parts(labels: dict[str, str], axes: Axes, curves: Curves) -> None:
    _several(labels, axes, curves)
    axes.set_ylim(-0.03, 1.2)
    axes.set_yticks(np.linspace(0, 1, 6))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _phases(labels: dict[str, str], axes: Axes, curves: Curves) -> None:
    _several(labels, axes, curves, _timed_steps(axes, curves))
    axes.set_ylabel("seconds")
    _from_zero(axes, 1.25)


def _loss(axes: Axes, curves: Curves) -> None:
    draw_line(axes, curves.columns["step"], curves.columns["loss"], _BLUE, "training")
    # With rewards, eval_loss is minus eval_reward, and would flatten a loss that stays near zero.
    if curves.has("eval_loss") and not curves.has("eval_reward"):
        draw_line(axes, curves.columns["step"], curves.columns["eval_loss"], _ORANGE, "evaluation")
        _legend(axes)


def _gradient_norm(axes: Axes, curves: Curves) -> None:
    _single("grad_norm", axes, curves)
    norms = curves.columns["grad_norm"]
    if curves.has("grad_norm") and np.nanmax(norms) > _WIDE_RANGE * np.nanmin(norms) > 0:
        axes.set_yscale("log")
        # The scale's own labels are mathtext, which is off.
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())


def _learning_rate(axes: Axes, curves: Curves) -> None:
    _single("lr", axes, curves)
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:.3g}"))
    _from_zero(axes, 1.08)


def _throughput(axes: Axes, curves: Curves) -> None:
    if not curves.has("tokens_per_second"):
        say_instead(axes, "Not measured")
        return
    timed = _timed_steps(axes, curves)
    right = _right_axis(axes)
    # The two move together. Unequal room above them keeps one from hiding the other.
    for side, field, colour, unit, room in (
        (axes, "tokens_per_second", _BLUE, "tokens/s", 1.12),
        (right, "tflops", _ORANGE, "TFLOPS", 1.7),
    ):
        draw_line(side, curves.columns["step"][timed], curves.columns[field][timed], colour, unit)
        side.set_ylabel(unit, color=colour)
        side.yaxis.set_major_formatter(lambda value, _: f"{value:,.12f}".rstrip("0").rstrip("."))
        _from_zero(side, room)


def _link(axes: Axes, curves: Curves) -> None:
    if not curves.has("h2d_gb_per_s"):
        say_instead(axes, "Not measured: a run on the CPU has no link to a GPU")
        return
    timed = _timed_steps(axes, curves)
    right = _right_axis(axes)
    for side, field, colour, label in (
        (axes, "h2d_gb_per_s", _BLUE, "to the GPU"),
        (axes, "d2h_gb_per_s", _ORANGE, "from the GPU"),
        (right, "link_utilization", _GREEN, "utilisation"),
    ):
        draw_line(side, curves.columns["step"][timed], curves.columns[field][timed], colour, label)
    for line in right.lines:
        line.set_linestyle("--")  # near 100% it lies on the busier direction's line
    axes.set_ylabel("GB/s")
    _from_zero(axes, 1.25)
    right.set_ylabel("utilisation of the busier direction", color=_GREEN)
    right.set_ylim(0, 1.2)
    right.set_yticks(np.linspace(0, 1, 6))
    right.yaxis.set_major_formatter(PercentFormatter(1))
    _legend(right, axes)


def _waits(axes: Axes, curves: Curves) -> None:
    if not (curves.wait_seconds and curves.has("seconds")):
        say_instead(axes, "Not measured")
        return
    timed = _timed_steps(axes, curves)
    steps = curves.columns["step"][timed]
    seconds = curves.columns["seconds"][timed]
    edges = np.append(steps[:: stretch(len(steps))], steps[-1] + 1) - 0.5
    below = np.zeros(len(edges) - 1)
    for cause, waited in curves.wait_seconds.items():
        above = below + _shares(means(waited[timed]), means(seconds))
        overall = _shares(np.nansum(waited[timed]), np.nansum(seconds))
        axes.stairs(above, edges, baseline=below, fill=True, alpha=0.85, label=f"{drawable(cause)} {overall:.1%}")
        below = above
    axes.set_ylabel("share of the time")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_ylim(0, max(0.05, 1.35 * below.max()))
    _legend(axes)


def _shares(parts: ArrayLike, wholes: ArrayLike) -> Column:
    with np.errstate(all="ignore"):
        return np.asarray(np.nan_to_num(np.divide(parts, wholes), posinf=0, neginf=0))


def _timed_steps(axes: Axes, curves: Curves) -> slice:
    """Leaves out a first step that went on compiling, and says so."""
    seconds = curves.columns["seconds"]
    if len(seconds) < 2 or not seconds[0] > _SLOW_START * np.median(seconds[1:]):
        return slice(None)
    note = f"without step {curves.columns['step'][0]:,.0f} ({format_number(seconds[0])} s)"
    axes.set_title(note, loc="right", fontsize="small", color="dimgray")
    return slice(1, None)


def _right_axis(axes: Axes) -> Axes:
    right = axes.twinx()
    right.grid(False)
    right.spines.right.set_visible(True)
    return right


def _from_zero(axes: Axes, room: float) -> None:
    axes.set_ylim(0, room * axes.dataLim.ymax if 0 < axes.dataLim.ymax < np.inf else 1)


def _legend(axes: Axes, *beneath: Axes) -> None:
    handles = [handle for each in (*beneath, axes) for handle in each.get_legend_handles_labels()[0]]
    columns = len(handles) if len(handles) < 4 else 2
    axes.legend(handles=handles, loc="upper right", ncols=columns, fontsize="small", columnspacing=1)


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
