"""Draws the results of `scripts/benchmarks/compare_peers.py --json` as bars, with a panel for each file.

python -m scripts.benchmarks.chart_peers short-steps.json long-steps.json --output peers.png
"""

import argparse
import json
import textwrap
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

OURS = "#1f6fb2"
PEER = "#a9b1ba"
_LABEL_WIDTH = 28  # characters, beyond which a label takes a second line


def draw_panel(axes: Axes, comparison: dict[str, Any]) -> None:
    results = sorted(comparison["results"], key=lambda result: result.get("tflops", 0))
    bars = axes.barh(
        range(len(results)),
        [result.get("tflops", 0) for result in results],
        color=[PEER if result["is_peer"] else OURS for result in results],
        tick_label=[textwrap.fill(result["label"], _LABEL_WIDTH) for result in results],
        height=0.7,
    )
    notes = [result.get("failure") or f"{result['tflops']:.0f}  ({result['gpu_gib']:.0f} GiB)" for result in results]
    axes.bar_label(bars, notes, padding=4)
    depth = f" cut to {comparison['layers']} layers" if comparison["layers"] else ""
    devices = sorted({result["device"] for result in results if result.get("device")})
    title = [comparison["shape"].title() + depth, f"{comparison['tokens']:,} tokens a step", *devices]
    axes.set_title(", ".join(title), loc="left", fontsize="medium", fontweight="bold")
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    axes.margins(x=0.22)  # room for the notes


def draw(comparisons: list[dict[str, Any]]) -> Figure:
    heights = [len(comparison["results"]) for comparison in comparisons]
    figure = Figure(figsize=(8.5, 0.6 + 0.45 * len(heights) + 0.4 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, comparison in zip(panels, comparisons, strict=True):
        draw_panel(axes, comparison)
    panels[-1].set_xlim(left=0)
    panels[-1].set_xlabel("Model TFLOPS (and peak GPU memory)")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--output", type=Path, required=True, metavar="PNG")
    options = parser.parse_args()
    try:
        comparisons = [json.loads(file.read_text()) for file in options.files]
    except (OSError, ValueError) as error:
        parser.error(f"the results cannot be read: {error}")
    draw(comparisons).savefig(options.output, dpi=150)


if __name__ == "__main__":
    main()
