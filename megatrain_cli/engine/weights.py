"""Brings each unit's weights to the device, and sends its gradient back from the same slot."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from megatrain_cli.engine.gradients import GradientSum
from megatrain_cli.engine.slots import Slot
from megatrain_cli.hardware.timeline import Timeline
from megatrain_cli.models.skeleton import Skeleton
from megatrain_cli.optim.adamw import AdamW
from megatrain_cli.plan.buffers import LAYER_SLOTS, PART_SLOTS
from megatrain_cli.plan.layout import Unit
from megatrain_cli.store.divided import DividedState, as_it_travels
from megatrain_cli.store.state import DeviceState, HostState, Store


class Weights:
    """Layers take turns in three slots. The embedding and the head, which are larger, share a fourth.

    The parts of their tables, if they travel so, take turns in two more. A unit whose state lives on the device
    needs no slot.
    """

    def __init__(
        self, skeleton: Skeleton, store: Store, optimizer: AdamW, new_slot: Callable[[int], Slot], timeline: Timeline
    ) -> None:
        self._skeleton = skeleton
        self._optimizer = optimizer
        self._timeline = timeline
        self._streamed = {unit: state for unit, state in as_it_travels(store).items() if isinstance(state, HostState)}
        self._resident = {unit: state for unit, state in store.items() if isinstance(state, DeviceState)}
        self._slots: dict[Unit, Slot] = {}
        divisions = [state.division for state in store.values() if isinstance(state, DividedState)]
        ends = [division.rest for division in divisions] or skeleton.layout.ends
        parts = [unit for division in divisions for unit in division.units[1:]]
        for group, count in ((skeleton.layout.layers, LAYER_SLOTS), (ends, 1), (parts, PART_SLOTS)):
            units = [unit for unit in group if unit in self._streamed]
            ring = [new_slot(max(len(self._streamed[unit].uploaded) for unit in units)) for _ in units[:count]]
            self._slots |= {unit: ring[index % count] for index, unit in enumerate(units)}

    def prefetch(self, unit: Unit) -> None:
        if unit in self._streamed:
            update = self._optimizer.latest_update(unit)
            wait_for_update = update.wait_for_weights if update is not None and not update.has_weights else None
            self._slots[unit].prefetch(self._tag(unit), self._streamed[unit].uploaded, wait_for_update)

    @contextmanager
    def acquired(self, unit: Unit, purpose: str) -> Iterator[list[torch.Tensor]]:
        """The unit must have been prefetched. Yields its weights, in the order of `unit.tensors`."""
        slot = self._slots.get(unit)
        weights = (
            self._streamed[unit].weights(slot.acquire(self._tag(unit))) if slot else self._resident[unit].weights()
        )
        with self._timeline.computing(f"{purpose} of {unit.name}"):
            yield weights
        if slot:
            slot.release(keep=True)

    @contextmanager
    def bound(self, unit: Unit, purpose: str, total: GradientSum | None = None) -> Iterator[list[torch.Tensor]]:
        """Lends them to the model, and yields those that are trained. Projections add their gradients to `total`."""
        sums = total.tensors if total else []
        with self.acquired(unit, purpose) as weights, self._skeleton.bound(unit, weights, sums) as trained:
            yield trained

    def send_gradient(self, gradient: GradientSum) -> torch.Tensor:
        """Returns the squared norm. The weights are about to be out of date, so the gradient takes their place."""
        unit = gradient.unit
        if slot := self._slots.get(unit):
            slot.claim(f"the gradient of {unit.name}", unit.trained_size).copy_(gradient.flat)
            slot.send(partial(self._optimizer.download_gradient, unit))
            slot.release(keep=False)
        else:
            self._optimizer.keep_gradient(unit, gradient.flat)
        return gradient.squared_norm()

    def _tag(self, unit: Unit) -> str:
        update = self._optimizer.latest_update(unit)
        return f"{unit.name} after step {update.step if update else 0}"
