"""An estimate of the device memory that comes and goes within a pass: activations, logits and gradient sums."""

from functools import lru_cache

from megatrain_cli.core.buffers import PROBE_BYTES, UPDATE_PIECE_SIZE
from megatrain_cli.core.capabilities import BF16_BYTES, FP32_BYTES
from megatrain_cli.core.expert_groups import sum_slot_size
from megatrain_cli.core.placement import Placement
from megatrain_cli.core.vocabulary_shards import EndSizes, end_sizes
from megatrain_cli.plan.cost.expert_groups import bytes_with_sums, routing_bytes
from megatrain_cli.plan.cost.host_tables import row_gradient_bytes, rows_bytes
from megatrain_cli.plan.job import Job
from megatrain_cli.quantities import MIB

# Short-lived tensors leave holes between them: up to 3% has been seen on a GPU.
_FRAGMENTATION = 1.07
_CPU_FRAGMENTATION = 1.3
_CUBLAS_WORKSPACE_BYTES = 40 * MIB
# The rest are fitted to the peaks of real runs. They are bytes for each token and each value of a width, if not said.
_EMBEDDING_BYTES = 16  # the prologue's output and its gradient
_PROLOGUE_ARGUMENT_BYTES = 24  # likewise for what else it gives the layers
_TOKEN_INDEX_BYTES = 40  # for each token: its id, position, target and the like
_UPDATE_BYTES = 20  # for each parameter of a piece: the temporaries of the device's update
# Uncompiled, the softmax makes two fp32 copies. For each logit: its peak, the hole that it leaves, and what lies below
# a weight gradient that is too large for that hole.
_SOFTMAX_PEAK_BYTES = {BF16_BYTES: 10, FP32_BYTES: 9}
_SOFTMAX_HOLE_BYTES = {BF16_BYTES: 6, FP32_BYTES: 5}
_SOFTMAX_BELOW_GRADIENT_BYTES = 9
_EAGER_FINAL_NORM_BYTES = 14
_CARRIED_BYTES = 32  # not fitted: eight fp32 copies, for a tail that mixes the outputs of earlier layers
_TEMPERATURE_BYTES = 6  # for each logit, since a temperature is applied in fp32
# These two are counted from the code. Uncompiled, a divergence has five fp32 tensors and a mask beside the logits.
_DIVERGENCE_BYTES = 21
# A layer's forward is estimated at half of its backward, which never decides the peak where there is a backward.
_FORWARD_ALONE = 1.5


def working_bytes(job: Job, placement: Placement, on_gpu: bool) -> int:
    batches = placement.pass_tokens, placement.micro_batch_tokens, placement.head_chunk_tokens
    peak = _peak_of_a_pass(job, *batches, placement.part_size, placement.experts_in_group, on_gpu)
    if job.teacher is not None:
        teaching = _peak_of_teaching(job.teacher_job, job.teacher_placement(placement))
        peak = max(peak, teaching) if on_gpu else peak + teaching
    if not job.compiled:
        peak += max(each.state_format.frozen.eager_decode_bytes for each in job.with_teacher)
    if not on_gpu:
        return int(_CPU_FRAGMENTATION * peak)
    # Compiled, it has none, unless it must hold its results while it finds their groups' scales.
    if not job.compiled or job.state_format.matrices.group > 1:
        peak = max(peak, _UPDATE_BYTES * min(UPDATE_PIECE_SIZE, placement.resident_trained_size(job.layout)))
    return int(_FRAGMENTATION * max(peak, 2 * PROBE_BYTES)) + _CUBLAS_WORKSPACE_BYTES


@lru_cache(16)  # many placements share their batches
def _peak_of_a_pass(
    job: Job, tokens: int, micro_batch: int, head_chunk: int, part_size: int, experts_in_group: int, on_gpu: bool
) -> int:
    layout = job.layout
    widths = layout.widths
    ends = end_sizes(layout, part_size)
    # The forward pass carries its hidden states in fp32 as well.
    stream = FP32_BYTES * tokens * widths.state
    looked_up = tokens * ends.looked_up
    in_a_layer = max(
        bytes_with_sums(job, kind, micro_batch, experts_in_group).forward for kind in layout.layers_by_kind
    )
    forward = stream + max(in_a_layer, 2 * job.element_bytes * looked_up)
    # The pass's rotary tables lie after them, so they leave a hole, which the sum of an end is too large for.
    hole = min(stream, FP32_BYTES * max(unit.size for unit in layout.ends)) if on_gpu else 0
    # In shards, the head adds up its input's gradient in fp32.
    head = (stream if ends.shard else hole) + head_bytes(job, head_chunk, ends)
    backward = backward_bytes(job, micro_batch, ends, experts_in_group)
    if on_gpu and not job.layers_compiled:
        # A layer's tensors then come in many sizes, and may leave as much of the hole as their widest takes.
        backward += min(stream, job.element_bytes * micro_batch * widths.widest)
    elif on_gpu and layout.has_experts and not experts_in_group:
        # The experts' tensors are about as large as the hole, so some of it is left unused. The share is fitted.
        backward += min(stream, job.element_bytes * micro_batch * widths.widest) // 4
    if job.topology.size > 1 and layout.trained_layer_size:  # the layer or group before, which the ranks are summing
        backward += FP32_BYTES * sum_slot_size(layout, experts_in_group)
    embedding = hole + FP32_BYTES * (ends.embedding_sum + looked_up) + job.element_bytes * layout.dense_embedding_size
    embedding += micro_batch * (_EMBEDDING_BYTES * widths.state + _PROLOGUE_ARGUMENT_BYTES * widths.from_prologue)
    embedding += row_gradient_bytes(job, tokens)
    a_token = _argument_bytes(job) + routing_bytes(layout, experts_in_group)
    # The phases take turns. But malloc holds on to what one frees, and often cannot use it for the next.
    phases = (forward, head, backward, embedding)
    return tokens * a_token + rows_bytes(job, tokens) + (max(phases) if on_gpu else sum(phases))


