"""The memory that a placement takes at the run's peak, by purpose.

The buffers of plan/buffer_list.py are summed exactly. The rest is estimated: docs/guides/memory.md says how well.
"""

from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from megatrain_cli.core import buffers
from megatrain_cli.core.buffers import Tier
from megatrain_cli.core.capabilities import FP32_BYTES
from megatrain_cli.core.layout import Unit
from megatrain_cli.core.placement import Placement
from megatrain_cli.core.topology import owners_of
from megatrain_cli.core.vocabulary_shards import end_sizes
from megatrain_cli.plan.buffer_list import (
    GRADIENTS,
    IN_TRANSIT,
    KEPT,
    REFERENCE,
    ROW_KEYS,
    SAMPLING,
    SAVED_INPUTS,
    STATE,
    StateSpec,
    device_buffers,
    host_buffers,
    state_spec,
    unit_buffers,
)
from megatrain_cli.plan.cost.working_memory import working_bytes
from megatrain_cli.plan.job import Budgets, Job
from megatrain_cli.quantities import MIB

WORKING = "activations and gradient sums"
RUNTIME = "CUDA and its libraries"
_RESERVE = "reserve"
_DEVICE_PURPOSES = STATE, GRADIENTS, IN_TRANSIT, SAVED_INPUTS, KEPT, ROW_KEYS, WORKING, REFERENCE, SAMPLING

# What the process adds outside torch's allocator after it is planned: kernels, and the libraries' own memory.
DEVICE_RUNTIME_GROWTH = 128 * MIB
# A page table takes a byte for this many. The GPU has one for all host memory that is pinned.
BYTES_MAPPED = 512


class Totals(NamedTuple):
    """Of some units on one machine: their parameters, and the bytes of their buffers by name."""

    size: int = 0
    updated_size: int = 0  # the trained parameters of those that the machine owns
    moments: int = 0
    weights: int = 0
    gradient: int = 0
    partial_sum: int = 0
    reference: int = 0

    @property
    def with_weights(self) -> int:
        """The bytes that lie where the weights do: all but the moments."""
        return sum(self.by_purpose(moments=0).values())

    def by_purpose(self, moments: int) -> dict[str, int]:
        """The same bytes by purpose, together with these of moments."""
        return {STATE: self.weights + moments, GRADIENTS: self.gradient + self.partial_sum, REFERENCE: self.reference}


def _sum(totals: Iterable[Totals]) -> Totals:
    return Totals(*map(sum, zip(*totals, strict=True)))


class _RunningTotals:
    def __init__(self, spec: StateSpec, tier: Tier, owned: set[Unit]) -> None:
        self._of_unit = {}
        for unit in spec.layout.units:
            parts = unit_buffers(spec, unit, tier, tier, owned=unit in owned).values()
            totals = (Totals(**{buffer.name: buffer.byte_count}) for buffers in parts for buffer in buffers)
            self._of_unit[unit] = _sum([Totals(unit.size, unit.trained_size if unit in owned else 0), *totals])
        layers = (self._of_unit[layer] for layer in spec.layout.layers)
        self._before = list(accumulate(layers, lambda total, layer: _sum([total, layer]), initial=Totals()))
        self.of = lru_cache(None)(self._of)

    def _of(self, start: int, stop: int, ends: tuple[Unit, ...]) -> Totals:
        """The totals of these layers and ends."""
        layers = Totals(
            *(after - before for before, after in zip(self._before[start], self._before[stop], strict=True))
        )
        return _sum([layers, *(self._of_unit[end] for end in ends)])


@lru_cache(32)
def _running_totals(spec: StateSpec, tier: Tier, machines: int) -> list[_RunningTotals]:
    owners = owners_of(spec.layout, machines, spec.state_format).items()
    return [
        _RunningTotals(spec, tier, {unit for unit, owner in owners if owner == machine})
        for machine in range(min(machines, len(owners)))
    ]


