"""Grouped matmuls, in which each row meets its expert's matrix, and their backward.

An operand has a row for each of the routes' rows, or one for each token, which the matmul then gathers as it reads.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatrain_cli.models.ops.experts import fp8, operators
from megatrain_cli.models.ops.experts.gates import Gate
from megatrain_cli.models.ops.experts.routes import Routes
from megatrain_cli.models.ops.fp8.casts import CastWeight


@dataclass(frozen=True)
class Projection:
    """One of a block's two stacks of matrices, and how it is applied."""

    total: Tensor | None  # the fp32 sum to which backward adds the stack's gradient, in place of returning it
    transposed: bool  # the stack is [experts, inputs, outputs], and not [experts, outputs, inputs]
    fast: bool  # by the Triton kernels
    from_tokens: bool = False  # the input has a row for each token
    to_tokens: bool = False  # the output has, and is the sum of the token's rows
    cast: CastWeight | None = None  # of the stack as [experts, outputs, inputs], if its matmuls run in FP8


def project(inputs: Tensor, stack: Tensor, bias: Tensor | None, routes: Routes, how: Projection) -> Tensor:
    """Applies each row's expert. There can be no bias where the output is summed by token."""
    output: Tensor = _Project.apply(inputs.to(stack.dtype), stack, how, *routes)
    return output if bias is None else _AddBias.apply(output, bias, routes.experts)


def project_through_gate(
    inputs: Tensor, stack: Tensor, bias: Tensor | None, row_weights: Tensor, gate: Gate, routes: Routes, how: Projection
) -> Tensor:
    """Projects the tokens, applies the gate and weights each row. In bf16, that is one kernel."""
    inputs = inputs.to(stack.dtype)
    settings = gate, how, torch.is_grad_enabled()
    output: Tensor = _ProjectThroughGate.apply(inputs, stack, bias, row_weights.float(), settings, *routes)
    return output


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, stack: Tensor, how: Projection, *routes: Tensor) -> Tensor:
        context.save_for_backward(inputs, stack, *routes)
        context.how = how
        if how.cast is not None:
            ends = how.from_tokens, how.to_tokens
            return fp8.multiply(inputs, how.cast.codes, how.cast.scales, list(routes), *ends, how.fast)
        settings = how.from_tokens, how.to_tokens, how.transposed, how.fast
        output: Tensor = operators.multiply(inputs, stack, list(routes), *settings)
        return output

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, stack, *routes = context.saved_tensors
        return *_gradients(context, grad_output, inputs, stack, routes), None, *[None] * len(routes)


class _ProjectThroughGate(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, inputs: Tensor, stack: Tensor, bias: Tensor | None, row_weights: Tensor, *others: Any
    ) -> Tensor:
        (gate, how, for_backward), *routes = others
        output: Tensor
        if how.cast is None:
            output, ungated = operators.multiply_through_gate(
                inputs, stack, bias, row_weights, routes, *gate, how.transposed, for_backward, how.fast
            )
        else:  # a row's scale needs all of its columns, so the compiler fuses the gate with the next cast instead
            ungated = fp8.multiply(inputs, how.cast.codes, how.cast.scales, routes, True, False, how.fast)
            if bias is not None:
                ungated = (ungated + bias[Routes(*routes).experts.clamp(max=len(bias) - 1)]).to(inputs.dtype)
            output = (gate(ungated.float()) * row_weights[:, None]).to(inputs.dtype)
        context.save_for_backward(inputs, stack, row_weights, ungated, *routes)
        context.how = how
        context.gate = gate
        return output

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, stack, row_weights, ungated, *routes = context.saved_tensors
        grad_ungated, grad_row_weights = operators.gate_gradients(
            grad_output, ungated, row_weights, routes, *context.gate, context.how.fast
        )
        grad_bias = None
        if context.needs_input_grad[2]:
            grad_bias = _sum_by_expert(grad_ungated, Routes(*routes).experts, len(stack))
        grad_inputs, grad_stack = _gradients(context, grad_ungated, inputs, stack, routes)
        return grad_inputs, grad_stack, grad_bias, grad_row_weights, None, *[None] * len(routes)


def _gradients(
    context: Any, grad_output: Tensor, inputs: Tensor, stack: Tensor, routes: list[Tensor]
) -> tuple[Tensor | None, Tensor | None]:
    """Those of a projection's inputs and of its stack."""
    how = context.how
    total = how.total
    grad_stack = None
    if total is None and context.needs_input_grad[1]:
        grad_stack = torch.zeros_like(stack, dtype=torch.float32)
        total = grad_stack
    add_products = operators.add_products if how.cast is None else fp8.add_products
    if total is not None and how.transposed:
        add_products(total, inputs, grad_output, routes, how.from_tokens, how.to_tokens, how.fast)
    elif total is not None:
        add_products(total, grad_output, inputs, routes, how.to_tokens, how.from_tokens, how.fast)
    if not context.needs_input_grad[0]:
        return None, grad_stack
    if how.cast is not None:
        ends = how.to_tokens, how.from_tokens
        return fp8.multiply(grad_output, how.cast.transposed, how.cast.scales, routes, *ends, how.fast), grad_stack
    settings = how.to_tokens, how.from_tokens, not how.transposed, how.fast
    return operators.multiply(grad_output, stack, routes, *settings), grad_stack


class _AddBias(torch.autograd.Function):
    """Adds its expert's bias to each row."""

    @staticmethod
    def forward(context: Any, rows: Tensor, bias: Tensor, experts: Tensor) -> Tensor:
        context.save_for_backward(experts)
        context.count = len(bias)
        return rows + bias[experts.clamp(max=len(bias) - 1)]

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad_output, _sum_by_expert(grad_output, context.saved_tensors[0], context.count), None


def _sum_by_expert(rows: Tensor, experts: Tensor, count: int) -> Tensor:
    """Sums each expert's rows. A matmul does it many times faster than a scatter, and in a fixed order."""
    is_its_row = experts[:, None] == torch.arange(count, device=experts.device)
    return is_its_row.to(rows.dtype).t() @ rows