@lru_cache(64)
def _peak_of_teaching(teacher: Job, placement: Placement) -> int:
    """That of the teacher's forward pass, of which only the output is left when the student's begins."""
    layout = teacher.layout
    tokens = placement.pass_tokens
    in_a_layer = teaching_bytes(teacher, placement.micro_batch_tokens, placement.experts_in_group)
    looking_up = 2 * teacher.element_bytes * tokens * end_sizes(layout, placement.part_size).looked_up
    a_token = FP32_BYTES * layout.widths.state + _argument_bytes(teacher)
    a_token += routing_bytes(layout, placement.experts_in_group)
    return tokens * a_token + rows_bytes(teacher, tokens) + max(in_a_layer, looking_up)


def teaching_bytes(teacher: Job, micro_batch: int, experts_in_group: int) -> int:
    """The peak of one micro-batch, in the teacher's kind of layer that takes most."""
    kinds = teacher.layout.layers_by_kind
    peak = max(bytes_with_sums(teacher, kind, micro_batch, experts_in_group).forward for kind in kinds)
    return int(_FORWARD_ALONE * peak)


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


def backward_bytes(job: Job, micro_batch: int, ends: EndSizes, experts_in_group: int = 0) -> int:
    """The peak of the backward pass, in the kind of layer that takes most."""
    kinds = job.layout.layers_by_kind
    peak = max(bytes_with_sums(job, kind, micro_batch, experts_in_group).backward for kind in kinds)
    # A tied head's sum stays until the embedding has added its part.
    return peak + FP32_BYTES * ends.tied_sum


def head_bytes(job: Job, chunk: int, ends: EndSizes) -> int:
    layout = job.layout
    logits = chunk * ends.logits
    direct = layout.direct_head_size if job.capabilities.adds_into_fp32 else 0
    gradient = job.element_bytes * min(ends.head_sum, layout.dense_head_size - direct)
    if job.teacher is not None:
        transient = _divergence_bytes(job, chunk, ends) + gradient
    elif job.compiled:  # the logits turn into their own gradient, in place
        transient = job.element_bytes * (logits + 3 * chunk * layout.widths.state) + gradient
    else:
        transient = _SOFTMAX_PEAK_BYTES[job.element_bytes] * logits
        if gradient > _SOFTMAX_HOLE_BYTES[job.element_bytes] * logits:
            transient = _SOFTMAX_BELOW_GRADIENT_BYTES * logits + gradient
        transient += _EAGER_FINAL_NORM_BYTES * chunk * layout.widths.state
    if job.sampling is not None and job.teacher is None:
        transient += _TEMPERATURE_BYTES * logits
    if layout.junctions:
        transient += _CARRIED_BYTES * chunk * layout.widths.state
    if layout.edits_logits:
        transient += job.element_bytes * logits
    return transient + FP32_BYTES * ends.head_sum


def _divergence_bytes(job: Job, chunk: int, ends: EndSizes) -> int:
    """Both models' logits for a chunk, and the gradient of the student's."""
    layouts = [each.layout for each in job.with_teacher]
    logits = chunk * (ends.logits if ends.shard else max(layout.vocab_size for layout in layouts))
    a_logit = 2 * job.element_bytes
    is_plain = job.sampling is None and not ends.shard and len({layout.vocab_size for layout in layouts}) == 1
    if not job.compiled:
        a_logit += _DIVERGENCE_BYTES
    elif not is_plain:  # only there has the gradient been seen to take the place of the logits
        a_logit += job.element_bytes
    a_value = 3 * job.element_bytes if job.compiled else _EAGER_FINAL_NORM_BYTES
    return a_logit * logits + a_value * chunk * sum(layout.widths.state for layout in layouts)
