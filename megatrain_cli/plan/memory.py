"""The memory that a placement takes at the run's peak, by purpose. docs/planning.md checks it against real runs."""

from megatrain_cli.plan.buffers import (
    LAYER_SLOTS,
    POOL_PIECE_BYTES,
    POOL_PIECES,
    PROBE_BYTES,
    PROBE_PARAMETERS,
    SAVED_SLOTS,
    UPDATE_PIECE_SIZE,
    WINDOW_BLOCK,
)
from megatrain_cli.plan.job import Budgets, Job, Placement
from megatrain_cli.quantities import MIB

STATE = "weights and moments"
GRADIENTS = "gradients"
SAVED_INPUTS = "saved layer inputs"
KEPT = "activations kept"
IN_TRANSIT = "units in transit"
WORKING = "activations and gradient sums"
RUNTIME = "CUDA and its libraries"

# Short-lived tensors leave holes between them: up to 3% has been seen on a GPU.
_FRAGMENTATION = 1.07
_CPU_FRAGMENTATION = 1.3
# What transformers' plain linear attention keeps for each token and channel: 51 on long rows, 118 on rows of 20 tokens.
_RECURRENT_BYTES = 128
_CUBLAS_WORKSPACE_BYTES = 40 * MIB
# What the process adds outside torch's allocator after it is planned: kernels, and the libraries' own memory.
_DEVICE_RUNTIME_GROWTH = 128 * MIB
# A page table takes a byte for this many. The GPU has one for all host memory that is pinned.
BYTES_MAPPED = 512


def device_memory(job: Job, budgets: Budgets, placement: Placement) -> dict[str, int]:
    layout, split = job.layout, job.splits_steps(placement)
    resident, trained = placement.resident_size(layout), placement.resident_trained_size(layout)
    slots = min(LAYER_SLOTS, len(layout.layers) - placement.resident_layers) * layout.layer_size
    slots += max((unit.size for unit in placement.streamed_ends(layout)), default=0)
    sum_slot = layout.sum_slot_size * (split and trained < layout.trained_size)
    on_host, each_input = placement.inputs_on_host(layout), input_bytes(job, placement.walk_tokens)
    # One more than the layers: the last layer's output, which then carries the gradient back.
    inputs = len(layout.layers) + 1 - on_host.stop + min(on_host.stop, SAVED_SLOTS)
    pinned = job.element_bytes * (layout.size - resident)
    pinned += _host_gradient_bytes(job, placement) * (layout.trained_size - trained)
    page_tables = pinned // BYTES_MAPPED + len(on_host) * (each_input // BYTES_MAPPED)
    page_tables += _kept_on_host_bytes(job, placement) // BYTES_MAPPED
    return {
        STATE: 4 * resident + 8 * trained,
        GRADIENTS: (4 if split else job.element_bytes) * trained,
        IN_TRANSIT: job.element_bytes * slots + 4 * sum_slot,
        SAVED_INPUTS: inputs * each_input,
        KEPT: kept_bytes(job, placement),
        WORKING: _working_bytes(job, budgets, placement),
        RUNTIME: (budgets.device_bytes_in_use + _DEVICE_RUNTIME_GROWTH + page_tables) * budgets.on_gpu,
        "reserve": budgets.device_reserve * budgets.on_gpu,
    }


def host_memory(job: Job, budgets: Budgets, placement: Placement, device_bytes: int) -> dict[str, int]:
    layout, e = job.layout, job.element_bytes
    streamed = layout.size - placement.resident_size(layout)
    trained = layout.trained_size - placement.resident_trained_size(layout)
    held = {
        STATE: 4 * streamed + 8 * trained + job.passed_through_bytes,
        GRADIENTS: _host_gradient_bytes(job, placement) * trained,
        SAVED_INPUTS: len(placement.inputs_on_host(layout)) * input_bytes(job, placement.walk_tokens),
        KEPT: _kept_on_host_bytes(job, placement),
        "the arithmetic": 0 if budgets.on_gpu else device_bytes,
    }
    total = sum(held.values())
    # The probes are over before anything else is allocated. Loading is over before the first step.
    probing = ((12 + e) * PROBE_PARAMETERS + 3 * PROBE_BYTES) * budgets.on_gpu - total
    loading = min(32 * MIB * min(budgets.cores, 32), 16 * layout.size)
    # On the CPU only the pages that are used count.
    piece = POOL_PIECE_BYTES if budgets.on_gpu else min(POOL_PIECE_BYTES, e * layout.layer_size)
    pool = 0 if job.clipping or not trained else POOL_PIECES * piece
    saving = min(384 * MIB, 64 * MIB + 12 * layout.size) * job.saves
    # Libraries load when they are first used, and the compiler keeps its graphs.
    libraries = (1216 if budgets.on_gpu else 160) * MIB + (64 if budgets.on_gpu else 256) * MIB * job.compiled
    program = budgets.host_bytes_in_use + total // BYTES_MAPPED + max(probing, loading, libraries + pool + saving)
    return held | {"the program, its data and buffers": program}


