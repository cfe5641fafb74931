"""The model's weights and the optimizer's moments, in flat planes, a unit at a time."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from megatrain_cli.core.layout import TensorLayout, Unit
from megatrain_cli.core.shards import Shards
from megatrain_cli.core.state_format import DEFAULT_FORMAT, Plane, StateFormat, span_in_groups
from megatrain_cli.hardware.device import Device
from megatrain_cli.hardware.memory.disk import DiskMemory, HostTensor
from megatrain_cli.state.frozen import FrozenMatrices, SplicedFrozen
from megatrain_cli.state.values import (
    TORCH_DTYPES,
    DeviceValues,
    Memory,
    Segment,
    SplicedValues,
    Values,
    as_array,
    upper_halves,
)

# The allocator reuses temporaries of this many weights. Larger ones it gives back to the system each time, and their
# pages must then be faulted in again. Smaller writes would slow a disk.
WRITE_BLOCK_SIZE = 2**19


class Origin(NamedTuple):
    """From `offset` in a unit up to its next origin, the values are the model's from `position` on."""

    offset: int
    position: int


class UnitState:
    """One unit's weights, and its moments. `working` holds the weights in the arithmetic's dtype.

    For fp32 that is the weights themselves. For bf16, each weight is split in two 16-bit planes: `working` is the
    weight rounded to bf16, and `remainder` is what must be added to its bits to get the fp32 weight back. So there is
    no third copy, and no cast before the arithmetic.

    The first `short_size` weights have a low byte of zero, so `short_remainder` keeps only their remainders' top byte.
    Every plane is indexed from the start of the unit, even one that begins later. All end before the frozen matrices,
    which are in `frozen`.
    """

    # What the device gets, unless the state lives there: the vectors' remainders, if any, and then `working`.
    uploaded: HostTensor | None = None
    on_disk = False  # in any part
    owner = 0  # the machine that saves the unit, and off the device updates it
    origins: Sequence[Origin] = (Origin(0, 0),)  # so that random rounding does not depend on how the unit was cut
    working: Values
    remainder: Values | None = None
    short_remainder: Values | None = None
    moments: Mapping[Plane, Values] = {}  # each covers its span of the format's `moment_spans`
    frozen: FrozenMatrices | None = None

    def __init__(self, unit: Unit, dtype: torch.dtype, state_format: StateFormat = DEFAULT_FORMAT) -> None:
        self.unit = unit
        self.dtype = dtype
        self.state_format = state_format
        self.short_size = state_format.short_size(unit)
        self.to_fill = unit.tensors  # by this rank

    def is_on_device(self, tensor: TensorLayout) -> bool:
        if self.frozen is not None and tensor in self.frozen.forms:
            return self.frozen.on_device
        return self.uploaded is None

    def begin_at(self, position: int) -> None:
        """Notes the index of the unit's first value among all of the model's."""
        self.origins = (Origin(0, position),)

    def weights(self, uploaded: torch.Tensor | None) -> list[torch.Tensor]:
        """The tensors on the device, up to the frozen matrices. Takes its copy of `uploaded`, if there is one."""
        assert uploaded is not None
        remainders = len(uploaded) - self.unit.vectors_end
        return _weights_in(self.unit, uploaded[remainders:], None if self.remainder is None else uploaded[:remainders])

    def write(self, start: int, weights: NDArray[np.float32]) -> None:
        """Short weights are rounded to the nearest, with ties away from zero."""
        for first in range(0, len(weights), WRITE_BLOCK_SIZE):
            self._write_block(start + first, weights[first : first + WRITE_BLOCK_SIZE])

    def _write_block(self, start: int, weights: NDArray[np.float32]) -> None:
        if self.frozen is not None and start + len(weights) > self.unit.vectors_end:
            self.frozen.write(start, weights)
            weights = weights[: max(0, self.unit.vectors_end - start)]
        count = min(max(0, self.short_size - start), len(weights))
        if count:
            bits = weights[:count].view(np.int32) + np.int32(0x80)
            bits &= ~0xFF
            self._write_working(start, bits)
            if self.short_remainder is not None:
                self.short_remainder[start : start + count] = bits >> 8
        if count < len(weights):
            bits = weights[count:].view(np.int32)
            self._write_working(start + count, bits)
            if self.remainder is not None:
                self.remainder[start + count : start + len(weights)] = bits

    def _write_working(self, start: int, bits: NDArray[np.int32]) -> None:
        span = slice(start, start + len(bits))
        self.working[span] = bits.view(np.float32) if self.remainder is None else upper_halves(bits)

    def read(self, start: int, stop: int) -> NDArray[np.float32]:
        end = self.unit.vectors_end
        if self.frozen is not None and stop > end:
            frozen = self.frozen.read(max(start, end), stop)
            return frozen if start >= end else np.concatenate([self.read(start, end), frozen])
        if self.remainder is None:
            return self.working[start:stop].copy()
        bits = self.working[start:stop].astype(np.int32)
        bits <<= 16
        boundary = min(max(start, self.short_size), stop)
        if start < boundary and self.short_remainder is not None:
            bits[: boundary - start] += np.left_shift(self.short_remainder[start:boundary], 8, dtype=np.int32)
        if boundary < stop:
            bits[boundary - start :] += self.remainder[boundary:stop]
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
        size = unit.vectors_end
        of_moments = of_moments or memory
        self.on_disk = isinstance(memory, DiskMemory) or isinstance(of_moments, DiskMemory)
        if dtype == torch.bfloat16:
            short = self.short_size
            if state_format.matrices.is_short:
                self.short_remainder = as_array(memory.zeros(short, torch.int8))
            # The remainders come first, and end with the vectors', so that one copy uploads those and `working`.
            first_uploaded = unit.vectors.start - short
            planes = memory.zeros(size - short + size, dtype, pin_from=_pinned(unit, first_uploaded))
            self.uploaded = planes[first_uploaded:]
            self.remainder = SplicedValues([Segment(slice(short, size), as_array(planes))], np.dtype(np.int16))
        else:
            self.uploaded = memory.zeros(size, dtype, pin_from=_pinned(unit, 0))
        self.working = as_array(self.uploaded[len(self.uploaded) - size :])
        spans = state_format.moment_spans(unit)
        self.moments = {plane: _new_plane(plane, span, of_moments) for plane, span in spans.items()}


