"""Gives each unit the state and the gradient buffers that the plan has counted."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from megatrain_cli.core.layout import ModelLayout, Unit
from megatrain_cli.core.topology import owners_of
from megatrain_cli.core.vocabulary_shards import divide
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.events import Report, counter
from megatrain_cli.hardware.device import Device
from megatrain_cli.hardware.memory.disk import DiskMemory, HostTensor
from megatrain_cli.hardware.memory.host import HostMemory
from megatrain_cli.hardware.memory.shared import SharedMemory
from megatrain_cli.plan.job import Plan
from megatrain_cli.state.sharded import ShardedState
from megatrain_cli.state.unit_state import DeviceState, HostState, Memory, ModelState, UnitState
from megatrain_cli.state.weights_only import WeightsOnly


@dataclass(frozen=True)
class GradientBuffers:
    """Each lies where its unit's state does. Off the device, it is of this rank's slice alone."""

    # A step's gradient, until the norm is known. Without clipping, a unit on the host has none.
    whole: dict[Unit, HostTensor]
    # The fp32 sum that one walk leaves to the next. It shares its memory with `whole`, which takes its place.
    partial: dict[Unit, HostTensor]


def allocate(
    layout: ModelLayout,
    plan: Plan,
    dtype: torch.dtype,
    clipping: bool,
    device: Device,
    memory: HostMemory,
    report: Report,
    disk: DiskMemory | None,
    ranks: Ranks,
) -> tuple[ModelState, GradientBuffers]:
    store: ModelState = {}
    topology = ranks.topology
    owners = owners_of(layout, ranks.topology.machines)
    ram: Memory = memory
    if topology.per_machine > 1:
        ram = SharedMemory(plan.host_bytes, ranks.share_file, memory, ranks.local_rank, topology.per_machine)
    buffers = GradientBuffers({}, {})
    placement = plan.placement
    resident = placement.resident_units(layout)

    def memory_of(unit: Unit, on_disk: list[Unit]) -> Memory:
        assert disk is not None or not on_disk
        return disk if disk is not None and unit in on_disk else ram

    def add_buffers(unit: Unit, make: Callable[[int, torch.dtype], HostTensor], *, whole: bool, sums: bool) -> None:
        if (whole or sums) and len(buffer := make(unit.trained_size, torch.float32 if sums else dtype)):
            if sums:
                buffers.partial[unit] = buffer
            if whole:
                buffers.whole[unit] = buffer.view(dtype)[: len(buffer)]

    def own_slice(place: Memory, size: int, dtype: torch.dtype) -> HostTensor:
        span = topology.slice_of(size, ranks.local_rank)
        if isinstance(place, DiskMemory):  # the ranks share its file, so each reserves the whole
            return place.zeros(size, dtype, pin_from=0)[span]
        return memory.zeros(span.stop - span.start, dtype, pin_from=0)

    def off_device(unit: Unit, within: Unit, *, tied: bool = False) -> UnitState:
        of_weights = memory_of(within, placement.units_with_weights_on_disk(layout))
        state: UnitState
        if owners[within] == ranks.machine:
            state = HostState(unit, dtype, of_weights, memory_of(within, placement.units_with_moments_on_disk(layout)))
            add_buffers(unit, partial(own_slice, of_weights), whole=clipping, sums=plan.splits_steps or tied)
        else:
            state = WeightsOnly(unit, dtype, of_weights)
        state.owner = owners[within]
        return state

    def on_device(size: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device=device.torch)

    advance = counter(report, "Reserving memory", 4 * layout.size + 8 * layout.trained_size)
    for unit in layout.units:
        if unit in resident:
            store[unit] = DeviceState(unit, dtype, device)
            store[unit].owner = owners[unit]
            add_buffers(unit, on_device, whole=True, sums=plan.splits_steps)
        elif placement.part_size and unit in layout.ends:
            division = divide(layout, unit, placement.part_size)
            states = {own: off_device(own, unit, tied=own in division.tied_units) for own in division.units}
            store[unit] = ShardedState(unit, division, states)
        else:
            store[unit] = off_device(unit, unit)
        advance(4 * unit.size + 8 * unit.trained_size)
    return store, buffers
