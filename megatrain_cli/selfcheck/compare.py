"""Whether the engine's results differ from plain transformers' by more than rounding."""

import torch
from torch import Tensor

from megatrain_cli.models.refusal import UnsupportedError
from megatrain_cli.selfcheck.reference import Reference, Step

# Relative errors. Rounding stays several times below them, even through a hundred layers.
_LOGITS = 1e-4
_LOSS = 1e-5
_GRADIENT = 2e-3


class Mismatch(UnsupportedError):
    """The results differ."""


def compare_logits(ours: Tensor, plain: Tensor) -> None:
    _judge("logits", float((ours - plain).norm() / plain.norm()), _LOGITS)


def compare_steps(ours: Step, reference: Reference) -> None:
    plain = reference.step
    _judge("loss", abs(ours.loss / plain.loss - 1), _LOSS)
    floor = 0.1 * reference.typical_gradient  # some are zero but for rounding, such as that of a key's bias
    for name in ours.gradients | plain.gradients:
        actual, expected = (step.gradients.get(name, torch.zeros(())) for step in (ours, plain))
        _judge(f"gradient of {name}", float((actual - expected).norm() / (expected.norm() + floor)), _GRADIENT)


def _judge(what: str, error: float, tolerance: float) -> None:
    if not error <= tolerance:
        raise Mismatch(f"in the self-check, its {what} and plain transformers' differ by {100 * error:.2g}%")