def _new_plane(plane: Plane, parameters: slice, memory: Memory) -> Values:
    span = span_in_groups(parameters, plane.group)
    values = as_array(memory.zeros(span.stop - span.start, TORCH_DTYPES[plane.dtype]))
    return SplicedValues([Segment(span, values)], values.dtype) if span.start else values


class DeviceState(UnitState):
    """State that stays on the device, and is updated there."""

    working: DeviceValues
    remainder: DeviceValues | None
    short_remainder: DeviceValues | None
    moments: Mapping[Plane, DeviceValues]

    def __init__(
        self, unit: Unit, dtype: torch.dtype, device: Device, state_format: StateFormat = DEFAULT_FORMAT
    ) -> None:
        def zeros(span: slice, dtype: torch.dtype) -> DeviceValues:
            tensor = torch.zeros(span.stop - span.start, dtype=dtype, device=device.torch)
            return DeviceValues(tensor, device, span.start)

        super().__init__(unit, dtype, state_format)
        self.working = zeros(slice(0, unit.vectors_end), dtype)
        if dtype == torch.bfloat16:
            self.remainder = zeros(slice(self.short_size, unit.vectors_end), torch.int16)
            if state_format.matrices.is_short:
                self.short_remainder = zeros(slice(0, self.short_size), torch.int8)
        self.moments = {
            plane: zeros(span_in_groups(span, plane.group), TORCH_DTYPES[plane.dtype])
            for plane, span in state_format.moment_spans(unit).items()
        }
        device.synchronize()  # another stream fills them

    def weights(self, uploaded: torch.Tensor | None) -> list[torch.Tensor]:
        remainders = None if self.remainder is None else self.remainder.part(self.unit.vectors)
        return _weights_in(self.unit, self.working.tensor.view(self.dtype), remainders)


