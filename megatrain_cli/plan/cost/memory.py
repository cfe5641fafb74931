"""The memory that a placement takes at the run's peak, by purpose. docs/guides/memory.md gives its accuracy."""

from collections.abc import Iterable

from megatrain_cli.core.buffers import (
    DISK_PIECE_SIZE,
    DISK_THREADS,
    EXCHANGE_PIECE_BYTES,
    KEY_BLOCK,
    LEAST_POOL_PIECES,
    PART_SLOTS,
    POOL_PIECE_BYTES,
    POOL_PIECES,
    PROBE_BYTES,
    PROBE_PARAMETERS,
    SAVED_SLOTS,
    SCORE_TILE,
    UPDATE_PIECE_SIZE,
    UPLOAD_POOL_PIECES,
    WINDOW_BLOCK,
)
from megatrain_cli.core.placement import Placement
from megatrain_cli.core.topology import MachineShard, machine_shards
from megatrain_cli.core.vocabulary_shards import EndSizes
from megatrain_cli.plan.cost.disk import ColdestUnits
from megatrain_cli.plan.job import Budgets, Job
from megatrain_cli.quantities import MIB

STATE = "weights and moments"
GRADIENTS = "gradients"
SAVED_INPUTS = "saved layer inputs"
KEPT = "activations kept"
REFERENCE = "the starting weights"
SAMPLING = "sampling"
IN_TRANSIT = "units in transit"
ROW_KEYS = "a long row's keys and values"
WORKING = "activations and gradient sums"
RUNTIME = "CUDA and its libraries"

# Short-lived tensors leave holes between them: up to 3% has been seen on a GPU.
_FRAGMENTATION = 1.07
_CPU_FRAGMENTATION = 1.3
# What transformers' plain linear attention keeps for each token and channel: 51 on long rows, 118 on rows of 20 tokens.
_RECURRENT_BYTES = 128
_CUBLAS_WORKSPACE_BYTES = 40 * MIB
# What the process adds outside torch's allocator after it is planned: kernels, and the libraries' own memory.
DEVICE_RUNTIME_GROWTH = 128 * MIB
# A page table takes a byte for this many. The GPU has one for all host memory that is pinned.
BYTES_MAPPED = 512


def device_memory(job: Job, budgets: Budgets, placement: Placement) -> dict[str, int]:
    layout = job.layout
    split = job.splits_steps(placement)
    ends = placement.end_sizes(job.layout)
    resident = placement.resident_size(layout)
    trained = placement.resident_trained_size(layout)
    slots = min(job.topology.layer_slots, len(layout.layers) - placement.resident_layers) * layout.layer_size
    slots += ends.slot + PART_SLOTS * ends.part
    sum_slot = layout.sum_slot_size * ((split and trained < layout.trained_size) or ends.waiting_sum > 0)
    on_host = placement.inputs_on_host(layout)
    each_input = input_bytes(job, placement.pass_tokens)
    # One more than the layers: the last layer's output, which then carries the gradient back.
    inputs = len(layout.layers) + 1 - on_host.stop + min(on_host.stop, SAVED_SLOTS)
    # Also for what is on disk, so that moving it there changes nothing on the device.
    pinned = job.element_bytes * (layout.size - resident)
    pinned += _host_gradient_bytes(job, placement) * (layout.trained_size - trained) + _waiting_bytes(job, placement)
    page_tables = pinned // BYTES_MAPPED + len(on_host) * (each_input // BYTES_MAPPED)
    page_tables += _kept_on_host_bytes(job, placement) // BYTES_MAPPED
    page_tables += (_reference_bytes(job, layout.size - resident) + placement.sampling_host_bytes) // BYTES_MAPPED
    working = _working_bytes(job, budgets, placement, ends)
    return {
        STATE: 4 * resident + 8 * trained,
        GRADIENTS: (4 if split else job.element_bytes) * trained,
        IN_TRANSIT: job.element_bytes * slots + 4 * sum_slot,
        SAVED_INPUTS: inputs * each_input,
        KEPT: kept_bytes(job, placement),
        ROW_KEYS: 2 * placement.longest_cut_row * layout.widths.widest_key * (job.element_bytes + 4),
        WORKING: working,
        REFERENCE: _reference_bytes(job, resident),
        SAMPLING: max(0, placement.sampling_bytes - working * budgets.on_gpu),
        RUNTIME: (budgets.device_bytes_in_use + DEVICE_RUNTIME_GROWTH + page_tables) * budgets.on_gpu,
        "reserve": budgets.device_reserve * budgets.on_gpu,
    }


