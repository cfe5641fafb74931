"""The host's memory, copied by all its cores."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from megatrain_cli.core.buffers import PROBE_BYTES
from megatrain_cli.system.host import bytes_possible, usable_cores

_ROUNDS = 8


def host_copy_gb_per_s() -> float:
    """The rate of copying. Each byte counts once, though it is both read and written."""
    threads = usable_cores()
    shares = np.ones((threads, 2, min(4 * PROBE_BYTES, bytes_possible() // 8) // threads), np.uint8)

    def copy(share: np.ndarray) -> None:
        for _ in range(_ROUNDS):
            np.copyto(share[0], share[1])

    with ThreadPoolExecutor(threads) as pool:
        start = time.perf_counter()
        list(pool.map(copy, shares))
        return _ROUNDS * shares.nbytes / 2 / (time.perf_counter() - start) / 1e9
