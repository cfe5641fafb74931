"""The model's weights and AdamW moments, in flat host tensors, a unit at a time."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from megatrain_cli.events import Report, counter
from megatrain_cli.hardware.host_memory import HostMemory
from megatrain_cli.plan.layout import Unit


class UnitState:
    """One unit's fp32 weights and moments. `working` holds the weights as the device wants them.

    For fp32 arithmetic that is the weights themselves. For bf16, each weight is split in two 16-bit planes:
    `working` is the weight rounded to bf16, and `remainder` is what must be added to its bits to get the fp32 weight
    back. So there is no third copy, and no cast before an upload.
    """

    def __init__(self, unit: Unit, dtype: torch.dtype, memory: HostMemory) -> None:
        self.unit = unit
        self.working = memory.zeros(unit.size, dtype, pin=True)
        # The host's threads use arrays: every torch call gives up the GIL, and may start threads of its own.
        self.working_array = as_array(self.working)
        self.remainder = as_array(memory.zeros(unit.size, torch.int16)) if dtype == torch.bfloat16 else None
        self.first_moment = as_array(memory.zeros(unit.size, torch.float32))
        self.second_moment = as_array(memory.zeros(unit.size, torch.float32))

    def write(self, start: int, weights: NDArray[np.float32]) -> None:
        span = slice(start, start + len(weights))
        if self.remainder is None:
            self.working_array[span] = weights
            return
        bits = weights.view(np.int32)
        # Ties round away from zero. Rounding them to even would need a remainder of +32768, which int16 lacks.
        rounded = bits + np.int32(0x8000)
        rounded >>= 16
        self.working_array[span] = rounded
        self.remainder[span] = bits

    def read(self, start: int, stop: int) -> NDArray[np.float32]:
        if self.remainder is None:
            return self.working_array[start:stop].copy()
        bits = self.working_array[start:stop].astype(np.int32)
        bits <<= 16
        bits += self.remainder[start:stop]
        return bits.view(np.float32)


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """The same memory. numpy has no bf16, so that comes as its bits."""
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


Store = dict[Unit, UnitState]


def allocate_store(units: Sequence[Unit], dtype: torch.dtype, memory: HostMemory, report: Report) -> Store:
    store: Store = {}
    advance = counter(report, "Reserving RAM", 12 * sum(unit.size for unit in units))
    for unit in units:
        store[unit] = UnitState(unit, dtype, memory)
        advance(12 * unit.size)
    return store
