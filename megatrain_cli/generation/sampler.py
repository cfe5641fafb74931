"""From logits to tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

# From the logits of some sequences to the next token of each, or -1 where its logits give no distribution.
TokenChooser = Callable[[Tensor, Sequence[int]], Tensor]


@dataclass(eq=False)
class Sampler:
    """Draws tokens. Each sequence has a stream of its own, so that they do not depend on which share its batch."""

    temperature: float
    top_p: float
    seed: Sequence[int]
    numbers: Sequence[int] = ()  # each sequence's stream, where these are only some of the sequences
    _streams: dict[int, np.random.PCG64] = field(default_factory=dict, init=False)

    def __call__(self, logits: Tensor, sequences: Sequence[int]) -> Tensor:
        highest, tokens = logits.max(-1)
        if self.temperature:
            # In fp64: over a large vocabulary, fp32's running sum would skip the rare tokens.
            weights = (logits.double() - highest[:, None]).div_(self.temperature).exp_()
            order = None
            if self.top_p < 1:
                weights, order = weights.sort(descending=True, stable=True)
                reached = weights.cumsum(-1)
                weights.masked_fill_(reached - weights >= self.top_p * reached[:, -1:], 0)
            reached = weights.cumsum_(-1)
            draws = torch.tensor([self._draw(index) for index in sequences], dtype=torch.float64).to(logits.device)
            places = torch.searchsorted(reached, draws[:, None] * reached[:, -1:]).clamp_(max=logits.shape[1] - 1)
            tokens = (places if order is None else order.gather(1, places))[:, 0]
        return tokens.where(highest.isfinite(), -1)

    def _draw(self, sequence: int) -> float:
        """A number above 0, and at most 1. numpy promises that a bit generator's raw output never changes."""
        if sequence not in self._streams:
            number = self.numbers[sequence] if self.numbers else sequence
            self._streams[sequence] = np.random.PCG64([*self.seed, number])
        return ((int(self._streams[sequence].random_raw()) >> 11) + 1) / 2**53
