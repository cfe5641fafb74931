"""The experts' FP8 casts and grouped matmuls as Triton kernels. fp8.py has their twins, and says what is scaled how.

Tensor cores read FP8 fast only along the axis that is summed over, so the casts lay each operand out that way.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs
# Triton reads a kernel's annotations itself, and has no Python type for a pointer.

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatrain_cli.core.buffers import EXPERT_TILE
from megatrain_cli.models.ops.experts.routes import Routes
from megatrain_cli.models.ops.experts.triton_tiles import (
    Tiling,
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
from megatrain_cli.models.ops.fp8.casts import FP8, scale_for

# Tensor cores keep about 14 bits of a sum of FP8 products. A sum of more terms than this is carried in fp32 registers.
_LONGEST_SHORT_SUM = 4096
_CAST_BLOCK = 128  # rows and columns


def _tiling(*operands: Tensor, in_fp32: bool) -> Tiling:
    """That of bf16, with steps of as many bytes. A sum in fp32 takes a second tile of registers, so it is narrower."""
    tiling = tiling_for(*operands)
    tiling = tiling._replace(step=2 * tiling.step)
    return tiling._replace(width=EXPERT_TILE, warps=8) if in_fp32 else tiling


def cast_stack(stack: Tensor, factors: Tensor, codes: Tensor | None, transposed: Tensor | None) -> None:
    """Writes a contiguous stack's codes as it lies, and transposed, where there is a tensor for each."""
    count, height, width = stack.shape
    grid = triton.cdiv(width, _CAST_BLOCK), triton.cdiv(height, _CAST_BLOCK), count
    _cast_stack[grid](stack, factors, codes, transposed, height, width, _CAST_BLOCK, num_warps=8)


@triton.jit
def _cast_stack(stack, factors, codes, transposed, height: tl.constexpr, width: tl.constexpr, block: tl.constexpr):
    expert = tl.program_id(2)
    start = expert.to(tl.int64) * (height * width)
    rows = tl.program_id(1) * block + tl.arange(0, block)[:, None]
    columns = tl.program_id(0) * block + tl.arange(0, block)[None, :]
    inside = (rows < height) & (columns < width)
    values = tl.load(stack + start + (rows * width + columns), inside).to(tl.float32) * tl.load(factors + expert)
    if codes is not None:
        tl.store(codes + start + (rows * width + columns), values.to(codes.dtype.element_ty), inside)
    if transposed is not None:
        tl.store(transposed + start + (columns * height + rows), values.to(transposed.dtype.element_ty), inside)


