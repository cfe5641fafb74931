"""The model's weights and AdamW moments, in flat tensors, a unit at a time."""

from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from megatrain_cli.core.layout import Unit
from megatrain_cli.hardware.device import Device
from megatrain_cli.hardware.memory.disk import DiskMemory, DiskTensor, HostTensor
from megatrain_cli.hardware.memory.host import HostMemory
from megatrain_cli.hardware.memory.shared import SharedMemory

Memory = HostMemory | SharedMemory | DiskMemory


class Values(Protocol):
    def __getitem__(self, span: slice, /) -> NDArray[Any]: ...

    def __setitem__(self, span: slice, values: NDArray[Any], /) -> None: ...


class UnitState:
    """One unit's fp32 weights and moments. `working` holds the weights in the arithmetic's dtype.

    For fp32 that is the weights themselves. For bf16, each weight is split in two 16-bit planes: `working` is the
    weight rounded to bf16, and `remainder` is what must be added to its bits to get the fp32 weight back. So there is
    no third copy, and no cast before the arithmetic. The moments end where the unit's trained part does.
    """

    unit: Unit
    dtype: torch.dtype
    uploaded: HostTensor | None = None  # what the device gets, unless the state lives there
    memory: Memory | None = None  # which that lies in
    on_disk = False  # in any part
    owner = 0  # the machine that saves the unit, and off the device updates it
    has_moments = True
    # The host's threads use arrays: every torch call gives up the GIL, and may start threads of its own.
    working_array: Values
    remainder: Values | None
    first_moment: Values
    second_moment: Values

    def _remainder_of(self, span: slice) -> tuple[Values, slice]:
        assert self.remainder is not None
        return self.remainder, span

    def weights(self, uploaded: torch.Tensor | None) -> list[torch.Tensor]:
        """On the device, in the order of `unit.tensors`. Takes its copy of `uploaded`, if there is one."""
        raise NotImplementedError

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
        remainder, place = self._remainder_of(span)
        remainder[place] = bits

    def read(self, start: int, stop: int) -> NDArray[np.float32]:
        if self.remainder is None:
            return self.working_array[start:stop].copy()
        bits = self.working_array[start:stop].astype(np.int32)
        bits <<= 16
        remainder, place = self._remainder_of(slice(start, stop))
        bits += remainder[place]
        return bits.view(np.float32)


class HostState(UnitState):
    """`uploaded` is what the device gets: `working`, and just before it the remainders of the norms and biases."""

    def __init__(self, unit: Unit, dtype: torch.dtype, memory: Memory, of_moments: Memory | None = None) -> None:
        self.unit = unit
        self.dtype = dtype
        self.memory = memory
        of_moments = of_moments or memory
        self.on_disk = isinstance(memory, DiskMemory) or isinstance(of_moments, DiskMemory)
        split = dtype == torch.bfloat16
        left_behind = unit.decayed_size if split else 0
        planes = memory.zeros(unit.vectors_end * split + unit.size, dtype, pin_from=left_behind)
        self.uploaded = planes[left_behind:]
        self.working = planes[-unit.size :]
        self.working_array = as_array(self.working)
        self.remainder = as_array(planes[: unit.vectors_end]) if split else None
        # Apart from the others, or they would lie within what is uploaded.
        self._frozen_remainder = as_array(memory.zeros((unit.size - unit.vectors_end) * split, torch.int16))
        self.first_moment = as_array(of_moments.zeros(unit.trained_size, torch.float32))
        self.second_moment = as_array(of_moments.zeros(unit.trained_size, torch.float32))

    def _remainder_of(self, span: slice) -> tuple[Values, slice]:
        if span.start < (end := self.unit.vectors_end):
            return super()._remainder_of(span)
        return self._frozen_remainder, slice(span.start - end, span.stop - end)

    def weights(self, uploaded: torch.Tensor | None) -> list[torch.Tensor]:
        assert uploaded is not None
        size = self.unit.size
        return weights_in(self.unit, uploaded[-size:], uploaded[:-size] if self.remainder is not None else None)


