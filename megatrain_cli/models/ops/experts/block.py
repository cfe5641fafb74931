"""Runs a block of stacked experts."""

from collections.abc import Callable

from torch import Tensor

from megatrain_cli.models import hf_patches


def experts_forward() -> Callable[..., Tensor]:
    """The function that runs every block of stacked experts, on any device, in training and generation alike.

    Left to itself, transformers would choose one anew at each call, in code that the compiler is slow to trace.
    """
    return hf_patches.grouped_mm_experts()
