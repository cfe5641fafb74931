"""What a step waits for the other ranks. No run on several GPUs has checked this."""

import math

from megatrain_cli.core.capabilities import FP32_BYTES
from megatrain_cli.core.placement import Placement
from megatrain_cli.core.rates import ExchangeRates
from megatrain_cli.core.topology import Topology
from megatrain_cli.plan.cost.compute import Work
from megatrain_cli.plan.job import Job


def rounds_of_a_broadcast(topology: Topology) -> int:
    """Gloo's goes down a binomial tree."""
    return math.ceil(math.log2(topology.machines))


def exchange_wait(
    job: Job, placement: Placement, rates: ExchangeRates, work: Work, passes: int, update: float
) -> float:
    """Seconds a step. `update` is the wait for the optimizer, which hides as much of the weights' journey."""
    layout = job.layout
    topology = job.topology
    # Seconds for one parameter.
    within_a_machine = (1 - 1 / topology.per_machine) * _pace(rates.gpu_link_gb_per_s)
    summing = FP32_BYTES * (within_a_machine + _pace(rates.network_gb_per_s))
    sending = job.element_bytes * rounds_of_a_broadcast(topology) * _pace(rates.weights_gb_per_s)

    # A sum that every GPU needs goes out and comes back.
    depth = len(layout.layers)
    resident = placement.resident_layers
    streamed = placement.streamed_ends(layout)
    layer = summing * layout.trained_size_before[-1] / depth
    ends = summing * sum(unit.trained_size * (1 if unit in streamed else 2) for unit in layout.ends)
    # The next layer's backward hides a layer's. Nothing hides the last one's, or those of the ends.
    beyond = resident * max(0.0, 2 * layer - work.backward) + (depth - resident) * max(0.0, layer - work.backward)
    wait = passes * (ends + beyond + min(work.backward, layer * (2 if resident else 1)))

    first = sending * layout.embedding.trained_size if layout.embedding in streamed else 0
    rest = sending * (layout.trained_size - placement.resident_trained_size(layout)) - first
    # Without clipping, a unit's new weights set out during the backward pass.
    return wait + first + max(0.0, rest - update - depth * (work.forward if job.clipping else work.backward))


def _pace(gb_per_s: float | None) -> float:
    return 1e-9 / gb_per_s if gb_per_s else 0.0
