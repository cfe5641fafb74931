"""All that the engine knows of what is being learnt."""

from abc import ABC, abstractmethod

from torch import Tensor


class TokenLoss(ABC):
    """Turns log-probabilities into a loss. A span is of the step's trained tokens, in the micro-batches' order."""

    temperature: float = 1.0  # the logits are divided by it
    # Where a token's gradient depends on other tokens, this sees all of a walk's first, and the head runs twice.
    preview: "TokenLoss | None" = None

    @abstractmethod
    def __call__(self, log_probabilities: Tensor, span: slice) -> Tensor:
        """The part of the step's loss that comes from this span."""
