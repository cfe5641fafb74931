"""The device memory that one micro-batch takes in a layer of a kind, beside the weights and their gradient's sum.

The recompute saves tensors in the mixer and then in the feed-forward block. Backward frees them in the opposite order,
so the peak is in one block's backward or the other's. `scripts/benchmarks/layers.py` compares it with a GPU's.
"""

from typing import NamedTuple

from megatrain_cli.core.buffers import EXPERT_TILE, KEY_BLOCK, SCORE_TILE, SELECTION_PAIRS, WINDOW_BLOCK
from megatrain_cli.core.capabilities import BF16_BYTES, FP32_BYTES
from megatrain_cli.core.layer_kind import Attention, Experts, LayerKind, Recurrence, Rule
from megatrain_cli.plan.cost.adapters import gate_width, merged_bytes, saved_bytes
from megatrain_cli.plan.cost.fp8 import cast_bytes, experts_change
from megatrain_cli.plan.job import Job
from megatrain_cli.quantities import MIB

RULE_CHUNK = 64  # tokens, for each of which a rule's kernels write out the state


class _RuleTensors(NamedTuple):
    """A rule's tensors, in multiples of the arithmetic's dtype: one in fp32 counts twice."""

    saved_keys: int  # as wide as its keys before heads share them, and saved for backward
    saved_values: int
    saved_scores: int  # as wide as a chunk, for each head
    backward_keys: int  # with a key for each head, and made during its backward
    backward_values: int
    states: int  # one for each chunk, and their gradients


_RULE_TENSORS = {
    Rule.DELTA: _RuleTensors(4, 2, 1, 3, 5, 2),
    Rule.CHANNEL_DELTA: _RuleTensors(6, 2, 2, 11, 5, 2),
    Rule.MAMBA2: _RuleTensors(2, 5, 1, 3, 5, 2),  # by the delta rule's kernels
    Rule.MAMBA1: _RuleTensors(2, 4, 0, 0, 10, 0),
}
# A rule's plain twin has a workspace in place of those states. It takes these bytes for each token and each value of
# the state, up to the size at which it works in segments.
_TWIN_BYTES = {Rule.DELTA: 2, Rule.CHANNEL_DELTA: 10, Rule.MAMBA2: 2, Rule.MAMBA1: 80}
_MOST_TWIN_BYTES = 640 * MIB
# Tensors as wide as the queries: the gradients of the output, queries, keys and values, and the queries' sum in fp32.
_ATTENTION_GRADIENTS = 6
_CONVOLUTION_GRADIENTS = 3  # as wide as its channels

# The rest are fitted to the peaks of real runs. They are bytes for each token and each value of a width, if not said.
RECURRENT_BYTES = 128  # for each convolved channel, in a model's own recurrence: 51 on long rows, 118 on short ones
_SCAN_BYTES = 384  # likewise in its own Mamba-1, which makes the state for every token
_EAGER_NORM_BYTES = {BF16_BYTES: 22, FP32_BYTES: 10}  # uncompiled, the norms keep fp32 tensors
_EXTRA_STREAM_BYTES = 32  # where the hidden state is several streams
_RESIDUAL_BYTES = 4  # the hidden state's gradient, in fp32. A dense block's own estimate has room for it
_ROUTER_BYTES = 12  # for each logit
_STUB_BYTES = 12  # the experts' input, its gradient and their output, where a stub takes their place
_SELECTED_KEY_BYTES = 16  # sparse attention has the keys and values of each head in fp32, with their gradients
_WINDOW_MASK_BYTES = 5  # for each pair of query and key, as are the next four
_SELECTION_BYTES = 16
_KEPT_SCORE_BYTES = 6  # and as much again with dropout
_SCORE_GRADIENT_BYTES = 10
_TILE_BYTES = 20


class LayerBytes(NamedTuple):
    """The peaks of one micro-batch."""

    forward: int
    backward: int  # with the recompute, and any gradients of weights that are not yet in the sum


