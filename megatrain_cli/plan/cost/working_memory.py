"""An estimate of the device memory that comes and goes within a pass: activations, logits and gradient sums."""

from functools import lru_cache

from megatrain_cli.core.buffers import KEY_BLOCK, PROBE_BYTES, SCORE_TILE, UPDATE_PIECE_SIZE, WINDOW_BLOCK
from megatrain_cli.core.capabilities import BF16_BYTES, FP32_BYTES
from megatrain_cli.core.placement import Placement
from megatrain_cli.core.vocabulary_shards import EndSizes, end_sizes
from megatrain_cli.plan.job import Job
from megatrain_cli.quantities import MIB

# Short-lived tensors leave holes between them: up to 3% has been seen on a GPU.
_FRAGMENTATION = 1.07
_CPU_FRAGMENTATION = 1.3
_CUBLAS_WORKSPACE_BYTES = 40 * MIB
# The rest are fitted to the peaks of real runs. They are bytes for each token and each value of a width, if not said.
RECURRENT_BYTES = 128  # transformers' plain linear attention: 51 on long rows, 118 on rows of 20 tokens
_EAGER_NORM_BYTES = {BF16_BYTES: 22, FP32_BYTES: 10}  # uncompiled, the norms keep fp32 tensors
_EXTRA_STREAM_BYTES = 32  # where the hidden state is several streams
_EMBEDDING_BYTES = 16  # the prologue's output and its gradient
_PROLOGUE_ARGUMENT_BYTES = 24  # likewise for what else it gives the layers
_TOKEN_INDEX_BYTES = 40  # for each token: its id, position, target and the like
_EAGER_UPDATE_BYTES = 20  # for each parameter of a piece: the temporaries of the device's update
_WINDOW_MASK_BYTES = 5  # for each pair of query and key, as are the next three
_KEPT_SCORE_BYTES = 6  # and as much again with dropout
_SCORE_GRADIENT_BYTES = 10
_TILE_BYTES = 20
# Uncompiled, the softmax makes two fp32 copies. For each logit: its peak, the hole that it leaves, and what lies below
# a weight gradient that is too large for that hole.
_SOFTMAX_PEAK_BYTES = {BF16_BYTES: 10, FP32_BYTES: 9}
_SOFTMAX_HOLE_BYTES = {BF16_BYTES: 6, FP32_BYTES: 5}
_SOFTMAX_BELOW_GRADIENT_BYTES = 9
_EAGER_FINAL_NORM_BYTES = 14
_TEMPERATURE_BYTES = 6  # for each logit, since a temperature is applied in fp32


def working_bytes(job: Job, placement: Placement, on_gpu: bool) -> int:
    batches = placement.pass_tokens, placement.micro_batch_tokens, placement.head_chunk_tokens
    peak = _peak_of_a_pass(job, *batches, placement.part_size, on_gpu)
    if not on_gpu:
        return int(_CPU_FRAGMENTATION * peak)
    if not job.compiled:
        peak = max(peak, _EAGER_UPDATE_BYTES * min(UPDATE_PIECE_SIZE, placement.resident_trained_size(job.layout)))
    return int(_FRAGMENTATION * max(peak, 2 * PROBE_BYTES)) + _CUBLAS_WORKSPACE_BYTES


