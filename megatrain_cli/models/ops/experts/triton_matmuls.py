"""The experts' grouped matmuls as Triton kernels. One launch serves all experts, and the host reads nothing.

On Hopper, the tensor memory accelerator (TMA) moves each operand that is not gathered. Nothing is tuned at run time.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs
# Triton reads a kernel's annotations itself, and has no Python type for a pointer.

import triton
import triton.language as tl
from torch import Tensor

from megatrain_cli.core.buffers import EXPERT_TILE
from megatrain_cli.models.ops.experts.gates import Gate
from megatrain_cli.models.ops.experts.routes import Routes
from megatrain_cli.models.ops.experts.triton_rows import gate_factors
from megatrain_cli.models.ops.experts.triton_tiles import (
    blocks_of,
    halves,
    load_matrix,
    load_rows,
    place_of,
    properties,
    sources_of,
    store_block,
    tiling_for,
    zero_unused_rows,
)


def multiply(inputs: Tensor, stack: Tensor, routes: Routes, gathers: bool, transposed: bool) -> Tensor:
    output = inputs.new_empty(len(routes.tokens), stack.shape[2 if transposed else 1])
    row_count, outputs = output.shape
    height = routes.tile
    width, step, warps, stages, tma = tiling_for(inputs, stack, output, height=height)
    programs = triton.cdiv(row_count, height) * triton.cdiv(outputs, width)
    if tma:  # a program on each multiprocessor, which fetches its next tile while it ends the last
        programs = min(programs, properties(inputs.device).multi_processor_count)
    _multiply[(programs,)](
        blocks_of(inputs, [height, step], tma and not gathers),
        blocks_of(stack, [1, step, width] if transposed else [1, width, step], tma),
        blocks_of(output, [height, width // 2], tma),
        output,
        row_count,
        *(routes.tokens, routes.experts, routes.starts[-1:]),
        *(outputs, inputs.shape[1], gathers, transposed),
        *(tma, height, width, step),
        num_warps=warps,
        num_stages=stages,
    )
    return output


@triton.jit(do_not_specialize=["row_count"], do_not_specialize_on_alignment=["used_rows"])
def _multiply(
    inputs,
    stack,
    output_blocks,
    output,
    row_count,
    tokens,
    experts,
    used_rows,
    outputs: tl.constexpr,
    depth: tl.constexpr,
    gathers: tl.constexpr,
    transposed: tl.constexpr,
    tma: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    step: tl.constexpr,
):
    column_tiles: tl.constexpr = (outputs + width - 1) // width
    row_tiles = tl.load(used_rows) // height
    for tile in tl.range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0), flatten=tma):
        row_tile, column_tile = place_of(tile, row_tiles, column_tiles)
        first_row = row_tile * height
        first_column = column_tile * width
        expert = tl.load(experts + first_row)
        sources = sources_of(tokens, first_row, gathers, height)
        total = tl.zeros((height, width), tl.float32)
        for start in range(0, depth, step):
            left = load_rows(inputs, sources, first_row, start, depth, tma and not gathers, step)
            right = load_matrix(stack, expert, start, first_column, outputs, depth, transposed, tma, step, width)
            total = tl.dot(left, right, total)
        first, second = halves(total.to(output.dtype.element_ty))
        store_block(output_blocks, first, first_row, first_column, outputs, tma)
        store_block(output_blocks, second, first_row, first_column + width // 2, outputs, tma)
    zero_unused_rows(output, row_tiles * height, row_count, outputs)


def multiply_through_gate(
    inputs: Tensor,
    stack: Tensor,
    bias: Tensor | None,
    row_weights: Tensor,
    routes: Routes,
    gate: Gate,
    transposed: bool,
    for_backward: bool,
) -> list[Tensor]:
    row_count = len(routes.tokens)
    outputs = stack.shape[2 if transposed else 1]
    output = inputs.new_empty(row_count, outputs // 2)
    ungated = inputs.new_empty((row_count, outputs) if for_backward else 0)
    height = routes.tile
    width, step, warps, stages, tma = tiling_for(inputs, stack, output, height=height)
    if gate.interleaved:
        matrices = blocks_of(stack, [1, step, width] if transposed else [1, width, step], tma)
    else:  # a tile has the same columns of both halves
        matrices = blocks_of(stack.view(2 * len(stack), outputs // 2, -1), [2, width // 2, step], tma)
    _multiply_through_gate[(triton.cdiv(row_count, height) * triton.cdiv(outputs, width),)](
        inputs,
        matrices,
        bias,
        row_weights,
        blocks_of(output, [height, width // 2], tma),
        blocks_of(ungated, [height, width // 2], tma) if for_backward else None,
        *(routes.tokens, routes.experts, routes.starts[-1:]),
        *(outputs, inputs.shape[1], transposed),
        *gate,
        *(tma, height, width, step),
        num_warps=warps,
        num_stages=stages - 1 if tma else stages,
    )
    return [output, ungated]


@triton.jit(do_not_specialize_on_alignment=["used_rows"])
def _multiply_through_gate(
    inputs,
    stack,
    bias,
    row_weights,
    output,
    ungated,
    tokens,
    experts,
    used_rows,
    outputs: tl.constexpr,
    depth: tl.constexpr,
    transposed: tl.constexpr,
    interleaved: tl.constexpr,
    slope: tl.constexpr,
    limit: tl.constexpr,
    shift: tl.constexpr,
    tma: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    step: tl.constexpr,
):
    column_tiles: tl.constexpr = (outputs + width - 1) // width
    half: tl.constexpr = width // 2
    row_tiles = tl.load(used_rows) // height
    if tl.program_id(0) >= row_tiles * column_tiles:
        return
    row_tile, column_tile = place_of(tl.program_id(0), row_tiles, column_tiles)
    first_row = row_tile * height
    # Where the tile's two halves begin among the projection's outputs.
    first_column = column_tile * (width if interleaved else half)
    second_column = first_column + (half if interleaved else outputs // 2)
    within = tl.arange(0, width)
    columns = tl.where(within < half, first_column + within, second_column + within - half)
    expert = tl.load(experts + first_row)
    sources = sources_of(tokens, first_row, True, height)
    total = tl.zeros((height, width), tl.float32)
    for start in range(0, depth, step):
        left = load_rows(inputs, sources, first_row, start, depth, False, step)
        if interleaved:
            right = load_matrix(stack, expert, start, first_column, outputs, depth, transposed, tma, step, width)
        elif tma:
            right = stack.load([2 * expert, first_column, start]).reshape(width, step).T
        else:
            right = load_rows(stack, expert.to(tl.int64) * outputs + columns, 0, start, depth, False, step).T
        total = tl.dot(left, right, total)
    if bias is not None:
        total += tl.load(bias + expert * outputs + columns, columns < outputs, 0.0)[None, :]
    # Rounded before the gate, so that backward sees the values that forward did.
    rounded = total.to(inputs.dtype.element_ty)
    gate, up = halves(rounded)
    if ungated is not None:
        store_block(ungated, gate, first_row, first_column, outputs, tma)
        store_block(ungated, up, first_row, second_column, outputs, tma)
    if interleaved:
        gate, up = rounded.reshape(height, half, 2).split()
    clamped, sigmoid, shifted = gate_factors(gate, up, slope, limit, shift)
    weights = tl.load(row_weights + first_row + tl.arange(0, height))
    result = (clamped * sigmoid * shifted * weights[:, None]).to(inputs.dtype.element_ty)
    store_block(output, result, first_row, column_tile * half, outputs // 2, tma)


def add_products(
    total: Tensor, left: Tensor, right: Tensor, routes: Routes, gathers_left: bool, gathers_right: bool
) -> None:
    count, left_width, right_width = total.shape
    longer, step, _, stages, tma = tiling_for(left, right)
    height, width = (longer, EXPERT_TILE) if gathers_right else (EXPERT_TILE, longer)  # gather the smaller block
    if gathers_left or gathers_right:  # Triton gives half of the stages to loading the indices
        stages = 2 * stages - 1
    _add_products[triton.cdiv(left_width, height) * triton.cdiv(right_width, width), count](
        blocks_of(left, [step, height], tma and not gathers_left),
        blocks_of(right, [step, width], tma and not gathers_right),
        total,
        *(routes.tokens, routes.starts, routes.counts),
        *(left_width, right_width, gathers_left, gathers_right),
        *(tma, height, width, step),
        num_warps=8,  # with fewer, the addresses of the sum do not fit in registers
        num_stages=stages,
    )


@triton.jit
def _add_products(
    left,
    right,
    total,
    tokens,
    starts,
    counts,
    left_width: tl.constexpr,
    right_width: tl.constexpr,
    gathers_left: tl.constexpr,
    gathers_right: tl.constexpr,
    tma: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    step: tl.constexpr,
):
    expert = tl.program_id(1)
    count = tl.load(counts + expert)
    if count == 0:
        return
    start = tl.multiple_of(tl.load(starts + expert), step)
    row_tile, column_tile = place_of(tl.program_id(0), tl.cdiv(left_width, height), tl.cdiv(right_width, width))
    product = tl.zeros((height, width), tl.float32)
    for done in range(0, count, step):
        first = start + done
        sources = sources_of(tokens, first, gathers_left, step)
        left_block = load_rows(left, sources, first, row_tile * height, left_width, tma and not gathers_left, height)
        sources = sources_of(tokens, first, gathers_right, step)
        right_block = load_rows(
            right, sources, first, column_tile * width, right_width, tma and not gathers_right, width
        )
        product = tl.dot(left_block.T, right_block, product)
    rows = row_tile * height + tl.arange(0, height)[:, None]
    columns = column_tile * width + tl.arange(0, width)[None, :]
    places = total + expert.to(tl.int64) * (left_width * right_width) + (rows * right_width + columns)
    # Only this program adds here, so the order is fixed. An atomic add spares it the wait for a load.
    tl.atomic_add(places, product, (rows < left_width) & (columns < right_width), sem="relaxed")
