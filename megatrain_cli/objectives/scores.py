"""Objectives that teach nothing, and only note the log-probabilities."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatrain_cli.engine.token_loss import TokenLoss


class TokenScores(TokenLoss):
    def __init__(self, count: int, temperature: float, device: torch.device) -> None:
        self.temperature = temperature
        self.values = torch.zeros(count, device=device)

    def __call__(self, log_probabilities: Tensor, span: slice) -> Tensor:
        self.values[span] = log_probabilities.detach()
        return self.values.new_zeros(())


class ExampleScores(TokenLoss):
    """`owners` has each trained token's example. In fp64, so that the order of adding is of no account."""

    def __init__(self, owners: NDArray[np.int64], device: torch.device) -> None:
        self.owners = torch.from_numpy(owners).to(device, non_blocking=True)
        self.sums = torch.zeros(int(owners.max(initial=-1)) + 1, dtype=torch.float64, device=device)

    def __call__(self, log_probabilities: Tensor, span: slice) -> Tensor:
        self.sums.index_add_(0, self.owners[span], log_probabilities.detach().double())
        return self.sums.new_zeros(())
