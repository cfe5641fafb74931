"""What reading and writing past the page cache takes."""

import errno
import fcntl
import os
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

PAGE = 4096


def bypass_page_cache(descriptor: int) -> None:
    """The cache would compete with the model for RAM, and is slower. Transfers must then be of whole pages."""
    if_supported(lambda: fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT))


def page_buffer(byte_count: int) -> NDArray[np.uint8]:
    """Memory that starts on a page."""
    spare = np.empty(byte_count + PAGE, np.uint8)
    start = -spare.ctypes.data % PAGE
    return spare[start : start + byte_count]


def padded(byte_count: int) -> int:
    return -(-byte_count // PAGE) * PAGE


def write_all(descriptor: int, content: NDArray[np.uint8], offset: int) -> None:
    done = 0
    while done < len(content):
        done += os.pwrite(descriptor, content[done:].data, offset + done)


def if_supported(call: Callable[[], object]) -> bool:
    """Returns whether the file system could do it."""
    try:
        call()
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP):
            raise
        return False
    return True
