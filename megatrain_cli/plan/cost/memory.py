"""The memory that a placement takes at the run's peak, by purpose.

The buffers of plan/buffer_list.py are summed exactly. The rest is estimated: docs/guides/memory.md says how well.
"""

from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from typing import NamedTuple

from megatrain_cli.core import buffers
from megatrain_cli.core.buffers import Tier, Tiers
from megatrain_cli.core.capabilities import FP32_BYTES
from megatrain_cli.core.expert_groups import sum_slot_size, unlike_parts
from megatrain_cli.core.layout import Unit
from megatrain_cli.core.placement import Placement
from megatrain_cli.core.topology import owners_of
from megatrain_cli.core.vocabulary_shards import end_sizes
from megatrain_cli.plan import buffer_list
from megatrain_cli.plan.buffer_list import GRADIENTS, REFERENCE, SAMPLING, STATE, TEACHER, WORKING
from megatrain_cli.plan.cost.host_tables import gathering_bytes
from megatrain_cli.plan.cost.working_memory import working_bytes
from megatrain_cli.plan.job import Budgets, Job
from megatrain_cli.quantities import MIB

RUNTIME = "CUDA and its libraries"
_RESERVE = "reserve"

# What the process adds outside torch's allocator after it is planned: kernels, and the libraries' own memory.
DEVICE_RUNTIME_GROWTH = 128 * MIB
# A page table takes a byte for this many. The GPU has one for all host memory that is pinned.
BYTES_MAPPED = 512
# A piece of the source's files is read, perhaps as fp32, and may then be put in another order and rounded.
_PIECES_WHILE_READING = 8


class Totals(NamedTuple):
    """Of some units on one machine: their parameters, and the bytes of their buffers by name."""

    size: int = 0
    front_size: int = 0  # of those, the ones that are not in frozen matrices
    updated_size: int = 0  # the trained parameters of those that the machine owns
    moments: int = 0
    weights: int = 0
    frozen: int = 0
    gradient: int = 0
    partial_sum: int = 0
    reference: int = 0

    def by_purpose(self, moments: int) -> dict[str, int]:
        """The bytes that lie where the weights do, together with these of moments."""
        state = self.weights + self.frozen + moments
        return {STATE: state, GRADIENTS: self.gradient + self.partial_sum, REFERENCE: self.reference}


def totals_of(
    job: Job, placement: Placement, units: Iterable[Unit], machines: int, tier: Tier = "host"
) -> list[Totals]:
    """The totals of some units, for each of the machines that share them out."""
    experts_in_group = 0 if tier == "device" else placement.experts_in_group
    only_frozen = placement.resident_adapters and tier != "device"
    adder = _adder(job, tier, job.splits_steps(placement), placement.part_size, experts_in_group, machines, only_frozen)
    return adder(tuple(units))


def _resident_totals(job: Job, placement: Placement) -> Totals:
    """Of the units that live on the device, and of the other layers' adapters if those do."""
    (whole,) = totals_of(job, placement, placement.resident_units(job.layout), machines=1, tier="device")
    if not placement.resident_adapters:
        return whole
    adder = _adder(job, "device", job.splits_steps(placement), 0, placement.experts_in_group, 1, False)
    (streamed,) = adder(job.layout.layers_first_called_from[placement.resident_layers])
    return _sum([whole, streamed._replace(frozen=0)])


@lru_cache(32)
def _adder(
    job: Job, tier: Tier, splits: bool, part_size: int, experts_in_group: int, machines: int, only_frozen: bool
) -> Callable[..., list[Totals]]:
    """Lists each unit's buffers once, and remembers their sums, since the planner asks for the same again and again.

    With `only_frozen`, a layer has nothing in this tier but its frozen matrices.
    """
    owners = owners_of(job.layout, machines, job.state_format)
    tiers = Tiers(tier, tier, tier)

    @cache
    def of_unit(unit: Unit, owned: bool) -> Totals:
        totals = [Totals(unit.size, unit.vectors_end, unit.trained_size if owned else 0)]
        for alike, count in unlike_parts(job.layout, unit, experts_in_group).items():
            for part in buffer_list.unit_buffers(job, alike, tiers, splits, part_size, owned=owned).values():
                totals.append(Totals(**{name: count * buffer.byte_count for name, buffer in part.items()}))
        whole = _sum(totals)
        return Totals(unit.size, frozen=whole.frozen) if only_frozen and unit in job.layout.calls_of else whole

    @cache
    def of_units(units: tuple[Unit, ...]) -> list[Totals]:
        return [_sum(of_unit(unit, owners[unit] == machine) for unit in units) for machine in set(owners.values())]

    return of_units


def _sum(totals: Iterable[Totals]) -> Totals:
    return Totals(*map(sum, zip(*totals, strict=True)))