class WeightsOnly(UnitState):
    """Weights that this machine never updates: just what is uploaded, on the device or off it.

    There are no moments. Of the matrices, bf16 keeps only the rounded values.
    """

    def __init__(
        self, unit: Unit, dtype: torch.dtype, place: Memory | Device, state_format: StateFormat = DEFAULT_FORMAT
    ) -> None:
        super().__init__(unit, dtype, state_format)
        remainders = state_format.uploaded_size(unit, dtype.itemsize) - unit.vectors_end
        if isinstance(place, Device):
            self._resident = torch.zeros(remainders + unit.vectors_end, dtype=dtype, device=place.torch)
            place.synchronize()  # another stream fills it
            planes: Values = DeviceValues(self._resident, place)
        else:
            self.uploaded = place.zeros(remainders + unit.vectors_end, dtype, pin_from=_pinned(unit, 0))
            planes = as_array(self.uploaded)
        self.working = SplicedValues([Segment(slice(0, unit.vectors_end), planes, remainders)], planes.dtype)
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
        whole = slice(0, unit.vectors_end)
        self.working = self._spliced(lambda state: state.working, whole)
        if rest.remainder is not None:
            self.remainder = self._spliced(lambda state: state.remainder, slice(self.short_size, whole.stop))
        if rest.short_remainder is not None:
            self.short_remainder = self._spliced(lambda state: state.short_remainder, slice(0, self.short_size))
        # Off the unit's owner there are none.
        spans = self.state_format.moment_spans(unit) if rest.moments else {}
        self.moments = {plane: self._spliced_moments(plane, span) for plane, span in spans.items()}
        if frozen := {part: state.frozen for part, state in states.items() if state.frozen is not None}:
            self.frozen = SplicedFrozen(shards, self.state_format.frozen, self.dtype.itemsize, frozen)

    def is_on_device(self, tensor: TensorLayout) -> bool:
        if self.frozen is not None and tensor in self.frozen.forms:
            return self.frozen.on_device
        return any(state.uploaded is None for state in self.states.values())

    def begin_at(self, position: int) -> None:
        origins: dict[Unit, list[Origin]] = defaultdict(list)
        for place in self.shards.places:
            origins[place.unit].append(Origin(place.offset, position + place.start))
        for unit, of_unit in origins.items():
            self.states[unit].origins = of_unit

    def _spliced_moments(self, plane: Plane, parameters: slice) -> Values:
        return self._spliced(lambda state: state.moments[plane], parameters, plane.group)

    def _spliced(self, plane_of: Callable[[UnitState], Values | None], parameters: slice, group: int = 1) -> Values:
        """One plane of all the shards, which runs along these parameters of the whole unit."""
        planes = {unit: values for unit, state in self.states.items() if (values := plane_of(state)) is not None}
        segments = []
        for place in self.shards.places:
            if parameters.start <= place.start < parameters.stop:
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
    for tensor in unit.tensors[: len(unit.tensors) - len(unit.frozen_matrices)]:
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
    """The same state, with only the tensors on the device left to fill."""
    return _left_to_fill(model_state, lambda state, tensor: state.is_on_device(tensor))


def without_frozen_matrices(model_state: ModelState) -> ModelState:
    """The same state, with only its other tensors left to fill."""
    return _left_to_fill(model_state, lambda _, tensor: tensor.trained or not tensor.is_matrix)


def _left_to_fill(model_state: ModelState, is_left: Callable[[UnitState, TensorLayout], bool]) -> ModelState:
    parts = {unit: copy(state) for unit, state in model_state.items()}
    for state in parts.values():
        state.to_fill = tuple(tensor for tensor in state.to_fill if is_left(state, tensor))
    return {unit: state for unit, state in parts.items() if state.to_fill}


def as_it_travels(model_state: ModelState) -> ModelState:
    """The same state, with each sharded unit replaced by its shards."""
    return {unit: shard for state in model_state.values() for unit, shard in parts_of(state).items()}