def host_memory(job: Job, budgets: Budgets, placement: Placement, device_bytes: int) -> dict[str, int]:
    """Of the machine that holds the most, with all its ranks."""
    layout = job.layout
    e = job.element_bytes
    ranks = job.topology.per_machine
    trained = layout.trained_size - placement.resident_trained_size(layout)
    state = _fullest(_state_in_ram(job, placement, own) for own in machine_shards(layout, job.topology.machines))
    held = {
        STATE: state[STATE] + job.passed_through_bytes,
        GRADIENTS: state[GRADIENTS],
        SAVED_INPUTS: ranks * len(placement.inputs_on_host(layout)) * input_bytes(job, placement.pass_tokens),
        KEPT: ranks * _kept_on_host_bytes(job, placement),
        REFERENCE: state[REFERENCE],
        SAMPLING: ranks * placement.sampling_host_bytes,
        "the arithmetic": ranks * device_bytes if budgets.device_is_ram else 0,
    }
    total = sum(held.values())
    # The probes are over before anything else is allocated. Loading is over before the first step.
    probing = ranks * ((12 + e) * PROBE_PARAMETERS + 3 * PROBE_BYTES) * budgets.on_gpu - total
    loading = min(32 * MIB * min(budgets.cores, 32), 16 * layout.size)
    # On the CPU only the pages that are used count.
    piece = POOL_PIECE_BYTES if budgets.on_gpu else min(POOL_PIECE_BYTES, e * layout.layer_size)
    pool = 0 if job.clipping or not trained else POOL_PIECES * piece
    if placement.weights_on_disk:
        pool = (POOL_PIECES + UPLOAD_POOL_PIECES) * piece + 2 * POOL_PIECE_BYTES
    if budgets.on_gpu:
        pool = max(pool, 2 * LEAST_POOL_PIECES * POOL_PIECE_BYTES)
    # Twice over, for what malloc holds on to.
    updating = 2 * (8 * bool(placement.moments_on_disk) + (4 + e) * bool(placement.weights_on_disk))
    pool += updating * min(DISK_THREADS * DISK_PIECE_SIZE, trained)
    saving = min(384 * MIB, 64 * MIB + 12 * layout.size) * job.saves
    libraries = library_bytes(budgets, job.compiled)
    pool += _exchange_bytes(job, budgets, placement)
    # Each rank has page tables of its own for what they share.
    tables = (total + (ranks - 1) * (state[STATE] + state[REFERENCE])) // BYTES_MAPPED
    program = budgets.host_bytes_in_use + tables + max(probing, loading, ranks * (libraries + pool) + saving)
    return held | {"the program, its data and buffers": program}


def _fullest(machines: Iterable[dict[str, int]]) -> dict[str, int]:
    return max(machines, key=lambda sizes: sum(sizes.values()))


def _state_in_ram(job: Job, placement: Placement, shard: MachineShard) -> dict[str, int]:
    layout = job.layout
    on_disk = _state_on_disk(job, placement, shard)
    streamed = layout.size - placement.resident_size(layout)
    kept, trained = shard.sizes(placement.resident_layers, placement.streamed_ends(layout))
    waiting = _waiting_bytes(job, placement) * (layout.embedding in shard.units)
    return {
        STATE: 4 * kept + 8 * trained + job.element_bytes * (streamed - kept) - on_disk[STATE],
        GRADIENTS: _host_gradient_bytes(job, placement) * trained + waiting - on_disk[GRADIENTS],
        REFERENCE: _reference_bytes(job, streamed) - on_disk[REFERENCE],
    }


def _exchange_bytes(job: Job, budgets: Budgets, placement: Placement) -> int:
    """For each rank. Gloo takes a GPU's gradients through pinned buffers, which come in powers of two and stay."""
    ends = placement.end_sizes(job.layout)
    staged = 2 * 4 * (job.layout.trained_layer_size + max(ends.head_sum, ends.embedding_sum))
    from_disk = EXCHANGE_PIECE_BYTES * (job.topology.machines > 1 and placement.weights_on_disk > 0)
    return staged * (job.topology.over_gloo and budgets.on_gpu) + from_disk


def library_bytes(budgets: Budgets, compiled: bool = False) -> int:
    """Libraries load when they are first used, and the compiler keeps its graphs."""
    return (1216 if budgets.on_gpu else 160) * MIB + (64 if budgets.on_gpu else 256) * MIB * compiled


def _reference_bytes(job: Job, size: int) -> int:
    return job.element_bytes * size * job.reference_copy


def disk_memory(job: Job, placement: Placement) -> dict[str, int]:
    return _fullest(_state_on_disk(job, placement, own) for own in machine_shards(job.layout, job.topology.machines))