def layer_bytes(job: Job, kind: LayerKind, micro_batch: int, *, stubbed: bool = False) -> LayerBytes:
    """The peaks in a layer. With `stubbed`, its experts run elsewhere."""
    activations = _activation_bytes(job, kind, micro_batch, stubbed)
    if kind.experts is not None and not stubbed:
        activations += merged_bytes(job, kind, kind.experts.count)
    if job.layout.in_fp8:
        activations += cast_bytes(job, kind, micro_batch)
    direct = kind.direct_size if job.capabilities.adds_into_fp32 else 0
    if kind.experts is not None and (stubbed or job.groups_experts(kind)):
        direct += kind.experts.summed_size
    gradients = job.element_bytes * max(0, kind.trained_size - direct)
    if kind.experts is not None and not (stubbed or job.groups_experts(kind)):  # their gradients come first
        backward = activations + gradients
    else:  # these come late, into what has been freed. Large ones may find no hole that is large enough
        early = 0 if job.compiles(kind) else min(gradients, job.element_bytes * kind.largest_matrix)
        backward = max(activations + early, gradients + min(activations, gradients))
    forward = activations // 2
    if (measured := job.excess_of(kind, stubbed=stubbed)) is not None:
        excess = measured.at(micro_batch)
        return LayerBytes(max(0, forward + int(excess.forward_bytes)), max(0, backward + int(excess.backward_bytes)))
    return LayerBytes(forward, backward)


def chunk_padding(length: float) -> float:
    """The factor by which examples of this mean length grow, since each ends in a chunk of its own."""
    return max(RULE_CHUNK, length + RULE_CHUNK / 2) / length


def _activation_bytes(job: Job, kind: LayerKind, micro_batch: int, stubbed: bool) -> int:
    hidden_size = job.layout.hidden_size
    saved = job.element_bytes * (kind.mixer_widths + kind.inner_norms) + saved_bytes(job, kind, kind.adapters)
    saved += _EXTRA_STREAM_BYTES * (job.layout.widths.state - hidden_size)
    if not job.compiles(kind):
        saved += _EAGER_NORM_BYTES[job.element_bytes] * hidden_size + FP32_BYTES * kind.inner_norms
    in_mixer: float = job.element_bytes * _CONVOLUTION_GRADIENTS * kind.convolved
    if kind.attention is not None:
        in_mixer = max(in_mixer, job.element_bytes * _ATTENTION_GRADIENTS * kind.attention.query)
    if kind.convolved and not job.runs_our_mixer(kind) and kind not in job.measured:
        scanning = kind.recurrence is not None and kind.recurrence.rule is Rule.MAMBA1
        saved += (_SCAN_BYTES if scanning else RECURRENT_BYTES) * kind.convolved
    elif kind.recurrence is not None:
        rule_saved, in_rule = _rule_bytes(job, kind, kind.recurrence, micro_batch)
        saved += rule_saved
        if kind.experts is not None:  # the compiled backward then holds about one more row for each pair
            in_rule += job.element_bytes * kind.experts.per_token * kind.experts.outer
        in_mixer = max(in_mixer, in_rule)
    else:
        saved += job.element_bytes * kind.convolved

    # Six tensors of a dense block's width are alive in its backward.
    in_feed_forward = job.element_bytes * kind.feed_forward_widths
    if kind.feed_forward:
        in_feed_forward += job.element_bytes * 3 * (kind.feed_forward - hidden_size)
        if job.compiles(kind) and not (kind.trained_matrix_size or kind.adapters.last_outputs):
            in_feed_forward -= job.element_bytes * kind.last_matrix // hidden_size  # nothing reads that one's input
    if kind.experts is not None and stubbed:
        in_feed_forward += _STUB_BYTES * kind.experts.outer + _ROUTER_BYTES * kind.experts.count
    elif kind.experts is not None:
        in_feed_forward += _expert_bytes(job, kind, kind.experts, micro_batch) // micro_batch
    if kind.experts is not None or not kind.feed_forward:
        saved += _RESIDUAL_BYTES * hidden_size
    total = int(micro_batch * (saved + max(in_mixer, in_feed_forward)))
    return total if kind.attention is None else total + _score_bytes(job, kind, kind.attention, micro_batch)