def cast_columns(values: Tensor, routes: Routes, gathers: bool) -> tuple[Tensor, Tensor]:
    """The rows' codes as [tiles, columns, rows of a tile], and their scales as [experts, columns].

    Rows of padding get zeros. Only used tiles are defined.
    """
    largest = values.new_zeros(len(routes.counts), values.shape[1], dtype=torch.float32)
    _pass_over_tiles(values, largest.view(torch.int32), None, routes, gathers)
    scales = scale_for(largest)
    codes = values.new_empty(len(routes.tokens) // EXPERT_TILE, values.shape[1], EXPERT_TILE, dtype=FP8)
    _pass_over_tiles(values, scales.reciprocal(), codes, routes, gathers)
    return codes, scales


def _pass_over_tiles(values: Tensor, by_column: Tensor, codes: Tensor | None, routes: Routes, gathers: bool) -> None:
    size = values.shape[1]
    # All tiles take the same columns together, so that a token's later choices find it in the cache.
    _measure_or_cast[len(routes.tokens) // EXPERT_TILE, triton.cdiv(size, _CAST_BLOCK)](
        *(values, by_column, codes),
        *(routes.tokens, routes.experts, routes.starts, routes.counts, routes.starts[-1:]),
        *(size, gathers, EXPERT_TILE, _CAST_BLOCK),
        num_warps=8,
    )


@triton.jit(do_not_specialize_on_alignment=["used_rows"])
def _measure_or_cast(
    values,
    by_column,
    codes,
    tokens,
    experts,
    starts,
    counts,
    used_rows,
    size: tl.constexpr,
    gathers: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
):
    """Without `codes`, it raises `by_column` to the tile's largest magnitudes. With them, that has the factors."""
    first_row = tl.program_id(0) * height
    if first_row >= tl.load(used_rows):
        return
    expert = tl.load(experts + first_row)
    first_column = tl.program_id(1) * width
    columns = first_column + tl.arange(0, width)
    rows = tl.arange(0, height)[:, None]
    sources = sources_of(tokens, first_row, gathers, height)
    block = load_rows(values, sources, first_row, first_column, size, False, width).to(tl.float32)
    block = tl.where(first_row + rows < tl.load(starts + expert) + tl.load(counts + expert), block, 0.0)
    by_column += expert * size + columns
    if codes is None:
        # Magnitudes are in the same order as their bits, among which a NaN is the largest.
        largest = tl.max(tl.abs(block).to(tl.int32, bitcast=True), 0)
        tl.atomic_max(by_column, largest, columns < size, sem="relaxed")
    else:
        block *= tl.load(by_column, columns < size)[None, :]
        places = codes + first_row.to(tl.int64) * size + (columns[None, :] * height + rows)
        tl.store(places, block.to(codes.dtype.element_ty), columns[None, :] < size)


def multiply(
    inputs: Tensor,
    input_scales: Tensor,
    stack: Tensor,
    stack_scales: Tensor,
    routes: Routes,
    gathers: bool,
    dtype: torch.dtype,
) -> Tensor:
    """Each row times its expert's matrix. The stack is [experts, outputs, inputs]."""
    row_count = len(routes.tokens)
    _, outputs, depth = stack.shape
    output = inputs.new_empty(row_count, outputs, dtype=dtype)
    in_fp32 = depth > _LONGEST_SHORT_SUM
    width, step, warps, stages, tma = _tiling(inputs, stack, output, in_fp32=in_fp32)
    programs = triton.cdiv(row_count, EXPERT_TILE) * triton.cdiv(outputs, width)
    if tma:
        programs = min(programs, properties(inputs.device).multi_processor_count)
    _multiply[(programs,)](
        blocks_of(inputs, [EXPERT_TILE, step], tma and not gathers),
        blocks_of(stack, [1, width, step], tma),
        blocks_of(output, [EXPERT_TILE, width // 2], tma),
        *(output, input_scales, stack_scales, row_count),
        *(routes.tokens, routes.experts, routes.starts[-1:]),
        *(outputs, depth, gathers, in_fp32),
        *(tma, EXPERT_TILE, width, step),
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
    input_scales,
    stack_scales,
    row_count,
    tokens,
    experts,
    used_rows,
    outputs: tl.constexpr,
    depth: tl.constexpr,
    gathers: tl.constexpr,
    in_fp32: tl.constexpr,
    tma: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    step: tl.constexpr,
):
    column_tiles: tl.constexpr = (outputs + width - 1) // width
    row_tiles = tl.load(used_rows) // height
    for tile in tl.range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0), flatten=tma and not in_fp32):
        row_tile, column_tile = place_of(tile, row_tiles, column_tiles)
        first_row = row_tile * height
        first_column = column_tile * width
        expert = tl.load(experts + first_row)
        sources = sources_of(tokens, first_row, gathers, height)
        stack_scale = tl.load(stack_scales + expert)
        total = tl.zeros((height, width), tl.float32)
        for start in range(0, depth, step):
            left = load_rows(inputs, sources, first_row, start, depth, tma and not gathers, step)
            right = load_matrix(stack, expert, start, first_column, outputs, depth, False, tma, step, width)
            if in_fp32:  # without a factor here, the compiler would hand the sum back to the tensor cores
                total += tl.dot(left, right) * stack_scale
            else:
                total = tl.dot(left, right, total)
        scales = tl.load(input_scales + sources_of(tokens, first_row, gathers, height))
        if not in_fp32:
            scales *= stack_scale
        first, second = halves((total * scales[:, None]).to(output.dtype.element_ty))
        store_block(output_blocks, first, first_row, first_column, outputs, tma)
        store_block(output_blocks, second, first_row, first_column + width // 2, outputs, tma)
    zero_unused_rows(output, row_tiles * height, row_count, outputs)


def add_products(
    total: Tensor, left: Tensor, left_scales: Tensor, right: Tensor, right_scales: Tensor, routes: Routes
) -> None:
    """Adds to each expert's matrix the product of its tiles, which `cast_columns` has made."""
    count, left_width, right_width = total.shape
    # An expert may have any number of rows. And the terms of a gradient often agree in sign, which loses the most.
    width, step, warps, stages, tma = _tiling(left, right, in_fp32=True)
    _add_products[triton.cdiv(left_width, width) * triton.cdiv(right_width, width), count](
        blocks_of(left, [1, width, step], tma),
        blocks_of(right, [1, width, step], tma),
        *(total, left_scales, right_scales, routes.starts, routes.counts),
        *(left_width, right_width, EXPERT_TILE),
        *(tma, width, step),
        num_warps=warps,
        num_stages=stages,
    )


@triton.jit
def _add_products(
    left,
    right,
    total,
    left_scales,
    right_scales,
    starts,
    counts,
    left_width: tl.constexpr,
    right_width: tl.constexpr,
    tile_rows: tl.constexpr,
    tma: tl.constexpr,
    width: tl.constexpr,
    step: tl.constexpr,
):
    expert = tl.program_id(1)
    count = tl.load(counts + expert)
    if count == 0:
        return
    first_tile = tl.load(starts + expert) // tile_rows
    row_tile, column_tile = place_of(tl.program_id(0), tl.cdiv(left_width, width), tl.cdiv(right_width, width))
    first_row = row_tile * width
    first_column = column_tile * width
    rows = first_row + tl.arange(0, width)[:, None]
    columns = first_column + tl.arange(0, width)[None, :]
    row_scales = tl.load(left_scales + expert * left_width + rows, rows < left_width)
    product = tl.zeros((width, width), tl.float32)
    steps: tl.constexpr = tile_rows // step
    for done in range(tl.cdiv(count, step)):
        tile = first_tile + done // steps
        start = done % steps * step
        left_block = load_matrix(left, tile, start, first_row, left_width, tile_rows, False, tma, step, width)
        right_block = load_matrix(right, tile, start, first_column, right_width, tile_rows, False, tma, step, width)
        product += tl.dot(left_block.T, right_block) * row_scales
    product *= tl.load(right_scales + expert * right_width + columns, columns < right_width)
    places = total + expert.to(tl.int64) * (left_width * right_width) + (rows * right_width + columns)
    # Only this program adds here, so the order is fixed. An atomic add spares it the wait for a load.
    tl.atomic_add(places, product, (rows < left_width) & (columns < right_width), sem="relaxed")
