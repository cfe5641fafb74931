"""The experts' operators, which the compiler takes whole. Each runs Triton kernels if `fast`, or else its twin.

The twins loop over the experts, and so on a GPU wait for it. `parts` are those of the routes. The kernels are imported
on first use, since a CPU's torch comes without Triton.
"""

from typing import Any

import torch
from torch import Tensor

from megatrain_cli.models.ops.experts.gates import Gate
from megatrain_cli.models.ops.experts.routes import Routes, rows_by_expert


@torch.library.custom_op("megatrain::experts_multiply", mutates_args=())
def multiply(
    inputs: Tensor, stack: Tensor, parts: list[Tensor], from_tokens: bool, to_tokens: bool, transposed: bool, fast: bool
) -> Tensor:
    """Each row times its expert's matrix. The rows that no expert has are zero."""
    routes = Routes(*parts)
    stack, transposed = _as_it_lies(stack, transposed)
    if fast:
        from megatrain_cli.models.ops.experts import triton_matmuls, triton_rows

        output = triton_matmuls.multiply(inputs.contiguous(), stack.contiguous(), routes, from_tokens, transposed)
        return triton_rows.sum_by_token(output, routes) if to_tokens else output
    output = inputs.new_zeros(len(routes.tokens), stack.shape[2 if transposed else 1])
    for expert, rows in rows_by_expert(routes):
        matrix = stack[expert] if transposed else stack[expert].t()
        torch.mm(inputs[routes.tokens[rows]] if from_tokens else inputs[rows], matrix, out=output[rows])
    return routes.to_tokens(output).to(output.dtype) if to_tokens else output


@multiply.register_fake
def _shape_of_product(
    inputs: Tensor, stack: Tensor, parts: list[Tensor], from_tokens: bool, to_tokens: bool, transposed: bool, fast: bool
) -> Tensor:
    routes = Routes(*parts)
    return inputs.new_empty((routes.rows if to_tokens else routes.tokens).shape[0], stack.shape[2 if transposed else 1])


@torch.library.custom_op("megatrain::experts_multiply_through_gate", mutates_args=())
def multiply_through_gate(
    inputs: Tensor,
    stack: Tensor,
    bias: Tensor | None,
    row_weights: Tensor,
    parts: list[Tensor],
    interleaved: bool,
    slope: float,
    limit: float,
    shift: float,
    transposed: bool,
    for_backward: bool,
    fast: bool,
) -> list[Tensor]:
    """The gate's weighted output, and its input, which is empty unless `for_backward`. Only used rows are defined."""
    routes = Routes(*parts)
    gate = Gate(interleaved, slope, limit, shift)
    stack, transposed = _as_it_lies(stack, transposed)
    if fast and (interleaved or not transposed):  # the kernel takes halves only as runs of rows
        from megatrain_cli.models.ops.experts import triton_matmuls

        operands = inputs.contiguous(), stack.contiguous(), bias if bias is None else bias.contiguous(), row_weights
        return triton_matmuls.multiply_through_gate(*operands, routes, gate, transposed, for_backward)
    ungated = multiply(inputs, stack, parts, True, False, transposed, fast)
    if bias is not None:
        ungated += bias[routes.experts.clamp(max=len(bias) - 1)]
    output = (gate(ungated.float()) * row_weights[:, None]).to(inputs.dtype)
    return [output, ungated if for_backward else ungated.new_empty(0)]


@multiply_through_gate.register_fake
def _shapes_of_gated(
    inputs: Tensor, stack: Tensor, bias: Tensor | None, row_weights: Tensor, *others: Any
) -> list[Tensor]:
    *_, transposed, for_backward, _ = others
    width = stack.shape[2 if transposed else 1]
    row_count = row_weights.shape[0]
    return [inputs.new_empty(row_count, width // 2), inputs.new_empty((row_count, width) if for_backward else 0)]


@torch.library.custom_op("megatrain::experts_gate_gradients", mutates_args=())
def gate_gradients(
    grad_output: Tensor,
    ungated: Tensor,
    row_weights: Tensor,
    parts: list[Tensor],
    interleaved: bool,
    slope: float,
    limit: float,
    shift: float,
    fast: bool,
) -> list[Tensor]:
    """The gradients of the gate's input and of the rows' weights."""
    gate = Gate(interleaved, slope, limit, shift)
    if fast:
        from megatrain_cli.models.ops.experts import triton_rows

        return triton_rows.gate_gradients(grad_output.contiguous(), ungated, row_weights, Routes(*parts), gate)
    grad_ungated = gate.input_gradient(ungated.float(), grad_output * row_weights[:, None])
    return [grad_ungated.to(ungated.dtype), (gate(ungated.float()) * grad_output).sum(1)]


@gate_gradients.register_fake
def _shapes_of_gate_gradients(grad_output: Tensor, ungated: Tensor, row_weights: Tensor, *_: Any) -> list[Tensor]:
    return [torch.empty_like(ungated), torch.empty_like(row_weights)]


@torch.library.custom_op("megatrain::experts_add_products", mutates_args=("total",))
def add_products(
    total: Tensor, left: Tensor, right: Tensor, parts: list[Tensor], gathers_left: bool, gathers_right: bool, fast: bool
) -> None:
    """Adds to each expert's matrix in `total` its rows of `left`, transposed, times its rows of `right`."""
    routes = Routes(*parts)
    if fast:
        from megatrain_cli.models.ops.experts import triton_matmuls

        triton_matmuls.add_products(total, left.contiguous(), right.contiguous(), routes, gathers_left, gathers_right)
        return
    for expert, rows in rows_by_expert(routes):
        left_rows = left[routes.tokens[rows]] if gathers_left else left[rows]
        right_rows = right[routes.tokens[rows]] if gathers_right else right[rows]
        total[expert] += left_rows.t() @ right_rows


def _as_it_lies(stack: Tensor, transposed: bool) -> tuple[Tensor, bool]:
    """A decoded stack may be a transposed view. The kernels read either way, so it need not be copied."""
    if not stack.is_contiguous() and stack.mT.is_contiguous():
        return stack.mT, not transposed
    return stack, transposed
