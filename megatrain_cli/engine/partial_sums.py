"""Carries each unit's fp32 gradient from one walk of a step to the next."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from megatrain_cli.engine.gradients import GradientSum
from megatrain_cli.engine.slots import Slot
from megatrain_cli.optim.adamw import AdamW
from megatrain_cli.plan.layout import Unit


class PartialSums:
    """Sums that live on the host pass through one slot of a layer's size. A larger unit takes several turns."""

    def __init__(
        self,
        homes: dict[Unit, Tensor],
        resident: set[Unit],
        size: int,
        optimizer: AdamW,
        new_slot: Callable[[int], Slot],
    ) -> None:
        self._homes = homes
        self._resident = resident
        self._size = size
        self._optimizer = optimizer
        self._slot = new_slot(size) if homes.keys() - resident else None
        self._first = self.last = True

    def begin_walk(self, *, first: bool, last: bool) -> None:
        self._first, self.last = first, last

    def prefetch(self, unit: Unit, start: int = 0) -> None:
        if not self._first and unit in self._homes and unit not in self._resident:
            assert self._slot is not None
            self._slot.prefetch(self._tag(unit, start), self._homes[unit][start : start + self._size])

    def merge(self, total: GradientSum) -> None:
        """Adds the earlier walks' sum to this one's, and unless this is the last, keeps the result."""
        unit = total.unit
        if self._first and self.last:
            return
        if unit in self._resident:
            self._add(total.flat, self._homes[unit])
            return
        assert self._slot is not None
        for start in range(0, unit.trained_size, self._size):
            own, tag = total.flat[start : start + self._size], self._tag(unit, start)
            self.prefetch(unit, start)
            self._add(own, self._slot.claim(tag, len(own)) if self._first else self._slot.acquire(tag))
            if not self.last:
                self._slot.send(
                    partial(self._optimizer.download_to_home, unit, self._homes[unit][start : start + self._size])
                )
            self._slot.release(keep=False)

    def _add(self, own: Tensor, carried: Tensor) -> None:
        if self._first:
            carried.copy_(own)
        elif self.last:
            own += carried
        else:
            carried += own

    def _tag(self, unit: Unit, start: int) -> str:
        return f"part {start // self._size + 1} of the sum of {unit.name}"
