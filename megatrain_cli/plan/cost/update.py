"""The seconds in which the device updates the state that lives there. The next step waits for that."""

import math
from functools import lru_cache
from typing import NamedTuple

from megatrain_cli.core.buffers import UPDATE_PIECE_SIZE
from megatrain_cli.core.capabilities import Kernel
from megatrain_cli.core.layout import ModelLayout
from megatrain_cli.core.placement import Placement
from megatrain_cli.core.rates import Rates
from megatrain_cli.core.state_format import COMPACT_ENCODING
from megatrain_cli.plan.cost.layer_time import Speeds
from megatrain_cli.plan.job import Job


class _Rule(NamedTuple):
    """What an update rule takes on the device."""

    traffic: float  # bytes read and written for each parameter
    launches: float  # one call takes as long as launching this many trivial kernels
    piece_size: int  # the most parameters in a call


# By the rule, and whether it is compiled. AdamW's traffic is fitted to timelines, and compiled compact state's to an
# H100. That is far more than its 12 bytes, since its fp32 moments wait in memory while their scales are found. The rest
# is counted from the code.
_RULES = {
    ("adamw", True): _Rule(32, 13, 2**30),
    ("adamw", False): _Rule(270, 40, UPDATE_PIECE_SIZE),
    ("compact", True): _Rule(82, 13, UPDATE_PIECE_SIZE),
    ("compact", False): _Rule(1200, 150, UPDATE_PIECE_SIZE // 8),
}
# Its arithmetic takes longer than its 12 bytes do.
_COMPACT_KERNEL = _Rule(24, 20, 2**40)


def update_seconds(job: Job, placement: Placement, rates: Rates) -> float:
    """It is bound by the memory's rate, or where the units are many and small, by the host's launches."""
    size = placement.resident_trained_size(job.layout)
    if not size:
        return 0.0
    rule = _RULES[job.state_format.matrices.rule, job.compiled]
    if job.state_format.matrices == COMPACT_ENCODING and Kernel.COMPACT_UPDATE in job.capabilities.kernels:
        rule = _COMPACT_KERNEL
    calls = size / rule.piece_size + placement.resident_layers
    if placement.resident_adapters:
        calls += _runs_of_adapters(job.layout, placement.resident_layers, placement.experts_in_group)
    return max(size * rule.traffic * Speeds.of(rates).byte, calls * rule.launches * rates.launch_seconds)


@lru_cache(256)
def _runs_of_adapters(layout: ModelLayout, resident_layers: int, experts_in_group: int) -> int:
    """A streamed layer's adapters are updated together, but those of each group of experts a stack at a time."""
    layers = layout.layers_first_called_from[resident_layers]
    blocks = [layout.expert_blocks[layer] for layer in layers if experts_in_group and layer in layout.expert_blocks]
    in_groups = (
        math.ceil(block.count / experts_in_group) for block in blocks for stack in block.stacks if stack.trained
    )
    return len(layers) + sum(in_groups)
