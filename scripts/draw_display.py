"""Trains a recipe, and saves the live display as it stands after one of its steps, for the README.

    python -m scripts.draw_display demo --step 18 --output docs/images/live.svg

The run stops at that step, and its folder is temporary. Each KEY=VALUE goes to the recipe.
"""

import argparse
import io
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from rich.console import Console

from megatrain_cli.events import Event, StepFinished, TrainingStarted
from megatrain_cli.recipe.load import load_recipe
from megatrain_cli.train.run import run_training
from megatrain_cli.ui.progress import Training
from megatrain_cli.ui.view import training_lines

COLUMNS = 84
# rich's own template loads its font from the web, which an image in a README may not do.
SVG = """\
<svg viewBox="0 0 {width} {height}" xmlns="http://www.w3.org/2000/svg">
<style>
.{unique_id}-matrix {{ font-family: Menlo, Consolas, "DejaVu Sans Mono", monospace; font-size: {char_height}px }}
.{unique_id}-title {{ font-family: sans-serif; font-size: 18px }}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})" class="{unique_id}-matrix">{matrix}</g>
</svg>
"""


class StepReachedError(Exception):
    """Ends the run, once the picture is taken."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--step", type=int, required=True)
    parser.add_argument("--output", type=Path, required=True)
    options = parser.parse_intermixed_args()
    console = Console(file=io.StringIO(), width=COLUMNS, record=True)
    training: Training | None = None

    def report(event: Event) -> None:
        nonlocal training
        if isinstance(event, TrainingStarted):
            training = Training(event, time.monotonic())
        elif isinstance(event, StepFinished) and training:
            training.record(event, time.monotonic())
            if event.step == options.step:
                console.print(*training_lines(training, time.monotonic(), COLUMNS, running=True), sep="\n")
                raise StepReachedError

    with tempfile.TemporaryDirectory() as folder, suppress(StepReachedError):
        run_training(load_recipe(options.recipe, [*options.overrides, f"output.dir={folder}/run"]), report)
        parser.error(f"the run has no step {options.step}")
    command = " ".join(["megatrain train", options.recipe, *options.overrides])
    options.output.write_text(console.export_svg(title=command, code_format=SVG), encoding="utf-8")


if __name__ == "__main__":
    main()
