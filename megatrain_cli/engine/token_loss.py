"""The loss, which is all that the engine knows of what is being learnt."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

from torch import Tensor


@dataclass(frozen=True)
class HeadRequest:
    """What a loss needs from the head, which gives it the log-probability of each trained token."""

    temperature: float = 1.0  # the logits are divided by it
    # For a loss in which a token's gradient depends on other tokens. The head first runs without gradients, and shows
    # this one all the tokens of the pass. The objective's spec must set `scores_first`, so that the plan counts it.
    scoring_pass: "TokenLoss | None" = None
    # Each token's divergence from the engine's teacher takes the place of its log-probability, with no temperature.
    # Forward is KL(teacher || student), and reverse KL(student || teacher).
    divergence: Literal["forward", "reverse"] | None = None


class TokenLoss(ABC):
    """Turns log-probabilities into a loss, a chunk of tokens at a time."""

    head = HeadRequest()
    # It subtracts log-probabilities that were taken earlier. FP8 must then round the weights the same way every time.
    compares_scores = False

    @abstractmethod
    def __call__(self, log_probabilities: Tensor, span: slice) -> Tensor:
        """This chunk's part of the step's loss. `span` is its place among the step's trained tokens on this rank."""
