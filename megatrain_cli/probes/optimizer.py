"""Times the host's update kernel, on as many threads as a run gives it."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from megatrain_cli.core.buffers import PROBE_PARAMETERS
from megatrain_cli.core.layout import ALIGNMENT, lay_out
from megatrain_cli.hardware.device import Device
from megatrain_cli.hardware.memory.host import HostMemory
from megatrain_cli.optim import apply_rule
from megatrain_cli.recipe.schema import OptimizerSettings
from megatrain_cli.state.unit_state import HostState
from megatrain_cli.state.values import as_array
from megatrain_cli.system.host import bytes_possible

SECONDS = 0.4
_PIECE_SIZE = 2**22


class OptimizerProbe:
    """Updates a stand-in unit in the default format, a share of it on each thread."""

    def __init__(self, threads: int, dtype: torch.dtype) -> None:
        memory = HostMemory(Device(), lambda _: None)
        self._threads = threads
        self._share = min(PROBE_PARAMETERS, bytes_possible() // 64) // threads // ALIGNMENT * ALIGNMENT
        self._state = HostState(lay_out("probe", [(("probe",), (threads, self._share))]), dtype, memory)
        self._gradient = as_array(memory.zeros(threads * self._share, dtype).fill_(0.01))
        self._hyper = apply_rule.hyperparameters(OptimizerSettings(), 1, 1e-5, 1.0)
        apply_rule.on_host(self._state, 0, self._gradient[:ALIGNMENT], self._hyper)  # compiles it

    def gparams_per_second(self) -> float:
        start = time.perf_counter()
        with ThreadPoolExecutor(self._threads) as pool:
            updated = sum(pool.map(partial(self._work, start + SECONDS), range(self._threads)))
        return updated / (time.perf_counter() - start) / 1e9

    def _work(self, deadline: float, thread: int) -> int:
        updated = 0
        while not updated or time.perf_counter() < deadline:
            offset = updated % self._share
            start = thread * self._share + offset
            size = min(_PIECE_SIZE, self._share - offset)
            apply_rule.on_host(self._state, start, self._gradient[start : start + size], self._hyper)
            updated += size
        return updated
