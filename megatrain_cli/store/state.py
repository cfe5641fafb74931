"""The model's weights and AdamW moments, in flat host tensors, a unit at a time."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from megatrain_cli.events import Report, counter
from megatrain_cli.hardware.host_memory import HostMemory
from megatrain_cli.plan.layout import Unit


class UnitState:
    """One unit's fp32 weights and moments. `working` holds the weights in the arithmetic's dtype.

    For fp32 that is the weights themselves. For bf16, each weight is split in two 16-bit planes: `working` is the
    weight rounded to bf16, and `remainder` is what must be added to its bits to get the fp32 weight back. So there is
    no third copy, and no cast before an upload.

    `uploaded` is what the device gets. Norms and biases end a unit, and the remainders lie just before `working`, so
    it can begin with theirs. In bf16, a norm's weight near 1 would show no update smaller than 0.4%.
    """

    def __init__(self, unit: Unit, dtype: torch.dtype, memory: HostMemory) -> None:
        self.unit = unit
        split = dtype == torch.bfloat16
        left_behind = unit.decayed_size if split else 0
        planes = memory.zeros(unit.size * (1 + split), dtype, pin_from=left_behind)
        self.uploaded, self.working = planes[left_behind:], planes[-unit.size :]
        # The host's threads use arrays: every torch call gives up the GIL, and may start threads of its own.
        self.working_array = as_array(self.working)
        self.remainder = as_array(planes[: unit.size]) if split else None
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


def weights_in(unit: Unit, uploaded: torch.Tensor) -> list[torch.Tensor]:
    """A unit's tensors, from a copy of `UnitState.uploaded`: matrices in the arithmetic's dtype, vectors in fp32."""
    remainders, working = uploaded[: -unit.size], uploaded[-unit.size :]
    vectors = working[unit.decayed_size :]
    if len(remainders):
        vectors = ((vectors.view(torch.int16).int() << 16) + remainders.view(torch.int16)).view(torch.float32)
    return [
        (working[t.offset :] if len(t.shape) >= 2 else vectors[t.offset - unit.decayed_size :])[: t.size].view(t.shape)
        for t in unit.tensors
    ]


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
