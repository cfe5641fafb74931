"""How an expected error reaches the user."""

import contextlib
import sys

from megatrain_cli.errors import MegatrainError, StoppedError
from megatrain_cli.ui.text import printable


def show_failure(error: MegatrainError) -> None:
    label = "" if isinstance(error, StoppedError) else "error: "
    with contextlib.suppress(OSError):  # the terminal may be gone
        print(label + printable(str(error)), file=sys.stderr, flush=True)


def show_failure_over_the_display(error: MegatrainError) -> None:
    """For a process that is about to leave without closing it."""
    with contextlib.suppress(OSError):
        print("\x1b[?25h\n" * sys.stderr.isatty(), end="", file=sys.stderr)
    show_failure(error)