@lru_cache(16)  # many placements share their batches
def _peak_of_a_pass(job: Job, tokens: int, micro_batch: int, head_chunk: int, part_size: int, on_gpu: bool) -> int:
    layout = job.layout
    widths = layout.widths
    ends = end_sizes(layout, part_size)
    # The forward pass carries its hidden states in fp32 as well.
    stream = FP32_BYTES * tokens * widths.state
    looked_up = tokens * ends.looked_up
    forward = stream + max(_activation_bytes(job, micro_batch) // 2, 2 * job.element_bytes * looked_up)
    # The pass's rotary tables lie after them, so they leave a hole, which the sum of an end is too large for.
    hole = min(stream, FP32_BYTES * max(unit.size for unit in layout.ends)) if on_gpu else 0
    # In shards, the head adds up its input's gradient in fp32.
    head = (stream if ends.shard else hole) + head_bytes(job, head_chunk, ends)
    backward = backward_bytes(job, micro_batch, ends)
    if on_gpu and not job.layers_compiled:
        # A layer's tensors then come in many sizes, and may leave as much of the hole as their widest takes.
        backward += min(stream, job.element_bytes * micro_batch * widths.widest)
    if job.topology.size > 1:  # the layer before, which the ranks are summing
        backward += FP32_BYTES * layout.trained_layer_size
    embedding = hole + FP32_BYTES * (ends.embedding_sum + looked_up) + job.element_bytes * layout.dense_embedding_size
    embedding += micro_batch * (_EMBEDDING_BYTES * widths.state + _PROLOGUE_ARGUMENT_BYTES * widths.from_prologue)
    # The phases take turns. But malloc holds on to what one frees, and often cannot use it for the next.
    phases = (forward, head, backward, embedding)
    return tokens * _argument_bytes(job) + (max(phases) if on_gpu else sum(phases))


def _argument_bytes(job: Job) -> int:
    """What stays through a pass for each token: indices, rotary tables, masks, and other arguments with gradients."""
    layout = job.layout
    widths = layout.widths
    kinds = len(layout.layers_by_window)
    total = _TOKEN_INDEX_BYTES + 2 * FP32_BYTES * (kinds * layout.head_size + widths.from_prologue + widths.shared)
    total += FP32_BYTES * widths.returned * widths.returning_layers
    if job.model_masks:
        total += kinds * job.workload.longest_example * (FP32_BYTES if job.eager_attention else 1)
    return total


def _activation_bytes(job: Job, micro_batch: int) -> int:
    """The peak of a layer's backward, which is in the feed-forward block: six tensors of its width are alive."""
    layout = job.layout
    widths = layout.widths
    longest = min(job.workload.longest_example, micro_batch)
    a_token = job.element_bytes * (widths.matrices + 3 * (widths.widest - layout.hidden_size) + widths.inner_norms)
    a_token += RECURRENT_BYTES * widths.recurrent + _EXTRA_STREAM_BYTES * (widths.state - layout.hidden_size)
    if not job.layers_compiled:
        a_token += _EAGER_NORM_BYTES[job.element_bytes] * layout.hidden_size + FP32_BYTES * widths.inner_norms
    if job.model_masks:
        a_token += job.element_bytes * longest
    if windows := [window for window in layout.layers_by_window if window is not None and window < longest]:
        a_token += _WINDOW_MASK_BYTES * (max(windows) + WINDOW_BLOCK)
    total = micro_batch * a_token
    if job.keeps_attention_scores:  # every example's are kept, and one example's have their gradient beside them
        kept = 2 * _KEPT_SCORE_BYTES if job.unfused_dropout else _KEPT_SCORE_BYTES
        total += layout.attention_heads * longest * (kept * micro_batch + _SCORE_GRADIENT_BYTES * longest)
    if job.workload.longest_example > micro_batch:
        total += _chunked_row_bytes(job, micro_batch)
    return total


def _chunked_row_bytes(job: Job, micro_batch: int) -> int:
    """With sequence chunking: attention's inputs and output, which outlive it there, and its workspace."""
    layout = job.layout
    windows = [window + micro_batch for window in layout.layers_by_window if window is not None]
    keys = min(job.workload.longest_example, max([KEY_BLOCK, *windows]))
    tile = layout.attention_heads * min(SCORE_TILE, micro_batch) ** 2
    workspace = 2 * FP32_BYTES * keys * layout.widths.widest_key + _TILE_BYTES * tile
    if job.capabilities.has_flash:  # it gives the keys' and values' gradients for each query head, and then adds them
        workspace = max(workspace, 2 * job.element_bytes * keys * layout.widths.query)
    return 2 * job.element_bytes * micro_batch * layout.widths.query + workspace


def backward_bytes(job: Job, micro_batch: int, ends: EndSizes) -> int:
    layout = job.layout
    activations = _activation_bytes(job, micro_batch)
    direct = layout.direct_layer_size if job.capabilities.adds_into_fp32 else 0
    gradients = job.element_bytes * (layout.trained_layer_size - direct)
    if layout.has_experts:  # their gradients come first
        peak = activations + gradients
    else:  # these come late, into what has been freed. Large ones may find no hole that is large enough
        early = 0 if job.layers_compiled else min(gradients, job.element_bytes * layout.largest_matrix)
        peak = max(activations + early, gradients + min(activations, gradients))
    # A tied head's sum stays until the embedding has added its part.
    return peak + FP32_BYTES * (layout.trained_layer_size + ends.tied_sum)


def head_bytes(job: Job, chunk: int, ends: EndSizes) -> int:
    layout = job.layout
    logits = chunk * ends.logits
    direct = layout.direct_head_size if job.capabilities.adds_into_fp32 else 0
    gradient = job.element_bytes * min(ends.head_sum, layout.dense_head_size - direct)
    if job.compiled:  # the logits turn into their own gradient, in place
        transient = job.element_bytes * (logits + 3 * chunk * layout.widths.state) + gradient
    else:
        transient = _SOFTMAX_PEAK_BYTES[job.element_bytes] * logits
        if gradient > _SOFTMAX_HOLE_BYTES[job.element_bytes] * logits:
            transient = _SOFTMAX_BELOW_GRADIENT_BYTES * logits + gradient
        transient += _EAGER_FINAL_NORM_BYTES * chunk * layout.widths.state
    if job.sampling is not None:
        transient += _TEMPERATURE_BYTES * logits
    if layout.edits_logits:
        transient += job.element_bytes * logits
    return transient + FP32_BYTES * ends.head_sum
