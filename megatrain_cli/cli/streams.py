"""Standard output and standard error, when they are closed, are on a full disk, or have lost their reader."""

import errno
import io
import os
import select
import sys
from typing import Any, TextIO

from megatrain_cli.errors import MegatrainError, RunError


class ReaderGoneError(MegatrainError):
    """Whoever was reading the result has had enough, as `head` does. That needs no message."""


class _StandardFile(io.FileIO):
    """A standard stream that drops what it cannot write, so that no library's or reward's message ends a run."""

    def __init__(self, descriptor: int, *, was_closed: bool) -> None:
        super().__init__(descriptor, "w", closefd=False)
        self._was_closed = was_closed

    def write(self, content: Any) -> int:
        try:
            if self._was_closed:
                raise OSError(errno.EBADF, "it is closed")
            while not (written := super().write(content)) and memoryview(content).nbytes:
                select.select([], [self], [])  # a full pipe, which another process has made non-blocking
            return written
        except OSError as error:
            # Other failures, such as a full disk, may pass: the next write tries again.
            if error.errno in (errno.EPIPE, errno.EIO):  # a pipe's reader has gone, or a terminal's
                _point_at_nothing(self.fileno())  # for child processes, which write here too
            self._note_failure(error)
            return memoryview(content).nbytes

    def _note_failure(self, error: OSError) -> None:
        pass


class StandardOutput(_StandardFile):
    """Standard output. Its first failure ends a command whose result goes here, and only warns any other."""

    carries_the_result = True
    _has_failed = False

    def _note_failure(self, error: OSError) -> None:
        if self._has_failed:
            return
        self._has_failed = True
        problem = f"Standard output cannot be written: {error.strerror}."
        if error.errno == errno.EPIPE:
            if self.carries_the_result:
                raise ReaderGoneError from error
        elif self.carries_the_result:
            raise RunError(f"{problem} The result is incomplete. Send it somewhere else, or make room.") from error
        else:
            print(f"warning: {problem} Only its text is lost.", file=sys.stderr)


def guard_standard_streams() -> StandardOutput:
    """Replace `sys.stdout` and `sys.stderr` for the rest of the process."""
    # Python leaves None for a stream that was closed. The next file to be opened would take its descriptor, and get
    # whatever a library prints.
    for descriptor, stream in enumerate((sys.stdin, sys.stdout, sys.stderr)):
        if stream is None:
            _point_at_nothing(descriptor)
    output = StandardOutput(1, was_closed=sys.stdout is None)
    sys.stdout = _as_text(output, sys.stdout)
    sys.stderr = _as_text(_StandardFile(2, was_closed=sys.stderr is None), sys.stderr)
    return output


def _as_text(file: _StandardFile, original: TextIO | None) -> TextIO:
    encoding = "utf-8"
    line_buffering = False
    if isinstance(original, io.TextIOWrapper):
        encoding = original.encoding
        line_buffering = original.line_buffering or original.write_through
    return io.TextIOWrapper(io.BufferedWriter(file), encoding, "backslashreplace", line_buffering=line_buffering)


def _point_at_nothing(descriptor: int) -> None:
    nothing = os.open(os.devnull, os.O_RDWR)
    if nothing == descriptor:  # which was closed, and so the lowest free one
        os.set_inheritable(descriptor, True)
    else:
        os.dup2(nothing, descriptor)
        os.close(nothing)
