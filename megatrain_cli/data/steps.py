"""Which items each optimizer step takes, by the seed and the step's number alone, and which rank takes each."""

import heapq
from collections.abc import Iterator
from itertools import count, islice

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.errors import InputError
from megatrain_cli.recipe.schema import TrainSettings

_MOST_STEPS = 10**15
# Where each epoch's steps must be counted: epochs are allowed up to this many items in all, within these bounds.
_MOST_ITEMS_COUNTED = 10**7
_EPOCHS_ALWAYS_COUNTED = 100
_MOST_EPOCHS_COUNTED = 100_000


def step_indices(lengths: NDArray[np.int64], settings: TrainSettings, shuffle: bool) -> Iterator[NDArray[np.int64]]:
    """For each step of the run, the indices of its items. `lengths` are the items' tokens."""
    epochs = range(settings.epochs) if settings.max_steps is None else count()
    orders = (_order(len(lengths), settings.seed, epoch) if shuffle else np.arange(len(lengths)) for epoch in epochs)
    return islice((step for order in orders for step in _cut(order, lengths, settings)), settings.max_steps)


def count_steps(lengths: NDArray[np.int64], settings: TrainSettings, shuffle: bool) -> int:
    """The number of steps that `step_indices` gives. Refuses a number that is too large to count."""
    if settings.max_steps is not None:
        total = settings.max_steps
    elif settings.batch_tokens is None:
        total = settings.epochs * -(-len(lengths) // settings.batch_size)
    elif not shuffle or settings.batch_tokens >= int(lengths.sum()):
        total = settings.epochs * sum(1 for _ in _cut(np.arange(len(lengths)), lengths, settings))
    else:
        limit = max(_EPOCHS_ALWAYS_COUNTED, min(_MOST_EPOCHS_COUNTED, _MOST_ITEMS_COUNTED // len(lengths)))
        if settings.epochs > limit:
            raise InputError(
                f"train.epochs is {settings.epochs:,}. With train.batch_tokens each epoch's steps must be counted "
                f"first, which is done for up to {limit:,} epochs of this data. Set train.max_steps instead."
            )
        total = sum(1 for _ in step_indices(lengths, settings, shuffle))
    if total > _MOST_STEPS:
        key = "train.epochs" if settings.max_steps is None else "train.max_steps"
        raise InputError(f"{key} makes {total:,} steps, and a run may have {_MOST_STEPS:,}. Lower it.")
    return total


def _order(size: int, seed: int, epoch: int) -> NDArray[np.int64]:
    # numpy promises that a bit generator's raw output never changes. It makes no such promise for `permutation`.
    return np.random.PCG64([seed, epoch]).random_raw(size).argsort(kind="stable")


def _cut(order: NDArray[np.int64], lengths: NDArray[np.int64], settings: TrainSettings) -> Iterator[NDArray[np.int64]]:
    tokens_before = np.concatenate([[0], np.cumsum(lengths[order])])
    start = 0
    while start < len(order):
        if settings.batch_tokens is None:
            stop = start + settings.batch_size
        else:
            fitting = np.searchsorted(tokens_before, tokens_before[start] + settings.batch_tokens, side="right") - 1
            stop = max(int(fitting), start + 1)
        yield order[start:stop]
        start = stop


def share_out(tokens: NDArray[np.int64], ranks: int) -> list[NDArray[np.int64]]:
    """For each rank, its indices in `tokens`, in order. The longest item goes first, to the rank with the least."""
    if ranks == 1:
        return [np.arange(len(tokens))]
    loads = [(0, rank) for rank in range(ranks)]
    takers = np.empty(len(tokens), np.int64)
    order = np.argsort(-tokens, kind="stable")
    for index, size in zip(order.tolist(), tokens[order].tolist(), strict=True):
        load, rank = loads[0]
        takers[index] = rank
        heapq.heapreplace(loads, (load + size, rank))
    return [np.flatnonzero(takers == rank) for rank in range(ranks)]