def _rule_bytes(job: Job, kind: LayerKind, recurrence: Recurrence, micro_batch: int) -> tuple[int, float]:
    """For one token: what a recurrence saves, and what its backward adds."""
    tensors = _RULE_TENSORS[recurrence.rule]
    saved = tensors.saved_keys * recurrence.key_heads * recurrence.key_size + tensors.saved_values * recurrence.values
    saved += tensors.saved_scores * recurrence.heads * RULE_CHUNK
    # Packing puts a step's shortest examples together.
    padding = chunk_padding(job.workload.mean_length(micro_batch / job.workload.most_tokens))
    states = job.element_bytes * tensors.states * padding * recurrence.state_size / RULE_CHUNK
    if not job.has_rule_kernel(kind):
        states = min(_TWIN_BYTES[recurrence.rule] * padding * recurrence.state_size, _MOST_TWIN_BYTES / micro_batch)
    backward = tensors.backward_keys * recurrence.keys + tensors.backward_values * recurrence.values
    return job.element_bytes * saved, job.element_bytes * backward + states


def _expert_bytes(job: Job, kind: LayerKind, experts: Experts, micro_batch: int) -> int:
    """The experts' pre-activations and activations, their gradients, and that of their input."""
    rows = micro_batch * experts.per_token
    a_row = 2 * (experts.up + experts.inner) + experts.outer
    if job.has_experts_kernel(kind):  # its peak is in the gate's backward, or else in the up projection's
        rows += experts.count * EXPERT_TILE
        a_row = experts.up + max(experts.up + experts.inner, experts.outer)
    elif not job.groups_experts(kind):  # the model's own code also saves each expert's input and output
        rows = micro_batch * kind.widest // max(experts.outer, experts.up)
        a_row += 3 * experts.outer
    row_bytes = job.element_bytes * max(a_row, gate_width(job, kind, experts))
    row_bytes = max(row_bytes, experts_change(job, kind, experts).peak_bytes) + saved_bytes(job, kind, experts.adapters)
    return rows * row_bytes + _ROUTER_BYTES * micro_batch * experts.count


def _score_bytes(job: Job, kind: LayerKind, attention: Attention, micro_batch: int) -> int:
    """What attention takes for pairs of query and key, where a fused kernel does not do it all."""
    longest = min(job.workload.longest_example, micro_batch)
    total = 0
    if job.model_masks:
        total += micro_batch * job.element_bytes * longest
    if job.selects_keys(kind):
        indices = FP32_BYTES * (attention.dense_length or 0)
        total += micro_batch * (_SELECTED_KEY_BYTES * attention.key + indices)
        total += _SELECTION_BYTES * min(SELECTION_PAIRS, attention.heads * longest**2)
    if attention.window is not None and attention.window < longest:
        total += micro_batch * _WINDOW_MASK_BYTES * (attention.window + WINDOW_BLOCK)
    if job.keeps_attention_scores:  # every example's are kept, and one example's have their gradient beside them
        kept = attention.calls * (2 * _KEPT_SCORE_BYTES if job.unfused_dropout else _KEPT_SCORE_BYTES)
        total += attention.heads * longest * (kept * micro_batch + _SCORE_GRADIENT_BYTES * longest)
    if job.workload.longest_example > micro_batch:
        total += _chunked_row_bytes(job, attention, micro_batch)
    return total


def _chunked_row_bytes(job: Job, attention: Attention, micro_batch: int) -> int:
    """With sequence chunking: attention's inputs and output, which outlive it there, and its workspace."""
    keys = min(job.workload.longest_example, max(KEY_BLOCK, attention.window + micro_batch if attention.window else 0))
    tile = attention.heads * min(SCORE_TILE, micro_batch) ** 2
    workspace = 2 * FP32_BYTES * keys * job.layout.widths.widest_key + _TILE_BYTES * tile
    if job.capabilities.has_flash:  # it gives the keys' and values' gradients for each query head, and then adds them
        workspace = max(workspace, 2 * job.element_bytes * keys * attention.query)
    return 2 * job.element_bytes * micro_batch * attention.query + workspace
