"""`megatrain eval`."""

import json
from contextlib import ExitStack
from dataclasses import asdict
from typing import Annotated

import typer

from megatrain_cli.cli.common import MODEL_HELP, importing_quickly
from megatrain_cli.ui.text import single_line

_QUOTED_CHARACTERS = 60


def evaluate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=MODEL_HELP)],
    data: Annotated[str, typer.Option(metavar="FILE", help="The rows: a file, folder, glob or hub id.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as data.train_on=last.")
    ] = None,
    worst: Annotated[int, typer.Option(min=0, metavar="N", help="List the N rows with the highest loss.")] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure the loss and perplexity of a model of any size on some rows."""
    from megatrain_cli.recipe.load import load_evaluation
    from megatrain_cli.ui.display import open_display
    from megatrain_cli.ui.figures import format_loss

    recipe = load_evaluation(model, data, overrides or [])
    with importing_quickly():
        from megatrain_cli.commands import evaluate as command
        from megatrain_cli.train.faults import explaining_faults

    with explaining_faults("The evaluation stopped"), ExitStack() as cleanup, open_display() as report:
        result = command.evaluate(recipe, worst, report, cleanup)
    if as_json:
        print(json.dumps(asdict(result)))
        return
    perplexity = "too large to show" if result.perplexity is None else f"{result.perplexity:,.6g}"
    print(f"loss            {format_loss(result.loss)}")
    print(f"perplexity      {perplexity}")
    if result.divergence is not None:
        print(f"divergence      {format_loss(result.divergence)}")
    print(f"trained_tokens  {result.trained_tokens:,}")
    print(f"rows            {result.rows:,}")
    if result.worst_rows:
        print("\n    loss   tokens  row")
    for row in result.worst_rows:
        text = row.text if len(row.text) <= _QUOTED_CHARACTERS else f"{row.text[:_QUOTED_CHARACTERS]}..."
        print(f"{format_loss(row.loss):>8} {row.trained_tokens:>8,}  {single_line(f'{row.row}: {text}')}")
