"""Allocates each buffer that plan/buffer_list.py lists."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from megatrain_cli.core.buffers import Buffer, Tier, Tiers
from megatrain_cli.core.expert_groups import group_experts
from megatrain_cli.core.frozen import PLAIN_FORMS
from megatrain_cli.core.layout import Unit
from megatrain_cli.core.placement import Placement
from megatrain_cli.core.topology import owners_of
from megatrain_cli.core.vocabulary_shards import shard_vocabulary
from megatrain_cli.events import counter
from megatrain_cli.hardware.device import Device
from megatrain_cli.hardware.memory.disk import HostTensor
from megatrain_cli.hardware.memory.host import HostMemory, SharedMemory
from megatrain_cli.plan.buffer_list import (
    IDLE_BETWEEN_STEPS,
    SAMPLING,
    WORKING,
    device_buffers,
    holds_gradient,
    host_buffers,
    unit_buffers,
)
from megatrain_cli.plan.job import Job, Plan
from megatrain_cli.runtime import Runtime
from megatrain_cli.state import unit_state
from megatrain_cli.state.frozen import FrozenBytes, FrozenPlace
from megatrain_cli.state.values import TORCH_DTYPES, Memory

# By their buffer's name. One that is not listed has none.
Tensors = defaultdict[str, list[torch.Tensor]]


def allocate_buffers(buffers: Iterable[Buffer], device: Device, memory: HostMemory) -> Tensors:
    """Those on the device are left uninitialised, and those in RAM are pinned."""
    tensors: Tensors = defaultdict(list)
    for buffer in buffers:
        dtype = TORCH_DTYPES[buffer.dtype]
        for _ in range(buffer.copies):
            if buffer.tier == "device":
                tensors[buffer.name].append(torch.empty(buffer.size, dtype=dtype, device=device.torch))
            else:
                tensors[buffer.name].append(memory.zeros(buffer.size, dtype, pin_from=0))
    return tensors


class Allocation:
    """All the fixed memory of one rank's training."""

    def __init__(self, job: Job, plan: Plan, runtime: Runtime) -> None:
        self.model_state: unit_state.ModelState = {}
        self.reference: unit_state.ModelState = {}  # room for the starting weights, if the job keeps them
        # These two lie where their unit's weights do. Off the device, they are of this rank's slice alone.
        self.gradients: dict[Unit, HostTensor] = {}  # a step's, until its update
        self.partial_sums: dict[Unit, HostTensor] = {}  # in fp32, from one pass to the next
        self._job = job
        self._runtime = runtime
        self._dtype = TORCH_DTYPES[PLAIN_FORMS[job.element_bytes]]
        ranks = runtime.ranks
        self._memory: dict[Tier, Memory] = {"host": runtime.memory}
        if ranks.topology.per_machine > 1:
            self._memory["host"] = SharedMemory(
                plan.host_bytes, ranks.share_file, runtime.memory, ranks.local_rank, ranks.topology.per_machine
            )
        if runtime.disk is not None:
            self._memory["disk"] = runtime.disk
        advance = counter(runtime.report, "Reserving memory", job.state_bytes)
        for unit in job.layout.units:
            self._add_unit(unit, plan.placement)
            advance(job.state_format.state_bytes(unit, job.element_bytes))
        buffers = device_buffers(job, plan.placement) + host_buffers(job, plan.placement)
        self.tensors = allocate_buffers(buffers, runtime.device, runtime.memory)
        self._lent = self._lent_to_sampling(plan, buffers) if job.sampling else []

    def _lent_to_sampling(self, plan: Plan, buffers: Iterable[Buffer]) -> list[torch.Tensor]:
        """As few of the idle buffers as make up the room that the plan has promised."""
        lacking = plan.placement.sampling_bytes - plan.device_memory[WORKING] - plan.device_memory[SAMPLING]
        idle = (buffer for buffer in buffers if buffer.tier == "device" and buffer.purpose in IDLE_BETWEEN_STEPS)
        lent = []
        for name in dict.fromkeys(buffer.name for buffer in idle):
            for tensor in self.tensors[name]:
                if lacking > 0:
                    lent.append(tensor)
                    lacking -= tensor.nbytes
        return lent

    @contextmanager
    def lending_to_sampling(self) -> Iterator[None]:
        """Frees the memory of idle buffers for a while, between two steps. Their tensors and views stay valid objects.

        After an exception they stay empty: the run ends, and its frames may still hold that memory.
        """
        device = self._runtime.device
        # Their slots order the streams' use of the old memory, and know nothing of what has used the new.
        device.synchronize()
        device.free_cache()  # the passes' memory: graphs have a pool of their own, which could not take it over
        for tensor in self._lent:
            tensor.untyped_storage().resize_(0)
        yield
        device.synchronize()
        device.free_cache()  # so that they lie side by side again, and not among the holes that sampling has left
        for tensor in self._lent:
            tensor.untyped_storage().resize_(tensor.nbytes)

    def _add_unit(self, unit: Unit, placement: Placement) -> None:
        job = self._job
        tier = placement.tier_of(job.layout, unit, placement.weights_on_disk)
        frozen_tier: Tier = "files" if unit in placement.units_in_files(job.layout) else tier
        tiers = Tiers(tier, placement.tier_of(job.layout, unit, placement.moments_on_disk), frozen_tier)
        if placement.has_resident_adapters(job.layout, unit):
            tiers = tiers._replace(weights="device", moments="device")
        owner = owners_of(job.layout, job.topology.machines, job.state_format)[unit]
        owned = tiers.weights == "device" or owner == self._runtime.ranks.machine
        splits = job.splits_steps(placement)
        groups = None if tier == "device" else group_experts(job.layout, unit, placement.experts_in_group)
        by_part: dict[Unit, dict[str, Buffer]] = {}
        for part in groups.units if groups else (unit,):
            by_part |= unit_buffers(job, part, tiers, splits, placement.part_size, owned=owned)
        states: unit_state.ModelState = {}
        references: unit_state.ModelState = {}
        for part, buffers in by_part.items():
            states[part] = self._state(part, buffers["weights"], buffers.get("moments"))
            states[part].owner = owner
            if buffer := buffers.get("frozen"):
                states[part].frozen = self._frozen(part, buffer)
            if buffer := buffers.get("gradient") or buffers.get("partial_sum"):
                self._add_gradient(part, buffer)
            if buffer := buffers.get("reference"):
                references[part] = self._state(part, buffer, moments=None)
                references[part].frozen = states[part].frozen  # they never change
        shards = None if unit in states else groups or shard_vocabulary(job.layout, unit, placement.part_size)
        for whole, parts in ((self.model_state, states), (self.reference, references)):
            if parts:
                whole[unit] = parts[unit] if shards is None else unit_state.ShardedState(unit, shards, parts)
        self.model_state[unit].begin_at(job.layout.position_of[unit])

    def _state(self, unit: Unit, weights: Buffer, moments: Buffer | None) -> unit_state.UnitState:
        """The state cuts its buffers into planes by itself, as its format says."""
        device = self._runtime.device
        memory = self._memory
        state_format = self._job.state_format
        if moments is None:
            place = device if weights.tier == "device" else memory[weights.tier]
            return unit_state.WeightsOnly(unit, self._dtype, place, state_format)
        if weights.tier == "device":
            return unit_state.DeviceState(unit, self._dtype, device, state_format)
        return unit_state.HostState(unit, self._dtype, memory[weights.tier], memory[moments.tier], state_format)

    def _frozen(self, unit: Unit, buffer: Buffer) -> FrozenBytes:
        places: dict[Tier, FrozenPlace] = {"device": self._runtime.device, "files": self._runtime.files, **self._memory}
        return FrozenBytes(unit, self._job.state_format.frozen, self._job.element_bytes, places[buffer.tier])

    def _add_gradient(self, unit: Unit, buffer: Buffer) -> None:
        runtime = self._runtime
        dtype = TORCH_DTYPES[buffer.dtype]
        span = runtime.ranks.topology.slice_of(buffer.size, runtime.ranks.local_rank)
        tensor: HostTensor
        if buffer.tier == "device":
            tensor = torch.empty(buffer.size, dtype=dtype, device=runtime.device.torch)
        elif buffer.tier == "disk":  # the ranks share its file, so each reserves the whole
            tensor = self._memory["disk"].zeros(buffer.size, dtype, pin_from=0)[span]
        else:
            tensor = runtime.memory.zeros(span.stop - span.start, dtype, pin_from=0)
        if len(tensor) and buffer.name == "partial_sum":
            self.partial_sums[unit] = tensor
        if len(tensor) and holds_gradient(buffer.tier, self._job.clipping):  # the step's gradient takes the sum's place
            self.gradients[unit] = tensor.view(self._dtype)[: len(tensor)]
