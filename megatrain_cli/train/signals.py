"""SIGINT, SIGTERM and SIGHUP. During the steps they ask for a checkpoint; at other times they end the process."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

from megatrain_cli.events import Notice, Report
from megatrain_cli.recipe.schema import OutputSettings

if TYPE_CHECKING:  # signals are watched before torch is imported
    from megatrain_cli.distributed.ranks import Ranks

# `timeout` and other wrappers deliver one signal twice: to the process, and to its group.
_ECHO_SECONDS = 0.05


class StopRequest:
    """Whether a signal has asked the run to stop."""

    def __init__(self) -> None:
        self.signal: signal.Signals | None = None
        self.deferred = False
        self._elsewhere = 0

    def is_asked(self) -> bool:
        """Whether any rank has had a signal, as far as this one has heard."""
        return bool(self.signal or self._elsewhere)

    def exchange_signal(self, elsewhere: int) -> int:
        """Takes the signal that another rank has had, or 0, and returns this rank's."""
        self._elsewhere = elsewhere
        return self.signal or 0

    def agree(self, ranks: "Ranks") -> "signal.Signals | None":
        """The signal that any rank has had. All call this together, and get the same answer."""
        number = max(ranks.main.gather(self.signal or 0))
        return signal.Signals(number) if number else None

    @contextmanager
    def deferring(self) -> Iterator[None]:
        """Within this, a signal is only noted."""
        self.deferred = True
        try:
            yield
        finally:
            self.deferred = False


def watch_signals(report: Report, what_next: str, *, launched: bool = False) -> StopRequest:
    """Listens for signals for the rest of the process.

    A thread does the listening, because Python runs a handler only in the main thread, and only once that is back from
    a call that may last a whole step.
    """
    request = StopRequest()
    receiver, sender = os.pipe()
    os.set_blocking(sender, False)
    signal.set_wakeup_fd(sender)
    watched = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        watched.append(signal.SIGHUP)

    def note(number: int, *_: object) -> None:
        """The main thread does this too, since it may see a child die of the signal before the listener wakes."""
        if request.deferred and request.signal is None:
            request.signal = signal.Signals(number)

    for number in watched:
        signal.signal(number, note)
    _spare_forked_children()
    # The terminal's Ctrl-C reaches only torchrun, which passes a second one on as SIGTERM.
    way_out = "" if launched else " Press Ctrl-C to leave at once."

    def listen() -> None:
        asked_at = 0.0
        while True:
            if (number := os.read(receiver, 1)[0]) not in watched:
                continue
            received = signal.Signals(number)
            if not request.deferred:
                _leave_at_once(received, what_next)
            if not asked_at:
                note(received)
                report(Notice(f"{received.name}: stopping after this step.{way_out}"))
                asked_at = time.monotonic()
            elif received == signal.SIGINT and time.monotonic() - asked_at > _ECHO_SECONDS:
                _leave_at_once(received, what_next)

    threading.Thread(target=listen, name="signals", daemon=True).start()
    return request


def _spare_forked_children() -> None:
    """A reward may fork and then terminate its child, which would otherwise live on and report the signal as ours."""

    def in_child() -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        allow()

    hold = partial(signal.pthread_sigmask, signal.SIG_BLOCK, [signal.SIGTERM])
    allow = partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, [signal.SIGTERM])
    os.register_at_fork(before=hold, after_in_parent=allow, after_in_child=in_child)


def _leave_at_once(received: signal.Signals, what_next: str) -> None:
    """No cleaning up is needed: the run folder is made to survive a kill at any moment."""
    show_cursor = "\x1b[?25h\n" if os.isatty(2) else ""
    with suppress(OSError):
        os.write(2, f"{show_cursor}Stopped by {received.name}. {what_next}\n".encode())
    os._exit(128 + received)


def after_a_stop(settings: OutputSettings, restart: bool) -> str:
    if settings.checkpoint_every is None:
        return "output.checkpoint_every is null, so nothing was saved."
    if restart:
        return "The same command, without --restart, goes on from the last checkpoint."
    return "The same command goes on from the last checkpoint."
