"""How long a step waits for the state on disk, and for the other ranks."""

from dataclasses import dataclass

from megatrain_cli.core.capabilities import FP32_BYTES
from megatrain_cli.core.placement import Placement
from megatrain_cli.core.rates import DiskRates, ExchangeRates
from megatrain_cli.plan.cost.compute import Work
from megatrain_cli.plan.cost.memory import totals_of
from megatrain_cli.plan.job import Job


@dataclass(frozen=True)
class Traffic:
    """Bytes to and from the disk."""

    read: float = 0.0
    written: float = 0.0

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(self.read + other.read, self.written + other.written)

    def seconds(self, rates: DiskRates) -> float:
        return (self.read / rates.read_gb_per_s + self.written / rates.write_gb_per_s) / 1e9


def disk_cost(
    job: Job, placement: Placement, rates: DiskRates | None, passes: int, step: float, forward: float, backward: float
) -> tuple[Traffic, float]:
    """A step's traffic on the average machine, and its wait. The times are those of the step and of its first pass."""
    machines = job.topology.machines
    coldest = placement.coldest_units(job.layout)
    (with_weights,) = totals_of(job, placement, coldest[: placement.weights_on_disk], machines=1)
    (with_moments,) = totals_of(job, placement, coldest[: placement.moments_on_disk], machines=1)
    updated = with_weights.updated_size // machines
    weights = job.state_format.weight_bytes(updated, job.element_bytes)
    moments = with_moments.moments // machines
    gradients = job.element_bytes * updated if job.clipping else 0
    sums = FP32_BYTES * updated * (passes - 1)
    # Each rank reads the weights for itself, and those from other machines are written first.
    uploads = job.element_bytes * with_weights.size * job.topology.per_machine
    received = job.element_bytes * updated * (machines - 1)

    # By the part of the step that it falls in. The first uploads follow the update.
    update = Traffic(moments + gradients + weights, weights) + Traffic(uploads + received, received)
    second_pass = Traffic()
    if placement.rereads_moments:
        second_pass = Traffic(moments + gradients, moments)
    else:
        update += Traffic(written=moments)
    transfers = Traffic((2 * passes - 1) * uploads + sums, gradients + sums)

    wait = 0.0
    if rates is not None:
        # A transfer runs one unit ahead, so only the arithmetic of the units on disk hides it.
        wait += max(0.0, transfers.seconds(rates) - (step - forward) * (with_weights.size / job.layout.size))
        # With clipping, the disk works from the step's start towards its last units. Without, it paces their backward.
        moments_share = with_moments.updated_size / machines / job.layout.trained_size
        wait += max(0.0, update.seconds(rates) - (forward if job.clipping else backward * moments_share))
        wait += max(0.0, second_pass.seconds(rates) - max(0.0, backward - transfers.seconds(rates) / passes))
    return update + second_pass + transfers, wait


def exchange_wait(
    job: Job, placement: Placement, rates: ExchangeRates, work: Work, passes: int, update: float
) -> float:
    """Seconds a step, which no run on several GPUs has checked. `update` is the wait for the optimizer."""
    layout = job.layout
    topology = job.topology
    # Seconds for one parameter.
    within_a_machine = (1 - 1 / topology.per_machine) * _pace(rates.gpu_link_gb_per_s)
    summing = FP32_BYTES * (within_a_machine + _pace(rates.network_gb_per_s))
    sending = job.element_bytes * topology.broadcast_rounds * _pace(rates.weights_gb_per_s)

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
    # The update hides as much of the weights' journey. Without clipping, they set out during the backward pass.
    return wait + first + max(0.0, rest - update - depth * (work.forward if job.clipping else work.backward))


def _pace(gb_per_s: float | None) -> float:
    return 1e-9 / gb_per_s if gb_per_s else 0.0
