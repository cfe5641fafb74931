"""`megatrain data`."""

import os
import sys
from dataclasses import replace
from typing import Annotated

import typer

from megatrain_cli.cli.common import OverridesArgument, RecipeArgument, importing_quickly
from megatrain_cli.errors import InputError
from megatrain_cli.ui.text import printable

_EXAMPLES_SHOWN = 3
_ROWS_HELP = f"How many examples, pairs or prompts to show: {_EXAMPLES_SHOWN}, or all with --json."


def data(
    recipe: RecipeArgument,
    overrides: OverridesArgument = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print input_ids and labels, a line an example or pair.")
    ] = False,
    rows: Annotated[int | None, typer.Option(min=0, metavar="N", help=_ROWS_HELP)] = None,
    held_out: Annotated[
        bool, typer.Option("--held-out", help="Show the examples that are evaluated, not those that are trained.")
    ] = False,
) -> None:
    """Show examples as the model will see them, with the trained tokens marked. Loads no weights."""
    from megatrain_cli.recipe.load import load_recipe
    from megatrain_cli.ui.display import open_display

    settings = load_recipe(recipe, overrides or [])
    if held_out and settings.data.eval_path is None and not settings.data.eval_fraction:
        raise InputError("--held-out: this recipe holds nothing out. Set data.eval_path or data.eval_fraction.")
    # After the recipe is read, so that its mistakes are reported without waiting for transformers.
    with importing_quickly():
        from megatrain_cli.data.preview import json_lines, preview
        from megatrain_cli.data.tokenizer.load import has_tokenizer, load_tokenizer
        from megatrain_cli.setup.inputs import load_data_by_config, open_inputs, saved_data_of

    with open_display() as report:
        # With random weights, a quantised model's config serves too.
        settings, source = open_inputs(replace(settings, model=replace(settings.model, init="random")), report)
        loaded = load_data_by_config(settings, source, report, saved_data_of(settings))
    examples = loaded.held_out if held_out and loaded.held_out is not None else loaded.train
    row_kind = settings.objective.spec.rows

    if as_json:
        for line in json_lines(examples, len(examples) if rows is None else rows, row_kind):
            typer.echo(line)
        return
    folder = source.tokenizer_folder
    tokenizer = load_tokenizer(folder, settings.model.trust_remote_code) if has_tokenizer(folder) else None
    colour = None if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb" else "green"
    for text, is_trained in preview(examples, _EXAMPLES_SHOWN if rows is None else rows, tokenizer, row_kind):
        typer.secho(printable(text), fg=colour if is_trained else None, nl=False, file=sys.stdout)
