"""How fast the ranks exchange gradients and weights, with all of them at it."""

import time
from collections.abc import Callable
from contextlib import closing

import numpy as np
import torch

from megatrain_cli.core.buffers import EXCHANGE_PIECE_BYTES, PROBE_BYTES
from megatrain_cli.core.rates import ExchangeRates
from megatrain_cli.distributed.channel import collective
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.distributed.reducer import Reducer
from megatrain_cli.hardware.device import Device

_CPU_PROBE_BYTES = 2**20


def measure_exchange(ranks: Ranks, device: Device) -> ExchangeRates:
    """Times each kind of exchange. NCCL also takes its buffers now, before the GPU's free memory is read."""
    topology = ranks.topology
    values = torch.zeros((PROBE_BYTES if device.is_gpu else _CPU_PROBE_BYTES) // 4, device=device.torch)
    weights = np.zeros(min(values.nbytes, EXCHANGE_PIECE_BYTES), np.uint8)

    def gb_per_s(byte_count: float, exchange: Callable[[], None]) -> float | None:
        if not byte_count:
            return None
        for _ in range(2):  # the first connects
            ranks.main.barrier()
            start = time.perf_counter()
            with collective():
                exchange()
            device.synchronize()
        return byte_count / max(ranks.main.gather(time.perf_counter() - start)) / 1e9

    with closing(Reducer(ranks, device)) as reducer:
        reducer.to_all(values).result().end.wait()
        sent = weights.nbytes * topology.per_machine * topology.broadcast_rounds
        return ExchangeRates(
            gb_per_s(values.nbytes * (1 - 1 / topology.per_machine), lambda: reducer.within_machine(values)),
            gb_per_s(values.nbytes if topology.machines > 1 else 0, lambda: reducer.across_machines(values, 0)),
            gb_per_s(sent, lambda: ranks.sending.broadcast(weights, 0)),
        )
