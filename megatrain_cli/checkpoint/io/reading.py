"""Reads a piece of a large file. Both functions return bytes `start` to `stop` of what begins at `offset`."""

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from megatrain_cli.checkpoint.tensors import Bytes, DamagedError
from megatrain_cli.errors import DiskError
from megatrain_cli.hardware.direct_io import bypass_page_cache, page_buffer, page_size, read_some, whole_pages


def read_file(path: Path, offset: int, start: int, stop: int) -> Bytes:
    slack = (offset + start) % page_size()
    wanted = slack + stop - start
    buffer = page_buffer(whole_pages(wanted))
    with _opened(path, offset + stop) as descriptor:
        bypass_page_cache(descriptor)
        done = 0
        while done < wanted:
            count = read_some(descriptor, buffer[done:], offset + start - slack + done)
            if not count:
                raise DamagedError(f"{path} is cut short")
            done += count
    return buffer[slack:wanted]


def map_file(path: Path, offset: int, start: int, stop: int) -> Bytes:
    """Only this piece is mapped, so the file never counts as the process's memory."""
    if start == stop:
        return np.empty(0, np.uint8)
    slack = (offset + start) % mmap.ALLOCATIONGRANULARITY
    first = offset + start - slack
    length = slack + stop - start
    with _opened(path, offset + stop) as descriptor:
        # In one request. Faults would ask the disk for a little at a time.
        os.posix_fadvise(descriptor, first, length, os.POSIX_FADV_WILLNEED)
        mapping = mmap.mmap(descriptor, length, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ, offset=first)
    return np.frombuffer(mapping, np.uint8, offset=slack)


@contextmanager
def _opened(path: Path, least_size: int) -> Iterator[int]:
    try:
        with path.open("rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size < least_size:
                raise DamagedError(f"{path} is cut short")
            yield file.fileno()
    except OSError as error:
        raise DiskError(f"{path} cannot be read", error) from error
