"""Carries each unit's fp32 gradient from one pass of a step to the next, and a tied table's from the head on."""

from collections.abc import Sequence
from functools import partial
from typing import cast

from torch import Tensor

from megatrain_cli.core.layout import Unit
from megatrain_cli.engine.slots import SlotMaker
from megatrain_cli.hardware.memory.disk import HostTensor
from megatrain_cli.optim.optimizer import Optimizer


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
