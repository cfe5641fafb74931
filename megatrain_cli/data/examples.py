"""Tokenised examples, end to end in flat arrays."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.data.mapped import blocks, take

UNTRAINED = -100


@dataclass(frozen=True)
class Example:
    """`labels` is unshifted: position i is predicted from the tokens before it, so the first is never trained."""

    input_ids: NDArray[np.int32]
    labels: NDArray[np.int32]


class Summary(NamedTuple):
    """What takes a pass over every token to learn."""

    fingerprint: str  # SHA-256 of input_ids, labels and offsets. Run folders record it
    trained_tokens: int
    distinct_ids: NDArray[np.int64]  # of input_ids, in order


@dataclass(frozen=True)
class Examples:
    """Example i spans `offsets[i]:offsets[i + 1]`. Each has at least one trained token.

    `input_ids` and `labels` may be read-only maps of a file that is larger than memory. Go by `summary` or an index.
    """

    input_ids: NDArray[np.int32]
    labels: NDArray[np.int32]
    offsets: NDArray[np.int64]
    cached_summary: Summary | None = None

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    @cached_property
    def summary(self) -> Summary:
        return self.cached_summary or self._summarise()

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> Example:
        start, stop = self.offsets[index], self.offsets[index + 1]
        return Example(take(self.input_ids, start, stop), take(self.labels, start, stop))

    def _summarise(self) -> Summary:
        digest, seen = hashlib.sha256(), np.zeros(0, dtype=np.int64)
        for ids in blocks(self.input_ids):
            digest.update(ids.data)
            seen = np.union1d(seen, np.flatnonzero(np.bincount(ids)))
        trained = start = 0
        for labels in blocks(self.labels):
            digest.update(labels.data)
            low, high = np.searchsorted(self.offsets, [start, start + len(labels)])
            is_trained = labels != UNTRAINED
            is_trained[self.offsets[low:high] - start] = False
            trained += int(np.count_nonzero(is_trained))
            start += len(labels)
        digest.update(self.offsets.data)
        return Summary(digest.hexdigest(), trained, seen)
