"""The state of a unit that travels in vocabulary shards. Each shard is a unit of its own, and files see them as one."""

from collections.abc import Mapping
from functools import cached_property

from megatrain_cli.core.layout import Unit
from megatrain_cli.core.state_format import Plane, span_in_groups
from megatrain_cli.core.vocabulary_shards import VocabularyShards
from megatrain_cli.state.unit_state import ModelState, UnitState
from megatrain_cli.state.values import Segment, SplicedValues, Values


class ShardedState(UnitState):
    """The shards' planes, spliced into those of the whole unit."""

    def __init__(self, unit: Unit, shards: VocabularyShards, states: Mapping[Unit, UnitState]) -> None:
        rest = states[shards.rest]
        super().__init__(unit, rest.dtype, rest.state_format)
        self.shards = shards
        self.states = states
        self.owner = rest.owner
        self.working = self._spliced({shard: state.working for shard, state in states.items()})
        if remainders := {shard: state.remainder for shard, state in states.items() if state.remainder is not None}:
            self.remainder = self._spliced(remainders)

    @cached_property  # the self-check never asks, and its tiny shards may begin within a group
    def moments(self) -> Mapping[Plane, Values]:  # type: ignore[override]
        return {
            plane: self._spliced({shard: state.moments[plane] for shard, state in self.states.items()}, plane.group)
            for plane in self.states[self.shards.rest].moments
        }

    def _spliced(self, planes: Mapping[Unit, Values], group: int = 1) -> Values:
        segments = []
        for place in self.shards.places:
            span = span_in_groups(slice(place.start, place.start + place.size), group)
            segments.append(Segment(span, planes[place.unit], place.offset // group))
        return SplicedValues(segments, planes[self.shards.rest].dtype)


def parts_of(state: UnitState) -> ModelState:
    """The unit's shards, or else itself."""
    return dict(state.states) if isinstance(state, ShardedState) else {state.unit: state}


def on_the_device(model_state: ModelState) -> ModelState:
    whole = {unit: state for unit, state in model_state.items() if not isinstance(state, ShardedState)}
    return {unit: state for unit, state in whole.items() if state.uploaded is None}


def as_it_travels(model_state: ModelState) -> ModelState:
    """The same state, with each sharded unit replaced by its shards."""
    return {unit: shard for state in model_state.values() for unit, shard in parts_of(state).items()}
