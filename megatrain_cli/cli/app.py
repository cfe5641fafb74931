"""The `megatrain` program: its commands, and how an error becomes an exit status."""

import os
import sys
from typing import Annotated

import typer

from megatrain_cli import __version__
from megatrain_cli.cli.convert import convert
from megatrain_cli.cli.data import data
from megatrain_cli.cli.failure import show_failure
from megatrain_cli.cli.generate import generate
from megatrain_cli.cli.profile import profile
from megatrain_cli.cli.recipes import recipes
from megatrain_cli.cli.report import report
from megatrain_cli.cli.train import train
from megatrain_cli.errors import MegatrainError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (train, profile, generate, convert, data, report, recipes):
    app.command()(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"megatrain {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Fine-tune every weight of a language model, at full precision, on one GPU that is too small to hold it."""


def main() -> None:
    # Read when transformers is imported. Its advice is for its own callers, and would break up the display.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    try:
        app(prog_name="megatrain")
    except MegatrainError as error:
        show_failure(error)
        # A library that failed midway may trip over its own half-made objects at exit, and bury the message.
        sys.unraisablehook = lambda _: None
        sys.exit(error.exit_status)
