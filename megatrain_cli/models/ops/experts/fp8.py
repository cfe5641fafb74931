"""The experts' operators in FP8. Each runs Triton kernels if `fast`, or else its twin, which emulates them in a loop.

A scale must be constant along the axis that a matmul sums over. So an expert's matrix has one scale, which serves both
directions, and so has each row that meets it. The matrix's gradient is a sum over the expert's rows, and for that they
are cast again, with a scale for each column.
"""

import torch
from torch import Tensor

from megatrain_cli.models.ops.experts.routes import Routes, rows_by_expert
from megatrain_cli.models.ops.fp8.casts import (
    FP8,
    CastWeight,
    cast_rows,
    emulated_product,
    scale_for,
    to_codes,
)


def cast_stack(stack: Tensor, into: CastWeight, fast: bool, headroom: float = 1.0) -> None:
    """Casts [experts, outputs, inputs], which may be a transposed view, with no temporary as large as the stack."""
    into.scales.copy_(headroom * scale_for(torch.linalg.vector_norm(stack, torch.inf, dim=(1, 2))))
    factors = into.scales.reciprocal()
    if fast:
        from megatrain_cli.models.ops.experts import triton_fp8

        if stack.mT.is_contiguous():
            triton_fp8.cast_stack(stack.mT, factors, into.transposed, into.codes)
        else:
            triton_fp8.cast_stack(stack.contiguous(), factors, into.codes, into.transposed)
        return
    for matrix, factor, codes in zip(stack, factors[:, None], into.codes, strict=True):
        codes.copy_(to_codes(matrix, factor))
    if into.transposed is not None:
        into.transposed.view(torch.uint8).copy_(into.codes.view(torch.uint8).mT)


def multiply(
    inputs: Tensor, codes: Tensor, scales: Tensor, parts: list[Tensor], from_tokens: bool, to_tokens: bool, fast: bool
) -> Tensor:
    """As `operators.multiply`, by a stack's codes. The inputs are cast outside the operator, so that this is fused."""
    output: Tensor = _multiply(*cast_rows(inputs), codes, scales, parts, from_tokens, to_tokens, inputs.dtype, fast)
    return output


@torch.library.custom_op("megatrain::experts_multiply_in_fp8", mutates_args=())
def _multiply(
    inputs: Tensor,
    input_scales: Tensor,
    stack: Tensor,
    stack_scales: Tensor,
    parts: list[Tensor],
    from_tokens: bool,
    to_tokens: bool,
    dtype: torch.dtype,
    fast: bool,
) -> Tensor:
    routes = Routes(*parts)
    if fast:
        from megatrain_cli.models.ops.experts import triton_fp8, triton_rows

        operands = inputs.contiguous(), input_scales.contiguous(), stack, stack_scales
        output = triton_fp8.multiply(*operands, routes, from_tokens, dtype)
        return triton_rows.sum_by_token(output, routes) if to_tokens else output
    output = inputs.new_zeros(len(routes.tokens), stack.shape[1], dtype=dtype)
    for expert, rows in rows_by_expert(routes):
        sources = routes.tokens[rows] if from_tokens else rows
        product = emulated_product(inputs.view(torch.uint8)[sources].view(FP8), stack[expert])
        output[rows] = product * (input_scales[sources] * stack_scales[expert])
    return routes.to_tokens(output).to(dtype) if to_tokens else output


@_multiply.register_fake
def _shape_of_product(
    inputs: Tensor,
    input_scales: Tensor,
    stack: Tensor,
    stack_scales: Tensor,
    parts: list[Tensor],
    from_tokens: bool,
    to_tokens: bool,
    dtype: torch.dtype,
    fast: bool,
) -> Tensor:
    routes = Routes(*parts)
    return inputs.new_empty((routes.rows if to_tokens else routes.tokens).shape[0], stack.shape[1], dtype=dtype)


@torch.library.custom_op("megatrain::experts_add_products_in_fp8", mutates_args=("total",))
def add_products(
    total: Tensor, left: Tensor, right: Tensor, parts: list[Tensor], gathers_left: bool, gathers_right: bool, fast: bool
) -> None:
    """As `operators.add_products`. It casts both operands."""
    routes = Routes(*parts)
    if fast:
        from megatrain_cli.models.ops.experts import triton_fp8

        left_cast = triton_fp8.cast_columns(left.contiguous(), routes, gathers_left)
        right_cast = triton_fp8.cast_columns(right.contiguous(), routes, gathers_right)
        triton_fp8.add_products(total, *left_cast, *right_cast, routes)
        return
    for expert, rows in rows_by_expert(routes):
        left_columns = cast_rows(left[routes.tokens[rows] if gathers_left else rows].t())
        right_columns = cast_rows(right[routes.tokens[rows] if gathers_right else rows].t())
        product = emulated_product(left_columns.codes, right_columns.codes)
        total[expert].addcmul_(product * left_columns.scales, right_columns.scales.t())
