"""Seconds of the device's own work, from its matmul rate and the speed of its memory."""

import math
from dataclasses import dataclass

from megatrain_cli.core.placement import Placement
from megatrain_cli.core.rates import Rates
from megatrain_cli.plan.job import Job


@dataclass(frozen=True)
class Work:
    """For one walk."""

    forward: float  # of one layer
    backward: float  # of one layer, with its recompute
    ends: float  # the embedding and the head
    between_steps: float


@dataclass(frozen=True)
class _Costs:
    """Fitted to timelines of real steps."""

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
_STEP_LAUNCHES = 1500
# Of a micro-batch in a layer, whatever its size: the gaps between kernels, and their underfilled ends.
_GAP_SECONDS = 3e-4


def work_of(job: Job, placement: Placement, rates: Rates, tokens: float) -> Work:
    layout = job.layout
    load = job.workload
    e = job.element_bytes
    costs, end_costs = (_COMPILED if compiled else _EAGER for compiled in (job.layers_compiled, job.compiled))
    flop = 1e-12 / rates.matmul_tflops
    byte = 0.5e-9 / rates.device_copy_gb_per_s  # a copy reads and writes
    micro_batches = math.ceil(tokens / placement.micro_batch_tokens)
    depth = len(layout.layers)
    widths = layout.widths
    active, active_trained = layout.mean_active_sizes
    computed = active + layout.dense_expert_size

    matmuls = 2 * tokens * computed * flop
    # Compiled, the recompute leaves out the layer's last matmul, unless a router's weights need its result.
    cut = placement.micro_batch_tokens < load.example_length
    last = layout.largest_matrix * (job.layers_compiled and not layout.has_experts and not cut)
    recomputed = matmuls - 2 * tokens * last * flop
    on_host = placement.kept_on_host(layout)
    skipped = placement.kept_sizes(layout)[1]
    skipped += 0 if placement.keeps_attention else sum(layout.o_proj_sizes[index] for index in on_host)
    recomputed -= 2 * tokens * skipped / max(1, len(layout.backward_layers)) * flop
    if cut:  # first the row's keys and values are made again, uncompiled
        recomputed += tokens * (widths.query + 2 * widths.key) * (2 * layout.hidden_size * flop + 80 * byte)
    attention = tokens * _attention_seconds(job, flop, byte, cut)
    normed_or_rotated = 2 * widths.state + widths.inner_norms + 1.25 * widths.query
    traffic = tokens * (costs.gate_bytes * widths.widest + costs.norm_or_rotation_bytes * normed_or_rotated) * byte
    size = layout.trained_size_before[-1] / depth
    direct = layout.direct_layer_size / max(1, layout.trained_layer_size)
    summing = (micro_batches * _summing_bytes(job, direct) + 12 + e) * size * byte
    traffic += micro_batches * _GAP_SECONDS * (rates.link is not None)
    reached = len(layout.backward_layers) / depth
    attention_kept = (len(on_host) + len(placement.attention_on_device(layout))) * placement.keeps_attention
    copying = 2 * attention_kept / depth * tokens * placement.kept_width(layout) * e * byte  # into its buffer
    attending = sum(layout.layers_by_window.values()) * reached
    recomputed += attention * max(0.0, 1 - attention_kept / max(1, attending))
    forward = matmuls + attention + copying + traffic / 4
    backward = reached * (recomputed + matmuls + 2 * attention + 3 * traffic / 4)
    backward += matmuls * active_trained / max(1, active) + summing

    trained = tokens * load.trained_share
    chunks = math.ceil(trained / placement.head_chunk_tokens)
    head_flops = (
        4 + 2 * layout.head_matrix_trains + 2 * bool(placement.part_size) + 2 * job.previews
    ) * layout.hidden_size
    head = trained * layout.vocab_size * (head_flops * flop + end_costs.logit_bytes * byte)
    direct = layout.direct_head_size / max(1, layout.head.trained_size)
    head += (chunks * _summing_bytes(job, direct) + 2 * (12 + e)) * layout.head.trained_size * byte
    launch_forward = micro_batches * costs.forward_launches * rates.launch_seconds
    launch_backward = reached * micro_batches * costs.backward_launches * rates.launch_seconds
    update = end_costs.update_bytes * placement.resident_trained_size(layout) * byte
    return Work(
        forward=max(forward, launch_forward),
        backward=max(backward, launch_backward),
        ends=max(head, chunks * costs.forward_launches * rates.launch_seconds) + launch_forward,
        between_steps=_STEP_LAUNCHES * rates.launch_seconds + update,
    )


def _summing_bytes(job: Job, direct_share: float) -> float:
    """A gradient is written and then added to the fp32 sum, unless its matmul adds it, which hides part of that."""
    return (8 + job.element_bytes) * (1 - 0.6 * direct_share * job.direct_sums)


def _attention_seconds(job: Job, flop: float, byte: float, cut: bool) -> float:
    """For one token's forward in the average layer."""
    layout = job.layout
    length = job.workload.example_length
    seconds = 0.0
    tiled = cut and (layout.caps_scores or not job.has_flash)
    for window, layers in layout.layers_by_window.items():
        fits_window = window is None or window >= job.workload.longest_example
        share = _WHOLE_ROW_ATTENTION if (job.workload.whole_rows or cut) and fits_window else _PACKED_ATTENTION
        if cut and job.element_bytes == 2 and (tiled or (layout.wide_heads and window is None)):
            share = _TILED_ATTENTION
        keys = length - max(0, length - (window or length)) ** 2 / length
        seconds += layers * 2 * layout.widths.query * (keys + _ROW_START) * flop / share
    scores = _SCORE_BYTES * layout.attention_heads * length * byte * (job.keeps_attention_scores or tiled)
    return seconds / len(layout.layers) + scores
