"""The model's weights and the optimizer's moments, in flat planes, a unit at a time.

The host's threads see a plane as a numpy array, since every torch call gives up the GIL and may start more threads.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from megatrain_cli.core.layout import TensorLayout, Unit
from megatrain_cli.core.shards import Shards
from megatrain_cli.core.state_format import DEFAULT_FORMAT, Plane, StateFormat, span_in_groups
from megatrain_cli.hardware.device import Device
from megatrain_cli.hardware.memory.disk import DiskMemory, DiskTensor, HostTensor
from megatrain_cli.hardware.memory.host import HostMemory, SharedMemory

Memory = HostMemory | SharedMemory | DiskMemory

TORCH_DTYPES = {
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class Values(Protocol):
    """A flat array. Reading may give a copy, so a change must be written back."""

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, span: slice, /) -> NDArray[Any]: ...

    def __setitem__(self, span: slice, values: NDArray[Any], /) -> None: ...


def as_array(tensor: HostTensor) -> Values:
    """The same memory. numpy has no bf16, so that comes as its bits."""
    if isinstance(tensor, DiskTensor):
        return DiskValues(tensor)
    return _bf16_as_bits(tensor).numpy()


def _bf16_as_bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor


class DeviceValues:
    """A tensor on the device. No step may be changing it while the host reads or writes."""

    def __init__(self, tensor: torch.Tensor, device: Device) -> None:
        self.tensor = _bf16_as_bits(tensor)
        self.dtype = as_array(torch.empty(0, dtype=tensor.dtype)).dtype
        self._stream = device.files

    def __getitem__(self, span: slice, /) -> NDArray[Any]:
        part = self.tensor[span]
        values = np.empty(len(part), self.dtype)
        with self._stream.active():
            torch.from_numpy(values).copy_(part)
        return values

    def __setitem__(self, span: slice, values: NDArray[Any], /) -> None:
        with self._stream.active():
            self.tensor[span].copy_(torch.from_numpy(values.astype(self.dtype)))


class DiskValues:
    """A tensor in the file of resources.disk_dir."""

    def __init__(self, tensor: DiskTensor) -> None:
        self._tensor = tensor
        self.dtype = as_array(torch.empty(0, dtype=tensor.dtype)).dtype

    def __getitem__(self, span: slice, /) -> NDArray[Any]:
        part = self._tensor[span]
        return part.memory.read(part.offset, len(part) * self.dtype.itemsize).view(self.dtype)

    def __setitem__(self, span: slice, values: NDArray[Any], /) -> None:
        part = self._tensor[span]
        assert len(values) == len(part)
        part.memory.write(part.offset, np.ascontiguousarray(values, self.dtype).view(np.uint8))


class Segment(NamedTuple):
    """A span of a spliced array, which lies in `values` from `offset` on."""

    span: slice
    values: Values
    offset: int = 0


class SplicedValues:
    """One array made of segments of others. What lies between them reads as zeros, and is dropped when written."""

    def __init__(self, segments: Sequence[Segment], dtype: np.dtype[Any]) -> None:
        self._segments = segments
        self.dtype = dtype

    def __getitem__(self, span: slice, /) -> NDArray[Any]:
        overlaps = list(self._overlaps(span))
        size = span.stop - span.start
        if len(overlaps) == 1:
            values, inner, outer = overlaps[0]
            if outer == slice(0, size):
                return values[inner]  # with no copy, which the optimizer's speed depends on
        joined = np.zeros(size, self.dtype)
        for values, inner, outer in overlaps:
            joined[outer] = values[inner]
        return joined

    def __setitem__(self, span: slice, joined: NDArray[Any], /) -> None:
        for values, inner, outer in self._overlaps(span):
            values[inner] = joined[outer]

    def _overlaps(self, span: slice) -> Iterator[tuple[Values, slice, slice]]:
        """Each array that holds some of `span`, with where that lies in the array and in the span."""
        for segment in self._segments:
            first = max(span.start, segment.span.start)
            last = min(span.stop, segment.span.stop)
            if first < last:
                shift = segment.offset - segment.span.start
                yield segment.values, slice(first + shift, last + shift), slice(first - span.start, last - span.start)


class UnitState:
    """One unit's fp32 weights, and its moments. `working` holds the weights in the arithmetic's dtype.

    For fp32 that is the weights themselves. For bf16, each weight is split in two 16-bit planes: `working` is the
    weight rounded to bf16, and `remainder` is what must be added to its bits to get the fp32 weight back. So there is
    no third copy, and no cast before the arithmetic.
    """

    # What the device gets, unless the state lives there: the vectors' remainders, if any, and then `working`.
    uploaded: HostTensor | None = None
    on_disk = False  # in any part
    owner = 0  # the machine that saves the unit, and off the device updates it
    working: Values
    remainder: Values | None = None
    moments: Mapping[Plane, Values] = {}  # they end where the unit's trained part does

    def __init__(self, unit: Unit, dtype: torch.dtype, state_format: StateFormat = DEFAULT_FORMAT) -> None:
        self.unit = unit
        self.dtype = dtype
        self.state_format = state_format

    def weights(self, uploaded: torch.Tensor | None) -> list[torch.Tensor]:
        """The tensors on the device, in the order of `unit.tensors`. Takes its copy of `uploaded`, if there is one."""
        assert uploaded is not None
        size = self.unit.size
        return _weights_in(self.unit, uploaded[-size:], None if self.remainder is None else uploaded[:-size])

    def write(self, start: int, weights: NDArray[np.float32]) -> None:
        span = slice(start, start + len(weights))
        if self.remainder is None:
            self.working[span] = weights
            return
        bits = weights.view(np.int32)
        # Ties round away from zero. Rounding them to even would need a remainder of +32768, which int16 lacks.
        rounded = bits + np.int32(0x8000)
        rounded >>= 16
        self.working[span] = rounded
        self.remainder[span] = bits

    def read(self, start: int, stop: int) -> NDArray[np.float32]:
        if self.remainder is None:
            return self.working[start:stop].copy()
        bits = self.working[start:stop].astype(np.int32)
        bits <<= 16
        bits += self.remainder[start:stop]
        return bits.view(np.float32)


class HostState(UnitState):
    """State in RAM or on disk. The moments may be on disk while the weights are not."""

    def __init__(
        self,
        unit: Unit,
        dtype: torch.dtype,
        memory: Memory,
        of_moments: Memory | None = None,
        state_format: StateFormat = DEFAULT_FORMAT,
    ) -> None:
        super().__init__(unit, dtype, state_format)
        of_moments = of_moments or memory
        self.on_disk = isinstance(memory, DiskMemory) or isinstance(of_moments, DiskMemory)
        if dtype == torch.bfloat16:
            # The remainders come first, and end with the vectors', so that one copy uploads those and `working`.
            planes = memory.zeros(unit.vectors.stop + unit.size, dtype, pin_from=_pinned(unit, unit.vectors.start))
            self.uploaded = planes[unit.vectors.start :]
            frozen = as_array(memory.zeros(unit.size - unit.vectors.stop, torch.int16))  # the frozen matrices'
            first = Segment(slice(0, unit.vectors.stop), as_array(planes))
            self.remainder = SplicedValues([first, Segment(slice(unit.vectors.stop, unit.size), frozen)], frozen.dtype)
        else:
            self.uploaded = memory.zeros(unit.size, dtype, pin_from=_pinned(unit, 0))
        self.working = as_array(self.uploaded[-unit.size :])
        self.moments = {
            plane: as_array(of_moments.zeros(plane.length(unit.trained_size), TORCH_DTYPES[plane.dtype]))
            for plane in state_format.moments
        }


class DeviceState(UnitState):
    """State that stays on the device, and is updated there."""

    working: DeviceValues
    remainder: DeviceValues | None
    moments: Mapping[Plane, DeviceValues]

    def __init__(
        self, unit: Unit, dtype: torch.dtype, device: Device, state_format: StateFormat = DEFAULT_FORMAT
    ) -> None:
        def zeros(size: int, dtype: torch.dtype) -> DeviceValues:
            return DeviceValues(torch.zeros(size, dtype=dtype, device=device.torch), device)

        super().__init__(unit, dtype, state_format)
        self.working = zeros(unit.size, dtype)
        if dtype == torch.bfloat16:
            self.remainder = zeros(unit.size, torch.int16)
        self.moments = {
            plane: zeros(plane.length(unit.trained_size), TORCH_DTYPES[plane.dtype]) for plane in state_format.moments
        }
        device.synchronize()  # another stream fills them

    def weights(self, uploaded: torch.Tensor | None) -> list[torch.Tensor]:
        remainders = None if self.remainder is None else self.remainder.tensor[self.unit.vectors]
        return _weights_in(self.unit, self.working.tensor.view(self.dtype), remainders)


class WeightsOnly(UnitState):
    """Weights that this machine never updates: just what is uploaded, on the device or off it.

    There are no moments. Of the matrices, bf16 keeps only the rounded values.
    """

    def __init__(
        self, unit: Unit, dtype: torch.dtype, place: Memory | Device, state_format: StateFormat = DEFAULT_FORMAT
    ) -> None:
        super().__init__(unit, dtype, state_format)
        remainders = state_format.uploaded_size(unit, dtype.itemsize) - unit.size
        if isinstance(place, Device):
            self._resident = torch.zeros(remainders + unit.size, dtype=dtype, device=place.torch)
            place.synchronize()  # another stream fills it
            planes: Values = DeviceValues(self._resident, place)
        else:
            self.uploaded = place.zeros(remainders + unit.size, dtype, pin_from=_pinned(unit, 0))
            planes = as_array(self.uploaded)
        self.working = SplicedValues([Segment(slice(0, unit.size), planes, remainders)], planes.dtype)
        if dtype == torch.bfloat16:
            self.remainder = SplicedValues([Segment(unit.vectors, planes)], planes.dtype)

    def weights(self, uploaded: torch.Tensor | None) -> list[torch.Tensor]:
        return super().weights(self._resident if uploaded is None else uploaded)


class ShardedState(UnitState):
    """A unit that travels in shards. Each is a unit of its own, and files see their planes spliced."""

    def __init__(self, unit: Unit, shards: Shards, states: Mapping[Unit, UnitState]) -> None:
        rest = states[shards.rest]
        super().__init__(unit, rest.dtype, rest.state_format)
        self.shards = shards
        self.states = states
        self.owner = rest.owner
        self.working = self._spliced({shard: state.working for shard, state in states.items()})
        if remainders := {shard: state.remainder for shard, state in states.items() if state.remainder is not None}:
            self.remainder = self._spliced(remainders)

    @cached_property  # the self-check never asks, and its tiny shards may begin within a group
    def moments(self) -> Mapping[Plane, Values]:  # type: ignore[override]
        return {
            plane: self._spliced({shard: state.moments[plane] for shard, state in self.states.items()}, plane.group)
            for plane in self.states[self.shards.rest].moments
        }

    def _spliced(self, planes: Mapping[Unit, Values], group: int = 1) -> Values:
        segments = []
        for place in self.shards.places:
            span = span_in_groups(slice(place.start, place.start + place.size), group)
            segments.append(Segment(span, planes[place.unit], place.offset // group))
        return SplicedValues(segments, planes[self.shards.rest].dtype)


def _pinned(unit: Unit, start: int) -> int | None:
    """Where the pinned part of a unit's weights starts. A table on the host needs none: its rows are copied out."""
    return None if unit.stays_on_host else start


