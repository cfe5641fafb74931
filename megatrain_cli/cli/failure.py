"""How an expected error reaches the user."""

import sys

from megatrain_cli.errors import MegatrainError, StoppedError
from megatrain_cli.ui.text import printable


def show_failure(error: MegatrainError) -> None:
    label = "" if isinstance(error, StoppedError) else "error: "
    print(label + printable(str(error)), file=sys.stderr, flush=True)


def show_failure_over_the_display(error: MegatrainError) -> None:
    """For a process that is about to leave without closing it."""
    if sys.stderr.isatty():
        print("\x1b[?25h", file=sys.stderr)
    show_failure(error)
