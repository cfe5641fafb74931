"""Gives each unit the state and the gradient buffers that the plan has counted."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from megatrain_cli.events import Report, counter
from megatrain_cli.hardware.device import Device
from megatrain_cli.hardware.disk_memory import DiskMemory, Home
from megatrain_cli.hardware.host_memory import HostMemory
from megatrain_cli.plan.job import Plan
from megatrain_cli.plan.layout import ModelLayout, Unit
from megatrain_cli.plan.parts import divide
from megatrain_cli.store.divided import DividedState
from megatrain_cli.store.state import DeviceState, HostState, Memory, Store


@dataclass(frozen=True)
class GradientBuffers:
    """Each lies where its unit's state does."""

    # A step's gradient, until the norm is known. Without clipping, a unit on the host has none.
    whole: dict[Unit, Home]
    # The fp32 sum that one walk leaves to the next. It shares its memory with `whole`, which takes its place.
    partial: dict[Unit, Home]


def allocate(
    layout: ModelLayout,
    plan: Plan,
    dtype: torch.dtype,
    clipping: bool,
    device: Device,
    memory: HostMemory,
    report: Report,
    disk: DiskMemory | None = None,
) -> tuple[Store, GradientBuffers]:
    store: Store = {}
    buffers, placement = GradientBuffers({}, {}), plan.placement
    resident = placement.resident_units(layout)

    def memory_of(unit: Unit, on_disk: list[Unit]) -> Memory:
        assert disk is not None or not on_disk
        return disk if disk is not None and unit in on_disk else memory

    def add_buffers(unit: Unit, make: Callable[[int, torch.dtype], Home], *, whole: bool, sums: bool) -> None:
        if unit.trained_size and (whole or sums):
            buffer = make(unit.trained_size, torch.float32 if sums else dtype)
            if sums:
                buffers.partial[unit] = buffer
            if whole:
                buffers.whole[unit] = buffer.view(dtype)[: unit.trained_size]

    def off_device(unit: Unit, within: Unit, *, tied: bool = False) -> HostState:
        of_weights = memory_of(within, placement.units_with_weights_on_disk(layout))
        state = HostState(unit, dtype, of_weights, memory_of(within, placement.units_with_moments_on_disk(layout)))
        add_buffers(unit, partial(of_weights.zeros, pin_from=0), whole=clipping, sums=plan.splits_steps or tied)
        return state

    def on_device(size: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device=device.torch)

    advance = counter(report, "Reserving memory", 4 * layout.size + 8 * layout.trained_size)
    for unit in layout.units:
        if unit in resident:
            store[unit] = DeviceState(unit, dtype, device)
            add_buffers(unit, on_device, whole=True, sums=plan.splits_steps)
        elif placement.part_size and unit in layout.ends:
            division = divide(layout, unit, placement.part_size)
            states = {own: off_device(own, unit, tied=own in division.tied_units) for own in division.units}
            store[unit] = DividedState(unit, division, states)
        else:
            store[unit] = off_device(unit, unit)
        advance(4 * unit.size + 8 * unit.trained_size)
    return store, buffers
