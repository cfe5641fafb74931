"""Which weights stay on the device while a model generates, and what the others cost for each token."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from megatrain_cli.core.expert_groups import unlike_parts
from megatrain_cli.core.layout import Unit
from megatrain_cli.core.rates import Rates
from megatrain_cli.plan.cost.compute import COMPILED_DECODE_BYTES
from megatrain_cli.plan.generation.batches import DecodeBatch, seconds_to_generate
from megatrain_cli.plan.job import Decoder

# A layer whose experts are in groups is no CUDA graph. The kernels that the host launches for it, and for each group.
_LAUNCHES_A_LAYER = 100
_LAUNCHES_A_GROUP = 60


class Holding(NamedTuple):
    """The units that stay on the device."""

    whole: Sequence[Unit] = ()
    less_experts: Sequence[Unit] = ()  # layers of which all stays but the groups of experts


class _Sizes(NamedTuple):
    """The bytes of each unit that every token needs, and of its groups of experts. Then the values to be decoded."""

    always: dict[Unit, int]
    in_groups: dict[Unit, int]
    decoded: dict[Unit, int]
    decoded_in_groups: dict[Unit, int]


@lru_cache(16)  # the planner asks thousands of times
def _sizes(job: Decoder, experts_in_group: int) -> _Sizes:
    sizes = _Sizes({}, {}, {}, {})
    for unit in job.layout.device_units:
        (rest, _), *groups = unlike_parts(job.layout, unit, experts_in_group).items()
        sizes.always[unit] = job.weight_bytes([rest])
        sizes.decoded[unit] = job.frozen.decoded_size(unit, job.element_bytes)
        if groups:
            sizes.in_groups[unit] = sum(count * job.weight_bytes([group]) for group, count in groups)
            sizes.decoded_in_groups[unit] = sizes.decoded[unit] - job.frozen.decoded_size(rest, job.element_bytes)
    return sizes


def bytes_less_experts(job: Decoder, layers: Sequence[Unit], experts_in_group: int) -> int:
    return sum(_sizes(job, experts_in_group).always[layer] for layer in layers)


def hold_layers(job: Decoder, layers: Sequence[Unit], room: int, experts_in_group: int) -> Holding:
    """Fills the room with these layers. Experts come last, since a token needs only some of them."""
    always, in_groups, *_ = _sizes(job, experts_in_group)
    held = _spread({layer: always[layer] for layer in layers}, room)
    room -= sum(always[layer] for layer in held)
    with_experts = _spread({layer: in_groups[layer] for layer in held if layer in in_groups}, room)
    less_experts = [layer for layer in held if layer in in_groups and layer not in with_experts]
    return Holding([layer for layer in held if layer not in less_experts], less_experts)


def taking_turns(layers: Sequence[Unit], slots: int) -> list[Unit]:
    """Those that share a slot, when these layers go round so many. One that is alone in its slot stays there."""
    return [layer for number, layer in enumerate(layers) if number % slots + slots < len(layers)]


def _spread(sizes: Mapping[Unit, int], room: int) -> list[Unit]:
    """As many as fit, evenly spaced. So are the others then, and each crosses the link while held ones compute."""
    layers = list(sizes)
    count = min(len(layers), max(0, room) // max(1, min(sizes.values(), default=1)))
    while True:
        chosen = {layers[number * len(layers) // count] for number in range(count)}
        left = room - sum(sizes[layer] for layer in chosen)
        if left >= 0 or not count:
            break
        count -= 1
    for layer in sorted(layers, key=lambda layer: -sizes[layer]):  # where they differ, a smaller one may still fit
        if layer not in chosen and sizes[layer] <= left:
            chosen.add(layer)
            left -= sizes[layer]
    return [layer for layer in layers if layer in chosen]


@dataclass(frozen=True)
class Traffic:
    """What crosses the link while a model generates."""

    job: Decoder
    experts_in_group: int
    streamed: Sequence[Unit]  # for every token, less any groups
    in_groups: Mapping[Unit, bool]  # the layers whose experts are in groups, and whether those are streamed

    def bytes_a_token(self, batch: DecodeBatch) -> int:
        sizes = _sizes(self.job, self.experts_in_group)
        in_use = sum(self._share_in_use(layer, batch) * sizes.in_groups[layer] for layer in self._streamed_experts)
        return sum(sizes.always[unit] for unit in self.streamed) + int(batch.calls * in_use)

    def bytes_in_all(self, batch: DecodeBatch) -> int:
        return batch.waves * self.job.max_new_tokens * self.bytes_a_token(batch)

    def seconds(self, batch: DecodeBatch, prompt: float, rates: Rates) -> float:
        """An estimate for one batch, if every sequence runs to its end."""
        job = self.job
        link = 1e9 * (rates.link.h2d_gb_per_s if rates.link else rates.device_copy_gb_per_s)
        sizes = _sizes(job, self.experts_in_group)
        decoded = float(sum(sizes.decoded.values()))
        a_wave = 0.0
        for layer, is_streamed in self.in_groups.items():
            share = self._share_in_use(layer, batch)
            if not is_streamed:  # they are not packed anew, so a group is taken whole if any of its experts is in use
                share = 1 - (1 - share) ** self.experts_in_group
            decoded -= (1 - share) * sizes.decoded_in_groups[layer]
            upload = sizes.in_groups[layer] / link if is_streamed else 0.0
            # The link rests until the routing is known, and during the last group.
            groups = math.ceil(share * job.layout.expert_blocks[layer].count / self.experts_in_group)
            a_group = _LAUNCHES_A_GROUP * rates.launch_seconds
            resting = _LAUNCHES_A_LAYER * rates.launch_seconds + max(a_group, groups * a_group - share * upload)
            # Prompts use all the experts.
            a_wave += batch.calls * (job.max_new_tokens * resting + (1 - share) * upload)
        decoding = COMPILED_DECODE_BYTES * decoded / (2e9 * rates.device_copy_gb_per_s)
        seconds = seconds_to_generate(job, batch, prompt, self.bytes_a_token(batch), rates, decoding)
        return seconds + batch.waves * a_wave

    @property
    def _streamed_experts(self) -> list[Unit]:
        return [layer for layer, is_streamed in self.in_groups.items() if is_streamed]

    def _share_in_use(self, layer: Unit, batch: DecodeBatch) -> float:
        """Of a layer's experts in one call, if they are chosen evenly. A real router uses fewer."""
        block = self.job.layout.expert_blocks[layer]
        return float(1 - (1 - block.per_token / block.count) ** (batch.sequences / batch.calls))
