"""The memory that a placement takes at the run's peak, by purpose.

The buffers of plan/buffer_list.py are summed exactly. The rest is estimated: docs/guides/memory.md says how well.
"""

from collections.abc import Iterable

from megatrain_cli.core import buffers
from megatrain_cli.core.capabilities import FP32_BYTES
from megatrain_cli.core.placement import Placement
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
    device_buffers,
    host_buffers,
)
from megatrain_cli.plan.cost.state import StreamedTotals, resident_totals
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
