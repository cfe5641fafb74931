"""Compressed files, known by their first bytes rather than their names."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from megatrain_cli.data.readers.expansion import Allowance, Metered
from megatrain_cli.errors import InputError

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
# Enough for the first look at a file to get past any blank lines.
BUFFER_BYTES = 2**16
MOST_WRAPPINGS = 3

_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "zip": rb"PK(\x03\x04|\x05\x06)",
}


def detect_compression(head: bytes) -> str | None:
    return next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, head)), None)


@contextmanager
def decompressed(stream: io.BufferedReader, kind: str, name: str, allowance: Allowance) -> Iterator[io.BufferedReader]:
    with explaining_damage(kind, name), buffered(Metered(_open(stream, kind), allowance)) as unpacked:
        yield unpacked


def check_first_bytes(head: bytes, name: str) -> None:
    """Refuses a file whose start expands too far, before any time goes into its rows. Only that start is unpacked."""
    allowance = Allowance(name, len(head))
    stream = buffered(io.BytesIO(head))
    with suppress(*_DAMAGE):  # it is cut off, after all. Reading the file reports true damage
        for _ in range(MOST_WRAPPINGS):
            kind = detect_compression(stream.peek(BUFFER_BYTES))
            if kind is not None and kind != "zip":
                stream = buffered(Metered(_open(stream, kind), allowance))
        lines = 0
        while block := stream.read(BUFFER_BYTES):
            lines += block.count(b"\n")
            allowance.check_rows(lines)


def buffered(stream: Any) -> io.BufferedReader:
    """Unlike the streams that it wraps, this shows a whole buffer's worth to `peek`."""
    return io.BufferedReader(stream, BUFFER_BYTES)


@contextmanager
def explaining_damage(kind: str, name: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise InputError(
            f"data.path: {name} is cut off or damaged ({kind}: {error}). Copy or download it again."
        ) from error


def _open(stream: io.BufferedReader, kind: str) -> Any:
    if kind == "gzip":
        return gzip.GzipFile(fileobj=stream, mode="rb")
    if kind == "bzip2":
        return bz2.BZ2File(stream)
    if kind == "xz":
        return lzma.LZMAFile(stream)
    import pyarrow  # Python has no zstd of its own before 3.14

    return pyarrow.CompressedInputStream(stream, "zstd")
