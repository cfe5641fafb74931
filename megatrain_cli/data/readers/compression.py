"""Unpacks files within limits, so that a small one cannot keep a reader busy for minutes."""

import io
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Any

from xopen import xopen

from megatrain_cli.data.records import SourceError
from megatrain_cli.errors import DiskError

# Enough for the first look at a file to get past any blank lines.
BUFFER_BYTES = 2**16
MOST_LAYERS = 3

# Text shrinks 3 to 20 times, and rows that share a long prompt a few hundred times.
_MOST_EXPANSION = 1000
# Parquet and zip are compressed already, and are unpacked on a disk.
_MOST_EXPANSION_ON_DISK = 100
_BYTES_ALWAYS_ALLOWED = 2**28
# Each row costs time, however short it is. Rows that differ take more than a byte each.
_MOST_ROWS_A_BYTE = 10
_ROWS_ALWAYS_ALLOWED = 3_000_000


class DamagedError(SourceError):
    """A file cannot be unpacked to its end."""

    def __init__(self, name: str, cause: Exception) -> None:
        super().__init__(f"{name} is cut off or damaged ({cause}). Copy or download it again.")


@dataclass
class Allowance:
    """The bytes and rows that a file may unpack to, through all of its layers."""

    name: str
    file_bytes: float  # infinite for a pipe, which has no size and so no limit
    times: int = _MOST_EXPANSION
    bytes_spent: int = 0
    rows_spent: int = 0

    @property
    def most_bytes(self) -> float:
        return max(_BYTES_ALWAYS_ALLOWED, self.times * self.file_bytes)

    def check(self, byte_count: int, rows: int = 0) -> None:
        """Refuses a size past the limit, such as one that the file declares before it is unpacked."""
        advice = "If it is meant to, unpack it, or save its rows as plain JSONL."
        if byte_count > self.most_bytes:
            raise SourceError(f"{self.name} unpacks to more than {self.times:,} times its size, the limit. {advice}")
        if rows > max(_ROWS_ALWAYS_ALLOWED, _MOST_ROWS_A_BYTE * self.file_bytes):
            limit = f"{_MOST_ROWS_A_BYTE} rows or lines for each of its bytes"
            raise SourceError(f"{self.name} unpacks to more than {limit}, the limit. {advice}")

    def spend(self, byte_count: int = 0, rows: int = 0) -> None:
        self.bytes_spent += byte_count
        self.rows_spent += rows
        self.check(self.bytes_spent, self.rows_spent)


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
        self._allowance.spend(count)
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
        while block := stream.read(BUFFER_BYTES):
            allowance.spend(rows=block.count(b"\n"))


@contextmanager
def seekable(stream: io.BufferedReader, allowance: Allowance) -> Iterator[IO[bytes]]:
    """The stream, or a copy of it on disk. Parquet and zip are read from the end, which a decompressor cannot reach."""
    if stream.seekable():
        yield stream
        return
    on_disk = Allowance(allowance.name, allowance.file_bytes, _MOST_EXPANSION_ON_DISK)
    with tempfile.TemporaryFile() as copy:
        while chunk := stream.read(BUFFER_BYTES):
            on_disk.spend(len(chunk))
            try:
                copy.write(chunk)
            except OSError as error:
                raise DiskError(f"The data could not be unpacked in {tempfile.gettempdir()} (TMPDIR)", error) from error
        yield copy
