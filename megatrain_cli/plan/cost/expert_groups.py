"""The memory and the time of a layer whose experts travel in groups. engine/experts/phases.py lists its phases."""

import math
from functools import lru_cache
from typing import NamedTuple

from megatrain_cli.core.buffers import EXPERT_TILE, LAYER_SLOTS
from megatrain_cli.core.capabilities import FP32_BYTES
from megatrain_cli.core.expert_groups import pairs_at_once, unlike_parts
from megatrain_cli.core.layer_kind import Experts, LayerKind
from megatrain_cli.core.layout import ModelLayout
from megatrain_cli.core.rates import Rates
from megatrain_cli.plan.cost.adapters import gate_width, merged_bytes, saved_bytes
from megatrain_cli.plan.cost.layer_memory import LayerBytes, layer_bytes
from megatrain_cli.plan.cost.layer_time import LayerSeconds, Speeds, experts_seconds, layer_seconds
from megatrain_cli.plan.job import Job

# These are counted from the code, and not fitted to runs.
_NOTED_PAIR_BYTES = 48  # for each pair of token and expert in a pass: its choice, weight and gradient, and their sort
_PIECE_TENSORS = 4  # as wide as an expert's input: a piece's input and output, and the gradient of each
_EAGER_GATE_BYTES = 16  # uncompiled, for each pre-activation: the gate's temporaries, which a bias makes fp32
# Read and written for each pair and value of its input: gathering it, and adding its result to the token's in fp32.
_PAIR_TRAFFIC_BYTES = 36
_NOTE_TRAFFIC_BYTES = 16  # for each token and such value, in each run of the layer
_FORWARD_LAUNCHES = 120  # for each piece
_BACKWARD_LAUNCHES = 250
_ADAPTER_LAUNCHES = 0.3  # what each adapted stack adds to those, as a share
_DECODE_LAUNCHES = 60  # for each visit of a packed group


def _grouped_experts(layout: ModelLayout, kind: LayerKind, experts_in_group: int) -> Experts | None:
    """The experts of such a layer, if they travel in groups."""
    layer = layout.layers[layout.layers_by_kind[kind][0]]
    return kind.experts if experts_in_group and layer in layout.expert_blocks else None


def bytes_with_sums(job: Job, kind: LayerKind, micro_batch: int, experts_in_group: int) -> LayerBytes:
    """The peaks in a layer of this kind, whole or in groups. The backward's has the fp32 sums of the gradients."""
    layout = job.layout
    experts = _grouped_experts(layout, kind, experts_in_group)
    if experts is None:
        whole = layer_bytes(job, kind, micro_batch)
        return LayerBytes(whole.forward, whole.backward + FP32_BYTES * kind.trained_size)
    rest, group, *_ = unlike_parts(layout, layout.layers[layout.layers_by_kind[kind][0]], experts_in_group)
    stubbed = layer_bytes(job, kind, micro_batch, stubbed=True)
    pairs = pairs_at_once(micro_batch, experts.per_token)
    a_row = job.element_bytes * (2 * (experts.up + experts.inner) + experts.outer)
    if not job.compiled:
        a_row += _EAGER_GATE_BYTES * experts.up
    a_row = max(a_row, job.element_bytes * gate_width(job, kind, experts)) + saved_bytes(job, kind, experts.adapters)
    piece = (pairs + experts_in_group * EXPERT_TILE) * a_row
    piece += pairs * experts.outer * (_PIECE_TENSORS * job.element_bytes + FP32_BYTES)
    piece += merged_bytes(job, kind, experts_in_group)
    in_a_group = piece + FP32_BYTES * group.trained_size
    if job.eager_experts:  # autograd makes a whole stack's gradient for each expert, and adds those up
        in_a_group += 2 * job.element_bytes * group.trained_size
    backward = max(stubbed.backward, in_a_group) + FP32_BYTES * rest.trained_size
    return LayerBytes(max(stubbed.forward, piece), backward)


def routing_bytes(layout: ModelLayout, experts_in_group: int) -> int:
    """What is noted of one token's routing, for as long as its layer runs."""
    choices = max((block.per_token for block in layout.expert_blocks.values()), default=0)
    return _NOTED_PAIR_BYTES * choices if experts_in_group else 0


