"""Unpacks files within limits, so that a small one cannot keep a reader busy for minutes."""

import io
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from xopen import xopen

from megatrain_cli.data.records import SourceError
from megatrain_cli.errors import DiskError

# Enough for the first look at a file to get past any blank lines.
BUFFER_BYTES = 2**16
MOST_LAYERS = 3

# Text shrinks 3 to 20 times, and rows that share a long prompt a few hundred times.
_MOST_EXPANSION = 1000
_BYTES_ALWAYS_ALLOWED = 2**28
# Each row or line costs time, however short it is.
_BYTES_A_ROW = 100


class DamagedError(SourceError):
    """A file cannot be unpacked to its end."""

    def __init__(self, name: str, cause: Exception) -> None:
        super().__init__(f"{name} is cut off or damaged ({cause}). Copy or download it again.")


@dataclass
class Allowance:
    """The size that a file may unpack to, through all of its layers."""

    name: str
    file_bytes: float  # infinite for a pipe, which has no size and so no limit
    spent: int = 0

    @property
    def most_bytes(self) -> float:
        return max(_BYTES_ALWAYS_ALLOWED, _MOST_EXPANSION * self.file_bytes)

    def check(self, byte_count: int) -> None:
        """Refuses a size past the limit, such as one that the file declares before it is unpacked."""
        if byte_count > self.most_bytes:
            raise SourceError(
                f"{self.name} unpacks to more than {_MOST_EXPANSION:,} times its size, the limit, with each row or "
                f"line counted as {_BYTES_A_ROW} bytes more. If it is meant to, unpack it, or save it as plain JSONL."
            )

    def spend(self, byte_count: int, rows: int) -> None:
        self.spent += byte_count + rows * _BYTES_A_ROW
        self.check(self.spent)


class _Metered(io.RawIOBase):
    """A decompressor's output, which is spent from an allowance."""

    def __init__(self, stream: Any, allowance: Allowance) -> None:
        self._stream = stream
        self._allowance = allowance

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count: int = self._stream.readinto(buffer)
        except SourceError:  # of the layer around this one
            raise
        except Exception as error:  # each codec has exceptions of its own
            raise DamagedError(self._allowance.name, error) from error
        block = np.frombuffer(buffer, np.uint8, count)
        lines = max(int(np.count_nonzero(block == line_end)) for line_end in b"\r\n")
        self._allowance.spend(count, lines)
        return count


def metered(unpacked: IO[bytes], allowance: Allowance) -> io.BufferedReader:
    return io.BufferedReader(_Metered(unpacked, allowance), BUFFER_BYTES)


def decompressed(stream: io.BufferedReader, allowance: Allowance) -> io.BufferedReader:
    """The stream less one layer of gzip, bzip2, xz or zstd, or else the stream itself."""
    # pzstd opens its output with a skippable frame, which xopen does not know for zstd.
    is_pzstd = stream.peek(4).startswith(b"\x50\x2a\x4d\x18")
    unpacked = xopen(stream, "rb", threads=0, format="zst" if is_pzstd else None)
    return stream if unpacked is stream else metered(unpacked, allowance)


def check_first_bytes(head: bytes, name: str) -> None:
    """Refuses a file whose start expands too far, before any time goes into its rows."""
    allowance = Allowance(name, len(head))
    stream: Any = io.BufferedReader(io.BytesIO(head))
    with suppress(DamagedError):  # it is cut off, after all. Reading the file reports true damage
        for _ in range(MOST_LAYERS):
            stream = decompressed(stream, allowance)
        while stream.read(BUFFER_BYTES):
            pass


@contextmanager
def seekable(stream: io.BufferedReader) -> Iterator[IO[bytes]]:
    """The stream, or a copy of it on disk. Parquet and zip are read from the end, which a decompressor cannot reach."""
    if stream.seekable():
        yield stream
        return
    with tempfile.TemporaryFile() as copy:
        try:
            shutil.copyfileobj(stream, copy)
        except OSError as error:
            raise DiskError(f"The data could not be unpacked in {tempfile.gettempdir()} (TMPDIR)", error) from error
        yield copy
