"""Brings each unit's weights to the device, and sends its gradient back from the same slot."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch

from megatrain_cli.core.layout import ModelLayout, Unit
from megatrain_cli.distributed import heartbeat
from megatrain_cli.engine.gradients.gradient_sum import GradientSum
from megatrain_cli.engine.slots import Slot, SlotMaker
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.optim.optimizer import Optimizer
from megatrain_cli.state.allocate import Tensors
from megatrain_cli.state.unit_state import ModelState, ShardedState, as_it_travels, parts_of


class _Tag(NamedTuple):
    name: str
    edition: int

    def __str__(self) -> str:
        return self.name


class Weights:
    """The units' weights on the device. Those that are streamed take turns in the slots of `weight_slots`."""

    def __init__(
        self,
        layout: ModelLayout,
        model_state: ModelState,
        optimizer: Optimizer | None,
        slot_maker: SlotMaker,
        tensors: Tensors,
    ) -> None:
        self.layout = layout
        self.model_state = model_state
        self.states = as_it_travels(model_state)
        self._optimizer = optimizer
        self.slot_maker = slot_maker
        self._edition = 0  # of the weights that are being read
        # The units that cross the link, with what is uploaded of each.
        self.streamed = {
            unit: state.uploaded
            for unit, state in self.states.items()
            if state.uploaded is not None and not unit.stays_on_host
        }
        ends = [list(parts_of(model_state[end])) for end in layout.ends]  # of each, all but its tables comes first
        self.layers = tuple(next(iter(parts_of(model_state[layer]))) for layer in layout.layers)  # less any groups
        self.expert_groups = {
            index: state.shards.shards
            for index, layer in enumerate(layout.layers)
            if isinstance(state := model_state[layer], ShardedState)
        }
        groups = {
            "layer slots": tuple(dict.fromkeys(self.layers)),
            "group slots": tuple(group.unit for groups in self.expert_groups.values() for group in groups),
            "end slots": tuple(units[0] for units in ends),
            "shard slots": tuple(shard for units in ends for shard in units[1:]),
        }
        self._rings = [
            ([unit for unit in group if unit in self.streamed], [Slot(buffer, slot_maker) for buffer in tensors[name]])
            for name, group in groups.items()
        ]
        self._share_out({})

    def _share_out(self, dedicated: dict[Unit, Slot]) -> None:
        self._slots = dict(dedicated)
        for units, ring in self._rings:
            sharing = (unit for unit in units if unit not in dedicated)
            self._slots |= {unit: ring[index % len(ring)] for index, unit in enumerate(sharing)}

    @contextmanager
    def holding(self, units: Iterable[Unit]) -> Iterator[None]:
        """Gives each of these a slot of its own for a while, so that it crosses the link once."""
        dedicated = {unit: self.slot_maker(len(self.streamed[unit])) for unit in units}
        self._share_out(dedicated)
        yield
        for slot in dedicated.values():
            slot.drain()
        self._share_out({})

    @contextmanager
    def reading(self, others: ModelState) -> Iterator[None]:
        """Has the passes use weights that never change, and that lie where the trained ones do."""
        trained = self.states
        optimizer = self._optimizer
        self.states = as_it_travels(others)
        self._optimizer = None
        self.forget()
        yield
        self.states = trained
        self._optimizer = optimizer
        self.forget()

    def forget(self) -> None:
        """Call when the weights have changed other than by a step."""
        self._edition += 1

    def prefetch(self, unit: Unit) -> None:
        if (source := self.states[unit].uploaded) is not None:
            update = self._optimizer and self._optimizer.latest_update(unit)
            wait_for_update = update.wait_for_weights if update and not update.has_weights else None
            self._slots[unit].prefetch(self._tag(unit), source, wait_for_update)

    def wait_for_update(self, unit: Unit) -> None:
        """Blocks until the host has the unit's latest weights."""
        if update := self._optimizer and self._optimizer.latest_update(unit):
            update.wait_for_weights()

    def prefetch_ahead(self, units: Iterable[Unit]) -> None:
        """Prefetches units in the order of their use, as far as they have slots."""
        taken = set()
        for unit in filter(self._slots.__contains__, units):
            if self._slots[unit] in taken:
                return
            taken.add(self._slots[unit])
            self.prefetch(unit)

    @contextmanager
    def acquired(self, unit: Unit, purpose: str) -> Iterator[list[torch.Tensor]]:
        """Yields the weights of a unit that has been prefetched, in the order of `unit.tensors`."""
        slot = self._slots.get(unit)
        if slot and self.layout.repeated:  # two units in a row may then have one slot, which the later has taken by now
            self.prefetch(unit)
        weights = self.states[unit].weights(slot.acquire(self._tag(unit)) if slot else None)
        with self.slot_maker.device.timeline.computing(f"{purpose} of {unit.name}"):
            yield weights
        heartbeat.beat()
        if slot:
            slot.release(keep=True)

    @contextmanager
    def bound(
        self, streamed_model: StreamedModel, unit: Unit, purpose: str, total: GradientSum | None = None
    ) -> Iterator[list[torch.Tensor]]:
        """Lends a unit's weights to the model, and yields the trained. Projections add their gradients to `total`."""
        sums = total.tensors if total else []
        with self.acquired(unit, purpose) as weights, streamed_model.bound(unit, weights, sums) as trained:
            yield trained

    def send_gradient(self, unit: Unit, gradient: torch.Tensor) -> None:
        """Sends the gradient of this rank's slice, through the slot of the weights that it is about to outdate."""
        assert self._optimizer is not None
        if not len(gradient):
            self._optimizer.leave_to_others(unit)
        elif slot := self._slots.get(unit):
            slot.claim(f"the gradient of {unit.name}", len(gradient)).copy_(gradient)
            slot.send(partial(self._optimizer.download_gradient, unit))
            slot.release(keep=False)
        else:
            self._optimizer.keep_gradient(unit, gradient)

    def _tag(self, unit: Unit) -> _Tag:
        update = self._optimizer and self._optimizer.latest_update(unit)
        return _Tag(f"{unit.name} after step {update.step if update else 0}", self._edition)
