"""Attention for a row that passes through each layer in chunks.

Only attention mixes tokens, and only with earlier ones, so all that a chunk needs of the others is their keys and
values. Forward, the chunks come in order, and each adds its own. Backward they come in reverse, so that when a chunk's
turn comes, the gradients of its keys and values are complete. Tensors are [tokens, heads, head size].
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatrain_cli.core.buffers import KEY_BLOCK
from megatrain_cli.models.ops.attention import kernels
from megatrain_cli.models.ops.attention.kernels import Tiled
from megatrain_cli.models.ops.attention.saved import contents_of


class KeysNoted(Exception):
    """Ends a layer's call at its attention, where only its keys and values are wanted."""


class RowKeys:
    """The keys and values of the row that is passing through a layer, and their gradients."""

    def __init__(self, values: Tensor, gradients: Tensor, key_width: int) -> None:
        self._tokens = len(values) // (2 * key_width)
        self.key_width = key_width
        self._values = values
        self._gradients = gradients

    def of(self, length: int, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        """Keys, values and the gradients of each, for a row of this length whose chunks give such keys and values."""
        sizes = [length * part[0].numel() for part in (key, value)]
        if sum(sizes) > len(self._values):  # the model's config did not tell. The self-check notes it for the plan
            self.key_width = max(self.key_width, -(-sum(sizes) // (2 * length)))
            size = 2 * max(self._tokens, length) * self.key_width
            self._values, self._gradients = (flat.new_empty(size) for flat in (self._values, self._gradients))
        return tuple(
            flat.view(length, *like.shape[1:])
            for whole in (self._values, self._gradients)
            for flat, like in zip(whole[: sum(sizes)].split(sizes), (key, value), strict=True)
        )


@dataclass(frozen=True)
class RowChunk:
    """Which part of a long row a micro-batch is."""

    start: int
    size: int  # of all the row's chunks but the last
    row_length: int
    row: RowKeys
    keys_only: bool = False  # the call is only to leave its keys and values in `row`


@dataclass(frozen=True)
class Scoring:
    """How a layer's attention scores a query against a key."""

    window: int | None
    scale: float
    softcap: float | None
    flash: bool  # the fused kernels take these heads
    cudnn: bool = True  # is among them


def attend_in_chunks(
    inputs: Sequence[Tensor],
    sinks: Tensor | None,
    chunk: RowChunk,
    scoring: Scoring,
    buffer: Tensor | None,
    filled: bool,
) -> Tensor:
    """Attends a chunk to itself and to those before it. `buffer` and `filled` are as in saved.py."""
    query, key, value = inputs
    kept = None if buffer is None else contents_of(buffer, query, key.shape[1])
    used = [kept.query, kept.key, kept.value] if kept is not None and filled else [part.detach() for part in inputs]
    row = chunk.row.of(chunk.row_length, key, value)
    for whole, part in zip(row[:2], used[1:], strict=True):
        whole[chunk.start : chunk.start + len(part)] = part
    if chunk.keys_only:
        raise KeysNoted
    if kept is not None and filled:
        output = kept.output
        lse = kept.lse
    else:
        with torch.no_grad(), torch.autocast(query.device.type, enabled=False):
            output, lse = _forward(used[0], row, sinks, chunk, scoring)
        for target, source in zip(kept or (), (output, *used, lse), strict=False):
            target.copy_(source)
    result: Tensor = _Attended.apply(query, key, value, sinks, (used[0], output, lse, row, chunk, scoring))
    return result


def _forward(
    query: Tensor, row: Sequence[Tensor], sinks: Tensor | None, chunk: RowChunk, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    output = query.new_zeros(*query.shape[:2], row[1].shape[2], dtype=torch.float32)
    lse = output.new_full((query.shape[1], len(query)), -torch.inf)
    if sinks is not None:  # a sink adds to the softmax's denominator alone
        lse.copy_(sinks[:, None])
    for block in _blocks(chunk, len(query), scoring):
        part, part_lse = block.forward([query, row[0][block.keys], row[1][block.keys]])
        total = torch.logaddexp(lse, part_lse)
        before, added = ((each - total).exp_().t()[..., None] for each in (lse, part_lse))
        output.mul_(before).addcmul_(part, added)
        lse = total
    return output.to(query.dtype), lse.contiguous()


class _Attended(torch.autograd.Function):
    """Ties an output that is known already to its inputs."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, known: Any) -> Tensor:
        context.known = known
        context.sinks = None if sinks is None else sinks.detach()
        output: Tensor = known[1].clone()  # the model may change it in place
        return output

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, output, lse, (keys, values, grad_keys, grad_values), chunk, scoring = context.known
        span = slice(chunk.start, chunk.start + len(query))
        grad_output = grad_output.contiguous()
        if span.stop == chunk.row_length:
            grad_keys.zero_()
            grad_values.zero_()
        grad_query = torch.zeros_like(query, dtype=torch.float32)
        grad_sinks = None
        for block in _blocks(chunk, len(query), scoring):
            parts = block.backward([grad_output, query, keys[block.keys], values[block.keys], output], lse)
            for total, part in zip((grad_query, grad_keys[block.keys], grad_values[block.keys]), parts, strict=True):
                total += part
            del parts, part
        if context.sinks is not None:
            grad_sinks = kernels.sink_gradient(context.sinks, lse, output, grad_output)
        return (
            *(part.to(query.dtype, copy=True) for part in (grad_query, grad_keys[span], grad_values[span])),
            grad_sinks,
            None,
        )


@dataclass(frozen=True)
class _KeyBlock:
    """A chunk's queries against some of the row's keys: all before them, or if `causal` ending with their own."""

    keys: slice
    causal: bool
    reach: int
    recurs: bool  # cuDNN is the fastest, but prepares anew for each shape
    scoring: Scoring

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        if not self._fused(inputs):
            return self._tiled().forward(inputs)
        if self.recurs and kernels.cudnn_takes(inputs, 1, self.causal):
            return kernels.cudnn_forward(inputs, 1, self.causal, self.scoring.scale)
        return kernels.flash_forward(inputs, _one_document(inputs), self.causal, self.reach, self.scoring.scale)

    def backward(self, tensors: Sequence[Tensor], lse: Tensor) -> list[Tensor]:
        inputs = tensors[1:4]
        if not self._fused(inputs):
            return self._tiled().backward(tensors, lse)
        if self.recurs and kernels.cudnn_takes(inputs, 1, self.causal):
            return kernels.cudnn_backward(tensors, lse, 1, self.causal, self.scoring.scale)
        return kernels.flash_backward(tensors, lse, _one_document(inputs), self.causal, self.reach, self.scoring.scale)

    def _fused(self, inputs: Sequence[Tensor]) -> bool:
        # With one query the kernels take a path for decoding.
        return self.scoring.flash and self.scoring.softcap is None and len(inputs[0]) > 1

    def _tiled(self) -> Tiled:
        return Tiled(self.causal, self.reach, self.scoring.scale, self.scoring.softcap)


def _blocks(chunk: RowChunk, queries: int, scoring: Scoring) -> Iterator[_KeyBlock]:
    """A kernel's workspace grows with its keys, so it never gets a whole row's."""
    start = chunk.start
    stop = chunk.start + queries
    window = scoring.window
    if window is not None and window < stop:
        yield _KeyBlock(slice(max(0, start - window + 1), stop), True, window - 1, False, scoring)
        return
    recurs = scoring.cudnn and queries == chunk.size
    size = chunk.size * max(1, KEY_BLOCK // chunk.size)
    yield _KeyBlock(slice(start, stop), True, -1, recurs, scoring)
    for first in range(0, start, size):
        yield _KeyBlock(slice(first, min(first + size, start)), False, -1, recurs, scoring)


def _one_document(inputs: Sequence[Tensor]) -> kernels.Boundaries:
    queries = len(inputs[0])
    keys = len(inputs[1])
    # Made on the device: a copy from the host would wait for it.
    ends = [torch.arange(0, count + 1, count, dtype=torch.int32, device=inputs[0].device) for count in (queries, keys)]
    return ends[0], ends[1], queries, keys
