"""The state of a unit that travels in parts. Each part is a unit of its own, and files see them as one."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.core.layout import Unit
from megatrain_cli.core.vocabulary_shards import VocabularyShards
from megatrain_cli.state.unit_state import ModelState, UnitState, Values


class ShardedState(UnitState):
    def __init__(self, unit: Unit, division: VocabularyShards, states: Mapping[Unit, UnitState]) -> None:
        self.unit = unit
        self.dtype = states[division.rest].dtype
        self.division = division
        self.states = states
        self.owner = states[division.rest].owner
        self.has_moments = states[division.rest].has_moments
        self.first_moment = _Joined(self, lambda state: state.first_moment)
        self.second_moment = _Joined(self, lambda state: state.second_moment)

    def overlaps(self, start: int, stop: int) -> Iterator[tuple[UnitState, slice, slice]]:
        """Each part with its span, and the matching span of values that begin at `start`."""
        for place in self.division.places:
            first = max(start, place.start)
            last = min(stop, place.start + place.size)
            if first < last:
                shift = place.offset - place.start
                yield self.states[place.unit], slice(first + shift, last + shift), slice(first - start, last - start)

    def write(self, start: int, weights: NDArray[np.float32]) -> None:
        for state, own, given in self.overlaps(start, start + len(weights)):
            state.write(own.start, weights[given])

    def read(self, start: int, stop: int) -> NDArray[np.float32]:
        weights = np.zeros(stop - start, np.float32)
        for state, own, wanted in self.overlaps(start, stop):
            weights[wanted] = state.read(own.start, own.stop)
        return weights


class _Joined:
    def __init__(self, whole: ShardedState, of: Callable[[UnitState], Values]) -> None:
        self._whole = whole
        self._of = of

    def __getitem__(self, span: slice, /) -> NDArray[Any]:
        values = np.zeros(span.stop - span.start, np.float32)
        for state, own, wanted in self._whole.overlaps(span.start, span.stop):
            values[wanted] = self._of(state)[own]
        return values

    def __setitem__(self, span: slice, values: NDArray[Any], /) -> None:
        for state, own, given in self._whole.overlaps(span.start, span.stop):
            self._of(state)[own] = values[given]


def parts_of(state: UnitState) -> ModelState:
    return dict(state.states) if isinstance(state, ShardedState) else {state.unit: state}


def on_the_device(store: ModelState) -> ModelState:
    return {unit: own for unit, own in store.items() if own.uploaded is None and not isinstance(own, ShardedState)}


def as_it_travels(store: ModelState) -> ModelState:
    return {unit: part for state in store.values() for unit, part in parts_of(state).items()}
