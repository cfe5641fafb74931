"""The arithmetic that a step is credited with, and the seconds that the device's own work takes."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from megatrain_cli.core.layout import ModelLayout, Unit
from megatrain_cli.core.placement import Placement
from megatrain_cli.core.rates import Rates
from megatrain_cli.plan.cost.expert_groups import seconds_of_layer
from megatrain_cli.plan.cost.fp8 import weight_cast_traffic
from megatrain_cli.plan.cost.layer_time import (
    COMPILED,
    EAGER,
    SUM_BYTES,
    LayerSeconds,
    Speeds,
    adding_bytes,
)
from megatrain_cli.plan.cost.update import update_seconds
from megatrain_cli.plan.job import Job

_STEP_LAUNCHES = 1500
# For each frozen value that the device decodes. They are counted from the code, and not fitted to runs.
_CONVERSION_BYTES = 6
COMPILED_DECODE_BYTES = 4
_EAGER_DECODE_BYTES = 30


def model_flops(layout: ModelLayout, lengths: Sequence[int]) -> int:
    """For one forward and any backward pass over examples of these lengths.

    A token earns only for the experts that it is routed to, and a frozen matrix not for its own gradient. Adapters
    count as the trained matrices that they are.
    """
    head_matmuls = 3 if layout.head_matrix_trains else 2
    matrices = (head_matmuls if layout.has_backward else 1) * layout.vocab_size * layout.hidden_size
    scores = 0
    squares = {window: _squares(lengths, window) for window in layout.layers_by_window}
    for index, kind in enumerate(layout.kinds):
        has_backward = index in layout.backward_layers and index not in layout.detached_layers
        active = kind.active_size + kind.active_adapter_size
        trained = kind.active_trained_size + kind.active_adapter_size
        matrices += (2 * active + trained) if has_backward else active
        if kind.attention is not None:
            scores += (3 if has_backward else 1) * kind.attention.calls * kind.attention.query * squares[kind.window]
    return 2 * (matrices * sum(lengths) + scores)


def _squares(lengths: Sequence[int], window: int | None) -> int:
    """Twice the query-key pairs: a causal triangle, less the corner that a window cuts off."""
    return sum(length**2 - (0 if window is None else max(0, length - window) ** 2) for length in lengths)


class KindWork(NamedTuple):
    """The seconds of the average layer of one kind."""

    layers: tuple[int, ...]
    reached: tuple[int, ...]  # those that backward comes to
    forward: float
    backward: float  # of one of those, with its recompute


@dataclass(frozen=True)
class Work:
    """Seconds of arithmetic in one pass."""

    forward: float  # of the average layer
    backward: float  # of the average layer, with its recompute
    ends: float  # the embedding and the head
    forward_ends: float  # the same, in a pass with no backward
    between_steps: float
    kinds: tuple[KindWork, ...]

    def mean_of(self, start: int, stop: int) -> tuple[float, float]:
        """The forward and the backward of the average layer from `start` up to `stop`."""

        def share(layers: Sequence[int]) -> float:
            return (bisect_left(layers, stop) - bisect_left(layers, start)) / (stop - start)

        forward = 0.0
        backward = 0.0
        for kind in self.kinds:
            forward += share(kind.layers) * kind.forward
            backward += share(kind.reached) * kind.backward
        return forward, backward


def work_of(job: Job, placement: Placement, rates: Rates, tokens: float) -> Work:
    layout = job.layout
    costs = COMPILED if job.compiled else EAGER
    flop, byte = Speeds.of(rates)
    kinds = _work_by_kind(job, placement, rates, tokens)

    trained = tokens * job.workload.trained_share
    chunks = math.ceil(trained / placement.head_chunk_tokens)
    head_matmuls = 3 if layout.head_matrix_trains else 2  # the logits, their input's gradient, and the matrix's
    if placement.part_size:  # the logits are made again
        head_matmuls += 1
    if job.scores_first:
        head_matmuls += 1
    logit_bytes = costs.logit_bytes * len(job.with_teacher)  # a divergence goes over both models' logits
    head = trained * layout.vocab_size * (2 * head_matmuls * layout.hidden_size * flop + logit_bytes * byte)
    summing = chunks * adding_bytes(job, layout.direct_head_size / max(1, layout.head.trained_size))
    head += (summing + 2 * (SUM_BYTES + job.element_bytes)) * layout.head.trained_size * byte

    micro_batches = math.ceil(tokens / placement.micro_batch_tokens)
    launch_forward = costs.forward_launches * rates.launch_seconds
    scoring = trained * layout.vocab_size * (2 * layout.hidden_size * flop + costs.logit_bytes / 2 * byte)
    return Work(
        forward=sum(len(kind.layers) * kind.forward for kind in kinds) / len(layout.layers),
        backward=sum(len(kind.reached) * kind.backward for kind in kinds) / len(layout.layers),
        ends=max(head, chunks * launch_forward) + micro_batches * launch_forward,
        forward_ends=scoring + micro_batches * launch_forward,
        between_steps=_STEP_LAUNCHES * rates.launch_seconds + update_seconds(job, placement, rates),
        kinds=kinds,
    )


class Keeping(NamedTuple):
    """What the recompute of some layers leaves out, over all of them."""

    weights: int  # whose matmuls' outputs are kept
    attention: int  # the number of layers that keep its output


def keeping_of(layout: ModelLayout, placement: Placement, layers: Sequence[int]) -> Keeping:
    on_device = placement.layers_kept(layout)
    on_host = set(placement.kept_on_host(layout))
    weights = sum(math.prod(shape) for index in layers if index in on_device for shape in layout.keepable[index])
    if placement.keeps_attention:
        return Keeping(weights, len(on_host.union(placement.attention_on_device(layout)).intersection(layers)))
    return Keeping(weights + sum(layout.o_proj_sizes[index] for index in on_host.intersection(layers)), 0)


def with_keeping(
    job: Job, seconds: LayerSeconds, keeping: Keeping, speeds: Speeds, tokens: float, layers: int, reached: int
) -> tuple[float, float]:
    """The forward and the backward of so many layers of one kind together. Backward comes to `reached` of them."""
    copying = 2 * keeping.attention * tokens * job.layout.kept_attention_width * job.element_bytes * speeds.byte
    saving = 2 * tokens * keeping.weights * speeds.flop * seconds.matmul_share + keeping.attention * seconds.attention
    return layers * seconds.forward + copying, reached * seconds.backward - seconds.recomputes * saving


def _work_by_kind(job: Job, placement: Placement, rates: Rates, tokens: float) -> tuple[KindWork, ...]:
    layout = job.layout
    speeds = Speeds.of(rates)
    each_seconds = _seconds_by_kind(job, rates, tokens, placement.micro_batch_tokens, placement.experts_in_group)
    keepings = _keeping_by_kind(layout, placement.kept_layers, placement.keeps_attention, placement.layers_kept_on_host)
    kinds = []
    for layers, seconds, keeping in zip(layout.layers_by_kind.values(), each_seconds, keepings, strict=True):
        count = len(layers)
        reached = count - bisect_left(layers, layout.backward_layers.start)
        forward, backward = with_keeping(job, seconds, keeping, speeds, tokens, count, reached)
        layer = layout.layers[layers[0]]
        a_visit = (_decoding_bytes(job, layer) + weight_cast_traffic(layer)) * speeds.byte
        forward += count * a_visit
        backward += reached * a_visit
        forward = max(forward, count * seconds.forward_launches)
        backward = max(backward, reached * seconds.backward_launches)
        kinds.append(KindWork(layers, layers[count - reached :], forward / count, backward / max(1, reached)))
    return tuple(kinds)


# Many placements share their batches, and many what they keep.


@lru_cache(64)
def _decoding_bytes(job: Job, layer: Unit) -> float:
    """The traffic whose time a visit takes to decode the layer's frozen matrices."""
    forms = job.state_format.frozen
    values = forms.decoded_size(layer, job.element_bytes)
    if not forms.packings:
        return values * _CONVERSION_BYTES
    return values * (COMPILED_DECODE_BYTES if job.compiled else _EAGER_DECODE_BYTES)


@lru_cache(64)
def _seconds_by_kind(
    job: Job, rates: Rates, tokens: float, micro_batch: int, experts_in_group: int
) -> list[LayerSeconds]:
    kinds = job.layout.layers_by_kind
    return [seconds_of_layer(job, kind, rates, tokens, micro_batch, experts_in_group) for kind in kinds]


@lru_cache(1024)
def _keeping_by_kind(layout: ModelLayout, on_device: int, attention: bool, on_host: int) -> list[Keeping]:
    placement = Placement(0, kept_layers=on_device, keeps_attention=attention, layers_kept_on_host=on_host)
    return [keeping_of(layout, placement, layers) for layers in layout.layers_by_kind.values()]
