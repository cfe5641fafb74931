"""Losses that are always zero, and only note the log-probabilities."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatrain_cli.engine.token_loss import HeadRequest, TokenLoss


class TokenScores(TokenLoss):
    """Notes each trained token's log-probability."""

    def __init__(self, count: int, temperature: float, device: torch.device) -> None:
        self.head = HeadRequest(temperature)
        self.values = torch.zeros(count, device=device)

    def __call__(self, log_probabilities: Tensor, span: slice) -> Tensor:
        self.values[span] = log_probabilities.detach()
        return self.values.new_zeros(())


class ExampleScores(TokenLoss):
    """Sums the log-probabilities of each example. It does so in fp64, so that the order of adding is of no account."""

    def __init__(self, token_examples: NDArray[np.int64], device: torch.device) -> None:
        self.token_examples = torch.from_numpy(token_examples).to(device, non_blocking=True)
        self.sums = torch.zeros(int(token_examples.max(initial=-1)) + 1, dtype=torch.float64, device=device)

    def __call__(self, log_probabilities: Tensor, span: slice) -> Tensor:
        self.sums.index_add_(0, self.token_examples[span], log_probabilities.detach().double())
        return self.sums.new_zeros(())
