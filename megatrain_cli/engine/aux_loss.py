"""The loss that balances a mixture's experts, as transformers computes it for one batch that holds the whole step.

Over all routers and tokens, it is coefficient x experts x sum(an expert's share of choices x its mean probability).
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from megatrain_cli.models.ops.experts.balancing import Balancing


class AuxLoss:
    """One step's loss. Count every token, close it, and then ask for gradients."""

    def __init__(self, settings: Balancing) -> None:
        self._settings = settings
        self._totals: Tensor | None = None  # for each expert: its choices, and its probabilities
        self._weights: Tensor | None = None  # the loss's gradient by each expert's sum of probabilities

    def count(self, router_logits: Sequence[Tensor], is_token: Tensor) -> None:
        if self._weights is not None:
            return
        for logits in router_logits:
            probabilities = _probabilities(logits, is_token)
            chosen = probabilities.topk(self._settings.experts_per_token).indices
            choices = torch.zeros_like(probabilities).scatter_(1, chosen, 1) * is_token.view(-1, 1)
            totals = torch.stack([choices.sum(0), probabilities.sum(0)]).double()
            self._totals = totals if self._totals is None else self._totals + totals

    def close(self, sum_over_ranks: Callable[[Tensor], Tensor]) -> None:
        assert self._totals is not None, "no router has run"
        if self._weights is not None:
            return
        choices = sum_over_ranks(self._totals[0])
        routed = choices.sum() / self._settings.experts_per_token
        self._weights = self._settings.coefficient * len(choices) * choices / routed**2

    def grad_outputs(self, router_logits: Sequence[Tensor], is_token: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Outputs and their gradients."""
        assert self._weights is not None
        return [(_probabilities(logits, is_token).sum(0), self._weights.float()) for logits in router_logits]

    def loss(self) -> Tensor:
        """This rank's share."""
        assert self._totals is not None and self._weights is not None
        return (self._weights * self._totals[1]).sum()


def _probabilities(logits: Tensor, is_token: Tensor) -> Tensor:
    return logits.reshape(is_token.numel(), -1).softmax(-1, dtype=torch.float32) * is_token.view(-1, 1)
