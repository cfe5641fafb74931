"""Gives each unit the state and the gradient buffers that the plan has counted."""

from dataclasses import dataclass

import torch

from megatrain_cli.events import Report, counter
from megatrain_cli.hardware.device import Device
from megatrain_cli.hardware.host_memory import HostMemory
from megatrain_cli.plan.job import Plan
from megatrain_cli.plan.layout import ModelLayout, Unit
from megatrain_cli.store.state import DeviceState, HostState, Store


@dataclass(frozen=True)
class GradientBuffers:
    """Each lies where its unit's state does."""

    # A step's gradient, until the norm is known. Without clipping, a unit on the host has none.
    whole: dict[Unit, torch.Tensor]
    # The fp32 sum that one walk leaves to the next. It shares its memory with `whole`, which takes its place.
    partial: dict[Unit, torch.Tensor]


def allocate(
    layout: ModelLayout,
    plan: Plan,
    dtype: torch.dtype,
    clipping: bool,
    device: Device,
    memory: HostMemory,
    report: Report,
) -> tuple[Store, GradientBuffers]:
    store: Store = {}
    buffers = GradientBuffers({}, {})
    resident = plan.placement.resident_units(layout)
    buffer_dtype = torch.float32 if plan.splits_steps else dtype
    advance = counter(report, "Reserving memory", 4 * layout.size + 8 * layout.trained_size)
    for unit in layout.units:
        buffer = None
        if unit in resident:
            store[unit] = DeviceState(unit, dtype, device)
            buffer = torch.empty(unit.trained_size, dtype=buffer_dtype, device=device.torch)
        else:
            store[unit] = HostState(unit, dtype, memory)
            if clipping or plan.splits_steps:
                buffer = memory.zeros(unit.trained_size, buffer_dtype, pin_from=0)
        if buffer is not None and unit.trained_size:
            if plan.splits_steps:
                buffers.partial[unit] = buffer
            if clipping or unit in resident:
                buffers.whole[unit] = buffer.view(dtype)[: unit.trained_size]
        advance(4 * unit.size + 8 * unit.trained_size)
    return store, buffers