def _state_on_disk(job: Job, placement: Placement, shard: MachineShard) -> dict[str, int]:
    if not placement.moments_on_disk + placement.weights_on_disk:
        return {STATE: 0, GRADIENTS: 0, REFERENCE: 0}
    coldest = ColdestUnits(job.layout, placement)
    sizes = _weights_by_purpose(job, placement, shard, coldest, placement.weights_on_disk)
    sizes[STATE] += moment_bytes(shard, coldest, placement.moments_on_disk)
    return sizes


def moment_bytes(shard: MachineShard, coldest: ColdestUnits, count: int) -> int:
    """The moments that one machine keeps of the `count` coldest units."""
    return 8 * shard.sizes(*coldest.first(count))[1]


def bytes_beside_moments(job: Job, placement: Placement, shard: MachineShard, coldest: ColdestUnits, count: int) -> int:
    """The weights of the `count` coldest units on one machine, and all that lies where they do."""
    return sum(_weights_by_purpose(job, placement, shard, coldest, count).values())


def _weights_by_purpose(
    job: Job, placement: Placement, shard: MachineShard, coldest: ColdestUnits, count: int
) -> dict[str, int]:
    first_layer, ends = coldest.first(count)
    size = coldest.sizes(count)[0]
    kept, trained = shard.sizes(first_layer, ends)
    gradients = _host_gradient_bytes(job, placement) * trained
    if job.layout.embedding in ends and job.layout.embedding in shard.units:
        gradients += _waiting_bytes(job, placement)
    return {
        STATE: 4 * kept + job.element_bytes * (size - kept),
        GRADIENTS: gradients,
        REFERENCE: _reference_bytes(job, size),
    }


def _host_gradient_bytes(job: Job, placement: Placement) -> int:
    return 4 if job.splits_steps(placement) else job.element_bytes * job.clipping


def _waiting_bytes(job: Job, placement: Placement) -> int:
    """What a tied table in parts takes beyond that, for the head's share of its gradient."""
    if not placement.part_size:
        return 0
    return (4 - _host_gradient_bytes(job, placement)) * placement.end_sizes(job.layout).waiting_sum


def input_bytes(job: Job, tokens: int) -> int:
    return tokens * job.layout.widths.state * job.element_bytes


def output_bytes(job: Job, placement: Placement) -> int:
    """Of the one output that a layer keeps on the host, or of its attention's on the device."""
    return placement.pass_tokens * placement.kept_width(job.layout) * job.element_bytes


def kept_bytes(job: Job, placement: Placement) -> int:
    """On the device."""
    layout = job.layout
    outputs = len(placement.attention_on_device(layout)) + min(len(placement.kept_on_host(layout)), SAVED_SLOTS)
    return (
        outputs * output_bytes(job, placement)
        + placement.pass_tokens * placement.kept_sizes(layout)[0] * job.element_bytes
    )


def _kept_on_host_bytes(job: Job, placement: Placement) -> int:
    return len(placement.kept_on_host(job.layout)) * output_bytes(job, placement)


