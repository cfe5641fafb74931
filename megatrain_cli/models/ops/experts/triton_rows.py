"""The experts' Triton kernels that do no matmul. A program takes one row."""

# mypy: allow-untyped-defs, allow-incomplete-defs
# Triton reads a kernel's annotations itself, and has no Python type for a pointer.

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatrain_cli.models.ops.experts.gates import Gate
from megatrain_cli.models.ops.experts.routes import Routes

_BLOCK = 1024  # values of a row at once, at the most


def sum_by_token(by_row: Tensor, routes: Routes) -> Tensor:
    tokens, choices = routes.rows.shape
    width = by_row.shape[1]
    output = by_row.new_empty(tokens, width)
    _sum_by_token[tokens, triton.cdiv(width, _BLOCK)](by_row, routes.rows, output, choices, width, _BLOCK)
    return output


@triton.jit
def _sum_by_token(by_row, rows, output, choices: tl.constexpr, width: tl.constexpr, block: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * block + tl.arange(0, block)
    total = tl.zeros((block,), tl.float32)
    for choice in tl.static_range(choices):
        total += tl.load(by_row + tl.load(rows + token * choices + choice) * width + columns, columns < width, 0.0)
    tl.store(output + token * width + columns, total, columns < width)


def gate_gradients(
    grad_output: Tensor, ungated: Tensor, row_weights: Tensor, routes: Routes, gate: Gate
) -> list[Tensor]:
    row_count, width = grad_output.shape
    results = [torch.empty_like(ungated), torch.empty_like(row_weights)]
    block = min(_BLOCK, triton.next_power_of_2(width))
    operands = grad_output, ungated, row_weights, routes.starts[-1:]
    _gate_gradients[(row_count,)](*operands, *results, *gate, width, block, num_warps=max(1, block // 256))
    return results


@triton.jit
def gate_factors(gate, up, slope: tl.constexpr, limit: tl.constexpr, shift: tl.constexpr):
    """The three factors of a gate's output, in fp32. A NaN stays one."""
    gate = tl.minimum(gate.to(tl.float32), limit, tl.PropagateNan.ALL)
    return gate, tl.sigmoid(slope * gate), tl.clamp(up.to(tl.float32), -limit, limit, tl.PropagateNan.ALL) + shift


@triton.jit(do_not_specialize_on_alignment=["used_rows"])
def _gate_gradients(
    grad_output,
    ungated,
    row_weights,
    used_rows,
    grad_ungated,
    grad_row_weights,
    interleaved: tl.constexpr,
    slope: tl.constexpr,
    limit: tl.constexpr,
    shift: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    is_used = row < tl.load(used_rows)  # the others hold anything, and get gradients of zero
    weight = tl.load(row_weights + row)
    ungated += row * 2 * width
    grad_ungated += row * 2 * width
    products = tl.zeros((block,), tl.float32)
    for start in tl.static_range(0, width, block):
        columns = start + tl.arange(0, block)
        inside = columns < width
        pairs = 2 * start + tl.arange(0, 2 * block)
        gradient = tl.load(grad_output + row * width + columns, inside & is_used, 0.0).to(tl.float32)
        if interleaved:
            gate, up = tl.load(ungated + pairs, (pairs < 2 * width) & is_used, 0.0).reshape(block, 2).split()
        else:
            gate = tl.load(ungated + columns, inside & is_used, 0.0)
            up = tl.load(ungated + width + columns, inside & is_used, 0.0)
        clamped, sigmoid, shifted = gate_factors(gate, up, slope, limit, shift)
        products += gradient * clamped * sigmoid * shifted
        gradient *= weight * sigmoid
        grad_gate = tl.where(
            gate.to(tl.float32) > limit, 0.0, gradient * (1 + slope * clamped * (1 - sigmoid)) * shifted
        )
        grad_up = tl.where(tl.abs(up.to(tl.float32)) > limit, 0.0, gradient * clamped)
        if interleaved:
            tl.store(grad_ungated + pairs, tl.interleave(grad_gate, grad_up), pairs < 2 * width)
        else:
            tl.store(grad_ungated + columns, grad_gate, inside)
            tl.store(grad_ungated + width + columns, grad_up, inside)
    tl.store(grad_row_weights + row, tl.sum(products))
