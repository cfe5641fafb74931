"""Compressed files, unpacked within their allowance."""

import io
from contextlib import suppress
from typing import IO, Any

from xopen import xopen

from megatrain_cli.data.readers.expansion import Allowance
from megatrain_cli.data.records import SourceError

# Enough for the first look at a file to get past any blank lines.
BUFFER_BYTES = 2**16
MOST_LAYERS = 3


class DamagedError(SourceError):
    """A file cannot be unpacked to its end."""

    def __init__(self, name: str, cause: Exception) -> None:
        super().__init__(f"{name} is cut off or damaged ({cause}). Copy or download it again.")


class _Metered(io.RawIOBase):
    """A decompressor's output, which is spent from an allowance."""

    def __init__(self, stream: Any, name: str, allowance: Allowance) -> None:
        self._stream = stream
        self._name = name
        self._allowance = allowance

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count: int = self._stream.readinto(buffer)
        except SourceError:  # of the layer around this one
            raise
        except Exception as error:  # each codec has exceptions of its own
            raise DamagedError(self._name, error) from error
        self._allowance.spend(count)
        return count


def metered(unpacked: IO[bytes], name: str, allowance: Allowance) -> io.BufferedReader:
    return io.BufferedReader(_Metered(unpacked, name, allowance), BUFFER_BYTES)


def decompressed(stream: io.BufferedReader, name: str, allowance: Allowance) -> io.BufferedReader:
    """The stream less one layer of gzip, bzip2, xz or zstd, or else the stream itself."""
    # pzstd opens its output with a skippable frame, which xopen does not know for zstd.
    is_pzstd = stream.peek(4).startswith(b"\x50\x2a\x4d\x18")
    unpacked = xopen(stream, "rb", threads=0, format="zst" if is_pzstd else None)
    return stream if unpacked is stream else metered(unpacked, name, allowance)


def check_first_bytes(head: bytes, name: str) -> None:
    """Refuses a file whose start expands too far, before any time goes into its rows."""
    allowance = Allowance(name, len(head))
    stream: Any = io.BufferedReader(io.BytesIO(head))
    with suppress(DamagedError):  # it is cut off, after all. Reading the file reports true damage
        for _ in range(MOST_LAYERS):
            stream = decompressed(stream, name, allowance)
        lines = 0
        while block := stream.read(BUFFER_BYTES):
            lines += block.count(b"\n")
            allowance.check_rows(lines)
