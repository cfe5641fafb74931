"""Weights that this machine never updates: in the arithmetic's dtype alone, with no moments."""

import torch

from megatrain_cli.core.layout import Unit
from megatrain_cli.core.state_format import DEFAULT_FORMAT, StateFormat
from megatrain_cli.hardware.device import Device
from megatrain_cli.state.unit_state import Memory, UnitState
from megatrain_cli.state.values import DeviceValues, Segment, SplicedValues, Values, as_array


class WeightsOnly(UnitState):
    """Just what is uploaded, on the device or off it. Of the matrices, bf16 keeps only the rounded values."""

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
            self.memory = place
            self.uploaded = place.zeros(remainders + unit.size, dtype, pin_from=0)
            planes = as_array(self.uploaded)
        self.working = SplicedValues([Segment(slice(0, unit.size), planes, remainders)], planes.dtype)
        if dtype == torch.bfloat16:
            self.remainder = SplicedValues([Segment(unit.vectors, planes)], planes.dtype)

    def weights(self, uploaded: torch.Tensor | None) -> list[torch.Tensor]:
        return super().weights(self._resident if uploaded is None else uploaded)
