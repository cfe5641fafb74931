"""The arithmetic of kernels.py, operation for operation, for state that lives on the device."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from megatrain_cli.core.buffers import UPDATE_PIECE_SIZE
from megatrain_cli.hardware.compiler import Compiler, vary
from megatrain_cli.optim.apply_rule import Coefficients, by_decay
from megatrain_cli.state.unit_state import DeviceState, join_planes

_COMPILED_PIECE_SIZE = 2**30  # within the 32-bit indices that the kernel is compiled with


def _adamw(
    working: Tensor, remainder: Tensor | None, gradient: Tensor, first: Tensor, second: Tensor, c: Tensor
) -> None:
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


def update(state: DeviceState, gradient: Tensor, c: Coefficients, compiler: Compiler) -> None:
    for span, span_c in by_decay(state.unit, 0, state.unit.trained_size, c):
        # As a tensor, or each step's values would be compiled in.
        on_device = torch.from_numpy(np.array(span_c)).to(gradient.device, non_blocking=True)
        compiler.run(_adamw, partial(_update_span, state, gradient, span, on_device))


def _update_span(state: DeviceState, gradient: Tensor, span: slice, c: Tensor, adamw: Callable[..., None]) -> None:
    remainder = None if state.remainder is None else state.remainder.tensor
    wholes = (state.working_array.tensor, remainder, gradient, state.first_moment.tensor, state.second_moment.tensor)
    size = UPDATE_PIECE_SIZE if adamw is _adamw else _COMPILED_PIECE_SIZE  # uncompiled, each step makes a temporary
    for start in range(span.start, span.stop, size):
        piece = slice(start, min(start + size, span.stop))
        # Detached, or the compiler would also look at the size of the tensor that each is a view of.
        adamw(*(None if whole is None else vary(whole[piece].detach(), 0) for whole in wholes), c)
