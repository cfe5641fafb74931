"""Group relative policy optimisation, with one step on each batch of completions. See docs/guides/grpo.md."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatrain_cli.engine.token_loss import TokenLoss

_LEAST_SPREAD = 1e-4


def advantages_of(rewards: NDArray[np.float64]) -> NDArray[np.float64]:
    """From [prompts, completions]. Equal rewards give exact zeros, whatever their mean rounds to."""
    centred = np.where(are_equal(rewards)[:, None], 0, rewards - rewards.mean(1, keepdims=True))
    advantages: NDArray[np.float64] = centred / (rewards.std(1, ddof=1, keepdims=True) + _LEAST_SPREAD)
    return advantages


def are_equal(rewards: NDArray[np.float64]) -> NDArray[np.bool_]:
    return np.asarray((rewards == rewards[:, :1]).all(1))


class PolicyLoss(TokenLoss):
    """`advantages` and `reference` have a value for each of this rank's trained tokens. `tokens` counts all ranks'."""

    def __init__(
        self, advantages: Tensor, reference: Tensor | None, tokens: int, beta: float, temperature: float
    ) -> None:
        self._advantages = advantages
        self._reference = reference
        self._beta = beta
        self.temperature = temperature
        self._tokens = tokens
        self.divergence = torch.zeros((), dtype=torch.float64, device=advantages.device)

    def __call__(self, log_probabilities: Tensor, span: slice) -> Tensor:
        # The weights that sampled are the ones being trained, so the ratio is 1, and only its gradient counts.
        ratios = (log_probabilities - log_probabilities.detach()).exp()
        loss = -(self._advantages[span] * ratios).sum() / self._tokens
        if self._reference is None:
            return loss
        gaps = self._reference[span] - log_probabilities
        divergence = (gaps.expm1() - gaps).sum() / self._tokens
        self.divergence += divergence.detach()
        return loss + self._beta * divergence
