"""Shows a command's events on standard error."""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console

from megatrain_cli.events import Report
from megatrain_cli.ui.live import LiveDisplay
from megatrain_cli.ui.plain import PlainDisplay

# Drawing holds the GIL, which the thread that drives the GPU needs.
_REFRESH_SECONDS = 0.5


@contextmanager
def open_display() -> Iterator[Report]:
    """Yields a `Report` that any thread may call: a live view on a terminal, plain lines anywhere else."""
    if not sys.stderr.isatty() or os.environ.get("TERM", "").lower() in ("dumb", "unknown"):
        yield PlainDisplay(sys.stderr, time.monotonic).report
        return

    console = Console(
        file=sys.stderr, force_terminal=True, force_interactive=True, markup=False, emoji=False, highlight=False
    )
    display = LiveDisplay(console, time.monotonic)
    closing = threading.Event()

    def keep_drawing() -> None:
        try:
            while not closing.wait(_REFRESH_SECONDS):
                display.draw()
        finally:
            display.close()

    drawer = threading.Thread(target=keep_drawing, name="display", daemon=True)
    drawer.start()
    try:
        yield display.report
    finally:
        closing.set()
        drawer.join()
