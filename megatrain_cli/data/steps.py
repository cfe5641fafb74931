"""Which examples each optimizer step takes: a function of the seed and the step's number alone."""

from collections.abc import Iterator
from itertools import count, islice

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.recipe.schema import TrainSettings


def step_indices(lengths: NDArray[np.int64], settings: TrainSettings, shuffle: bool) -> Iterator[NDArray[np.int64]]:
    epochs = range(settings.epochs) if settings.max_steps is None else count()
    orders = (_order(len(lengths), settings.seed, epoch) if shuffle else np.arange(len(lengths)) for epoch in epochs)
    return islice((step for order in orders for step in _cut(order, lengths, settings)), settings.max_steps)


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
