"""What a model does between its layers, as far as the engine must know: which earlier outputs each call needs.

The engine has one hidden state. Where a call needs more than the last output, the state is several values side by side.
A value is named by the index of the call that gave it, or by one of the two constants.
"""

import math
from dataclasses import dataclass

FIRST_INPUT = -1  # the hidden state that the first layer is given
EMBEDDED = -2  # the output of the model's input embedding

Place = int | str  # an argument's position or keyword. The hidden state is at 0


@dataclass(frozen=True)
class Junction:
    """Comes before a call that needs more than the last output, or that changes which values are carried."""

    index: int
    remade: tuple[Place, ...]  # the arguments that the model computes from earlier outputs


@dataclass(frozen=True)
class Wiring:
    """How the layers' outputs reach later layers and the head."""

    shapes: dict[int, tuple[int, ...]]  # of each value, for one token
    carried: tuple[tuple[int, ...], ...]  # the values in the state before each call, and last before the head
    junctions: dict[int, Junction]  # by the index of their call
    detached: frozenset[int]  # the calls that the model makes with autograd off

    def remade(self, index: int) -> tuple[Place, ...]:
        return self.junctions[index].remade if index in self.junctions else ()

    def width_of(self, value: int) -> int:
        return math.prod(self.shapes[value])

    @property
    def width(self) -> int:
        """The state's, which has room for the most that is ever carried."""
        return max(sum(map(self.width_of, values)) for values in self.carried)
