"""Arrays that live in files, and do not stay in the process's memory once they have been read."""

import mmap
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TypeVar

import numpy as np
from numpy.typing import NDArray

BLOCK_ITEMS = 2**21

_BUFFER_BYTES = 2**23
# Touching one page may map all that share its page table.
_MAPPED_TOGETHER = 2**21

Item = TypeVar("Item", bound=np.generic)


def map_file(file: IO[bytes]) -> NDArray[np.uint8]:
    """The file's bytes, which stay valid after it is closed, replaced or deleted."""
    return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype=np.uint8)


def take(array: NDArray[Item], start: int, stop: int) -> NDArray[Item]:
    """A slice of the array. If that is mapped, the slice is a copy, and its pages are given back.

    Mapped pages count as the process's memory, so an epoch would otherwise outgrow the plan by the size of the data.
    """
    part = array[start:stop]
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    mapping = getattr(root.base, "obj", None)
    if not isinstance(mapping, mmap.mmap) or not len(part):
        return part
    copy = part.copy()
    origin = root.ctypes.data
    address = part.ctypes.data
    first = max(origin, address - address % _MAPPED_TOGETHER)
    end = address + part.nbytes
    mapping.madvise(mmap.MADV_DONTNEED, first - origin, end + -end % _MAPPED_TOGETHER - first)
    return copy


def blocks(array: NDArray[Item]) -> Iterator[NDArray[Item]]:
    return (take(array, start, start + BLOCK_ITEMS) for start in range(0, len(array), BLOCK_ITEMS))


class Spool:
    """Bytes that pile up in a nameless file in `folder`, or in memory from when that fails."""

    def __init__(self, folder: Path | None, failed: Callable[[OSError], None]) -> None:
        self._folder = folder
        self._failed = failed
        self._file: IO[bytes] | None = None
        self._buffer = bytearray()

    def add(self, content: bytes) -> None:
        for start in range(0, len(content), _BUFFER_BYTES):  # so that a long document is not held twice
            self._buffer += content[start : start + _BUFFER_BYTES]
            if self._folder is not None and len(self._buffer) >= _BUFFER_BYTES:
                self._flush()

    def finish(self, dtype: type[Item]) -> NDArray[Item]:
        if self._file is not None:
            self._flush()
            with self._file as file:
                if not self._buffer:
                    return map_file(file).view(dtype)
                if file.tell():  # the part that there was room for
                    self._buffer[:0] = map_file(file).data
        return np.frombuffer(self._buffer, dtype=dtype)

    def _flush(self) -> None:
        try:
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
            while self._buffer:
                written = self._file.write(self._buffer)
                del self._buffer[:written]
        except OSError as error:
            self._failed(error)
            self._folder = None
