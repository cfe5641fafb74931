"""Standard error, for a run that has to outlive whoever was reading it."""

import errno
import io
import os
from contextlib import suppress
from typing import TextIO

_READER_GONE = (errno.EPIPE, errno.EIO)


class ForgivingStream(io.TextIOBase):
    """Flushes every write, escapes what the encoding lacks, and drops what cannot be written."""

    def __init__(self, stream: TextIO | None) -> None:
        # Python sets sys.stderr to None in a process that starts with it closed.
        self._stream = stream

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return getattr(self._stream, "encoding", None) or "utf-8"

    def isatty(self) -> bool:
        return is_terminal(self._stream)

    def write(self, text: str) -> int:
        if self._stream is not None:
            try:
                self._stream.write(text.encode(self.encoding, "backslashreplace").decode(self.encoding))
                self._stream.flush()
            except (OSError, ValueError) as error:
                # Other failures, such as a full disk, may pass: the next write tries again.
                if isinstance(error, OSError) and error.errno in _READER_GONE:
                    _point_at_nothing(self._stream)
        return len(text)


def is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and not stream.closed and stream.isatty()


def _point_at_nothing(stream: TextIO) -> None:
    # Libraries write here too, and Python exits with status 120 if its own last flush fails.
    with suppress(OSError, ValueError), open(os.devnull, "wb") as nothing:  # noqa: PTH123
        os.dup2(nothing.fileno(), stream.fileno())
