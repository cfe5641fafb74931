"""Packs or pads a step's examples into micro-batches. How they are laid out never changes what is computed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.data.examples import UNTRAINED, Example

# Without packing, an example is padded to at most this many times its length.
MOST_PADDED = 2
# Whole rows get a faster kernel, and graphs of their own. Below this share of the tokens, that is not worth compiling.
_LEAST_IN_WHOLE_ROWS = 0.2


@dataclass(frozen=True)
class SequenceChunk:
    """Where a micro-batch lies in an example that is too long for one."""

    start: int
    size: int  # of all its chunks but the last
    row_length: int


@dataclass(frozen=True)
class MicroBatch:
    """Arrays of [rows, columns] for one call of a layer. Row by row, they hold documents that do not see each other."""

    input_ids: NDArray[np.int64]
    position_ids: NDArray[np.int64]
    targets: NDArray[np.int64]  # the token that each position is trained to predict, or UNTRAINED
    is_token: NDArray[np.bool_]  # as against padding
    document_lengths: list[int]
    whole_rows: bool  # every row is one example of the data's greatest length
    examples: list[int]  # each document's, by its place among those that were packed
    chunk: SequenceChunk | None = None


@dataclass(frozen=True)
class _Numbered(Example):
    """An example, and its place among those that are packed."""

    number: int


def pack(
    examples: Sequence[Example], limit: int, longest: int | None, packing: bool, padding: bool = True, first: int = 0
) -> list[MicroBatch]:
    """Micro-batches of at most `limit` tokens. A longer example is split into chunks, in order.

    `longest` is the length of a whole row, if the data has them. With neither packing nor padding, only examples of one
    length share a micro-batch. They are numbered from `first`.
    """
    numbered = (_Numbered(each.input_ids, each.labels, number) for number, each in enumerate(examples, first))
    waiting = sorted(numbered, key=_length, reverse=True)
    batches = [chunk for example in waiting if _length(example) > limit for chunk in _chunks(example, limit)]
    waiting = [example for example in waiting if _length(example) <= limit]
    while waiting:
        width = _length(waiting[0])
        rows = waiting[: limit // width]
        if packing and (longest is None or _length(rows[-1]) < max(longest, width)):
            break
        rows = [example for example in rows if (MOST_PADDED if padding else 1) * _length(example) >= width]
        whole_rows = _length(rows[-1]) == width == longest
        batches.append(_lay_out(rows, [width] * len(rows), len(rows), whole_rows))
        waiting = waiting[len(rows) :]
    for group in _first_fit(waiting, limit):
        batches.append(_lay_out(group, [_length(example) for example in group], 1, whole_rows=False))
    return batches


def whole_row_length(lengths: NDArray[np.int64]) -> int | None:
    """The greatest length, if enough of the tokens are in examples of it."""
    longest = int(lengths.max())
    return longest if lengths[lengths == longest].sum() >= _LEAST_IN_WHOLE_ROWS * lengths.sum() else None


def in_passes(batches: Sequence[MicroBatch], limit: int) -> Iterator[slice]:
    """Runs of micro-batches, each of at most `limit` tokens. The chunks of an example stay together."""
    start = 0
    tokens = 0
    for index, batch in enumerate(batches):
        if tokens + (batch.chunk.row_length - batch.chunk.start if batch.chunk else batch.input_ids.size) > limit:
            yield slice(start, index)
            start = index
            tokens = 0
        tokens += batch.input_ids.size
    if batches:
        yield slice(start, len(batches))


def silenced(batch: MicroBatch) -> MicroBatch:
    """The same work, with no part in any loss."""
    return replace(batch, targets=np.full_like(batch.targets, UNTRAINED), is_token=np.zeros_like(batch.is_token))


def count_trained(batches: Sequence[MicroBatch]) -> int:
    return sum(int((batch.targets != UNTRAINED).sum()) for batch in batches)


def examples_of_trained_tokens(batches: Sequence[MicroBatch]) -> NDArray[np.int64]:
    """For each trained token, in order, the number of its example."""
    owners = (np.repeat(each.examples, each.document_lengths)[each.targets.ravel() != UNTRAINED] for each in batches)
    return np.concatenate([np.empty(0, np.int64), *owners])


def most_packed_tokens(lengths: NDArray[np.int64], packing: bool) -> int:
    """A bound on the tokens, padding included, that `pack` makes of examples of these lengths."""
    return int(lengths.sum() if packing else min(len(lengths) * lengths.max(), MOST_PADDED * lengths.sum()))


def _length(example: Example) -> int:
    return len(example.input_ids)


def _chunks(example: _Numbered, size: int) -> Iterator[MicroBatch]:
    length = _length(example)
    row = _lay_out([example], [length], 1, whole_rows=False)
    for start in range(0, length, size):
        span = np.s_[:, start : start + size]
        arrays = row.input_ids[span], row.position_ids[span], row.targets[span], row.is_token[span]
        yield MicroBatch(*arrays, [min(size, length - start)], False, row.examples, SequenceChunk(start, size, length))


def _first_fit(examples: Sequence[_Numbered], limit: int) -> list[list[_Numbered]]:
    groups: list[list[_Numbered]] = []
    room: list[int] = []
    for example in examples:
        index = next((index for index, free in enumerate(room) if free >= _length(example)), len(room))
        if index == len(room):
            groups.append([])
            room.append(limit)
        groups[index].append(example)
        room[index] -= _length(example)
    return groups


def _lay_out(examples: Sequence[_Numbered], widths: list[int], rows: int, whole_rows: bool) -> MicroBatch:
    # Padding follows its example, where causal attention hides it, and is never trained.
    input_ids = np.zeros(sum(widths), np.int64)
    targets = np.full(sum(widths), UNTRAINED, np.int64)
    start = 0
    for example, width in zip(examples, widths, strict=True):
        input_ids[start : start + _length(example)] = example.input_ids
        targets[start : start + _length(example) - 1] = example.labels[1:]
        start += width
    position_ids = np.concatenate([np.arange(width) for width in widths])
    is_token = position_ids < np.repeat([_length(example) for example in examples], widths)
    shape = rows, -1
    arrays = input_ids.reshape(shape), position_ids.reshape(shape), targets.reshape(shape), is_token.reshape(shape)
    return MicroBatch(*arrays, widths, whole_rows, [example.number for example in examples])
