"""AdamW on two fp32 moments, with the arithmetic of torch.optim.AdamW."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatrain_cli.core.layout import ALIGNMENT
from megatrain_cli.optim.rules import Hyperparameters
from megatrain_cli.optim.rules.host_kernels import compile_kernel
from megatrain_cli.optim.rules.intrinsics import fetch_ahead
from megatrain_cli.state.unit_state import join_planes

COMPILED_PIECE_SIZE = 2**30  # within the 32-bit indices that the kernel is compiled with
_BLOCK = ALIGNMENT // 2  # elements


class Coefficients(NamedTuple):
    """Worked out in double precision and rounded once, as torch does."""

    gradient_scale: np.float32
    decay: np.float32
    one_less_beta1: np.float32
    beta2: np.float32
    one_less_beta2: np.float32
    second_correction: np.float32
    eps: np.float32
    step_size: np.float32


def coefficients(hyper: Hyperparameters) -> Coefficients:
    beta1, beta2 = hyper.betas
    return Coefficients(
        gradient_scale=np.float32(hyper.gradient_scale),
        decay=np.float32(1 - hyper.lr * hyper.weight_decay),
        one_less_beta1=np.float32(1 - beta1),
        beta2=np.float32(beta2),
        one_less_beta2=np.float32(1 - beta2),
        second_correction=np.float32(1 / math.sqrt(1 - beta2**hyper.step)),
        eps=np.float32(hyper.eps),
        step_size=np.float32(hyper.lr / (1 - beta1**hyper.step)),
    )


def on_host(
    working: Any,
    remainder: Any,
    moments: Any,
    gradient: Any,
    c: Coefficients,
    of_weights: bool,
    of_moments: bool,
    position: int,
) -> None:
    _kernel(remainder is not None, of_weights, of_moments)(working, remainder, gradient, *moments, c)


@cache
def _kernel(in_planes: bool, of_weights: bool, of_moments: bool) -> Callable[..., None]:
    """One pass over memory. The flags are constants to the compiler. Planes are joined and split as in UnitState."""

    def run(working: Any, remainders: Any, gradients: Any, firsts: Any, seconds: Any, c: Coefficients) -> None:
        for start in range(0, len(gradients), _BLOCK):
            if of_weights:
                fetch_ahead(working, start, _BLOCK)
                if in_planes:
                    fetch_ahead(remainders, start, _BLOCK)
            fetch_ahead(gradients, start, _BLOCK)
            fetch_ahead(firsts, start, _BLOCK)
            fetch_ahead(seconds, start, _BLOCK)
            for offset in range(_BLOCK):
                i = np.uintp(start + offset)  # unsigned, or numba checks it for Python's negative indexing
                gradient = np.int32(gradients[i] << 16).view(np.float32) if in_planes else gradients[i]
                scaled = gradient * c.gradient_scale
                first = firsts[i] + (scaled - firsts[i]) * c.one_less_beta1
                second = seconds[i] * c.beta2 + c.one_less_beta2 * scaled * scaled
                if of_moments:
                    firsts[i] = first
                    seconds[i] = second
                if of_weights:
                    change = c.step_size * first / (np.sqrt(second) * c.second_correction + c.eps)
                    if in_planes:
                        weight = np.int32((working[i] << 16) + remainders[i]).view(np.float32)
                        bits = np.float32(weight * c.decay - change).view(np.int32)
                        working[i] = np.int32(bits + 0x8000) >> 16
                        remainders[i] = bits
                    else:
                        working[i] = working[i] * c.decay - change

    return compile_kernel(run)


def on_device(
    working: Tensor,
    remainder: Tensor | None,
    moments: tuple[Tensor, ...],
    gradient: Tensor,
    c: Tensor,
    position: Tensor,
) -> None:
    """The host's arithmetic, operation for operation."""
    first, second = moments
    scale, decay, one_less_beta1, beta2, one_less_beta2, second_correction, eps, step_size = c.unbind()
    gradient = gradient.float() * scale
    first.add_((gradient - first).mul_(one_less_beta1))
    second.mul_(beta2).add_((one_less_beta2 * gradient).mul_(gradient))
    weight = working if remainder is None else join_planes(working, remainder)
    weight = (weight * decay).sub_((step_size * first).div_(second.sqrt().mul_(second_correction).add_(eps)))
    if remainder is None:
        working.copy_(weight)
        return
    bits = weight.view(torch.int32)
    rounded = (bits + 0x8000) >> 16
    working.copy_(rounded)
    remainder.copy_(bits - (rounded << 16))
