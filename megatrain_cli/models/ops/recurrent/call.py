"""What the convolutions and recurrences of a layer are told of the call that they are in.

Many models hand no keyword down to them, so it is announced here, for as long as the call lasts.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import Tensor

from megatrain_cli.models.ops.documents import Documents


class StatesLeft(Exception):
    """Ends a layer's call at its last recurrence, where only its states are wanted."""


@dataclass
class RecurrentCall:
    """One call of a layer. In a chunk of a long row, its operations take their states in turn, and leave new ones."""

    documents: Documents
    first_states: Tensor | None = None  # fp32, end to end
    last_states: list[Tensor] = field(default_factory=list)
    # Where only the states are wanted, how many values they have. The call ends once it has left them all.
    wanted_size: int | None = None

    def take_state(self, *shape: int) -> Tensor | None:
        if self.first_states is None:
            return None
        start = self._size_left()
        return self.first_states[start : start + math.prod(shape)].view(shape)

    def leave_state(self, state: Tensor | None) -> None:
        if state is None:
            return
        self.last_states.append(state.flatten())
        if self._size_left() == self.wanted_size:
            raise StatesLeft

    def _size_left(self) -> int:
        return sum(state.numel() for state in self.last_states)


class _Announcement:
    """Holds the call that is under way. The compiler follows attributes, but not context variables."""

    call: RecurrentCall | None = None


_ANNOUNCEMENT = _Announcement()


@contextmanager
def announcing(call: RecurrentCall | None) -> Iterator[None]:
    """Has our operations run in place of transformers', for one call of a layer. With None, nothing changes."""
    if call is not None:
        call.last_states.clear()  # those of an attempt that the compiler gave up on
    _ANNOUNCEMENT.call = call
    try:
        yield
    finally:
        _ANNOUNCEMENT.call = None


def announced_call() -> RecurrentCall | None:
    return _ANNOUNCEMENT.call
