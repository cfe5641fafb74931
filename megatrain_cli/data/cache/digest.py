"""A large file's hash, taken on several threads so that neither one core nor the disk's latency sets the pace."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import IO

import xxhash

Advance = Callable[[int], None]

_PIECE_BYTES = 2**22
_THREADS = 8


def digest_of(file: IO[bytes], size: int, advance: Advance = lambda _: None) -> bytes:
    """Of its first `size` bytes."""

    def of_piece(start: int) -> bytes:
        return xxhash.xxh3_128_digest(os.pread(file.fileno(), min(_PIECE_BYTES, size - start), start))

    whole = xxhash.xxh3_128()
    starts = range(0, size, _PIECE_BYTES)
    with ThreadPoolExecutor(_THREADS) as threads:
        for start, digest in zip(starts, threads.map(of_piece, starts), strict=True):
            whole.update(digest)
            advance(min(_PIECE_BYTES, size - start))
    return whole.digest()
