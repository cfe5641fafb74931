"""GRPO's loss."""

import torch
from torch import Tensor

from megatrain_cli.engine.token_loss import HeadRequest, TokenLoss
from megatrain_cli.recipe.schema import ObjectiveSettings


class TokenScores(TokenLoss):
    """Notes each trained token's log-probability."""

    def __init__(self, count: int, temperature: float, device: torch.device) -> None:
        self.head = HeadRequest(temperature)
        self.values = torch.zeros(count, device=device)

    def __call__(self, log_probabilities: Tensor, span: slice) -> Tensor:
        self.values[span] = log_probabilities.detach()
        return self.values.new_zeros(())


class PolicyLoss(TokenLoss):
    """The clipped objective, with a KL term where there is a reference."""

    compares_scores = True

    def __init__(
        self,
        advantages: Tensor,
        sampled: Tensor | None,
        reference: Tensor | None,
        tokens: int,
        settings: ObjectiveSettings,
    ) -> None:
        """The tensors have a value for each trained token on this rank, and `tokens` counts all ranks'.

        `sampled` has the log-probabilities under the weights that sampled, unless those are the ones being trained.
        """
        self.head = HeadRequest(settings.temperature)
        self._advantages = advantages
        self._sampled = sampled
        self._reference = reference
        self._beta = settings.effective_beta
        self._lowest = 1 - settings.clip_ratio
        self._highest = 1 + (settings.clip_ratio_high or settings.clip_ratio)
        self._tokens = max(tokens, 1)
        self.divergence = torch.zeros((), dtype=torch.float64, device=advantages.device)
        self.clipped = torch.zeros_like(self.divergence)  # the share of the tokens that clipping leaves no gradient

    def __call__(self, log_probabilities: Tensor, span: slice) -> Tensor:
        sampled = log_probabilities.detach() if self._sampled is None else self._sampled[span]
        ratios = (log_probabilities - sampled).exp()
        gains = self._advantages[span] * ratios
        limited = self._advantages[span] * ratios.detach().clamp(self._lowest, self._highest)
        is_clipped = limited < gains
        self.clipped += is_clipped.sum(dtype=torch.float64) / self._tokens
        loss = -torch.where(is_clipped, limited, gains).sum() / self._tokens
        if self._reference is None:
            return loss
        gaps = self._reference[span] - log_probabilities
        divergence = (gaps.expm1() - gaps).sum() / self._tokens
        self.divergence += divergence.detach()
        return loss + self._beta * divergence
