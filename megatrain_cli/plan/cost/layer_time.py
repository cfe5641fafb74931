"""The seconds that one layer of a kind takes on the device. `scripts/benchmarks/layers.py` compares them with a GPU's.

Matmuls run at the measured rate, or a share of it. All other work is counted in bytes that are read and written.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from megatrain_cli.core.buffers import EXPERT_TILE
from megatrain_cli.core.capabilities import BF16_BYTES, FP32_BYTES, Kernel
from megatrain_cli.core.layer_kind import Attention, Experts, LayerKind, Recurrence, Rule
from megatrain_cli.core.rates import Rates
from megatrain_cli.plan.cost.adapters import linear_seconds, more_kernels, stack_seconds
from megatrain_cli.plan.cost.fp8 import FP8_KERNELS, cast_traffic, experts_change, matmul_share
from megatrain_cli.plan.cost.layer_memory import RULE_CHUNK, chunk_padding
from megatrain_cli.plan.job import Job


@dataclass(frozen=True)
class Costs:
    """What compiling changes. These and the constants below are fitted to timelines of real steps."""

    # Bytes read and written outside the matmuls, for each value that passes through. Those in a layer are for the
    # forward, the recompute and the backward together.
    gate_bytes: float
    norm_or_rotation_bytes: float
    convolution_bytes: float  # with the activation and the norms of queries and keys after it
    logit_bytes: float
    # Launching one micro-batch's kernels takes as long as this many trivial ones.
    forward_launches: float
    backward_launches: float


COMPILED = Costs(17, 24, 36, 4, 130, 350)
EAGER = Costs(50, 270, 300, 102, 260, 640)

# Attention's share of the matmul rate on a long row. A row costs as much as if it were _ROW_START tokens longer.
_WHOLE_ROW_ATTENTION = 0.73
_PACKED_ATTENTION = 0.43
_ROW_START = 800
_SCORE_BYTES = 40
_TILED_ATTENTION = 0.04  # of a bf16 matmul's rate, since it runs in fp32
_ROTATED_A_QUERY = 1.25  # the keys are rotated too
_NOTED_KEY_BYTES = 80  # of the uncompiled norms and rotation, when a chunked row's keys are made again

# A rule's forward and its backward take as long as reading its operands and its chunks' states this many times.
_RULE_READS = {Rule.DELTA: (4.5, 10), Rule.CHANNEL_DELTA: (10, 33), Rule.MAMBA2: (5.5, 14), Rule.MAMBA1: (1, 3)}
# Guesses, which a measurement replaces: the factors by which a plain twin is slower, and attention under a mask.
_TWIN_SLOWDOWN = 8
_MASKED_SLOWDOWN = 4

_GROUPED_MATMUL = 0.87  # the experts' share of the matmul rate
_PAIR_BYTES = 4  # for each pair of token and expert, and each value that goes in or out: gathering them and adding up
_EXPERT_GATE_BYTES = 11  # for each row and activation
_ROUTER_BYTES = 400  # for each logit: its softmax and the search for the largest
_EXPERT_SUM_BYTES = 8  # for each weight and micro-batch: its sum is read and written, and the matmul hides none of it

SUM_BYTES = 3 * FP32_BYTES  # a sum is zeroed, and then read for its norm and to be sent
_HIDDEN_BY_THE_MATMUL = 0.6  # the share of the cost of adding to a sum
# Of a micro-batch in a layer, whatever its size: the gaps between kernels, and their underfilled ends.
_GAP_SECONDS = 3e-4
# What routing to experts and a recurrence add to a dense layer's launches and gaps, as multiples of those.
_EXPERT_KERNELS = 1.2
_RECURRENCE_KERNELS = 2.2


class Speeds(NamedTuple):
    """The seconds for one of each."""

    flop: float
    byte: float

    @classmethod
    def of(cls, rates: Rates) -> "Speeds":
        return cls(1e-12 / rates.matmul_tflops, 0.5e-9 / rates.device_copy_gb_per_s)  # a copy both reads and writes


class LayerSeconds(NamedTuple):
    """One layer's seconds for some micro-batches, with nothing kept."""

    forward: float
    backward: float  # with its recompute
    attention: float  # the part of that recompute which keeping attention's output saves
    # The host's, to launch the kernels. The device works meanwhile.
    forward_launches: float
    backward_launches: float
    recomputes: int = 1  # the runs of the layer in its backward, each of which reads what is kept
    matmul_share: float = 1  # a projection's time, as a share of that at the measured rate


class _Part(NamedTuple):
    """The seconds of one part of a layer."""

    forward: float
    backward: float  # with its recompute


