"""Brings each unit's weights to the device, and sends its gradient back from the same slot."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn

from megatrain_cli.engine.gradients import GradientSum
from megatrain_cli.engine.slots import Slot
from megatrain_cli.models.skeleton import Skeleton
from megatrain_cli.optim.host_adamw import HostAdamW
from megatrain_cli.plan.layout import Unit
from megatrain_cli.plan.planner import LAYER_SLOTS
from megatrain_cli.store.state import Store, weights_in


class StreamedWeights:
    """Layers take turns in three slots. The embedding and the head, which are larger, share a fourth."""

    def __init__(self, skeleton: Skeleton, store: Store, optimizer: HostAdamW, new_slot: Callable[[int], Slot]) -> None:
        self._skeleton = skeleton
        self._store = store
        self._optimizer = optimizer
        layout = skeleton.layout

        def slot_for(*units: Unit) -> Slot:
            return new_slot(max(len(store[unit].uploaded) for unit in units))

        ring = [slot_for(*layout.layers) for _ in layout.layers[:LAYER_SLOTS]]
        self._slots = {unit: ring[index % LAYER_SLOTS] for index, unit in enumerate(layout.layers)}
        self._slots |= dict.fromkeys((layout.embedding, layout.head), slot_for(layout.embedding, layout.head))

    def prefetch(self, unit: Unit) -> None:
        update = self._optimizer.latest_update(unit)
        wait_for_update = update.wait if update is not None and not update.complete else None
        self._slots[unit].prefetch(self._tag(unit), self._store[unit].uploaded, wait_for_update)

    @contextmanager
    def bound(self, unit: Unit) -> Iterator[list[nn.Parameter]]:
        """The unit must have been prefetched."""
        slot = self._slots[unit]
        with self._skeleton.bound(unit, weights_in(unit, slot.acquire(self._tag(unit)))) as parameters:
            yield parameters
        slot.release(keep=True)

    def send_gradient(self, gradient: GradientSum) -> torch.Tensor:
        """Returns the squared norm. The weights are about to be out of date, so the gradient takes their place."""
        unit = gradient.unit
        slot = self._slots[unit]
        slot.claim(f"the gradient of {unit.name}", unit.size).copy_(gradient.flat)
        slot.send(partial(self._optimizer.take_gradient, unit))
        slot.release(keep=False)
        return gradient.squared_norm()

    def _tag(self, unit: Unit) -> str:
        update = self._optimizer.latest_update(unit)
        return f"{unit.name} after step {update.step if update else 0}"
