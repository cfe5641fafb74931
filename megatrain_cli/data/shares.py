"""Shares a step's items out among the ranks, by their tokens."""

import heapq

import numpy as np
from numpy.typing import NDArray


def share_out(tokens: NDArray[np.int64], ranks: int) -> list[NDArray[np.int64]]:
    """For each rank, its places in `tokens`, in order. The longest item goes first, to the rank with the least."""
    if ranks == 1:
        return [np.arange(len(tokens))]
    loads = [(0, rank) for rank in range(ranks)]
    takers = np.empty(len(tokens), np.int64)
    order = np.argsort(-tokens, kind="stable")
    for place, count in zip(order.tolist(), tokens[order].tolist(), strict=True):
        load, takers[place] = loads[0]
        heapq.heapreplace(loads, (load + count, loads[0][1]))
    return [np.flatnonzero(takers == rank) for rank in range(ranks)]
