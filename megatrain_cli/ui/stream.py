"""Standard error, as the display writes to it. cli/streams.py sees to it that a failed write ends no run."""

import io
from typing import TextIO


class ForgivingStream(io.TextIOBase):
    """Flushes every write, and escapes what the encoding lacks."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return self._stream.encoding or "utf-8"

    def isatty(self) -> bool:
        return is_terminal(self._stream)

    def write(self, text: str) -> int:
        if not self._stream.closed:  # as a user's reward may leave it
            self._stream.write(text.encode(self.encoding, "backslashreplace").decode(self.encoding))
            self._stream.flush()
        return len(text)


def is_terminal(stream: TextIO) -> bool:
    return not stream.closed and stream.isatty()