def device_memory(job: Job, budgets: Budgets, placement: Placement) -> dict[str, int]:
    memory = dict.fromkeys((*buffer_list.DEVICE_PURPOSES, RUNTIME, _RESERVE), 0)
    resident = _resident_totals(job, placement)
    memory |= resident.by_purpose(resident.moments)
    for buffer in buffer_list.device_buffers(job, placement):
        memory[buffer.purpose] += buffer.byte_count
    memory[WORKING] = working_bytes(job, placement, budgets.on_gpu)
    memory[SAMPLING] = placement.sampling_bytes
    if budgets.on_gpu:
        memory[SAMPLING] = max(0, placement.sampling_bytes - idle_while_sampling(memory))
        memory[RUNTIME] = budgets.device_bytes_in_use + DEVICE_RUNTIME_GROWTH + _gpu_page_table_bytes(job, placement)
        memory[_RESERVE] = budgets.device_reserve
    if job.teacher is not None:
        teacher = _teacher_bytes(job.teacher_job, job.teacher_placement(placement))
        memory[TEACHER] = teacher.device
        memory[RUNTIME] += teacher.gpu_page_tables if budgets.on_gpu else 0
    return memory


def idle_while_sampling(memory: dict[str, int]) -> int:
    """What a GPU's passes have of this memory, and sampling has in turn."""
    return sum(memory[purpose] for purpose in (WORKING, *buffer_list.IDLE_BETWEEN_STEPS))


class _TeacherBytes(NamedTuple):
    """What a teacher's weights and buffers take. Each machine has all of its weights, which its ranks share."""

    device: int
    gpu_page_tables: int
    host: int
    disk: int


@lru_cache(256)  # many of the student's placements share it
def _teacher_bytes(teacher: Job, placement: Placement) -> _TeacherBytes:
    resident = _resident_totals(teacher, placement)
    on_device = sum(buffer.byte_count for buffer in buffer_list.device_buffers(teacher, placement))
    (streamed,) = totals_of(teacher, placement, placement.coldest_units(teacher.layout), machines=1)
    on_disk = sum(disk_memory(teacher, placement).values())
    return _TeacherBytes(
        device=resident.weights + resident.frozen + on_device,
        gpu_page_tables=_gpu_page_table_bytes(teacher, placement),
        host=streamed.weights + streamed.frozen - bytes_in_files(teacher, placement) - on_disk,
        disk=on_disk,
    )


def _gpu_page_table_bytes(job: Job, placement: Placement) -> int:
    """Also for what is on disk or on other machines, so that moving it there changes nothing on the device."""
    streamed = (unit for unit in placement.coldest_units(job.layout) if not unit.stays_on_host)
    (state,) = totals_of(job, placement, streamed, machines=1)
    pinned = job.element_bytes * state.front_size + state.frozen + state.gradient + state.partial_sum + state.reference
    on_host = buffer_list.host_buffers(job, placement)
    return pinned // BYTES_MAPPED + sum(buffer.copies * (buffer.bytes_each // BYTES_MAPPED) for buffer in on_host)


def host_memory(job: Job, budgets: Budgets, placement: Placement, device_bytes: int) -> dict[str, int]:
    """Of the machine that holds the most, with all its ranks."""
    ranks = job.topology.per_machine
    coldest = placement.coldest_units(job.layout)
    state = _fullest(job, placement, coldest[placement.weights_on_disk :], coldest[placement.moments_on_disk :])
    state[STATE] -= bytes_in_files(job, placement, slice(placement.weights_on_disk, None))
    memory = dict.fromkeys(buffer_list.HOST_PURPOSES, 0) | state
    memory[STATE] += job.passed_through_bytes
    for buffer in buffer_list.host_buffers(job, placement):
        memory[buffer.purpose] += ranks * buffer.byte_count
    if job.teacher is not None:
        memory[TEACHER] = _teacher_bytes(job.teacher_job, job.teacher_placement(placement)).host
    memory["the arithmetic"] = ranks * device_bytes if budgets.device_is_ram else 0
    held = sum(memory.values())
    # Each rank has page tables of its own for what they share.
    page_tables = (held + (ranks - 1) * (state[STATE] + state[REFERENCE] + memory.get(TEACHER, 0))) // BYTES_MAPPED
    program = budgets.host_bytes_in_use + page_tables + _transient_host_bytes(job, budgets, placement, held)
    return memory | {"the program, its data and buffers": program}


def disk_memory(job: Job, placement: Placement) -> dict[str, int]:
    """Of the machine that has the most there."""
    of_teacher = {}
    if job.teacher is not None:
        of_teacher[TEACHER] = _teacher_bytes(job.teacher_job, job.teacher_placement(placement)).disk
    if not placement.uses_disk:
        return {STATE: 0, GRADIENTS: 0, REFERENCE: 0} | of_teacher
    coldest = placement.coldest_units(job.layout)
    state = _fullest(job, placement, coldest[: placement.weights_on_disk], coldest[: placement.moments_on_disk])
    state[STATE] -= bytes_in_files(job, placement, slice(placement.weights_on_disk))
    return state | of_teacher


