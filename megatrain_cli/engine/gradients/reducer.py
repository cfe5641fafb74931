"""Takes a unit's gradient from the pass: over the ranks, then to the step's next pass or to the optimizer."""

from concurrent.futures import Future
from typing import NamedTuple

import torch
from torch import Tensor

from megatrain_cli.core.layout import Unit
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.distributed.reducer import Reducer
from megatrain_cli.engine.gradients.gradient_sum import GradientSum, squared_norm
from megatrain_cli.engine.gradients.partial_sums import PartialSums
from megatrain_cli.engine.slots import WaitMeter
from megatrain_cli.engine.weights import Weights
from megatrain_cli.hardware.copy_engine import Transfer
from megatrain_cli.state.unit_state import ModelState, as_it_travels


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
