"""Grouped matmuls: each row is multiplied by its expert's matrix. A Triton kernel does it, or else a loop over experts.

An operand has a row for each of the routes' rows, or one for each token, which the matmul then gathers as it reads.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatrain_cli.models.ops.experts.routes import Routes


@dataclass(frozen=True)
class Projection:
    """How one of a block's two stacks of matrices is applied."""

    transposed: bool  # the stack is [experts, inputs, outputs], and not [experts, outputs, inputs]
    fast: bool  # by the Triton kernels
    from_tokens: bool = False  # the input has a row for each token
    to_tokens: bool = False  # the output has, and is the sum of the token's rows


def project(inputs: Tensor, stack: Tensor, total: Tensor | None, routes: Routes, how: Projection) -> Tensor:
    """Applies a stack of matrices. Backward adds the stack's gradient to the fp32 `total`, if there is one."""
    output: Tensor = _Project.apply(inputs.to(stack.dtype), stack, total, how, *routes)
    return output


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, inputs: Tensor, stack: Tensor, total: Tensor | None, how: Projection, *parts: Tensor
    ) -> Tensor:
        routes = Routes(*parts)
        context.save_for_backward(inputs, stack, *routes)
        context.total = total  # not saved, or autograd would object when a second call has added to it
        context.how = how
        output = _multiply(inputs, stack, list(routes), how.from_tokens, how.transposed, how.fast)
        return routes.to_tokens(output) if how.to_tokens else output

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, stack, *parts = context.saved_tensors
        how = context.how
        grad_output = grad_output.to(stack.dtype)
        grad_inputs = None
        if context.needs_input_grad[0]:
            grad_inputs = _multiply(grad_output, stack, parts, how.to_tokens, not how.transposed, how.fast)
            if how.from_tokens:
                grad_inputs = Routes(*parts).to_tokens(grad_inputs).to(inputs.dtype)
        total = context.total
        grad_stack = None
        if total is None and context.needs_input_grad[1]:
            grad_stack = torch.zeros_like(stack, dtype=torch.float32)
            total = grad_stack
        if total is not None and how.transposed:
            _add_products(total, inputs, grad_output, parts, how.from_tokens, how.to_tokens, how.fast)
        elif total is not None:
            _add_products(total, grad_output, inputs, parts, how.to_tokens, how.from_tokens, how.fast)
        return grad_inputs, grad_stack, None, None, *[None] * len(parts)


@torch.library.custom_op("megatrain::grouped_multiply", mutates_args=())
def _multiply(
    inputs: Tensor, stack: Tensor, parts: list[Tensor], gathers: bool, transposed: bool, fast: bool
) -> Tensor:
    routes = Routes(*parts)
    output: Tensor = _empty_output(inputs, stack, parts, gathers, transposed, fast)
    if fast:
        from megatrain_cli.models.ops.experts import triton_matmuls  # a CPU's torch comes without Triton

        triton_matmuls.multiply(output, inputs.contiguous(), stack.contiguous(), routes, gathers, transposed)
        return output
    output.zero_()
    for expert, rows in _rows_by_expert(routes):
        matrix = stack[expert] if transposed else stack[expert].t()
        torch.mm(inputs[routes.tokens[rows]] if gathers else inputs[rows], matrix, out=output[rows])
    return output


@_multiply.register_fake
def _empty_output(
    inputs: Tensor, stack: Tensor, parts: list[Tensor], gathers: bool, transposed: bool, fast: bool
) -> Tensor:
    return inputs.new_empty(Routes(*parts).tokens.shape[0], stack.shape[2 if transposed else 1])


@torch.library.custom_op("megatrain::grouped_add_products", mutates_args=("total",))
def _add_products(
    total: Tensor, left: Tensor, right: Tensor, parts: list[Tensor], gathers_left: bool, gathers_right: bool, fast: bool
) -> None:
    """Adds to each expert's matrix in `total` its rows of `left`, transposed, times its rows of `right`."""
    routes = Routes(*parts)
    if fast:
        from megatrain_cli.models.ops.experts import triton_matmuls

        triton_matmuls.add_products(total, left.contiguous(), right.contiguous(), routes, gathers_left, gathers_right)
        return
    for expert, rows in _rows_by_expert(routes):
        left_rows = left[routes.tokens[rows]] if gathers_left else left[rows]
        right_rows = right[routes.tokens[rows]] if gathers_right else right[rows]
        total[expert] += left_rows.t() @ right_rows


def _rows_by_expert(routes: Routes) -> Iterator[tuple[int, slice]]:
    """The experts that have rows. On a GPU this waits for the device."""
    for expert, (start, count) in enumerate(zip(routes.starts.tolist(), routes.counts.tolist(), strict=False)):
        if count:
            yield expert, slice(start, start + count)
