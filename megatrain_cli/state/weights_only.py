"""Weights that this machine never updates: in the arithmetic's dtype alone, with no moments."""

from typing import Any

import torch
from numpy.typing import NDArray

from megatrain_cli.core.layout import Unit
from megatrain_cli.hardware.device import Device
from megatrain_cli.state.sharded import ShardedState
from megatrain_cli.state.unit_state import DeviceValues, Memory, ModelState, UnitState, Values, as_array, weights_in


class WeightsOnly(UnitState):
    """It is laid out as `HostState.uploaded` is. Of the matrices, bf16 keeps only the rounded values."""

    has_moments = False

    def __init__(self, unit: Unit, dtype: torch.dtype, place: Memory | Device) -> None:
        self.unit = unit
        self.dtype = dtype
        vectors = (unit.vectors_end - unit.decayed_size) * (dtype == torch.bfloat16)
        if isinstance(place, Device):
            self._resident = torch.zeros(vectors + unit.size, dtype=dtype, device=place.torch)
            place.synchronize()  # another stream fills it
            self.working_array = DeviceValues(self._resident[vectors:], place)
            remainders: Values = DeviceValues(self._resident[:vectors], place)
        else:
            self.memory = place
            self.uploaded = place.zeros(vectors + unit.size, dtype, pin_from=0)
            self.working_array = as_array(self.uploaded[vectors:])
            remainders = as_array(self.uploaded[:vectors])
        self.remainder = remainders if dtype == torch.bfloat16 else None

    def _remainder_of(self, span: slice) -> tuple[Values, slice]:
        assert self.remainder is not None
        if self.unit.decayed_size <= span.start < self.unit.vectors_end:
            return self.remainder, slice(span.start - self.unit.decayed_size, span.stop - self.unit.decayed_size)
        return _Dropped(), span

    def weights(self, uploaded: torch.Tensor | None) -> list[torch.Tensor]:
        planes = self._resident if uploaded is None else uploaded
        size = self.unit.size
        return weights_in(self.unit, planes[-size:], None if self.remainder is None else planes[:-size])


class _Dropped:
    def __getitem__(self, span: slice, /) -> Any:
        return 0

    def __setitem__(self, span: slice, values: NDArray[Any], /) -> None:
        pass


def room_for_a_copy(store: ModelState, device: Device) -> ModelState:
    """For other weights of the same model. Each unit's lie where its own do, so that they can share its slot."""

    def copy_of(state: UnitState) -> UnitState:
        if isinstance(state, ShardedState):
            return ShardedState(state.unit, state.division, {unit: copy_of(own) for unit, own in state.states.items()})
        return WeightsOnly(state.unit, state.dtype, state.memory or device)

    return {unit: copy_of(state) for unit, state in store.items()}
