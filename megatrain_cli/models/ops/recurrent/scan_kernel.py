"""Mamba-1's scan by its Triton kernels, as one operation that the compiler does not look into."""

from typing import Any

import torch
from torch import Tensor

from megatrain_cli.models.ops.documents import Documents


def selective_scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    time_step: Tensor,
    rates: Tensor,
    documents: Documents,
    state: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """Computes what the function of this name in rules.py describes."""
    first_state = torch.zeros_like(rates) if state is None else state
    output, last_state = _scan([query, key, value, time_step, rates], documents.starts, first_state)
    return output, None if state is None else last_state


@torch.library.custom_op("megatrain::selective_scan", mutates_args=())
def _scan(inputs: list[Tensor], starts: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    from megatrain_cli.models.ops.recurrent import triton_scan  # a CPU's torch comes without Triton

    return triton_scan.scan([part.contiguous() for part in inputs], starts, state.contiguous())


@_scan.register_fake
def _shapes_of_results(inputs: list[Tensor], starts: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    return inputs[2].new_empty(inputs[2].shape), state.new_empty(state.shape)


@torch.library.custom_op("megatrain::selective_scan_gradients", mutates_args=())
def _scan_gradients(
    inputs: list[Tensor], starts: Tensor, state: Tensor, grad_output: Tensor, grad_state: Tensor
) -> list[Tensor]:
    from megatrain_cli.models.ops.recurrent import triton_scan

    others = (part.contiguous() for part in (state, grad_output, grad_state))
    return triton_scan.gradients([part.contiguous() for part in inputs], starts, *others)


@_scan_gradients.register_fake
def _shapes_of_gradients(inputs: list[Tensor], starts: Tensor, state: Tensor, *_: Any) -> list[Tensor]:
    return [part.new_empty(part.shape) for part in (*inputs, state)]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[0], *inputs[1:])


def _backward(context: Any, grad_output: Tensor, grad_state: Tensor) -> tuple[Any, ...]:
    *inputs, starts, state = context.saved_tensors
    *grad_inputs, grad_state = _scan_gradients(inputs, starts, state, grad_output, grad_state)
    return grad_inputs, None, grad_state


_scan.register_autograd(_backward, setup_context=_save_inputs)