def layer_seconds(
    job: Job, kind: LayerKind, rates: Rates, tokens: float, micro_batch: int, *, stubbed: bool = False
) -> LayerSeconds:
    """The seconds for `tokens`, in micro-batches. The last of those costs as much in overheads as a full one.

    With `stubbed`, the layer's experts run elsewhere.
    """
    speeds = Speeds.of(rates)
    costs = COMPILED if job.compiles(kind) else EAGER
    micro_batches = math.ceil(tokens / micro_batch)
    chunked = micro_batch < job.workload.example_length
    kernels = 1 + more_kernels(kind, stubbed=stubbed)
    if kind.experts is not None:
        kernels += _EXPERT_KERNELS
    if kind.recurrence is not None:
        kernels += _RECURRENCE_KERNELS
    if job.layout.in_fp8:
        kernels += FP8_KERNELS

    parts = [
        _matmuls(job, kind, speeds, tokens, chunked),
        _in_quarters(tokens * _pointwise_bytes(job, kind, costs) * speeds.byte),
        _Part(0, _summing_bytes(job, kind, micro_batches, stubbed) * speeds.byte),
    ]
    if kind.adapters.count:
        parts.append(_Part(*(tokens * seconds for seconds in linear_seconds(job, kind, *speeds))))
    if job.layout.in_fp8:
        parts.append(_Part(*(size * speeds.byte for size in cast_traffic(job, kind, tokens, micro_batches))))
    if rates.link is not None:
        parts.append(_in_quarters(micro_batches * kernels * _GAP_SECONDS))
    attention = 0.0
    if kind.attention is not None:
        attention = tokens * _attention_seconds(job, kind.attention, speeds, chunked)
        parts.append(_in_quarters(4 * attention))
        if job.selects_keys(kind) and kind not in job.measured:
            indexing = 2 * tokens * kind.attention.indexer_size * speeds.flop
            parts.append(_in_quarters(4 * (_MASKED_SLOWDOWN - 1) * attention + 4 * indexing))
    if kind.recurrence is not None:
        parts.append(_recurrence(job, kind, kind.recurrence, speeds, tokens))
    if kind.experts is not None and not stubbed:
        parts.append(experts_seconds(job, kind, kind.experts, speeds, tokens, micro_batches))
    forward = sum(part.forward for part in parts)
    backward = sum(part.backward for part in parts)

    if (measured := job.excess_of(kind, stubbed=stubbed)) is not None:
        excess = measured.at(tokens / micro_batches)
        forward += micro_batches * excess.forward_seconds
        backward += micro_batches * excess.backward_seconds
    launch = micro_batches * kernels * rates.launch_seconds
    launches = costs.forward_launches * launch, costs.backward_launches * launch
    return LayerSeconds(forward, backward, attention, *launches, matmul_share=matmul_share(job, kind))


def _in_quarters(seconds: float) -> _Part:
    """Work of which the forward and the recompute each do a quarter."""
    return _Part(seconds / 4, 3 * seconds / 4)


def _matmuls(job: Job, kind: LayerKind, speeds: Speeds, tokens: float, chunked: bool) -> _Part:
    a_weight = 2 * tokens * speeds.flop * matmul_share(job, kind)
    recomputed = a_weight * kind.matrix_size
    if chunked and kind.attention is not None:  # first the row's keys and values are made again, uncompiled
        projected = tokens * (kind.attention.query + 2 * kind.attention.key)
        recomputed += projected * (2 * job.layout.hidden_size * speeds.flop + _NOTED_KEY_BYTES * speeds.byte)
    elif chunked and kind.convolved:  # and so is the state that each chunk starts from
        recomputed += a_weight * kind.convolved * job.layout.hidden_size
    elif job.compiles(kind):
        recomputed -= a_weight * kind.last_matrix
    return _Part(a_weight * kind.matrix_size, recomputed + a_weight * (kind.matrix_size + kind.trained_matrix_size))


def _pointwise_bytes(job: Job, kind: LayerKind, costs: Costs) -> float:
    """For one token: what the norms, rotations, gates and convolutions read and write."""
    normed_or_rotated: float = kind.blocks * job.layout.widths.state + kind.inner_norms
    if kind.attention is not None:
        normed_or_rotated += _ROTATED_A_QUERY * kind.attention.calls * kind.attention.query
    if kind.recurrence is not None:  # its output's gated norm
        normed_or_rotated += kind.recurrence.values
    total = costs.gate_bytes * kind.feed_forward + costs.norm_or_rotation_bytes * normed_or_rotated
    return total + costs.convolution_bytes * kind.convolved