def bytes_in_files(job: Job, placement: Placement, among: slice = slice(None)) -> int:
    """Of the frozen matrices that stay in the source's files, among these of the `coldest_units`."""
    units = placement.units_in_files(job.layout)[among]
    return totals_of(job, placement, units, machines=1)[0].frozen if units else 0


def _fullest(job: Job, placement: Placement, weights: Iterable[Unit], moments: Iterable[Unit]) -> dict[str, int]:
    """The state by purpose on the machine that has most, of these units' weights and of these units' moments."""
    with_weights = totals_of(job, placement, weights, job.topology.machines)
    with_moments = totals_of(job, placement, moments, job.topology.machines)
    machines = (totals.by_purpose(other.moments) for totals, other in zip(with_weights, with_moments, strict=True))
    return max(machines, key=lambda sizes: sum(sizes.values()))


def _transient_host_bytes(job: Job, budgets: Budgets, placement: Placement, held: int) -> int:
    """The most that probing, loading or training takes beyond the `held` bytes. They come one after another."""
    ranks = job.topology.per_machine
    probing = 0
    if budgets.on_gpu:  # before anything is held
        probed = buffers.PROBE_PARAMETERS
        optimizer_probe = job.state_format.matrices.state_bytes(probed, job.element_bytes) + job.element_bytes * probed
        probing = ranks * (optimizer_probe + 3 * buffers.PROBE_BYTES) - held
    # The threads that load and that save each hold a few pieces, unless the whole model is smaller.
    largest = max(each.layout.size for each in job.with_teacher)
    loading = min(32 * MIB * min(budgets.cores, 32), 4 * FP32_BYTES * largest)
    whole_state = job.state_format.matrices.state_bytes(job.layout.size, job.element_bytes)
    saving = min(384 * MIB, 64 * MIB + whole_state) if job.saves else 0
    training = library_bytes(budgets, job.compiled) + _staging_bytes(job, budgets, placement)
    training += gathering_bytes(job, placement.pass_tokens, budgets.cores)
    if job.teacher is not None:
        theirs = job.teacher_placement(placement)
        training += gathering_bytes(job.teacher_job, placement.pass_tokens, budgets.cores)
        if theirs.frozen_in_files or theirs.uses_disk:
            training += _staging_bytes(job.teacher_job, budgets, theirs)
    # The next is read and rearranged before the oldest is dropped. Those of a starting adapter stay for the whole run.
    stacks = sum(each.layout.largest_adapter_stack for each in job.with_teacher)
    rearranging = (buffers.REARRANGED_STACKS + 2) * FP32_BYTES * stacks
    return max(probing, max(loading, ranks * training + saving) + rearranging)


def _staging_bytes(job: Job, budgets: Budgets, placement: Placement) -> int:
    """What each rank passes its data through, on the way to the optimizer, the disk and the other ranks."""
    layout = job.layout
    trained = layout.trained_size - placement.resident_trained_size(layout)
    whole_piece = buffers.POOL_PIECE_BYTES
    # On the CPU only the pages that are used count.
    piece = whole_piece if budgets.on_gpu else min(whole_piece, job.element_bytes * layout.layer_size)
    total = 0 if job.clipping or not trained else buffers.POOL_PIECES * piece
    if placement.weights_on_disk:
        total = (buffers.POOL_PIECES + buffers.UPLOAD_POOL_PIECES) * piece + 2 * whole_piece
    if placement.frozen_in_files:
        total += (buffers.UPLOAD_POOL_PIECES + _PIECES_WHILE_READING) * piece
    if budgets.on_gpu:
        total = max(total, 2 * buffers.LEAST_POOL_PIECES * whole_piece)
    # What the disk's threads hold counts twice, for what malloc holds on to.
    updating = min(buffers.DISK_THREADS * buffers.DISK_PIECE_SIZE, trained)
    if placement.moments_on_disk:
        total += 2 * job.state_format.matrices.moment_bytes(updating)
    if placement.weights_on_disk:
        weights = job.state_format.matrices.weight_bytes(updating, job.element_bytes)
        total += 2 * (weights + job.element_bytes * updating)
        if job.topology.machines > 1:
            total += buffers.EXCHANGE_PIECE_BYTES
    if job.topology.over_gloo and budgets.on_gpu:  # its pinned buffers come in powers of two, and stay
        ends = end_sizes(layout, placement.part_size)
        layer_sum = sum_slot_size(layout, placement.experts_in_group)
        total += 2 * FP32_BYTES * (layer_sum + max(ends.head_sum, ends.embedding_sum))
    return total


def library_bytes(budgets: Budgets, compiled: bool = False) -> int:
    """Libraries load when they are first used, and the compiler keeps its graphs. Both as measured."""
    libraries = 1216 * MIB if budgets.on_gpu else 160 * MIB
    graphs = 64 * MIB if budgets.on_gpu else 256 * MIB
    return libraries + graphs if compiled else libraries
