"""Takes a unit's gradient from the pass: over the ranks, then to the step's next pass or to the optimizer."""

from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

from megatrain_cli.core.layout import Unit
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.distributed.reducer import Reducer
from megatrain_cli.engine.gradients.gradient_sum import GradientSum, squared_norm
from megatrain_cli.engine.slots import SlotMaker, WaitMeter
from megatrain_cli.engine.weights import Weights
from megatrain_cli.hardware.copy_engine import Transfer
from megatrain_cli.hardware.memory.disk import HostTensor
from megatrain_cli.optim.optimizer import Optimizer
from megatrain_cli.state.unit_state import ModelState, as_it_travels


class PartialSums:
    """The sums so far. Those on the host go through one slot of a layer's size, a larger unit's in several turns."""

    def __init__(
        self,
        sums: dict[Unit, HostTensor],
        resident: set[Unit],
        buffers: Sequence[Tensor],
        optimizer: Optimizer,
        slot_maker: SlotMaker,
    ) -> None:
        self._sums = sums
        self._resident = resident
        self._size = sum(map(len, buffers))
        self._optimizer = optimizer
        self._slot = slot_maker.around(*buffers) if buffers else None
        self._first_pass = True
        self._last_pass = True

    def begin_pass(self, *, first: bool, last: bool) -> None:
        self._first_pass = first
        self._last_pass = last

    def prefetch(self, unit: Unit) -> None:
        if not self._first_pass and unit in self._sums and unit not in self._resident:
            self._prefetch(unit, 0)

    def _prefetch(self, unit: Unit, start: int) -> None:
        assert self._slot is not None
        self._slot.prefetch(self._tag(unit, start), self._sums[unit][start : start + self._size])

    def merge(self, unit: Unit, total: Tensor, *, first: bool, last: bool) -> bool:
        """Adds the earlier shares to this one. Returns whether that is all, and otherwise keeps the result.

        The flags are of the shares that one pass gives this unit.
        """
        first = first and self._first_pass
        last = last and self._last_pass
        if (first and last) or not len(total):
            return last
        if unit in self._resident:
            _add(total, cast(Tensor, self._sums[unit]), first, last)
            return last
        assert self._slot is not None
        for start in range(0, len(total), self._size):
            share = total[start : start + self._size]
            tag = self._tag(unit, start)
            if not first:
                self._prefetch(unit, start)
            _add(share, self._slot.claim(tag, len(share)) if first else self._slot.acquire(tag), first, last)
            if not last:
                self._slot.send(
                    partial(self._optimizer.download_to_host, unit, self._sums[unit][start : start + self._size])
                )
            self._slot.release(keep=False)
        return last

    def _tag(self, unit: Unit, start: int) -> str:
        return f"part {start // self._size + 1} of the sum of {unit.name}"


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


class GradientReducer:
    """Sums gradients over the ranks. Each goes on with its slice alone, but updates a unit on the device whole."""

    def __init__(
        self,
        model_state: ModelState,
        weights: Weights,
        sums: PartialSums,
        waits: WaitMeter,
        ranks: Ranks,
        reducer: Reducer,
    ) -> None:
        self._states = as_it_travels(model_state)
        self._weights = weights
        self._sums = sums
        self._waits = waits
        self._ranks = ranks
        self._reducer = reducer
        self._in_flight: _InFlight | None = None
        self._squared_norms: list[Tensor] = []

    def expect(self, layer: Unit) -> None:
        """Call before a layer's backward, to fetch the earlier passes' sum that will be needed after it."""
        if self._ranks.topology.size == 1:
            self._sums.prefetch(layer)
        elif self._in_flight is not None:
            self._sums.prefetch(self._in_flight.total.unit)

    def begin(self, total: GradientSum, *, first: bool = True, last: bool = True) -> None:
        """Starts a sum, which runs until the next call. The flags are of the shares that a pass gives the unit."""
        earlier = self._in_flight
        summed = None
        if total.unit.trained_size and self._ranks.topology.size > 1:
            state = self._states[total.unit]
            on_device = state.uploaded is None
            summed = self._reducer.to_all(total.flat) if on_device else self._reducer.to_owner(total.flat, state.owner)
        self._land(earlier)
        self._in_flight = _InFlight(total, summed, first, last)
        if summed is None:
            self.finish()

    def finish(self) -> None:
        landing = self._in_flight
        self._in_flight = None
        self._land(landing)

    def __call__(self, total: GradientSum, *, first: bool = True, last: bool = True) -> None:
        """Reduces an end's gradient at once. It is too large to hold beside a layer's work, and its slot is needed."""
        self.begin(total, first=first, last=last)
        self.finish()

    def _land(self, landing: _InFlight | None) -> None:
        if landing is None or not (unit := landing.total.unit).trained_size:
            return
        if landing.summed is not None:
            self._waits.wait_for([landing.summed])
        state = self._states[unit]
        gradient = landing.total.flat
        if state.uploaded is not None:
            gradient = gradient[self._ranks.slice_of(len(gradient), state.owner)]
        if self._sums.merge(unit, gradient, first=landing.first, last=landing.last):
            self._weights.send_gradient(unit, gradient)
            counts = state.uploaded is not None or self._ranks.is_rank_zero
            self._squared_norms.append(squared_norm(gradient if counts else gradient[:0]))

    def take_squared_norm(self) -> Tensor:
        """This rank's share of the squared norm of the step's gradient."""
        norms = self._squared_norms
        self._squared_norms = []
        return torch.stack(norms).sum()

    def sum_over_ranks(self, values: Tensor) -> Tensor:
        if self._ranks.topology.size > 1:
            values = values.clone()
            self._waits.wait_for([self._reducer.to_all(values)])
        return values