def _summing_bytes(job: Job, kind: LayerKind, micro_batches: int, stubbed: bool) -> float:
    of_experts = 0
    if kind.experts is not None and (stubbed or job.groups_experts(kind)):
        of_experts = kind.experts.summed_size
    rest = max(0, kind.trained_size - of_experts)
    each = adding_bytes(job, kind.direct_size / max(1, rest)) * rest
    if not stubbed:
        each += _EXPERT_SUM_BYTES * of_experts
    return micro_batches * each + summing_bytes_of_a_pass(job, kind, stubbed)


def summing_bytes_of_a_pass(job: Job, kind: LayerKind, stubbed: bool) -> int:
    """What a layer's sum takes once in a pass. A group of experts gets all of the pass's tokens together."""
    in_groups = kind.experts.summed_size if kind.experts is not None and stubbed else 0
    return (SUM_BYTES + job.element_bytes) * kind.trained_size + _EXPERT_SUM_BYTES * in_groups


def adding_bytes(job: Job, direct_share: float) -> float:
    """For each weight: its gradient is written and then added to the fp32 sum, unless its matmul adds it."""
    hidden = _HIDDEN_BY_THE_MATMUL * direct_share if job.capabilities.adds_into_fp32 else 0
    return (2 * FP32_BYTES + job.element_bytes) * (1 - hidden)


def _attention_seconds(job: Job, attention: Attention, speeds: Speeds, chunked: bool) -> float:
    """For one token's forward."""
    layout = job.layout
    length = job.workload.example_length
    window = attention.window
    tiled = chunked and (layout.caps_scores or not job.capabilities.has_flash)
    fits_window = window is None or window >= job.workload.longest_example
    by_cudnn = (job.workload.whole_rows or chunked) and Kernel.CUDNN_ATTENTION not in job.device.replaced
    share = _WHOLE_ROW_ATTENTION if by_cudnn and fits_window else _PACKED_ATTENTION
    if chunked and job.element_bytes == BF16_BYTES and (tiled or attention.query > layout.widths.query):
        share = _TILED_ATTENTION
    keys = length - max(0, length - (window or length)) ** 2 / length
    seconds = 2 * attention.query * (keys + _ROW_START) * speeds.flop / share
    if job.keeps_attention_scores or tiled:
        seconds += _SCORE_BYTES * attention.heads * length * speeds.byte
    return attention.calls * seconds


def _recurrence(job: Job, kind: LayerKind, recurrence: Recurrence, speeds: Speeds, tokens: float) -> _Part:
    operands = 2 * (recurrence.keys + recurrence.values) + recurrence.state_size / RULE_CHUNK
    a_read = tokens * chunk_padding(job.workload.mean_length()) * operands * job.element_bytes * speeds.byte
    if not job.has_rule_kernel(kind) and kind not in job.measured:
        a_read *= _TWIN_SLOWDOWN
    forward, backward = _RULE_READS[recurrence.rule]
    return _Part(forward * a_read, (forward + backward) * a_read)


def experts_seconds(
    job: Job, kind: LayerKind, experts: Experts, speeds: Speeds, tokens: float, micro_batches: int
) -> _Part:
    pairs = tokens * experts.per_token
    recomputed = experts.size
    if job.groups_experts(kind):
        # In each micro-batch, an expert leaves half a tile empty on average, and takes a whole one for a single token.
        calls = micro_batches * experts.count
        rows = max(pairs + calls * EXPERT_TILE / 2, min(pairs, calls) * EXPERT_TILE)
        recomputed = experts.outer * experts.up  # the routing's gradient needs no expert's output
    else:
        rows = tokens * kind.widest / max(experts.outer, experts.up)
    a_weight = 2 * rows * speeds.flop / _GROUPED_MATMUL
    traffic = pairs * _PAIR_BYTES * experts.outer + rows * _EXPERT_GATE_BYTES * experts.inner
    traffic += tokens * _ROUTER_BYTES * experts.count
    around = _in_quarters(traffic * speeds.byte)
    fp8 = experts_change(job, kind, experts)
    forward = a_weight * fp8.matmul_share * experts.size + around.forward + rows * fp8.forward_traffic * speeds.byte
    in_backward = fp8.matmul_share * (recomputed + experts.size) + fp8.weight_gradient_share * experts.trained_size
    backward = a_weight * in_backward + around.backward + rows * fp8.backward_traffic * speeds.byte
    if not experts.adapters.count:
        return _Part(forward, backward)
    adapters = stack_seconds(job, kind, experts, speeds.flop / _GROUPED_MATMUL, speeds.byte)
    return _Part(forward + rows * adapters.forward, backward + rows * adapters.backward)