class DeviceValues:
    """A device tensor that the host reads and writes as an array. No step may be changing it meanwhile."""

    def __init__(self, tensor: torch.Tensor, device: Device) -> None:
        self.tensor = tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor
        self._dtype = np.int16 if self.tensor.dtype == torch.int16 else np.float32
        self._stream = device.files

    def __getitem__(self, span: slice, /) -> NDArray[Any]:
        part = self.tensor[span]
        values = np.empty(len(part), self._dtype)
        with self._stream.active():
            torch.from_numpy(values).copy_(part)
        return values

    def __setitem__(self, span: slice, values: NDArray[Any], /) -> None:
        with self._stream.active():
            self.tensor[span].copy_(torch.from_numpy(values.astype(self._dtype)))


class DeviceState(UnitState):
    working_array: DeviceValues
    remainder: DeviceValues | None
    first_moment: DeviceValues
    second_moment: DeviceValues

    def __init__(self, unit: Unit, dtype: torch.dtype, device: Device) -> None:
        def zeros(dtype: torch.dtype, size: int = unit.size) -> torch.Tensor:
            return torch.zeros(size, dtype=dtype, device=device.torch)

        self.unit = unit
        self.dtype = dtype
        self.working = zeros(dtype)
        self.working_array = DeviceValues(self.working, device)
        self.remainder = DeviceValues(zeros(torch.int16), device) if dtype == torch.bfloat16 else None
        self.first_moment = DeviceValues(zeros(torch.float32, unit.trained_size), device)
        self.second_moment = DeviceValues(zeros(torch.float32, unit.trained_size), device)
        device.synchronize()  # another stream fills them

    def weights(self, uploaded: torch.Tensor | None) -> list[torch.Tensor]:
        vectors = slice(self.unit.decayed_size, self.unit.vectors_end)
        remainders = None if self.remainder is None else self.remainder.tensor[vectors]
        return weights_in(self.unit, self.working, remainders)


def weights_in(unit: Unit, working: torch.Tensor, vector_remainders: torch.Tensor | None) -> list[torch.Tensor]:
    """Matrices in the arithmetic's dtype, vectors in fp32: in bf16, a norm near 1 would show no update under 0.4%."""
    vectors = working[unit.decayed_size : unit.vectors_end]
    if vector_remainders is not None:
        vectors = join_planes(vectors.view(torch.int16), vector_remainders.view(torch.int16))
    weights = []
    for t in unit.tensors:
        flat = working[t.offset :] if len(t.shape) >= 2 else vectors[t.offset - unit.decayed_size :]
        # Experts' biases are picked out for each token, and the gradient of that is a sum in the table's own dtype.
        weights.append(flat[: t.size].view(t.shape).to(torch.float32 if t.is_bias else flat.dtype))
    return weights


def join_planes(rounded: torch.Tensor, remainders: torch.Tensor) -> torch.Tensor:
    return ((rounded.int() << 16) + remainders).view(torch.float32)


class DiskValues:
    """Reading gives a copy, so a change must be written back."""

    def __init__(self, tensor: DiskTensor) -> None:
        self._tensor = tensor
        self._dtype = np.float32 if tensor.dtype == torch.float32 else np.int16

    def __getitem__(self, span: slice, /) -> NDArray[Any]:
        part = self._tensor[span]
        return part.memory.read(part.offset, len(part) * part.dtype.itemsize).view(self._dtype)

    def __setitem__(self, span: slice, values: NDArray[Any], /) -> None:
        part = self._tensor[span]
        assert len(values) == len(part)
        part.memory.write(part.offset, np.ascontiguousarray(values, self._dtype).view(np.uint8))


def as_array(tensor: HostTensor) -> Values:
    """The same memory. numpy has no bf16, so that comes as its bits."""
    if isinstance(tensor, DiskTensor):
        return DiskValues(tensor)
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


ModelState = dict[Unit, UnitState]