def _host_gradient_bytes(job: Job, placement: Placement) -> int:
    return 4 if job.splits_steps(placement) else job.element_bytes * job.clipping


def input_bytes(job: Job, tokens: int) -> int:
    return tokens * job.layout.widths.state * job.element_bytes


def output_bytes(job: Job, placement: Placement) -> int:
    """Of the one output that a layer keeps on the host, or of its attention's on the device."""
    return placement.walk_tokens * placement.kept_width(job.layout) * job.element_bytes


def kept_bytes(job: Job, placement: Placement) -> int:
    """On the device."""
    layout = job.layout
    outputs = len(placement.attention_on_device(layout)) + min(len(placement.kept_on_host(layout)), SAVED_SLOTS)
    return (
        outputs * output_bytes(job, placement)
        + placement.walk_tokens * placement.kept_sizes(layout)[0] * job.element_bytes
    )


def _kept_on_host_bytes(job: Job, placement: Placement) -> int:
    return len(placement.kept_on_host(job.layout)) * output_bytes(job, placement)


def _working_bytes(job: Job, budgets: Budgets, placement: Placement) -> int:
    """What comes and goes. The phases take turns, so the largest counts."""
    layout, micro_batch, widths = job.layout, placement.micro_batch_tokens, job.layout.widths
    # The forward walk carries its hidden states in fp32 as well.
    stream = 4 * placement.walk_tokens * widths.state
    forward = stream + _activation_bytes(job, micro_batch) // 2
    # The walk's rotary tables lie after them, so they leave a hole, which the sum of an end is too large for.
    hole = min(stream, 4 * max(unit.size for unit in layout.ends)) * budgets.on_gpu
    head = hole + head_bytes(job, placement.head_chunk_tokens)
    # Uncompiled, a layer's tensors come in many sizes, and may leave as much of the hole as their widest takes.
    unfilled = min(stream, job.element_bytes * micro_batch * widths.widest) * budgets.on_gpu
    backward = unfilled * (not job.layers_compiled) + backward_bytes(job, micro_batch)
    embedding = hole + 4 * layout.embedding.trained_size + job.element_bytes * layout.dense_embedding_size
    embedding += micro_batch * (16 * widths.state + 24 * widths.from_prologue)
    updating = 20 * min(UPDATE_PIECE_SIZE, placement.resident_trained_size(layout)) * (not job.compiled)
    phases = (forward, head, backward, embedding)
    # Token ids, positions and rotary tables stay for the whole walk.
    # So do the model's own masks, and any other arguments of the layers with their gradients.
    kinds = len(layout.layers_by_window)
    masks = kinds * job.workload.longest_example * (4 if job.eager_attention else 1) * job.own_masks
    rotary = kinds * 8 * widths.query // layout.attention_heads
    arguments = placement.walk_tokens * (40 + rotary + masks + 8 * (widths.from_prologue + widths.shared))
    if not budgets.on_gpu:  # malloc holds on to what one phase frees, and often cannot use it for the next
        return int(_CPU_FRAGMENTATION * (arguments + sum(phases)))
    return int(_FRAGMENTATION * max(arguments + max(phases), updating, 2 * PROBE_BYTES)) + _CUBLAS_WORKSPACE_BYTES


def _activation_bytes(job: Job, micro_batch: int) -> int:
    """At the peak of a layer's backward, which is in the feed-forward block: six tensors of its width are alive."""
    layout, longest, e = job.layout, job.workload.longest_example, job.element_bytes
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
    return micro_batch * a_token + scores * job.keeps_attention_scores


def backward_bytes(job: Job, micro_batch: int) -> int:
    layout, e, activations = job.layout, job.element_bytes, _activation_bytes(job, micro_batch)
    # The weights' gradients come late, into what has been freed. Large ones may find no hole that is large enough.
    gradients = e * (layout.trained_layer_size - layout.direct_layer_size * job.direct_sums)
    early = min(gradients, e * layout.largest_matrix) * (not job.layers_compiled)
    peak = max(activations + early, gradients + min(activations, gradients))
    if layout.has_experts:  # theirs come first
        peak = activations + gradients
    # A tied head's sum stays until the embedding has added its part.
    return peak + 4 * layout.trained_layer_size + 4 * layout.head.trained_size * layout.tied


def head_bytes(job: Job, chunk: int) -> int:
    layout, e = job.layout, job.element_bytes
    logits, gradient = (
        chunk * layout.vocab_size,
        e * (layout.dense_head_size - layout.direct_head_size * job.direct_sums),
    )
    if job.compiled:  # the logits turn into their own gradient, in place
        transient = e * logits + gradient + 3 * e * chunk * layout.widths.state
    else:
        # The softmax makes two fp32 copies. The weights' gradient goes into the hole that they leave, or else past it.
        hole = (6 if e == 2 else 5) * logits
        transient = (11 - e // 2) * logits if gradient <= hole else 9 * logits + gradient
        transient += 14 * chunk * layout.widths.state
    return transient + e * logits * layout.edits_logits + 4 * layout.head.trained_size
