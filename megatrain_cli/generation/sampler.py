"""From logits to tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from megatrain_cli.errors import NotFiniteError
from megatrain_cli.hardware.streams import upload_small
from megatrain_cli.plan.generation.working_memory import SORTED_ROWS, UNSORTED_ROWS

# From the logits of some sequences to the next token of each, or -1 where its logits give no distribution.
TokenChooser = Callable[[Tensor, Sequence[int]], Tensor]

_BLOCK = 256
_TEMPERATURES = 1e-30, 1e30  # fp32 can divide by these, and past them nothing changes


def check_token(token: int) -> int:
    if token < 0:
        raise NotFiniteError("The model's logits are not finite. Check its weights, or set train.precision=fp32.")
    return token


@dataclass(eq=False)
class Sampler:
    """Draws tokens. Each sequence has a stream of its own, so that they do not depend on which share its batch.

    It only queues work on the device, and never waits for it.
    """

    temperature: float
    top_p: float
    seed: Sequence[int]
    numbers: Sequence[int] = ()  # each sequence's stream, where these are only some of the sequences
    _streams: dict[int, np.random.PCG64] = field(default_factory=dict, init=False)

    def __call__(self, logits: Tensor, sequences: Sequence[int]) -> Tensor:
        highest, tokens = logits.max(-1)
        if self.temperature:
            draws = upload_small(np.array([self._draw(sequence) for sequence in sequences]), logits.device)
            rows = SORTED_ROWS if self.top_p < 1 else UNSORTED_ROWS
            parts = zip(logits.split(rows), highest.float().split(rows), draws.split(rows), strict=True)
            tokens = torch.cat([self._sample(*part) for part in parts])
        return tokens.where(highest.isfinite(), -1)

    def forget(self, sequence: int) -> None:
        """Frees the stream of a sequence that has ended."""
        self._streams.pop(sequence, None)

    def _sample(self, logits: Tensor, highest: Tensor, draws: Tensor) -> Tensor:
        order = None
        if self.top_p < 1:
            logits, order = logits.sort(descending=True, stable=True)
        weights = _Weights(logits, highest, float(np.clip(self.temperature, *_TEMPERATURES)))
        if order is None:
            return weights.first_to_reach(draws[:, None] * weights.total)[0][:, 0]
        _, kept = weights.first_to_reach(self.top_p * weights.total)
        return order.gather(1, weights.first_to_reach(draws[:, None] * kept)[0])[:, 0]

    def _draw(self, sequence: int) -> float:
        """A number above 0, and at most 1. numpy promises that a bit generator's raw output never changes."""
        if sequence not in self._streams:
            number = self.numbers[sequence] if self.numbers else sequence
            self._streams[sequence] = np.random.PCG64([*self.seed, number])
        return ((int(self._streams[sequence].random_raw()) >> 11) + 1) / 2**53


class _Weights:
    """The tokens' probabilities, up to a factor, and their running sum.

    In fp32 that sum would skip the rare tokens, and in fp64 it is slow. So it is taken in fp64, but only over the sums
    of blocks, and then within the one block that matters.
    """

    def __init__(self, logits: Tensor, highest: Tensor, temperature: float) -> None:
        rows, self._count = logits.shape
        weights = highest.new_empty(rows, -(-self._count // _BLOCK) * _BLOCK)
        weights[:, self._count :] = -torch.inf
        torch.sub(logits, highest[:, None], out=weights[:, : self._count])
        self._blocks = weights.div_(temperature).exp_().view(rows, -1, _BLOCK)
        self._sums = self._blocks.sum(-1).double()
        self._reached = self._sums.cumsum(-1)
        self.total = self._reached[:, -1:]

    def first_to_reach(self, amounts: Tensor) -> tuple[Tensor, Tensor]:
        """For each row, the first token at which the running sum reaches its amount, and the sum there."""
        block = torch.searchsorted(self._reached, amounts).clamp_(max=self._sums.shape[1] - 1)
        of_block = self._sums.gather(1, block)
        before = self._reached.gather(1, block) - of_block
        within = self._blocks.gather(1, block[..., None].expand(-1, 1, _BLOCK))[:, 0].double().cumsum(-1)
        # As a share of the block, whose two sums round differently. Above 0, it falls on no token that has no weight.
        share = ((amounts - before) / of_block).clamp_(1e-200, 1)
        offset = torch.searchsorted(within, share * within[:, -1:]).clamp_(max=_BLOCK - 1)
        reached = before + of_block * within.gather(1, offset) / within[:, -1:]
        return (block * _BLOCK + offset).clamp_(max=self._count - 1), reached