def resident_totals(job: Job, placement: Placement) -> Totals:
    """Of the units on the device, which every rank holds whole."""
    (totals,) = _running_totals(state_spec(job, placement), "device", 1)
    return totals.of(0, placement.resident_layers, placement.resident_ends(job.layout))


class StreamedTotals:
    """Of the units off the device, for each of `machines` that share them out."""

    def __init__(self, job: Job, placement: Placement, machines: int) -> None:
        self._machines = _running_totals(state_spec(job, placement), "host", machines)
        self._depth = len(job.layout.layers)
        self._layers = self._depth - placement.resident_layers
        self._ends = placement.streamed_ends(job.layout)
        self._head = tuple(unit for unit in self._ends if unit is not job.layout.embedding)
        self.count = self._layers + len(self._ends)

    def coldest(self, count: int) -> list[Totals]:
        """Of the first `count` units to go to disk: the head, then the layers from the last, then the embedding."""
        layers = min(self._layers, max(0, count - len(self._head)))
        ends = self._ends if count >= self.count else self._head[:count]
        return [totals.of(self._depth - layers, self._depth, ends) for totals in self._machines]

    def all(self) -> list[Totals]:
        return self.coldest(self.count)


def device_memory(job: Job, budgets: Budgets, placement: Placement) -> dict[str, int]:
    memory = dict.fromkeys((*_DEVICE_PURPOSES, RUNTIME, _RESERVE), 0)
    resident = resident_totals(job, placement)
    memory |= resident.by_purpose(resident.moments)
    for buffer in device_buffers(job, placement):
        memory[buffer.purpose] += buffer.byte_count
    memory[WORKING] = working_bytes(job, placement, budgets.on_gpu)
    memory[SAMPLING] = placement.sampling_bytes
    if budgets.on_gpu:
        memory[SAMPLING] = max(0, placement.sampling_bytes - memory[WORKING])  # the two take turns
        memory[RUNTIME] = budgets.device_bytes_in_use + DEVICE_RUNTIME_GROWTH + _gpu_page_table_bytes(job, placement)
        memory[_RESERVE] = budgets.device_reserve
    return memory


