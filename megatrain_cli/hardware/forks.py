"""A user's reward may fork. Its children must not keep a copy of the state, nor outlive the run with its files open."""

import ctypes
import mmap
import os
import signal
import threading
from contextlib import suppress
from weakref import WeakSet

_PR_SET_PDEATHSIG = 1
_MADV_WIPEONFORK = 18
# A child sees zeros in these. Otherwise each page that the run then wrote would be in RAM twice.
withheld_from_forks: WeakSet[mmap.mmap] = WeakSet()


def guard_forks() -> None:
    """Makes every later fork die with its parent. An orphan would hold the folder's lock, the GPU and the sockets."""
    prctl = ctypes.CDLL(None).prctl
    forking = threading.local()

    def before() -> None:
        forking.parent = os.getpid()
        forking.from_main_thread = threading.current_thread() is threading.main_thread()
        for mapping in list(withheld_from_forks):
            with suppress(OSError):  # not every kernel has it
                mapping.madvise(_MADV_WIPEONFORK)

    def in_child() -> None:
        parent = forking.parent

        def die_if_orphaned(*_: object) -> None:
            if os.getppid() != parent:
                signal.raise_signal(signal.SIGKILL)

        # The kernel sends this when the thread that forked ends. Only the main thread's end is sure to be the run's,
        # so another's child gets a signal that is harmless by itself, and looks.
        number = signal.SIGKILL if forking.from_main_thread else signal.SIGURG
        if not forking.from_main_thread:
            signal.signal(number, die_if_orphaned)
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))
        die_if_orphaned()

    os.register_at_fork(before=before, after_in_child=in_child)