def _working_bytes(job: Job, budgets: Budgets, placement: Placement, ends: EndSizes) -> int:
    """What comes and goes. The phases take turns, so the largest counts."""
    layout = job.layout
    micro_batch = placement.micro_batch_tokens
    widths = job.layout.widths
    # The forward walk carries its hidden states in fp32 as well.
    stream = 4 * placement.pass_tokens * widths.state
    looked_up = placement.pass_tokens * ends.looked_up
    forward = stream + max(_activation_bytes(job, micro_batch) // 2, job.element_bytes * looked_up * 2)
    # The walk's rotary tables lie after them, so they leave a hole, which the sum of an end is too large for.
    hole = min(stream, 4 * max(unit.size for unit in layout.ends)) * budgets.on_gpu
    # In parts, the head adds up its input's gradient in fp32.
    head = max(hole, stream * bool(ends.part)) + head_bytes(job, placement.head_chunk_tokens, ends)
    # Uncompiled, a layer's tensors come in many sizes, and may leave as much of the hole as their widest takes.
    unfilled = min(stream, job.element_bytes * micro_batch * widths.widest) * budgets.on_gpu
    backward = unfilled * (not job.layers_compiled) + backward_bytes(job, micro_batch, ends)
    backward += 4 * layout.trained_layer_size * (job.topology.size > 1)  # the layer before, which the ranks are summing
    embedding = hole + 4 * ends.embedding_sum + 4 * looked_up + job.element_bytes * layout.dense_embedding_size
    embedding += micro_batch * (16 * widths.state + 24 * widths.from_prologue)
    updating = 20 * min(UPDATE_PIECE_SIZE, placement.resident_trained_size(layout)) * (not job.compiled)
    phases = (forward, head, backward, embedding)
    # Token ids, positions and rotary tables stay for the whole walk.
    # So do the model's own masks, and any other arguments of the layers with their gradients.
    kinds = len(layout.layers_by_window)
    masks = kinds * job.workload.longest_example * (4 if job.eager_attention else 1) * job.own_masks
    rotary = kinds * 8 * widths.query // layout.attention_heads
    arguments = placement.pass_tokens * (40 + rotary + masks + 8 * (widths.from_prologue + widths.shared))
    if not budgets.on_gpu:  # malloc holds on to what one phase frees, and often cannot use it for the next
        return int(_CPU_FRAGMENTATION * (arguments + sum(phases)))
    return int(_FRAGMENTATION * max(arguments + max(phases), updating, 2 * PROBE_BYTES)) + _CUBLAS_WORKSPACE_BYTES


def _activation_bytes(job: Job, micro_batch: int) -> int:
    """At the peak of a layer's backward, which is in the feed-forward block: six tensors of its width are alive."""
    layout = job.layout
    longest = min(job.workload.longest_example, micro_batch)
    e = job.element_bytes
    widths = layout.widths
    a_token = e * (widths.matrices + 3 * (widths.widest - layout.hidden_size) + widths.inner_norms)
    if not job.layers_compiled:  # the norms keep fp32 tensors
        a_token += (34 - 6 * e) * layout.hidden_size + 4 * widths.inner_norms
    a_token += _RECURRENT_BYTES * widths.recurrent + 32 * (widths.state - layout.hidden_size)
    if job.own_masks:
        a_token += e * longest
    if windows := [window for window in layout.layers_by_window if window is not None and window < longest]:
        a_token += 5 * (max(windows) + WINDOW_BLOCK)
    # Every example's scores are kept, and one example's have their gradient beside them.
    scores = layout.attention_heads * longest * ((6 + 6 * job.unfused_dropout) * micro_batch + 10 * longest)
    return micro_batch * a_token + scores * job.keeps_attention_scores + _cut_row_bytes(job, micro_batch)


def _cut_row_bytes(job: Job, micro_batch: int) -> int:
    """Attention's inputs and output, which outlive it there, and its workspace."""
    layout = job.layout
    longest = job.workload.longest_example
    e = job.element_bytes
    if longest <= micro_batch:
        return 0
    keys = min(longest, max([KEY_BLOCK, *(own + micro_batch for own in layout.layers_by_window if own is not None)]))
    # The fused kernels give the keys' and values' gradients for each query head, and only then add those of a group.
    fused = 2 * e * keys * layout.widths.query
    tiled = 8 * keys * layout.widths.widest_key + 20 * layout.attention_heads * min(SCORE_TILE, micro_batch) ** 2
    return 2 * e * micro_batch * layout.widths.query + max(fused * job.has_flash, tiled)


def backward_bytes(job: Job, micro_batch: int, ends: EndSizes) -> int:
    layout = job.layout
    e = job.element_bytes
    activations = _activation_bytes(job, micro_batch)
    # The weights' gradients come late, into what has been freed. Large ones may find no hole that is large enough.
    gradients = e * (layout.trained_layer_size - layout.direct_layer_size * job.direct_sums)
    early = min(gradients, e * layout.largest_matrix) * (not job.layers_compiled)
    peak = max(activations + early, gradients + min(activations, gradients))
    if layout.has_experts:  # theirs come first
        peak = activations + gradients
    # A tied head's sum stays until the embedding has added its part.
    return peak + 4 * layout.trained_layer_size + 4 * ends.tied_sum


def head_bytes(job: Job, chunk: int, ends: EndSizes) -> int:
    layout = job.layout
    e = job.element_bytes
    logits = chunk * ends.logits
    gradient = e * min(ends.head_sum, layout.dense_head_size - layout.direct_head_size * job.direct_sums)
    if job.compiled:  # the logits turn into their own gradient, in place
        transient = e * logits + gradient + 3 * e * chunk * layout.widths.state
    else:
        # The softmax makes two fp32 copies. The weights' gradient goes into the hole that they leave, or else past it.
        hole = (6 if e == 2 else 5) * logits
        transient = (11 - e // 2) * logits if gradient <= hole else 9 * logits + gradient
        transient += 14 * chunk * layout.widths.state
    transient += 6 * logits * (job.sampling is not None)  # a temperature is applied in fp32
    return transient + e * logits * layout.edits_logits + 4 * ends.head_sum
