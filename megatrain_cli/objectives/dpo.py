"""Direct preference optimisation. Pair i is examples 2i, the chosen, and 2i + 1. docs/guides/dpo.md has the formula."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import logsigmoid

from megatrain_cli.engine.token_loss import TokenLoss
from megatrain_cli.objectives.scores import ExampleScores


def margins_of(scores: Tensor, reference: Tensor, beta: float) -> Tensor:
    gains = scores - reference
    return beta * (gains[0::2] - gains[1::2])


def sums_of(margins: Tensor) -> dict[str, float]:
    return {
        "loss": -float(logsigmoid(margins).sum()),
        "accuracy": float((margins > 0).sum()),
        "margin": float(margins.sum()),
    }


class PreferenceLoss(TokenLoss):
    """A pair must lie within one walk, so that the preview has seen all of it before any of its tokens' turn."""

    preview: ExampleScores

    def __init__(
        self, owners: NDArray[np.int64], reference: NDArray[np.float64], beta: float, pairs: int, device: torch.device
    ) -> None:
        """`pairs` counts those of all ranks."""
        self.preview = ExampleScores(owners, device)
        self._beta = beta
        self._pairs = pairs
        self._reference, self._pair_tokens = (
            torch.from_numpy(own).to(device, non_blocking=True) for own in (reference, np.bincount(owners // 2))
        )

    def margins(self) -> Tensor:
        return margins_of(self.preview.sums, self._reference, self._beta)

    def __call__(self, log_probabilities: Tensor, span: slice) -> Tensor:
        """Each token carries an equal share of its pair's loss, and the slope of that loss."""
        owners = self.preview.owners[span]
        margins = self.margins()
        pairs = owners // 2
        signs = 2 * (owners % 2) - 1
        shares = -logsigmoid(margins) / self._pair_tokens
        slopes = signs * self._beta * torch.sigmoid(-margins)[pairs]
        return (shares[pairs] + slopes * (log_probabilities - log_probabilities.detach())).sum() / self._pairs
