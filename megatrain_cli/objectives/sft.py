"""Supervised fine-tuning: the mean negative log-probability of a step's trained tokens."""

from dataclasses import dataclass

from torch import Tensor

from megatrain_cli.engine.token_loss import TokenLoss


@dataclass(frozen=True)
class SupervisedLoss(TokenLoss):
    trained_tokens: int  # in the whole step, so that no micro-batch or chunk weighs more than its tokens

    def __call__(self, log_probabilities: Tensor, span: slice) -> Tensor:
        return -log_probabilities.sum() / self.trained_tokens
