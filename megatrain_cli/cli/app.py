"""The `megatrain` program: its commands, and how an error becomes an exit status."""

import sys
from contextlib import suppress
from typing import Annotated

import typer

from megatrain_cli import __version__
from megatrain_cli.cli.chat import chat
from megatrain_cli.cli.common import show_failure
from megatrain_cli.cli.convert import convert
from megatrain_cli.cli.data import data
from megatrain_cli.cli.evaluate import evaluate
from megatrain_cli.cli.generate import generate
from megatrain_cli.cli.init import init
from megatrain_cli.cli.library_warnings import silence_libraries
from megatrain_cli.cli.profile import profile
from megatrain_cli.cli.push import push
from megatrain_cli.cli.recipes import recipes
from megatrain_cli.cli.report import report
from megatrain_cli.cli.streams import ReaderGoneError, guard_standard_streams
from megatrain_cli.cli.train import train
from megatrain_cli.errors import MegatrainError
from megatrain_cli.system.caches import keep_compiled_graphs

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (init, train, profile, generate, chat, convert, push, data, report, recipes):
    app.command()(command)
app.command("eval")(evaluate)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"megatrain {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Fine-tune every weight of a language model, at full precision, on one GPU that is too small to hold it."""
    # What these make is on the disk, and they print only a line about it.
    if context.obj is not None and context.invoked_subcommand in ("train", "convert", "push", "report"):
        context.obj.carries_the_result = False
    if context.invoked_subcommand in ("train", "profile", "generate", "chat", "eval"):
        keep_compiled_graphs()


def main() -> None:
    """Run the command, and turn an expected error into its message and exit status."""
    silence_libraries()
    output = guard_standard_streams()
    try:
        try:
            app(prog_name="megatrain", obj=output)
        except SystemExit:
            sys.stdout.flush()  # while a failure can still be explained
            raise
    except ReaderGoneError as error:
        sys.exit(error.exit_status)
    except MegatrainError as error:
        with suppress(MegatrainError):  # the first failure is the one to show
            sys.stdout.flush()
        show_failure(error)
        # A library that failed midway may trip over its own half-made objects at exit, and bury the message.
        sys.unraisablehook = lambda _: None
        sys.exit(error.exit_status)
