"""The state that lives on disk: how much it is, and what a step waits for it."""

from dataclasses import dataclass

from megatrain_cli.core.layout import ModelLayout, Unit
from megatrain_cli.core.placement import Placement
from megatrain_cli.core.rates import DiskRates
from megatrain_cli.plan.job import Job


class ColdestUnits:
    """Sums over the start of `Placement.coldest_units`, at a cost that does not grow with the depth."""

    def __init__(self, layout: ModelLayout, placement: Placement) -> None:
        streamed = placement.streamed_ends(layout)
        self._layout = layout
        self._before_layers = [unit for unit in streamed if unit is not layout.embedding]
        self._ends = streamed
        self._layers = len(layout.layers) - placement.resident_layers

    def __len__(self) -> int:
        return self._layers + len(self._ends)

    def first(self, count: int) -> tuple[int, list[Unit]]:
        """The first `count` units: the layers from the returned index on, and the returned ends."""
        depth = len(self._layout.layers)
        if not count:
            return depth, []
        layers = count - len(self._before_layers)
        if layers <= self._layers:
            return depth - layers, self._before_layers
        return depth - self._layers, self._ends

    def sizes(self, count: int) -> tuple[int, int]:
        """The values in the first `count` units: all, and those that are trained."""
        layout = self._layout
        first_layer, ends = self.first(count)
        size = layout.size_before[-1] - layout.size_before[first_layer]
        trained = layout.trained_size_before[-1] - layout.trained_size_before[first_layer]
        for unit in ends:
            size += unit.size
            trained += unit.trained_size
        return size, trained


@dataclass(frozen=True)
class Spill:
    """Counts of parameters, for the average machine."""

    moments: int
    weights: int
    gradients: int  # the trained among those weights


def spill_of(job: Job, placement: Placement) -> Spill:
    coldest = ColdestUnits(job.layout, placement)
    moments = coldest.sizes(placement.moments_on_disk)[1]
    weights, gradients = coldest.sizes(placement.weights_on_disk)
    return Spill(moments // job.topology.machines, weights, gradients // job.topology.machines)


@dataclass(frozen=True)
class Traffic:
    """In bytes."""

    read: float = 0.0
    written: float = 0.0

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(self.read + other.read, self.written + other.written)

    def seconds(self, rates: DiskRates) -> float:
        return (self.read / rates.read_gb_per_s + self.written / rates.write_gb_per_s) / 1e9


class DiskSteps:
    """A step's traffic, by the part of the step that it falls in."""

    def __init__(self, job: Job, placement: Placement, passes: int) -> None:
        spill = spill_of(job, placement)
        e = job.element_bytes
        gradients = e * spill.gradients * job.clipping
        sums = 4 * spill.gradients * (passes - 1)
        reading = Traffic(read=8 * spill.moments + gradients)
        moments = Traffic(written=8 * spill.moments)
        self._update = reading + Traffic(4 * spill.gradients, 4 * spill.gradients)
        self._second_pass = Traffic()
        if placement.rereads_moments:
            self._second_pass = reading + moments
        else:
            self._update += moments
        # Each rank reads the weights for itself, and those from other machines are written first.
        uploads = e * spill.weights * job.topology.per_machine
        received = e * spill.gradients * (job.topology.machines - 1)
        self._first_uploads = Traffic(uploads + received, received)
        self._other_transfers = Traffic((2 * passes - 1) * uploads + sums, gradients + sums)
        self._job = job
        self._spill = spill
        self._passes = passes

    @property
    def traffic(self) -> Traffic:
        return self._update + self._second_pass + self._first_uploads + self._other_transfers

    def wait(self, rates: DiskRates, step: float, forward: float, backward: float) -> float:
        """The times are without the disk: of the step, and of the two halves of its first walk."""
        layout = self._job.layout
        spill = self._spill
        transfers = self._other_transfers.seconds(rates)
        # A transfer runs one unit ahead, so only the arithmetic of the units on disk hides it.
        wait = max(0.0, transfers - (step - forward) * spill.weights / layout.size)
        # With clipping, the disk works from the step's start towards its last units. Without, it paces their backward.
        beside = forward if self._job.clipping else backward * spill.moments / layout.trained_size
        wait += max(0.0, (self._update + self._first_uploads).seconds(rates) - beside)
        return wait + max(0.0, self._second_pass.seconds(rates) - max(0.0, backward - transfers / self._passes))