def _gpu_page_table_bytes(job: Job, placement: Placement) -> int:
    """Also for what is on disk or on other machines, so that moving it there changes nothing on the device."""
    (state,) = StreamedTotals(job, placement, machines=1).all()
    pinned = job.element_bytes * state.size + state.gradient + state.partial_sum + state.reference
    tables = pinned // BYTES_MAPPED
    for buffer in host_buffers(job, placement):
        tables += buffer.copies * (buffer.bytes_each // BYTES_MAPPED)
    return tables


def host_memory(job: Job, budgets: Budgets, placement: Placement, device_bytes: int) -> dict[str, int]:
    """Of the machine that holds the most, with all its ranks."""
    ranks = job.topology.per_machine
    streamed = StreamedTotals(job, placement, job.topology.machines)
    machines = [totals.by_purpose(totals.moments) for totals in streamed.all()]
    if placement.uses_disk:
        for in_ram, on_disk in zip(machines, _on_disk(streamed, placement), strict=True):
            in_ram |= {purpose: in_ram[purpose] - size for purpose, size in on_disk.items()}
    state = _fullest(machines)
    memory = dict.fromkeys((STATE, GRADIENTS, SAVED_INPUTS, KEPT, REFERENCE, SAMPLING), 0) | state
    memory[STATE] += job.passed_through_bytes
    for buffer in host_buffers(job, placement):
        memory[buffer.purpose] += ranks * buffer.byte_count
    memory["the arithmetic"] = ranks * device_bytes if budgets.device_is_ram else 0
    held = sum(memory.values())
    # Each rank has page tables of its own for what they share.
    page_tables = (held + (ranks - 1) * (state[STATE] + state[REFERENCE])) // BYTES_MAPPED
    program = budgets.host_bytes_in_use + page_tables + _transient_host_bytes(job, budgets, placement, held)
    return memory | {"the program, its data and buffers": program}


def disk_memory(job: Job, placement: Placement) -> dict[str, int]:
    """Of the machine that has the most there."""
    if not placement.uses_disk:
        return {STATE: 0, GRADIENTS: 0, REFERENCE: 0}
    return _fullest(_on_disk(StreamedTotals(job, placement, job.topology.machines), placement))


def _on_disk(streamed: StreamedTotals, placement: Placement) -> list[dict[str, int]]:
    machines = zip(
        streamed.coldest(placement.weights_on_disk), streamed.coldest(placement.moments_on_disk), strict=True
    )
    return [with_weights.by_purpose(with_moments.moments) for with_weights, with_moments in machines]


def _fullest(machines: Iterable[dict[str, int]]) -> dict[str, int]:
    return max(machines, key=lambda sizes: sum(sizes.values()))


def _transient_host_bytes(job: Job, budgets: Budgets, placement: Placement, held: int) -> int:
    """The most that probing, loading or training takes beyond the `held` bytes. They come one after another."""
    ranks = job.topology.per_machine
    probing = 0
    if budgets.on_gpu:  # before anything is held
        optimizer_probe = (job.bytes_a_parameter + job.element_bytes) * buffers.PROBE_PARAMETERS
        probing = ranks * (optimizer_probe + 3 * buffers.PROBE_BYTES) - held
    # The threads that load and that save each hold a few pieces, unless the whole model is smaller.
    loading = min(32 * MIB * min(budgets.cores, 32), 4 * FP32_BYTES * job.layout.size)
    saving = min(384 * MIB, 64 * MIB + job.bytes_a_parameter * job.layout.size) if job.saves else 0
    training = library_bytes(budgets, job.compiled) + _staging_bytes(job, budgets, placement)
    return max(probing, loading, ranks * training + saving)


def _staging_bytes(job: Job, budgets: Budgets, placement: Placement) -> int:
    """What each rank passes its data through, on the way to the optimizer, the disk and the other ranks."""
    layout = job.layout
    trained = layout.trained_size - placement.resident_trained_size(layout)
    # On the CPU only the pages that are used count.
    whole_piece = buffers.POOL_PIECE_BYTES
    piece = whole_piece if budgets.on_gpu else min(whole_piece, job.element_bytes * layout.layer_size)
    total = 0 if job.clipping or not trained else buffers.POOL_PIECES * piece
    if placement.weights_on_disk:
        total = (buffers.POOL_PIECES + buffers.UPLOAD_POOL_PIECES) * piece + 2 * whole_piece
    if budgets.on_gpu:
        total = max(total, 2 * buffers.LEAST_POOL_PIECES * whole_piece)
    # What the disk's threads hold counts twice, for what malloc holds on to.
    updating = min(buffers.DISK_THREADS * buffers.DISK_PIECE_SIZE, trained)
    if placement.moments_on_disk:
        total += 2 * job.state_format.moment_bytes(updating)
    if placement.weights_on_disk:
        total += 2 * (job.state_format.weight_bytes(updating, job.element_bytes) + job.element_bytes * updating)
        if job.topology.machines > 1:
            total += buffers.EXCHANGE_PIECE_BYTES
    if job.topology.over_gloo and budgets.on_gpu:  # its pinned buffers come in powers of two, and stay
        ends = end_sizes(layout, placement.part_size)
        total += 2 * FP32_BYTES * (layout.trained_layer_size + max(ends.head_sum, ends.embedding_sum))
    return total


def library_bytes(budgets: Budgets, compiled: bool = False) -> int:
    """Libraries load when they are first used, and the compiler keeps its graphs. Both as measured."""
    libraries = 1216 * MIB if budgets.on_gpu else 160 * MIB
    graphs = 64 * MIB if budgets.on_gpu else 256 * MIB
    return libraries + graphs if compiled else libraries
