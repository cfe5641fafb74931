"""Lays the panels out under a heading, and writes report.png."""

import io
import os
from contextlib import suppress
from pathlib import Path

import numpy as np
from matplotlib import style
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from megatrain_cli.checkpoint.disk_io import write_small_file
from megatrain_cli.errors import DiskError, InputError
from megatrain_cli.quantities import counted
from megatrain_cli.run_files import REPORT, REPORT_MARK
from megatrain_cli.ui.figures import format_duration, format_metric
from megatrain_cli.ui.report.curves import Curves, read_curves
from megatrain_cli.ui.report.panels import drawable, headline_of, panels_for, stretch
from megatrain_cli.ui.text import shortened

_COLUMNS = 3
_PANEL_INCHES = (5.4, 3.7)
_NAME_WIDTH = 80
_STYLE = {
    "axes.formatter.useoffset": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "figure.dpi": 120,
    "grid.color": "0.9",
    "text.parse_math": False,
}


def write_report(run: Path) -> Path:
    curves = read_curves(run)
    if not os.access(run, os.W_OK):
        raise InputError(f"{run} cannot be written to. Change its permissions, or draw a copy of the folder.")
    png = io.BytesIO()
    # Over the defaults, since a user's matplotlibrc may ask for LaTeX or for a font that is missing.
    with style.context(["default", _STYLE]):
        draw_report(run.resolve().name, curves).savefig(png, format="png", metadata={"Software": REPORT_MARK})
    partial = run / f".{REPORT}.{os.getpid()}.partial"
    try:
        write_small_file(partial, png.getvalue())
        return partial.replace(run / REPORT)
    except OSError as error:
        raise DiskError(f"{run / REPORT} was not written", error) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def draw_report(name: str, curves: Curves) -> Figure:
    panels = panels_for(curves)
    rows = -(-len(panels) // _COLUMNS)
    figure = Figure(figsize=(_COLUMNS * _PANEL_INCHES[0], rows * _PANEL_INCHES[1] + 0.8))
    figure.set_layout_engine("constrained", h_pad=0.1, w_pad=0.12)
    shown = shortened(drawable(name), _NAME_WIDTH)
    figure.suptitle(f"{shown}\n{_describe(curves)}", fontsize="x-large", linespacing=1.5)
    first = curves.columns["step"].min()
    last = curves.columns["step"].max()
    margin = max(0.5, 0.02 * (last - first))
    for number, (title, draw) in enumerate(panels, 1):
        axes = figure.add_subplot(rows, _COLUMNS, number, xlabel="step", xlim=(first - margin, last + margin))
        axes.set_title(title, loc="left", fontweight="bold")
        draw(axes, curves)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    if (length := stretch(len(curves.columns["step"]))) > 1:
        note = f"A line is the mean over {length:,} steps, and its band runs from their least to their greatest."
        figure.supxlabel(note, fontsize="medium", color="dimgray")
    return figure


def _describe(curves: Curves) -> str:
    columns = curves.columns
    parts = [counted(int(columns["step"][-1]), "step")]
    if curves.has("tokens"):
        parts.append(counted(int(np.nansum(columns["tokens"])), "token"))
    if curves.has("seconds"):
        parts.append(format_duration(np.nansum(columns["seconds"])))
    lead = headline_of(curves)
    return " · ".join([*parts, f"last {lead} {format_metric(lead, columns[lead][-1])}"])
