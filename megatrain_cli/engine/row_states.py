"""The recurrent states between the chunks of a long row.

Forward, each chunk leaves the states that the next starts from. Only one layer's are held, so backward first makes them
again. It then takes the chunks in reverse, and each leaves the gradient of its first states to the chunk before.
"""

import torch
from torch import Tensor

from megatrain_cli.core.layout import ModelLayout
from megatrain_cli.models.ops.attention.chunked import RowChunk
from megatrain_cli.models.ops.documents import Documents
from megatrain_cli.models.ops.recurrent.call import RecurrentCall


class RowStates:
    """Gives each call of a recurrent layer its documents and first states, and takes what the call leaves.

    `buffer` has a place for the first states of each chunk. A row starts from zeros, so the first holds the gradient.
    """

    def __init__(self, layout: ModelLayout, buffer: Tensor) -> None:
        self._layout = layout
        self._width = max(layout.carried_sizes)
        self._buffer = buffer

    def call_of(self, index: int, documents: Documents, *, needs_gradient: bool = False) -> RecurrentCall | None:
        """A call of this layer, or None if it has nothing recurrent that we have taken over."""
        if not self._layout.carried_sizes[index]:
            return None
        chunk = documents.chunk
        if chunk is None:
            return RecurrentCall(documents)
        if chunk.start == 0:
            states = self._buffer.new_zeros(self._width)
        else:
            states = self._states_at(chunk.start, chunk).clone()
        return RecurrentCall(documents, states.requires_grad_(needs_gradient))

    def call_for_states(self, index: int, documents: Documents) -> RecurrentCall | None:
        """A call that ends once it has left its states, unless the layer also has keys to leave."""
        call = self.call_of(index, documents)
        if call is not None and self._layout.windows[index] == 0:
            call.wanted_size = self._layout.carried_sizes[index]
        return call

    def pass_on(self, call: RecurrentCall | None) -> None:
        """Keeps the states that a chunk has left, for the next."""
        chunk = None if call is None else call.documents.chunk
        if call is None or chunk is None or _is_last(chunk):
            return
        size = -(-chunk.row_length // chunk.size) * self._width
        if len(self._buffer) < size:  # in the self-check, which has no plan. This is the row's first chunk
            self._buffer = self._buffer.new_empty(size)
        states = torch.cat(call.last_states)
        self._states_at(chunk.start + chunk.size, chunk)[: len(states)] = states

    def grad_outputs(self, call: RecurrentCall | None) -> list[tuple[Tensor, Tensor]]:
        """Pairs the states that a chunk's recompute has left with their gradients."""
        chunk = None if call is None else call.documents.chunk
        if call is None or chunk is None or _is_last(chunk):
            return []
        sizes = [len(state) for state in call.last_states]
        return list(zip(call.last_states, self._buffer[: sum(sizes)].split(sizes), strict=True))

    def needing_gradients(self, call: RecurrentCall | None) -> list[Tensor]:
        return [] if call is None or call.first_states is None else [call.first_states]

    def pass_back(self, gradient: Tensor | None) -> None:
        """Keeps the gradient of a chunk's first states, for the chunk before."""
        assert gradient is not None
        self._buffer[: self._width] = gradient

    def _states_at(self, start: int, chunk: RowChunk) -> Tensor:
        offset = start // chunk.size * self._width
        return self._buffer[offset : offset + self._width]


def _is_last(chunk: RowChunk) -> bool:
    return chunk.start + chunk.size >= chunk.row_length
