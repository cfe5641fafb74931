"""What the convolutions and recurrences of a layer are told of the call that they are in.

Many models hand no keyword down to them, so it is announced here, for as long as the call lasts.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from torch import Tensor

from megatrain_cli.models.ops.documents import Documents
from megatrain_cli.models.ops.recurrent.convolution import convolve
from megatrain_cli.models.ops.recurrent.rules import RULES, state_shape
from megatrain_cli.models.ops.recurrent.twins import Rule


class MixerCall(Protocol):
    """One call of a layer. It runs the layer's operations, since it knows where their states come from and go to."""

    def restart(self) -> None:
        """Goes back to the layer's first operation."""

    def convolve(
        self, inputs: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, dilation: int
    ) -> Tensor:
        """The output of the function of this name in convolution.py."""

    def recur(self, rule: Rule, operands: list[Tensor]) -> Tensor:
        """The output of a function in rules.py, given its arguments that come before the documents."""


class StatesLeft(Exception):
    """Ends a layer's call at its last recurrence, where only its states are wanted."""


@dataclass
class RecurrentCall:
    """A call in training. In a chunk of a long row, its operations take their states in turn, and leave new ones."""

    documents: Documents
    first_states: Tensor | None = None  # fp32, end to end
    last_states: list[Tensor] = field(default_factory=list)
    # Where only the states are wanted, how many values they have. The call ends once it has left them all.
    wanted_size: int | None = None

    def restart(self) -> None:
        self.last_states.clear()

    def convolve(
        self, inputs: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, dilation: int
    ) -> Tensor:
        earlier = self._take_state((weight.shape[-1] - 1) * dilation, inputs.shape[1])
        output, latest = convolve(inputs, weight, bias, activation, dilation, self.documents, earlier)
        self._leave_state(latest)
        return output

    def recur(self, rule: Rule, operands: list[Tensor]) -> Tensor:
        output, state = RULES[rule](*operands, self.documents, self._take_state(*state_shape(rule, operands)))
        self._leave_state(state)
        return output

    def _take_state(self, *shape: int) -> Tensor | None:
        if self.first_states is None:
            return None
        start = self._size_left()
        return self.first_states[start : start + math.prod(shape)].view(shape)

    def _leave_state(self, state: Tensor | None) -> None:
        if state is None:
            return
        self.last_states.append(state.flatten())
        if self._size_left() == self.wanted_size:
            raise StatesLeft

    def _size_left(self) -> int:
        return sum(state.numel() for state in self.last_states)


class _Announcement:
    """Holds the call that is under way. The compiler follows attributes, but not context variables."""

    call: MixerCall | None = None


_ANNOUNCEMENT = _Announcement()


@contextmanager
def announcing(call: MixerCall | None) -> Iterator[None]:
    """Has our operations run in place of transformers', for one call of a layer. With None, nothing changes."""
    if call is not None:
        call.restart()  # the compiler may have given up on an attempt
    _ANNOUNCEMENT.call = call
    try:
        yield
    finally:
        _ANNOUNCEMENT.call = None


def announced_call() -> MixerCall | None:
    return _ANNOUNCEMENT.call