def _weights_in(unit: Unit, working: torch.Tensor, vector_remainders: torch.Tensor | None) -> list[torch.Tensor]:
    """Matrices in the arithmetic's dtype, vectors in fp32: in bf16, a norm near 1 would show no update under 0.4%."""
    vectors = working[unit.vectors]
    if vector_remainders is not None:
        vectors = join_planes(vectors.view(torch.int16), vector_remainders.view(torch.int16))
    weights = []
    for tensor in unit.tensors:
        flat = working[tensor.offset :] if tensor.is_matrix else vectors[tensor.offset - unit.vectors.start :]
        weights.append(shaped_as(tensor, flat[: tensor.size]))
    return weights


def shaped_as(tensor: TensorLayout, flat: torch.Tensor) -> torch.Tensor:
    """A tensor's part of its unit, as the model wants it."""
    if tensor.integer_dtype:
        return flat.view(torch.int64).view(tensor.shape).to(TORCH_DTYPES[tensor.integer_dtype])
    # Experts' biases are picked out for each token, and the gradient of that is a sum in the table's own dtype.
    return flat.view(tensor.shape).to(torch.float32 if tensor.is_bias else flat.dtype)


def join_planes(working: torch.Tensor, remainder: torch.Tensor) -> torch.Tensor:
    """The fp32 weights that these two planes of int16 hold."""
    return ((working.int() << 16) + remainder).view(torch.float32)


ModelState = dict[Unit, UnitState]


def parts_of(state: UnitState) -> ModelState:
    """The unit's shards, or else itself."""
    return dict(state.states) if isinstance(state, ShardedState) else {state.unit: state}


def on_the_device(model_state: ModelState) -> ModelState:
    whole = {unit: state for unit, state in model_state.items() if not isinstance(state, ShardedState)}
    return {unit: state for unit, state in whole.items() if state.uploaded is None}


def as_it_travels(model_state: ModelState) -> ModelState:
    """The same state, with each sharded unit replaced by its shards."""
    return {unit: shard for state in model_state.values() for unit, shard in parts_of(state).items()}
