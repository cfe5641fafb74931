"""Runs a function of blockwise.py over packed documents, as one operation that the compiler does not look into.

The blocks go a segment at a time, and backward computes each segment again, so the memory stays bounded.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from megatrain_cli.models.ops.documents import Documents
from megatrain_cli.models.ops.recurrent import blockwise

Rule = Literal["delta rule", "decayed attention", "selective scan"]

_FUNCTIONS: dict[str, Callable[..., tuple[Tensor, Tensor]]] = {
    "delta rule": blockwise.delta_rule,
    "decayed attention": blockwise.decayed_attention,
    "selective scan": blockwise.selective_scan,
}
_BLOCK = 64
_SHORT_BLOCK = 16  # where the channels of a key decay apart, and a block's work grows with them
_SEGMENT_SIZE = 2**23  # the values in a segment's largest tensor. Backward holds about twenty of that size


def run_twin(
    rule: Rule,
    inputs: list[Tensor],
    weights: list[Tensor],
    documents: Documents,
    state: Tensor | None,
    state_shape: tuple[int, ...],
) -> tuple[Tensor, Tensor | None]:
    """Runs a recurrence. `inputs` have an axis of tokens, and the output is like the first of them."""
    first_state = inputs[0].new_zeros(state_shape, dtype=torch.float32) if state is None else state
    output, last_state = _recurrence(inputs, weights, first_state, documents.boundaries_on_host, rule)
    return output, None if state is None else last_state


@dataclass(frozen=True)
class _Segment:
    """Consecutive blocks, each of which holds tokens of one document and then padding."""

    tokens: slice
    places: Tensor  # of each token, in the blocks laid end to end
    fresh: list[bool]  # for each block, whether it begins a document other than the first
    block: int

    def in_blocks(self, by_token: Tensor) -> Tensor:
        blocks = by_token.new_zeros(len(self.fresh) * self.block, *by_token.shape[1:], dtype=torch.float32)
        blocks[self.places] = by_token[self.tokens].float()
        return blocks.view(len(self.fresh), self.block, *by_token.shape[1:])

    def write(self, by_token: Tensor, blocks: Tensor) -> None:
        by_token[self.tokens] = blocks.flatten(0, 1)[self.places]

    def function(self, rule: str) -> Callable[..., tuple[Tensor, Tensor]]:
        return partial(_FUNCTIONS[rule], fresh=self.fresh)


def _block_and_size(rule: str, inputs: Sequence[Tensor], state: Tensor) -> tuple[int, int]:
    """The tokens of a block, and the values of its largest tensor."""
    if rule == "selective scan":
        return _SHORT_BLOCK, _SHORT_BLOCK * state.numel()
    _, heads, key_size, value_size = state.shape
    log_decay = inputs[3]
    if log_decay.ndim == 3:
        return _SHORT_BLOCK, heads * key_size * max(_SHORT_BLOCK**2, value_size)
    return _BLOCK, heads * max(_BLOCK, key_size) * max(_BLOCK, value_size)


def _segments(rule: str, inputs: Sequence[Tensor], state: Tensor, boundaries: Tensor) -> list[_Segment]:
    block, size = _block_and_size(rule, inputs, state)
    offsets = boundaries.tolist()
    starts = [start for first, stop in pairwise(offsets) for start in range(first, stop, block)]
    resets = set(offsets[1:])
    fresh = [start in resets for start in starts]
    edges = [*starts, offsets[-1]]
    count = max(1, _SEGMENT_SIZE // size)
    shifts = np.arange(len(starts)) % count * block - starts
    on_host = torch.from_numpy(np.arange(offsets[-1]) + shifts.repeat(np.diff(edges)))
    places = on_host.to(state.device, non_blocking=True)
    segments = []
    for first in range(0, len(starts), count):
        stop = min(first + count, len(starts))
        tokens = slice(edges[first], edges[stop])
        segments.append(_Segment(tokens, places[tokens], fresh[first:stop], block))
    return segments


@torch.library.custom_op("megatrain::recurrence", mutates_args=())
def _recurrence(
    inputs: list[Tensor], weights: list[Tensor], state: Tensor, boundaries: Tensor, rule: str
) -> tuple[Tensor, Tensor]:
    output = inputs[0].new_empty(inputs[0].shape)
    with torch.autocast(state.device.type, enabled=False):
        for segment in _segments(rule, inputs, state, boundaries):
            blocks, state = segment.function(rule)(*map(segment.in_blocks, inputs), *weights, state)
            segment.write(output, blocks)
    return output, state.contiguous()


@_recurrence.register_fake
def _shapes_of_results(inputs: list[Tensor], weights: list[Tensor], state: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return inputs[0].new_empty(inputs[0].shape), state.new_empty(state.shape)


@torch.library.custom_op("megatrain::recurrence_gradients", mutates_args=())
def _recurrence_gradients(
    inputs: list[Tensor],
    weights: list[Tensor],
    state: Tensor,
    boundaries: Tensor,
    rule: str,
    grad_output: Tensor,
    grad_state: Tensor,
) -> list[Tensor]:
    """The gradients of the inputs, the weights and the first state."""
    segments = _segments(rule, inputs, state, boundaries)
    grad_inputs = [part.new_empty(part.shape) for part in inputs]
    grad_weights = [weight.new_zeros(weight.shape) for weight in weights]
    states = [state]
    with torch.autocast(state.device.type, enabled=False):
        for segment in segments[:-1]:
            states.append(segment.function(rule)(*map(segment.in_blocks, inputs), *weights, states[-1])[1])
        for segment in reversed(segments):
            # Autograd itself is off within an operation.
            backward = torch.func.vjp(segment.function(rule), *map(segment.in_blocks, inputs), *weights, states.pop())[
                1
            ]
            *gradients, grad_state = backward((segment.in_blocks(grad_output), grad_state), retain_graph=False)
            for whole, blocks in zip(grad_inputs, gradients[: len(inputs)], strict=True):
                segment.write(whole, blocks)
            for total, part in zip(grad_weights, gradients[len(inputs) :], strict=True):
                total += part
    return [*grad_inputs, *grad_weights, grad_state.contiguous()]


@_recurrence_gradients.register_fake
def _shapes_of_gradients(inputs: list[Tensor], weights: list[Tensor], state: Tensor, *_: Any) -> list[Tensor]:
    return [part.new_empty(part.shape) for part in (*inputs, *weights, state)]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    by_token, weights, state, boundaries, ctx.rule = inputs
    ctx.input_count = len(by_token)
    ctx.save_for_backward(*by_token, *weights, state, boundaries)


def _backward(context: Any, grad_output: Tensor, grad_state: Tensor) -> tuple[Any, ...]:
    *tensors, state, boundaries = context.saved_tensors
    count = context.input_count
    *gradients, grad_state = _recurrence_gradients(
        tensors[:count], tensors[count:], state, boundaries, context.rule, grad_output, grad_state
    )
    return gradients[:count], gradients[count:], grad_state, None, None


_recurrence.register_autograd(_backward, setup_context=_save_inputs)
