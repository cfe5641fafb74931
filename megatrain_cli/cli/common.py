"""What several commands share: their arguments, loading torch, and showing an expected error."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from megatrain_cli.errors import MegatrainError, StoppedError
from megatrain_cli.ui.text import printable

RecipeArgument = Annotated[
    str, typer.Argument(metavar="RECIPE", help="A YAML file, or the name of a bundled recipe.", show_default=False)
]
OverridesArgument = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[KEY=VALUE]...", help="Changes to the recipe, such as optimizer.lr=2e-5.", show_default=False
    ),
]


@contextmanager
def importing_quickly() -> Iterator[None]:
    """The garbage collector would take a third of the time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def show_failure(error: MegatrainError) -> None:
    label = "" if isinstance(error, StoppedError) else "error: "
    print(label + printable(str(error)), file=sys.stderr, flush=True)


def show_failure_over_the_display(error: MegatrainError) -> None:
    """For a process that is about to leave without closing it."""
    if sys.stderr.isatty():
        print("\x1b[?25h", file=sys.stderr)
    show_failure(error)
