"""Tensors in a file, for the state that RAM has no room for.

The file has no name, so the kernel takes it back when the process ends, however it ends. It is read and written, never
mapped: a mapping would count as the process's RAM, and a fault under it would be a SIGBUS.
"""

import errno
import fcntl
import os
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from megatrain_cli.errors import DiskError, DoesNotFitError, InputError
from megatrain_cli.hardware import direct_io
from megatrain_cli.hardware.memory.host import ShareFile
from megatrain_cli.quantities import MIB, format_bytes

Bytes = NDArray[np.uint8]


class DiskMemory:
    """The file. Any threads may read and write at once, as long as no byte that one writes is another's."""

    def __init__(self, folder: Path, share: ShareFile | None = None) -> None:
        """With `share`, all the ranks of a machine use one file, and must reserve the same tensors in it."""

        def create() -> int:
            with tempfile.TemporaryFile(dir=folder, prefix=".megatrain-") as file:
                return os.dup(file.fileno())

        self._folder = folder
        self._is_shared = share is not None
        try:
            self._descriptor = share(create) if share else create()
        except OSError as error:
            raise InputError(
                f"resources.disk_dir: no file can be made in {folder} ({error.strerror}). Choose another folder."
            ) from error
        self.close = weakref.finalize(self, os.close, self._descriptor)
        direct_io.bypass_page_cache(self._descriptor)
        self._page = direct_io.page_size()
        self._size = 0
        self._shared_pages = threading.Lock()

    def zeros(self, size: int, dtype: torch.dtype, *, pin_from: int | None = None) -> "DiskTensor":
        """The space is reserved now. The element `pin_from` starts a page, so that the link's copies need no other."""
        start = self._size + -(pin_from or 0) * dtype.itemsize % self._page
        end = direct_io.whole_pages(start + size * dtype.itemsize)
        with self._explaining("cannot be given room"):
            try:
                if end > self._size and not direct_io.reserve_space(self._descriptor, self._size, end - self._size):
                    zeros = direct_io.page_buffer(16 * MIB)
                    zeros.fill(0)
                    for offset in range(self._size, end, len(zeros)):
                        direct_io.write_all(self._descriptor, zeros[: end - offset], offset)
            except OSError as error:
                if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    raise
                raise DoesNotFitError(
                    f"resources.disk_dir: {self._folder} took only {format_bytes(self._size)} of the model's state "
                    f"({error.strerror}). Make room there, or choose another disk."
                ) from error
        self._size = end
        return DiskTensor(self, start, size, dtype)

    def expect(self, byte_count: int) -> None:
        """Reserves the file's start if that takes no writing. For a probe, which reads only what it has written."""
        with self._explaining("cannot be given room"):
            direct_io.reserve_space(self._descriptor, 0, byte_count)

    def read(self, offset: int, count: int) -> Bytes:
        slack = offset % self._page
        pages = direct_io.page_buffer(direct_io.whole_pages(slack + count))
        self._read_pages(offset - slack, pages)
        return pages[slack : slack + count]

    def read_into(self, offset: int, target: Bytes) -> None:
        if offset % self._page or len(target) % self._page or target.ctypes.data % self._page:
            target[:] = self.read(offset, len(target))
        else:
            self._read_pages(offset, target)

    def write(self, offset: int, content: Bytes) -> None:
        first = min(-offset % self._page, len(content))
        last = first + (len(content) - first) // self._page * self._page
        pages = content[first:last]
        if pages.ctypes.data % self._page:
            pages = direct_io.page_buffer(last - first)
            pages[:] = content[first:last]
        self._write_pages(offset + first, pages)
        for start, edge in ((offset, content[:first]), (offset + last, content[last:])):
            if len(edge):
                with self._shared_pages, self._kept_from_other_ranks(start):
                    page = self.read(start - start % self._page, self._page)
                    page[start % self._page :][: len(edge)] = edge
                    self._write_pages(start - start % self._page, page)

    @contextmanager
    def _kept_from_other_ranks(self, offset: int) -> Iterator[None]:
        def lock(how: int) -> None:
            if self._is_shared:
                with self._explaining("cannot be locked"):
                    fcntl.lockf(self._descriptor, how, self._page, offset - offset % self._page)

        lock(fcntl.LOCK_EX)
        try:
            yield
        finally:
            lock(fcntl.LOCK_UN)

    def _read_pages(self, offset: int, pages: Bytes) -> None:
        with self._explaining("cannot be read"):
            if not direct_io.read_at_least(self._descriptor, pages, offset, len(pages)):
                raise OSError(errno.EIO, "its file is cut short")

    def _write_pages(self, offset: int, pages: Bytes) -> None:
        with self._explaining("cannot be written"):
            direct_io.write_all(self._descriptor, pages, offset)

    @contextmanager
    def _explaining(self, fault: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise DiskError(f"The state in {self._folder} (resources.disk_dir) {fault}", error) from error


@dataclass(frozen=True)
class DiskTensor:
    """A flat tensor in the file. As with torch's, a slice or a view is the same memory."""

    memory: DiskMemory
    offset: int
    size: int
    dtype: torch.dtype

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, span: slice) -> "DiskTensor":
        indices = range(self.size)[span]
        return replace(self, offset=self.offset + indices.start * self.dtype.itemsize, size=len(indices))

    def view(self, dtype: torch.dtype) -> "DiskTensor":
        return replace(self, size=self.size * self.dtype.itemsize // dtype.itemsize, dtype=dtype)

    def read_into(self, target: torch.Tensor) -> None:
        self.memory.read_into(self.offset, self._bytes_of(target))

    def copy_(self, source: torch.Tensor) -> None:
        self.memory.write(self.offset, self._bytes_of(source))

    def _bytes_of(self, alike: torch.Tensor) -> Bytes:
        assert (len(alike), alike.dtype) == (self.size, self.dtype)
        return alike.view(torch.uint8).numpy()


# Where a tensor lives, off the device.
HostTensor = torch.Tensor | DiskTensor
