"""What reading and writing past the page cache takes."""

import ctypes
import errno
import fcntl
import mmap
import os
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

# Of the arrays in stores and checkpoints. It is part of their format, and so the same whatever the machine's pages.
_ARRAY_ALIGNMENT = 4096

# Not os.posix_fallocate: where the file system lacks the call, glibc imitates it with a write for each block.
_fallocate = ctypes.CDLL(None, use_errno=True).fallocate
_fallocate.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64


def page_size() -> int:
    """Direct transfers begin and end on these. Most Arm servers have 64 KiB."""
    return mmap.PAGESIZE


def bypass_page_cache(descriptor: int) -> None:
    """The cache would compete with the model for RAM, and is slower. Transfers must then be of whole pages."""
    if_supported(lambda: fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT))


def page_buffer(byte_count: int) -> NDArray[np.uint8]:
    """Memory that starts on a page."""
    spare = np.empty(byte_count + page_size(), np.uint8)
    start = -spare.ctypes.data % page_size()
    return spare[start : start + byte_count]


def whole_pages(byte_count: int) -> int:
    return -(-byte_count // page_size()) * page_size()


def padded(byte_count: int) -> int:
    """What an array of this size takes in a store or a checkpoint."""
    return -(-byte_count // _ARRAY_ALIGNMENT) * _ARRAY_ALIGNMENT


def write_all(descriptor: int, content: NDArray[np.uint8], offset: int) -> None:
    done = 0
    while done < len(content):
        done += _transfer(os.pwrite, descriptor, content[done:].data, offset + done)


def read_at_least(descriptor: int, target: NDArray[np.uint8], offset: int, byte_count: int) -> bool:
    """Fills this much of `target`, or more. Returns False if the file ends first."""
    done = 0
    while done < byte_count:
        count = _transfer(os.preadv, descriptor, [target[done:].data], offset + done)
        if not count:
            return False
        done += count
    return True


def _transfer(call: Callable[..., int], descriptor: int, memory: object, offset: int) -> int:
    try:
        return call(descriptor, memory, offset)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
    # Some file systems accept O_DIRECT and then want more than a page's alignment. The page cache takes any.
    fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)
    return call(descriptor, memory, offset)


def reserve_space(descriptor: int, offset: int, byte_count: int) -> bool:
    """Has the file system set these bytes aside without writing them. Returns whether it could."""

    def reserve() -> None:
        while _fallocate(descriptor, 0, offset, byte_count):
            number = ctypes.get_errno()
            if number != errno.EINTR:
                raise OSError(number, os.strerror(number))

    return if_supported(reserve)


def if_supported(call: Callable[[], object]) -> bool:
    """Returns whether the file system could do it."""
    try:
        call()
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS):
            raise
        return False
    return True
