"""Reads some rows of a table's weights, from RAM or from disk."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.core.buffers import DISK_PIECE_SIZE, DISK_THREADS
from megatrain_cli.distributed import heartbeat
from megatrain_cli.hardware.memory.disk import DiskTensor
from megatrain_cli.state.unit_state import UnitState
from megatrain_cli.system.host import usable_cores

_TASK_SIZE = 2**20  # values that a thread copies from RAM at once


def gather_rows(state: UnitState, ids: NDArray[np.int64], rows: NDArray[np.generic]) -> None:
    """Fills `rows` with those of the working weights. `ids` must be sorted, and within the table."""
    width = rows.shape[1]
    if isinstance(state.uploaded, DiskTensor):  # rows that lie near each other come in one read
        cuts = (np.flatnonzero(np.diff(ids * width // DISK_PIECE_SIZE)) + 1).tolist()
        threads = DISK_THREADS
    else:
        step = max(1, _TASK_SIZE // width)
        cuts = list(range(step, len(ids), step))
        threads = usable_cores()

    def gather(span: slice) -> None:
        wanted = ids[span]
        block = state.working[int(wanted[0]) * width : int(wanted[-1] + 1) * width].reshape(-1, width)
        # In its default mode, numpy would write to a temporary first.
        block.take(wanted - wanted[0], axis=0, out=rows[span], mode="clip")
        heartbeat.beat()

    with ThreadPoolExecutor(threads, thread_name_prefix="rows") as pool:
        list(pool.map(gather, (slice(*ends) for ends in pairwise([0, *cuts, len(ids)]))))
