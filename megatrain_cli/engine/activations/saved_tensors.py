"""A [tokens, width] tensor for each of some layers, saved in a pass's forward half for its backward half."""

from collections.abc import Sequence
from functools import partial

import torch

from megatrain_cli.engine.slots import SlotMaker


class SavedTensors:
    """The layers' tensors, in slots.

    The `staying` layers have one of the last `buffers` each. The `passing` share the rest, on their way to the host.
    """

    def __init__(
        self,
        name: str,
        width: int,
        buffers: Sequence[torch.Tensor],
        slot_maker: SlotMaker,
        *,
        passing: Sequence[int],
        staying: Sequence[int],
        on_host: dict[int, torch.Tensor],
    ) -> None:
        self._name = name
        self._on_host = on_host
        self._width = width
        self._copy_engine = slot_maker.copy_engine
        slots = list(map(slot_maker.around, buffers))
        shared = len(slots) - len(staying)
        self._slots = {index: slots[turn % shared] for turn, index in enumerate(passing)}
        self._slots |= zip(staying, slots[shared:], strict=True)
        self._pass = 0
        self._size = 0

    def __contains__(self, index: int) -> bool:
        return index in self._slots

    def begin_pass(self, tokens: int) -> None:
        self._pass += 1
        self._size = tokens * self._width

    def create(self, index: int) -> torch.Tensor:
        return self._slots[index].claim(self._tag(index), self._size).view(-1, self._width)

    def save(self, index: int) -> None:
        """Call once the tensor is written. It can still be read until it is released."""
        if index in self._on_host:
            self._slots[index].send(partial(self._copy_engine.download, self._on_host[index][: self._size]))

    def prefetch(self, index: int) -> None:
        if index in self._on_host:
            self._slots[index].prefetch(self._tag(index), self._on_host[index][: self._size])

    def acquire(self, index: int) -> torch.Tensor:
        return self._slots[index].acquire(self._tag(index)).view(-1, self._width)

    def release(self, index: int) -> None:
        self._slots[index].release(keep=True)

    def _tag(self, index: int) -> str:
        return f"{self._name} {index} of pass {self._pass}"
