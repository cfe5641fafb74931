"""The disk, written and read as checkpoints are, or as the state that lives there is."""

import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import takewhile
from pathlib import Path

import numpy as np

from megatrain_cli.checkpoint.io.reading import read_file
from megatrain_cli.checkpoint.io.writing import filling, free_bytes, in_order
from megatrain_cli.checkpoint.tensors import spans
from megatrain_cli.core.buffers import DISK_PIECE_SIZE, DISK_THREADS
from megatrain_cli.core.rates import DiskRates
from megatrain_cli.hardware.direct_io import page_buffer
from megatrain_cli.hardware.memory.disk import DiskMemory
from megatrain_cli.quantities import GIB, MIB

_MOST_BYTES = 4 * GIB
_PIECE_BYTES = 16 * MIB
_SECONDS = 2


def disk_gb_per_s(folder: Path) -> tuple[float, float]:
    """The rates of writing, with the sync, and of reading. Raises OSError where the folder cannot take a file."""
    most = max(_PIECE_BYTES, min(_MOST_BYTES, free_bytes(folder) // 4))
    # Random, or a disk that compresses would hardly be used.
    piece = np.frombuffer(np.random.default_rng(0).bytes(_PIECE_BYTES), np.uint8)
    with tempfile.TemporaryFile(dir=folder, prefix=".megatrain-") as file:  # it has no name, so a kill leaves nothing
        path = Path(f"/proc/self/fd/{file.fileno()}")
        written = 0
        start = time.perf_counter()
        with filling(file.fileno(), most) as write:
            while written + _PIECE_BYTES <= most and (not written or time.perf_counter() - start < _SECONDS):
                write(piece)
                written += _PIECE_BYTES
        writing = time.perf_counter() - start
        read = 0
        start = time.perf_counter()
        with in_order((partial(read_file, path, 0, *span) for span in spans(written, _PIECE_BYTES)), 4) as pieces:
            for content in pieces:
                read += len(content)
                if time.perf_counter() - start > _SECONDS:
                    break
            return written / writing / 1e9, read / (time.perf_counter() - start) / 1e9


def state_disk_rates(folder: Path) -> DiskRates:
    """The rates with the pieces and the threads that the optimizer uses."""
    piece = page_buffer(4 * DISK_PIECE_SIZE)
    piece[:] = np.frombuffer(np.random.default_rng(0).bytes(len(piece)), np.uint8)
    size = max(len(piece), min(_MOST_BYTES, free_bytes(folder) // 4))
    with closing(DiskMemory(folder)) as disk:
        disk.expect(size)

        def timed(move: Callable[[int], object], byte_count: int) -> tuple[int, float]:
            start = time.perf_counter()
            offsets = range(0, byte_count - len(piece) + 1, len(piece))
            in_time = takewhile(lambda offset: not offset or time.perf_counter() - start < _SECONDS, offsets)
            with in_order((partial(move, offset) for offset in in_time), DISK_THREADS) as results:
                moved = len(piece) * sum(1 for _ in results)
            return moved, moved / (time.perf_counter() - start) / 1e9

        written, writing = timed(lambda offset: disk.write(offset, piece), size)
        return DiskRates(writing, timed(lambda offset: len(disk.read(offset, len(piece))), written)[1])
