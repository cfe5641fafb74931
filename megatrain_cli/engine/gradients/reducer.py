"""Takes a unit's gradient from the pass: over the ranks, then to the step's next pass or to the optimizer."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

from megatrain_cli.core.layout import Unit
from megatrain_cli.distributed.device_collectives import RankReducer
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.engine.gradients.gradient_sum import GradientSum, squared_norm
from megatrain_cli.engine.slots import Slot, WaitMeter
from megatrain_cli.engine.weights import Weights
from megatrain_cli.hardware.copy_engine import Transfer
from megatrain_cli.hardware.memory.disk import HostTensor
from megatrain_cli.optim.optimizer import Optimizer


@dataclass(eq=False)
class PartialSums:
    """The sums so far. Those on the host go through one slot of a layer's size, a larger unit's in several turns."""

    sums: dict[Unit, HostTensor]
    resident: set[Unit]
    slot: Slot | None
    slot_size: int
    optimizer: Optimizer
    first_pass: bool = True
    last_pass: bool = True

    def prefetch(self, unit: Unit, *, first: bool) -> None:
        if not (first and self.first_pass) and unit in self.sums and unit not in self.resident:
            self._prefetch(unit, 0)

    def _prefetch(self, unit: Unit, start: int) -> None:
        assert self.slot is not None
        self.slot.prefetch(self._tag(unit, start), self.sums[unit][start : start + self.slot_size])

    def merge(self, unit: Unit, total: Tensor, *, first: bool, last: bool) -> bool:
        """Adds the earlier shares to this one. Returns whether that is all, and otherwise keeps the result.

        The flags are of the shares that one pass gives this unit.
        """
        first = first and self.first_pass
        last = last and self.last_pass
        if (first and last) or not len(total):
            return last
        if unit in self.resident:
            _add(total, cast(Tensor, self.sums[unit]), first, last)
            return last
        assert self.slot is not None
        for start in range(0, len(total), self.slot_size):
            share = total[start : start + self.slot_size]
            tag = self._tag(unit, start)
            if not first:
                self._prefetch(unit, start)
            _add(share, self.slot.claim(tag, len(share)) if first else self.slot.acquire(tag), first, last)
            if not last:
                carried = self.sums[unit][start : start + self.slot_size]
                self.slot.send(partial(self.optimizer.download_to_host, unit, carried))
            self.slot.release(keep=False)
        return last

    def _tag(self, unit: Unit, start: int) -> str:
        return f"part {start // self.slot_size + 1} of the sum of {unit.name}"


def _add(share: Tensor, carried: Tensor, first: bool, last: bool) -> None:
    if first:
        carried.copy_(share)
    elif last:
        share += carried
    else:
        carried += share


class _InFlight(NamedTuple):
    total: GradientSum
    summed: Future[Transfer] | None
    first: bool
    last: bool


@dataclass(eq=False)
class GradientReducer:
    """Sums gradients over the ranks. Each goes on with its slice alone, but updates a unit on the device whole."""

    weights: Weights
    sums: PartialSums
    waits: WaitMeter
    ranks: Ranks
    reducer: RankReducer
    _in_flight: _InFlight | None = None
    _squared_norms: list[Tensor] = field(default_factory=list)

    def expect(self, layer: Unit, *, first: bool = True) -> None:
        """Call before a layer's backward, to fetch the sum of the earlier shares that will be needed after it."""
        if self.ranks.topology.size == 1:
            self.sums.prefetch(layer, first=first)
        elif self._in_flight is not None:
            self.sums.prefetch(self._in_flight.total.unit, first=self._in_flight.first)

    def begin(self, total: GradientSum, *, first: bool = True, last: bool = True) -> None:
        """Starts a sum, which runs until the next call. The flags are of the shares that a pass gives the unit."""
        summed = None
        if total.unit.trained_size and self.ranks.topology.size > 1:
            state = self.weights.states[total.unit]
            on_device = state.uploaded is None
            summed = self.reducer.to_all(total.flat) if on_device else self.reducer.to_owner(total.flat, state.owner)
        self.finish()
        self._in_flight = _InFlight(total, summed, first, last)
        if summed is None:
            self.finish()

    def __call__(self, total: GradientSum, *, first: bool = True, last: bool = True) -> None:
        """Reduces an end's gradient at once. It is too large to hold beside a layer's work, and its slot is needed."""
        self.begin(total, first=first, last=last)
        self.finish()

    def finish(self) -> None:
        """Waits for the sum that is running, and passes it on."""
        landing = self._in_flight
        self._in_flight = None
        if landing is None or not landing.total.unit.trained_size:
            return
        unit = landing.total.unit
        if landing.summed is not None:
            self.waits.wait_for([landing.summed])
        state = self.weights.states[unit]
        gradient = landing.total.flat
        if state.uploaded is not None:
            gradient = gradient[self.ranks.slice_of(len(gradient), state.owner)]
        if self.sums.merge(unit, gradient, first=landing.first, last=landing.last):
            self.weights.send_gradient(unit, gradient)
            counts = state.uploaded is not None or self.ranks.is_rank_zero
            self._squared_norms.append(squared_norm(gradient if counts else gradient[:0]))

    def add_to_squared_norm(self, share: Tensor) -> None:
        """Counts a gradient that takes another way to the optimizer."""
        self._squared_norms.append(share)

    def take_squared_norm(self) -> Tensor:
        """This rank's share of the squared norm of the step's gradient."""
        norms = self._squared_norms
        self._squared_norms = []
        return torch.stack(norms).sum()

    def sum_over_ranks(self, values: Tensor) -> Tensor:
        if self.ranks.topology.size > 1:
            values = values.clone()
            self.waits.wait_for([self.reducer.to_all(values)])
        return values
