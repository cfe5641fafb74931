"""Sums the units' buffers, at a cost that does not grow with the depth, since the planner asks thousands of times."""

from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from megatrain_cli.core.buffers import Tier
from megatrain_cli.core.layout import Unit
from megatrain_cli.core.placement import Placement
from megatrain_cli.core.topology import owners_of
from megatrain_cli.plan.buffer_list import GRADIENTS, REFERENCE, STATE, StateSpec, state_spec, unit_buffers
from megatrain_cli.plan.job import Job


class Totals(NamedTuple):
    """Of some units on one machine: their parameters, and the bytes of their buffers by name."""

    size: int = 0
    updated_size: int = 0  # the trained parameters of those that the machine owns
    moments: int = 0
    weights: int = 0
    gradient: int = 0
    partial_sum: int = 0
    reference: int = 0

    @property
    def with_weights(self) -> int:
        """The bytes that lie where the weights do: all but the moments."""
        return sum(self.by_purpose(moments=0).values())

    def by_purpose(self, moments: int) -> dict[str, int]:
        """The same bytes by purpose, together with these of moments."""
        return {STATE: self.weights + moments, GRADIENTS: self.gradient + self.partial_sum, REFERENCE: self.reference}


def _sum(totals: Iterable[Totals]) -> Totals:
    return Totals(*map(sum, zip(*totals, strict=True)))


class _RunningTotals:
    def __init__(self, spec: StateSpec, tier: Tier, owned: set[Unit]) -> None:
        self._of_unit = {}
        for unit in spec.layout.units:
            parts = unit_buffers(spec, unit, tier, tier, owned=unit in owned).values()
            totals = (Totals(**{buffer.name: buffer.byte_count}) for buffers in parts for buffer in buffers)
            self._of_unit[unit] = _sum([Totals(unit.size, unit.trained_size if unit in owned else 0), *totals])
        layers = (self._of_unit[layer] for layer in spec.layout.layers)
        self._before = list(accumulate(layers, lambda total, layer: _sum([total, layer]), initial=Totals()))
        self.of = lru_cache(None)(self._of)

    def _of(self, start: int, stop: int, ends: tuple[Unit, ...]) -> Totals:
        """The totals of these layers and ends."""
        layers = Totals(
            *(after - before for before, after in zip(self._before[start], self._before[stop], strict=True))
        )
        return _sum([layers, *(self._of_unit[end] for end in ends)])


@lru_cache(32)
def _running_totals(spec: StateSpec, tier: Tier, machines: int) -> list[_RunningTotals]:
    owners = owners_of(spec.layout, machines, spec.state_format).items()
    return [
        _RunningTotals(spec, tier, {unit for unit, owner in owners if owner == machine})
        for machine in range(min(machines, len(owners)))
    ]


def resident_totals(job: Job, placement: Placement) -> Totals:
    """Of the units on the device, which every rank holds whole."""
    (totals,) = _running_totals(state_spec(job, placement), "device", 1)
    return totals.of(0, placement.resident_layers, placement.resident_ends(job.layout))


class StreamedTotals:
    """Of the units off the device, for each of `machines` that share them out."""

    def __init__(self, job: Job, placement: Placement, machines: int) -> None:
        self._machines = _running_totals(state_spec(job, placement), "host", machines)
        self._depth = len(job.layout.layers)
        self._layers = self._depth - placement.resident_layers
        self._ends = placement.streamed_ends(job.layout)
        self._head = tuple(unit for unit in self._ends if unit is not job.layout.embedding)
        self.count = self._layers + len(self._ends)

    def coldest(self, count: int) -> list[Totals]:
        """Of the first `count` units to go to disk: the head, then the layers from the last, then the embedding."""
        layers = min(self._layers, max(0, count - len(self._head)))
        ends = self._ends if count >= self.count else self._head[:count]
        return [totals.of(self._depth - layers, self._depth, ends) for totals in self._machines]

    def all(self) -> list[Totals]:
        return self.coldest(self.count)
