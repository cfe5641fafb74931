"""The arithmetic that a step is credited with, and the seconds that the device's own work takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from megatrain_cli.core.capabilities import BF16_BYTES, FP32_BYTES
from megatrain_cli.core.layout import ModelLayout
from megatrain_cli.core.placement import Placement
from megatrain_cli.core.rates import Rates
from megatrain_cli.plan.job import Job


def model_flops(layout: ModelLayout, lengths: Sequence[int]) -> int:
    """For one forward and one backward pass over examples of these lengths.

    A token earns only for the experts that it is routed to, and a frozen matrix not for its own gradient.
    """
    matrices = (3 if layout.head_matrix_trains else 2) * layout.vocab_size * layout.hidden_size
    scores = 0
    squares = {window: _squares(lengths, window) for window in set(layout.windows)}
    for index, ((active, trained), window) in enumerate(zip(layout.active_sizes, layout.windows, strict=True)):
        has_backward = index in layout.backward_layers
        matrices += (2 if has_backward else 1) * active + trained
        scores += (3 if has_backward else 1) * squares[window]
    return 2 * (matrices * sum(lengths) + layout.widths.query * scores)


def _squares(lengths: Sequence[int], window: int | None) -> int:
    """Twice the query-key pairs: a causal triangle, less the corner that a window cuts off."""
    return sum(length**2 - (0 if window is None else max(0, length - window) ** 2) for length in lengths)


@dataclass(frozen=True)
class Work:
    """Seconds of arithmetic in one pass."""

    forward: float  # of one layer
    backward: float  # of one layer, with its recompute
    ends: float  # the embedding and the head
    between_steps: float


@dataclass(frozen=True)
class _Costs:
    """What compiling changes. These and the constants below are fitted to timelines of real steps."""

    # Bytes read and written outside the matmuls, for each value that passes through. Those in a layer are for the
    # forward, the recompute and the backward together.
    gate_bytes: float
    norm_or_rotation_bytes: float
    logit_bytes: float
    update_bytes: float
    # Launching one micro-batch's kernels takes as long as this many trivial ones.
    forward_launches: float
    backward_launches: float


_COMPILED = _Costs(17, 24, 4, 32, 130, 350)
_EAGER = _Costs(50, 270, 102, 270, 260, 640)
# Attention's share of the matmul rate on a long row. A row costs as much as if it were _ROW_START tokens longer.
_WHOLE_ROW_ATTENTION = 0.73
_PACKED_ATTENTION = 0.43
_ROW_START = 800
_SCORE_BYTES = 40
_TILED_ATTENTION = 0.04  # of a bf16 matmul's rate, since it runs in fp32
_ROTATED_A_QUERY = 1.25  # the keys are rotated too
_NOTED_KEY_BYTES = 80  # of the uncompiled norms and rotation, when a chunked row's keys are made again
_SUM_BYTES = 3 * FP32_BYTES  # a sum is zeroed, and then read for its norm and to be sent
_HIDDEN_BY_THE_MATMUL = 0.6  # the share of the cost of adding to a sum
_STEP_LAUNCHES = 1500
# Of a micro-batch in a layer, whatever its size: the gaps between kernels, and their underfilled ends.
_GAP_SECONDS = 3e-4


def work_of(job: Job, placement: Placement, rates: Rates, tokens: float) -> Work:
    layout = job.layout
    layer_costs = _COMPILED if job.layers_compiled else _EAGER
    costs = _COMPILED if job.compiled else _EAGER
    # Seconds for one of each. A copy both reads and writes.
    flop = 1e-12 / rates.matmul_tflops
    byte = 0.5e-9 / rates.device_copy_gb_per_s
    forward, backward = _layer_seconds(job, placement, tokens, flop, byte, on_gpu=rates.link is not None)

    trained = tokens * job.workload.trained_share
    chunks = math.ceil(trained / placement.head_chunk_tokens)
    head_matmuls = 3 if layout.head_matrix_trains else 2  # the logits, their input's gradient, and the matrix's
    if placement.part_size:  # the logits are made again
        head_matmuls += 1
    if job.scores_first:
        head_matmuls += 1
    head = trained * layout.vocab_size * (2 * head_matmuls * layout.hidden_size * flop + costs.logit_bytes * byte)
    summing = chunks * _summing_bytes(job, layout.direct_head_size / max(1, layout.head.trained_size))
    head += (summing + 2 * (_SUM_BYTES + job.element_bytes)) * layout.head.trained_size * byte

    micro_batches = math.ceil(tokens / placement.micro_batch_tokens)
    reached = len(layout.backward_layers) / len(layout.layers)
    launch_forward = layer_costs.forward_launches * rates.launch_seconds
    launch_backward = layer_costs.backward_launches * rates.launch_seconds
    update = costs.update_bytes * placement.resident_trained_size(layout) * byte
    return Work(
        forward=max(forward, micro_batches * launch_forward),
        backward=max(backward, reached * micro_batches * launch_backward),
        ends=max(head, chunks * launch_forward) + micro_batches * launch_forward,
        between_steps=_STEP_LAUNCHES * rates.launch_seconds + update,
    )


def _layer_seconds(
    job: Job, placement: Placement, tokens: float, flop: float, byte: float, *, on_gpu: bool
) -> tuple[float, float]:
    """The average layer's forward, and its backward with the recompute."""
    layout = job.layout
    widths = layout.widths
    depth = len(layout.layers)
    reached = len(layout.backward_layers) / depth
    costs = _COMPILED if job.layers_compiled else _EAGER
    micro_batches = math.ceil(tokens / placement.micro_batch_tokens)
    chunked = placement.micro_batch_tokens < job.workload.example_length
    active, active_trained = layout.mean_active_sizes
    matmuls = 2 * tokens * (active + layout.dense_expert_size) * flop
    attention = tokens * _attention_seconds(job, flop, byte, chunked)
    normed_or_rotated = 2 * widths.state + widths.inner_norms + _ROTATED_A_QUERY * widths.query
    traffic = tokens * (costs.gate_bytes * widths.widest + costs.norm_or_rotation_bytes * normed_or_rotated) * byte
    if on_gpu:
        traffic += micro_batches * _GAP_SECONDS

    # The weights whose matmuls the recompute leaves out, and the layers in which it leaves out attention.
    skipped = sum(math.prod(shape) * count for shape, count in placement.kept_projections(layout).items())
    attention_kept = 0
    if placement.keeps_attention:
        attention_kept = len(placement.kept_on_host(layout)) + len(placement.attention_on_device(layout))
    else:
        skipped += sum(layout.o_proj_sizes[index] for index in placement.kept_on_host(layout))
    recomputed = matmuls - 2 * tokens * skipped / max(1, len(layout.backward_layers)) * flop
    if chunked:  # first the row's keys and values are made again, uncompiled
        projected = tokens * (widths.query + 2 * widths.key)
        recomputed += projected * (2 * layout.hidden_size * flop + _NOTED_KEY_BYTES * byte)
    elif job.layers_compiled and not layout.has_experts:  # the last matmul goes, unless a router needs its result
        recomputed -= 2 * tokens * layout.largest_matrix * flop
    recomputed += attention * max(0.0, 1 - attention_kept / max(1, sum(layout.layers_by_window.values()) * reached))
    copying = 2 * attention_kept / depth * tokens * placement.kept_width(layout) * job.element_bytes * byte

    summing = micro_batches * _summing_bytes(job, layout.direct_layer_size / max(1, layout.trained_layer_size))
    summing = (summing + _SUM_BYTES + job.element_bytes) * layout.trained_size_before[-1] / depth * byte
    backward = reached * (recomputed + matmuls + 2 * attention + 3 * traffic / 4)
    backward += matmuls * active_trained / max(1, active) + summing
    return matmuls + attention + copying + traffic / 4, backward


