"""A layer whose stacked experts travel in groups: shards that each hold a run of experts, and one unit for the rest."""

import math
from functools import lru_cache

from megatrain_cli.core.layout import ExpertBlock, ModelLayout, Unit
from megatrain_cli.core.shards import Shard, Shards, rest_of, runs_of, shard_of
from megatrain_cli.core.state_format import DEFAULT_FORMAT, StateFormat

# The most values in a group, for each size that a plan may have. Larger ones keep the link busier.
GROUP_SIZES = (2**28, 2**26)
# Pairs of token and expert that pass through a group at once. More would be no faster.
_MOST_PAIRS = 16384


def group_choices(layout: ModelLayout, state_format: StateFormat = DEFAULT_FORMAT) -> list[int]:
    """The numbers of experts in a group that are worth trying, from the largest. Small blocks have none."""
    if not layout.expert_blocks:
        return []
    block = max(layout.expert_blocks.values(), key=lambda block: block.size)
    step = _least_group(layout, state_format)
    fitting = (step * max(1, size * block.count // block.size // step) for size in GROUP_SIZES)
    return list(dict.fromkeys(_evenly(block.count, most, step) for most in fitting if most < block.count))


def _least_group(layout: ModelLayout, state_format: StateFormat) -> int:
    """The fewest experts that end where their state can be cut. Values that share a scale must stay together."""
    least = 1
    for block in layout.expert_blocks.values():
        for stack in block.stacks:
            sharing = state_format.encoding_of(stack).group
            least = math.lcm(least, sharing // math.gcd(sharing, stack.size // block.count))
    return least


def _evenly(count: int, most: int, step: int) -> int:
    """A number near `most` that divides `count`, if there is one. A shorter last group would be compiled apart."""
    return next((number for number in range(most, most // 2, -step) if count % number == 0), most)


def pairs_at_once(micro_batch_tokens: int, experts_per_token: int) -> int:
    return min(micro_batch_tokens * experts_per_token, _MOST_PAIRS)


def group_experts(layout: ModelLayout, layer: Unit, experts_in_group: int) -> Shards | None:
    """The units that take a layer's place, or None if it travels whole."""
    block = layout.expert_blocks.get(layer)
    if block is None or not experts_in_group:
        return None
    groups = [_group(layer, block, experts) for experts in runs_of(block.count, experts_in_group)]
    return Shards(layer, rest_of(layer, block.stacks), groups)


@lru_cache(1024)
def unlike_parts(layout: ModelLayout, layer: Unit, experts_in_group: int) -> dict[Unit, int]:
    """For the planner: one of each size of the units that travel for a layer, with how many there are of it.

    The first is the layer less its groups. A large model has thousands of groups, which take too long to lay out.
    """
    block = layout.expert_blocks.get(layer)
    if block is None or not experts_in_group:
        return {layer: 1}
    full_groups, left_over = divmod(block.count, experts_in_group)
    parts = {rest_of(layer, block.stacks): 1}
    if full_groups:
        parts[_group(layer, block, range(experts_in_group)).unit] = full_groups
    if left_over:
        parts[_group(layer, block, range(left_over)).unit] = 1
    return parts


def _group(layer: Unit, block: ExpertBlock, experts: range) -> Shard:
    return shard_of(f"experts {experts.start} to {experts.stop} of {layer.name}", block.stacks, experts)


@lru_cache(16)
def sum_slot_size(layout: ModelLayout, experts_in_group: int) -> int:
    """The size of the pieces in which a gradient's sum crosses the link between passes."""
    parts = [part for layer in layout.layers for part in unlike_parts(layout, layer, experts_in_group)]
    return max(part.trained_size for part in parts) or max(part.size for part in parts)
