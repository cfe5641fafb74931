"""What a step reads and writes of the state on disk, and how long it waits for that."""

from dataclasses import dataclass

from megatrain_cli.core.capabilities import FP32_BYTES
from megatrain_cli.core.placement import Placement
from megatrain_cli.core.rates import DiskRates
from megatrain_cli.plan.cost.memory import StreamedTotals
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


class DiskSteps:
    """A step's traffic on the average machine, by the part of the step that it falls in."""

    def __init__(self, job: Job, placement: Placement, passes: int) -> None:
        machines = job.topology.machines
        streamed = StreamedTotals(job, placement, machines=1)
        (with_weights,) = streamed.coldest(placement.weights_on_disk)
        (with_moments,) = streamed.coldest(placement.moments_on_disk)
        updated = with_weights.updated_size // machines
        weights = job.state_format.weight_bytes(updated, job.element_bytes)
        moments = with_moments.moments // machines
        gradients = job.element_bytes * updated if job.clipping else 0
        sums = FP32_BYTES * updated * (passes - 1)
        self._update = Traffic(moments + gradients + weights, weights)
        self._second_pass = Traffic()
        if placement.rereads_moments:
            self._second_pass = Traffic(moments + gradients, moments)
        else:
            self._update += Traffic(written=moments)
        # Each rank reads the weights for itself, and those from other machines are written first.
        uploads = job.element_bytes * with_weights.size * job.topology.per_machine
        received = job.element_bytes * updated * (machines - 1)
        self._first_uploads = Traffic(uploads + received, received)
        self._other_transfers = Traffic((2 * passes - 1) * uploads + sums, gradients + sums)
        self._weights_share = with_weights.size / job.layout.size
        self._moments_share = with_moments.updated_size / machines / job.layout.trained_size
        self._clipping = job.clipping
        self._passes = passes

    @property
    def traffic(self) -> Traffic:
        return self._update + self._second_pass + self._first_uploads + self._other_transfers

    def wait(self, rates: DiskRates, step: float, forward: float, backward: float) -> float:
        """Seconds of waiting, from the times without the disk: of the step, and of the halves of its first pass."""
        transfers = self._other_transfers.seconds(rates)
        # A transfer runs one unit ahead, so only the arithmetic of the units on disk hides it.
        wait = max(0.0, transfers - (step - forward) * self._weights_share)
        # With clipping, the disk works from the step's start towards its last units. Without, it paces their backward.
        beside = forward if self._clipping else backward * self._moments_share
        wait += max(0.0, (self._update + self._first_uploads).seconds(rates) - beside)
        return wait + max(0.0, self._second_pass.seconds(rates) - max(0.0, backward - transfers / self._passes))