class _Phases(NamedTuple):
    """A layer's seconds for a pass."""

    rest: LayerSeconds  # of all the runs with the stub
    groups_forward: float
    groups_backward: float


def _phases(
    job: Job, kind: LayerKind, experts: Experts, rates: Rates, tokens: float, micro_batch: int, experts_in_group: int
) -> _Phases:
    speeds = Speeds.of(rates)
    once = layer_seconds(job, kind, rates, tokens, micro_batch, stubbed=True)
    a_run = once.forward + tokens * experts.outer * _NOTE_TRAFFIC_BYTES * speeds.byte
    forward_runs = 1 if job.adds_experts else 2
    rest = LayerSeconds(
        forward=forward_runs * a_run - (forward_runs - 1) * (once.attention if job.compiles(kind) else 0),
        backward=once.backward + forward_runs * a_run,
        attention=once.attention,
        forward_launches=forward_runs * once.forward_launches,
        backward_launches=once.backward_launches + forward_runs * once.forward_launches,
        recomputes=1 + forward_runs,
        matmul_share=once.matmul_share,
    )
    pairs = tokens * experts.per_token
    groups = math.ceil(experts.count / experts_in_group)
    pieces = groups * math.ceil(pairs / groups / pairs_at_once(micro_batch, experts.per_token))
    forward, backward = experts_seconds(job, kind, experts, speeds, tokens, micro_batches=1)
    traffic = pairs * experts.outer * _PAIR_TRAFFIC_BYTES * speeds.byte
    calls = pieces * (1 + _ADAPTER_LAUNCHES * experts.adapters.count)
    decoding = groups * _DECODE_LAUNCHES if job.state_format.frozen.packings else 0
    forward = max(forward + traffic, (calls * _FORWARD_LAUNCHES + decoding) * rates.launch_seconds)
    backward = max(backward + traffic, (calls * _BACKWARD_LAUNCHES + decoding) * rates.launch_seconds)
    return _Phases(rest, forward, backward if job.adds_experts else forward + backward)


def seconds_of_layer(
    job: Job, kind: LayerKind, rates: Rates, tokens: float, micro_batch: int, experts_in_group: int
) -> LayerSeconds:
    """The seconds of a layer of this kind, whole or in groups, for a pass of `tokens`."""
    experts = _grouped_experts(job.layout, kind, experts_in_group)
    if experts is None:
        return layer_seconds(job, kind, rates, tokens, micro_batch)
    rest, forward, backward = _phases(job, kind, experts, rates, tokens, micro_batch, experts_in_group)
    return rest._replace(
        forward=max(rest.forward, rest.forward_launches) + forward,
        backward=max(rest.backward, rest.backward_launches) + backward,
    )


class LinkDelays(NamedTuple):
    """The seconds that groups add to the link's time for the average layer."""

    forward: float = 0.0
    backward: float = 0.0


@lru_cache(64)  # many placements share their batches
def link_delays(job: Job, rates: Rates, tokens: float, micro_batch: int, experts_in_group: int) -> LinkDelays:
    """While a layer runs without its experts, the link fills the groups' slots and then stands idle.

    A layer that does more than add its experts' output also uploads them a second time in its backward.
    """
    assert rates.link is not None
    layout = job.layout
    forward = 0.0
    backward = 0.0
    for kind, layers in layout.layers_by_kind.items():
        if (experts := _grouped_experts(layout, kind, experts_in_group)) is None:
            continue
        rest = _phases(job, kind, experts, rates, tokens, micro_batch, experts_in_group).rest
        _, group, *_ = unlike_parts(layout, layout.layers[layers[0]], experts_in_group)
        an_expert = (
            job.element_bytes * experts.size * job.link_size(group) / group.size / (rates.link.h2d_gb_per_s * 1e9)
        )
        hidden = (LAYER_SLOTS - 1) * experts_in_group * an_expert
        again = 0 if job.adds_experts else experts.count * an_expert
        share = len(layers) / len(layout.layers)
        forward += share * max(0.0, rest.forward - hidden)
        backward += share * (max(0.0, rest.backward - hidden) + again)
    return LinkDelays(forward, backward)
