"""Tokenised examples, end to end in flat arrays."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

UNTRAINED = -100


@dataclass(frozen=True)
class Example:
    """`labels` is unshifted: position i is predicted from the tokens before it, so the first is never trained."""

    input_ids: NDArray[np.int32]
    labels: NDArray[np.int32]


@dataclass(frozen=True)
class Examples:
    """Example i spans `offsets[i]:offsets[i + 1]`. Each has at least one trained token."""

    input_ids: NDArray[np.int32]
    labels: NDArray[np.int32]
    offsets: NDArray[np.int64]

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> Example:
        span = slice(self.offsets[index], self.offsets[index + 1])
        return Example(self.input_ids[span], self.labels[span])