def _summing_bytes(job: Job, direct_share: float) -> float:
    """A gradient is written and then added to the fp32 sum, unless its matmul adds it, which hides part of that."""
    hidden = _HIDDEN_BY_THE_MATMUL * direct_share if job.capabilities.adds_into_fp32 else 0
    return (2 * FP32_BYTES + job.element_bytes) * (1 - hidden)


def _attention_seconds(job: Job, flop: float, byte: float, chunked: bool) -> float:
    """For one token's forward in the average layer."""
    layout = job.layout
    length = job.workload.example_length
    seconds = 0.0
    tiled = chunked and (layout.caps_scores or not job.capabilities.has_flash)
    for window, layers in layout.layers_by_window.items():
        fits_window = window is None or window >= job.workload.longest_example
        share = _WHOLE_ROW_ATTENTION if (job.workload.whole_rows or chunked) and fits_window else _PACKED_ATTENTION
        if chunked and job.element_bytes == BF16_BYTES and (tiled or (layout.wide_heads and window is None)):
            share = _TILED_ATTENTION
        keys = length - max(0, length - (window or length)) ** 2 / length
        seconds += layers * 2 * layout.widths.query * (keys + _ROW_START) * flop / share
    scores = _SCORE_BYTES * layout.attention_heads * length * byte if job.keeps_attention_scores or tiled else 0
    return seconds / len(layout.layers) + scores
