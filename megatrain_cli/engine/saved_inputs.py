"""Each layer's input for a whole walk, kept from its forward half for the recompute in its backward half."""

from collections.abc import Callable
from functools import partial

import torch

from megatrain_cli.engine.slots import Slot
from megatrain_cli.hardware.link import Link
from megatrain_cli.plan.buffers import INPUT_SLOTS


class SavedInputs:
    """Input i feeds layer i; the one after the last layer feeds the head. All are [tokens, hidden size].

    The first `passing` go through two slots, to the host or nowhere. Each of the others has a slot to itself.
    """

    def __init__(
        self,
        on_host: dict[int, torch.Tensor],
        passing: int,
        count: int,
        most_tokens: int,
        hidden_size: int,
        link: Link,
        new_slot: Callable[[int], Slot],
    ) -> None:
        self._on_host = on_host
        self._hidden_size = hidden_size
        self._link = link
        ring = [new_slot(most_tokens * hidden_size) for _ in range(min(passing, INPUT_SLOTS))]
        self._slots = [ring[index % INPUT_SLOTS] for index in range(passing)]
        self._slots += [new_slot(most_tokens * hidden_size) for _ in range(count - passing)]
        self._walk = 0
        self._size = 0

    def begin_walk(self, tokens: int) -> None:
        self._walk += 1
        self._size = tokens * self._hidden_size

    def create(self, index: int) -> torch.Tensor:
        return self._slots[index].claim(self._tag(index), self._size).view(-1, self._hidden_size)

    def save(self, index: int) -> None:
        """Call once the input is written. It can still be read until it is released."""
        if index in self._on_host:
            self._slots[index].send(partial(self._link.download, self._on_host[index][: self._size]))

    def prefetch(self, index: int) -> None:
        if index in self._on_host:
            self._slots[index].prefetch(self._tag(index), self._on_host[index][: self._size])

    def acquire(self, index: int) -> torch.Tensor:
        return self._slots[index].acquire(self._tag(index)).view(-1, self._hidden_size)

    def release(self, index: int) -> None:
        self._slots[index].release(keep=True)

    def _tag(self, index: int) -> str:
        return f"input {index} of walk {self._walk}"
