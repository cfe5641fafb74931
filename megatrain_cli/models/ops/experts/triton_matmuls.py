"""The grouped matmuls of matmuls.py as Triton kernels. One launch serves all experts, and the host reads nothing."""

# mypy: allow-untyped-defs, allow-incomplete-defs
# Triton reads a kernel's annotations itself, and knows no Python type for a pointer.

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from megatrain_cli.models.ops.experts.routes import Routes


@dataclass(frozen=True)
class Tiling:
    """A program's tile of the result, and the step that it takes along the axis of the sum."""

    height: int
    width: int
    step: int
    warps: int
    stages: int
    tma: bool = False
    persistent: int = 0
    add: int = 0


_PORTABLE = Tiling(128, 128, 32, 4, 4)


def multiply(
    output: Tensor,
    inputs: Tensor,
    stack: Tensor,
    routes: Routes,
    gathers: bool,
    transposed: bool,
    tiling: Tiling = _PORTABLE,
) -> None:
    row_count, outputs = output.shape
    depth = inputs.shape[1]
    tiles = triton.cdiv(row_count, tiling.height) * triton.cdiv(outputs, tiling.width)
    operands: list[Any] = [inputs, stack, output]
    if tiling.tma:
        block = [1, tiling.step, tiling.width] if transposed else [1, tiling.width, tiling.step]
        operands[1] = TensorDescriptor.from_tensor(stack, block)
        operands[2] = TensorDescriptor.from_tensor(output, [tiling.height, tiling.width // 2])
        if not gathers:
            operands[0] = TensorDescriptor.from_tensor(inputs, [tiling.height, tiling.step])
    programs = min(tiles, 132 * tiling.persistent) if tiling.persistent else tiles
    _multiply[(programs,)](
        *operands,
        output,
        routes.tokens,
        routes.experts,
        routes.starts[-1:],
        row_count,
        outputs,
        depth,
        gathers,
        transposed,
        tiling.tma,
        tiling.persistent > 0,
        tiling.height,
        tiling.width,
        tiling.step,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )


@triton.jit
def _place_of(tile, row_tiles, column_tiles):
    """A tile's row and column. Eight rows of tiles go together, so that they find their matrix in the cache."""
    first = tile // (8 * column_tiles) * 8
    height = tl.minimum(row_tiles - first, 8)
    within = tile % (8 * column_tiles)
    return first + within % height, within // height


@triton.jit
def _load(pointers, index, size: tl.constexpr, block: tl.constexpr):
    """Loads a block, with zeros where `index` is past `size`. A mask costs time, so there is none if blocks fit."""
    return tl.load(pointers) if size % block == 0 else tl.load(pointers, index < size, 0.0)


@triton.jit(do_not_specialize=["row_count"], do_not_specialize_on_alignment=["used_rows"])
def _multiply(
    inputs,
    stack,
    output,
    raw_output,
    tokens,
    experts,
    used_rows,
    row_count,
    outputs: tl.constexpr,
    depth: tl.constexpr,
    gathers: tl.constexpr,
    transposed: tl.constexpr,
    tma: tl.constexpr,
    persistent: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    step: tl.constexpr,
):
    column_tiles: tl.constexpr = (outputs + width - 1) // width
    row_tiles = tl.load(used_rows) // height
    for tile in tl.range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0), flatten=persistent):
        row_tile, column_tile = _place_of(tile, row_tiles, column_tiles)
        first_row = row_tile * height
        first_column = column_tile * width
        rows = first_row + tl.arange(0, height)
        columns = first_column + tl.arange(0, width)
        expert = tl.load(experts + first_row)
        sources = tl.load(tokens + rows) if gathers else rows
        total = tl.zeros((height, width), tl.float32)
        for start in range(0, depth, step):
            along = start + tl.arange(0, step)
            if tma and not gathers:
                left = inputs.load([first_row, start])
            else:
                left = _load(
                    inputs + sources.to(tl.int64)[:, None] * depth + along[None, :], along[None, :], depth, step
                )
            if tma and transposed:
                right = stack.load([expert, start, first_column]).reshape(step, width)
            elif tma:
                right = stack.load([expert, first_column, start]).reshape(width, step).T
            else:
                matrix = stack + expert.to(tl.int64) * (outputs * depth)
                wrapped = columns % outputs
                if transposed:
                    places = along[:, None] * outputs + wrapped[None, :]
                else:
                    places = along[:, None] + wrapped[None, :] * depth
                right = _load(matrix + places, along[:, None], depth, step)
            total = tl.dot(left, right, total)
        result = total.to(raw_output.dtype.element_ty)
        if tma:
            first, second = result.reshape(height, 2, width // 2).permute(0, 2, 1).split()
            output.store([first_row, first_column], first)
            output.store([first_row, first_column + width // 2], second)
        else:
            tl.store(
                output + rows.to(tl.int64)[:, None] * outputs + columns[None, :], result, columns[None, :] < outputs
            )
    # The rows that no expert has are zeroed, since what is computed from them must stay finite.
    for row in range(row_tiles * height + tl.program_id(0), row_count, tl.num_programs(0)):
        for start in range(0, outputs, 1024):
            span = start + tl.arange(0, 1024)
            tl.store(raw_output + tl.cast(row, tl.int64) * outputs + span, 0.0, span < outputs)


def add_products(
    total: Tensor,
    left: Tensor,
    right: Tensor,
    routes: Routes,
    gathers_left: bool,
    gathers_right: bool,
    tiling: Tiling = _PORTABLE,
) -> None:
    count, left_width, right_width = total.shape
    tiles = triton.cdiv(left_width, tiling.height) * triton.cdiv(right_width, tiling.width)
    operands: list[Any] = [left, right, total]
    if tiling.tma and not gathers_left:
        operands[0] = TensorDescriptor.from_tensor(left, [tiling.step, tiling.height])
    if tiling.tma and not gathers_right:
        operands[1] = TensorDescriptor.from_tensor(right, [tiling.step, tiling.width])
    if tiling.add == 2:
        operands[2] = TensorDescriptor.from_tensor(total, [1, tiling.height, tiling.width])
    _add_products[(tiles, count)](
        *operands,
        routes.tokens,
        routes.starts,
        routes.counts,
        left_width,
        right_width,
        gathers_left,
        gathers_right,
        tiling.tma,
        tiling.add,
        tiling.height,
        tiling.width,
        tiling.step,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )


@triton.jit
def _rows_of(
    operand,
    tokens,
    first_row,
    first_column,
    size: tl.constexpr,
    gathers: tl.constexpr,
    tma: tl.constexpr,
    step: tl.constexpr,
    width: tl.constexpr,
):
    """A block of [step, width] of an operand."""
    if tma and not gathers:
        block = operand.load([first_row, first_column])
    else:
        rows = first_row + tl.arange(0, step)
        sources = tl.load(tokens + rows) if gathers else rows
        columns = first_column + tl.arange(0, width)[None, :]
        block = _load(operand + sources.to(tl.int64)[:, None] * size + columns, columns, size, width)
    return block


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
    add: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    step: tl.constexpr,
):
    expert = tl.program_id(1)
    count = tl.load(counts + expert)
    if count > 0:
        start = tl.multiple_of(tl.load(starts + expert), step)
        row_tile, column_tile = _place_of(tl.program_id(0), tl.cdiv(left_width, height), tl.cdiv(right_width, width))
        first_row = row_tile * height
        first_column = column_tile * width
        product = tl.zeros((height, width), tl.float32)
        for done in range(0, count, step):
            left_block = _rows_of(left, tokens, start + done, first_row, left_width, gathers_left, tma, step, height)
            right_block = _rows_of(
                right, tokens, start + done, first_column, right_width, gathers_right, tma, step, width
            )
            product = tl.dot(left_block.T, right_block, product)
        if add == 2:
            total.atomic_add([expert, first_row, first_column], product.reshape(1, height, width))
        else:
            rows = first_row + tl.arange(0, height)[:, None]
            columns = first_column + tl.arange(0, width)[None, :]
            places = total + expert.to(tl.int64) * (left_width * right_width) + (rows * right_width + columns)
            inside = (rows < left_width) & (columns < right_width)
            if add == 1:
                tl.atomic_add(places, product, inside, sem="relaxed")
            else:
                tl.store(places, tl.load(places, inside) + product, inside)
