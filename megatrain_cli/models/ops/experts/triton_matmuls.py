"""The experts' grouped matmuls as Triton kernels. One launch serves all experts, and the host reads nothing.

On Hopper, the tensor memory accelerator (TMA) moves each operand that is not gathered. Nothing is tuned at run time.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs
# Triton reads a kernel's annotations itself, and has no Python type for a pointer.

from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from megatrain_cli.core.buffers import EXPERT_TILE, FEW_TOKENS_TILE
from megatrain_cli.models.ops.experts.gates import Gate
from megatrain_cli.models.ops.experts.routes import Routes
from megatrain_cli.models.ops.experts.triton_rows import gate_factors

_TMA_ALIGNMENT = 16  # bytes


class Tiling(NamedTuple):
    """How a matmul is cut up. A program's tile of the result is as high as the routes'."""

    width: int
    step: int  # along the axis that is summed over
    warps: int
    stages: int  # steps whose operands are in shared memory at once
    tma: bool


HOPPER = Tiling(width=256, step=64, warps=8, stages=4, tma=True)
# Within the 99 KiB of shared memory that RTX cards have.
PORTABLE = Tiling(width=128, step=32, warps=4, stages=4, tma=False)
# The matrices are then all that is read. Narrow tiles share a few experts' among all processors.
FEW_TOKENS = Tiling(width=64, step=128, warps=4, stages=4, tma=False)


@cache
def _properties(device: torch.device) -> Any:
    return torch.cuda.get_device_properties(device)


def _tiling_for(*operands: Tensor, height: int = EXPERT_TILE) -> Tiling:
    if height == FEW_TOKENS_TILE:
        return FEW_TOKENS
    steps = (step for operand in operands for step in (operand.data_ptr(), operand.shape[-1] * operand.itemsize))
    aligned = all(step % _TMA_ALIGNMENT == 0 for step in steps)
    return HOPPER if aligned and _properties(operands[0].device).major == 9 else PORTABLE


def _blocks_of(operand: Tensor, block: list[int], tma: bool) -> Any:
    """The operand as a kernel takes it."""
    return TensorDescriptor.from_tensor(operand, block) if tma else operand


def multiply(inputs: Tensor, stack: Tensor, routes: Routes, gathers: bool, transposed: bool) -> Tensor:
    output = inputs.new_empty(len(routes.tokens), stack.shape[2 if transposed else 1])
    row_count, outputs = output.shape
    height = routes.tile
    width, step, warps, stages, tma = _tiling_for(inputs, stack, output, height=height)
    programs = triton.cdiv(row_count, height) * triton.cdiv(outputs, width)
    if tma:  # a program on each multiprocessor, which fetches its next tile while it ends the last
        programs = min(programs, _properties(inputs.device).multi_processor_count)
    _multiply[(programs,)](
        _blocks_of(inputs, [height, step], tma and not gathers),
        _blocks_of(stack, [1, step, width] if transposed else [1, width, step], tma),
        _blocks_of(output, [height, width // 2], tma),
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
        row_tile, column_tile = _place_of(tile, row_tiles, column_tiles)
        first_row = row_tile * height
        first_column = column_tile * width
        expert = tl.load(experts + first_row)
        sources = _sources(tokens, first_row, gathers, height)
        total = tl.zeros((height, width), tl.float32)
        for start in range(0, depth, step):
            left = _load_rows(inputs, sources, first_row, start, depth, tma and not gathers, step)
            right = _load_matrix(stack, expert, start, first_column, outputs, depth, transposed, tma, step, width)
            total = tl.dot(left, right, total)
        first, second = _halves(total.to(output.dtype.element_ty))
        _store(output_blocks, first, first_row, first_column, outputs, tma)
        _store(output_blocks, second, first_row, first_column + width // 2, outputs, tma)
    for row in range(row_tiles * height + tl.program_id(0), row_count, tl.num_programs(0)):
        for start in range(0, outputs, 1024):
            columns = start + tl.arange(0, 1024)
            tl.store(output + tl.cast(row, tl.int64) * outputs + columns, 0.0, columns < outputs)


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
    width, step, warps, stages, tma = _tiling_for(inputs, stack, output, height=height)
    if gate.interleaved:
        matrices = _blocks_of(stack, [1, step, width] if transposed else [1, width, step], tma)
    else:  # a tile has the same columns of both halves
        matrices = _blocks_of(stack.view(2 * len(stack), outputs // 2, -1), [2, width // 2, step], tma)
    _multiply_through_gate[(triton.cdiv(row_count, height) * triton.cdiv(outputs, width),)](
        inputs,
        matrices,
        bias,
        row_weights,
        _blocks_of(output, [height, width // 2], tma),
        _blocks_of(ungated, [height, width // 2], tma) if for_backward else None,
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
    row_tile, column_tile = _place_of(tl.program_id(0), row_tiles, column_tiles)
    first_row = row_tile * height
    # Where the tile's two halves begin among the projection's outputs.
    first_column = column_tile * (width if interleaved else half)
    second_column = first_column + (half if interleaved else outputs // 2)
    within = tl.arange(0, width)
    columns = tl.where(within < half, first_column + within, second_column + within - half)
    expert = tl.load(experts + first_row)
    sources = _sources(tokens, first_row, True, height)
    total = tl.zeros((height, width), tl.float32)
    for start in range(0, depth, step):
        left = _load_rows(inputs, sources, first_row, start, depth, False, step)
        if interleaved:
            right = _load_matrix(stack, expert, start, first_column, outputs, depth, transposed, tma, step, width)
        elif tma:
            right = stack.load([2 * expert, first_column, start]).reshape(width, step).T
        else:
            right = _load_rows(stack, expert.to(tl.int64) * outputs + columns, 0, start, depth, False, step).T
        total = tl.dot(left, right, total)
    if bias is not None:
        total += tl.load(bias + expert * outputs + columns, columns < outputs, 0.0)[None, :]
    # Rounded before the gate, so that backward sees the values that forward did.
    rounded = total.to(inputs.dtype.element_ty)
    gate, up = _halves(rounded)
    if ungated is not None:
        _store(ungated, gate, first_row, first_column, outputs, tma)
        _store(ungated, up, first_row, second_column, outputs, tma)
    if interleaved:
        gate, up = rounded.reshape(height, half, 2).split()
    clamped, sigmoid, shifted = gate_factors(gate, up, slope, limit, shift)
    weights = tl.load(row_weights + first_row + tl.arange(0, height))
    result = (clamped * sigmoid * shifted * weights[:, None]).to(inputs.dtype.element_ty)
    _store(output, result, first_row, column_tile * half, outputs // 2, tma)


def add_products(
    total: Tensor, left: Tensor, right: Tensor, routes: Routes, gathers_left: bool, gathers_right: bool
) -> None:
    count, left_width, right_width = total.shape
    longer, step, _, stages, tma = _tiling_for(left, right)
    height, width = (longer, EXPERT_TILE) if gathers_right else (EXPERT_TILE, longer)  # gather the smaller block
    if gathers_left or gathers_right:  # Triton gives half of the stages to loading the indices
        stages = 2 * stages - 1
    _add_products[triton.cdiv(left_width, height) * triton.cdiv(right_width, width), count](
        _blocks_of(left, [step, height], tma and not gathers_left),
        _blocks_of(right, [step, width], tma and not gathers_right),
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
    row_tile, column_tile = _place_of(tl.program_id(0), tl.cdiv(left_width, height), tl.cdiv(right_width, width))
    product = tl.zeros((height, width), tl.float32)
    for done in range(0, count, step):
        first = start + done
        sources = _sources(tokens, first, gathers_left, step)
        left_block = _load_rows(left, sources, first, row_tile * height, left_width, tma and not gathers_left, height)
        sources = _sources(tokens, first, gathers_right, step)
        right_block = _load_rows(
            right, sources, first, column_tile * width, right_width, tma and not gathers_right, width
        )
        product = tl.dot(left_block.T, right_block, product)
    rows = row_tile * height + tl.arange(0, height)[:, None]
    columns = column_tile * width + tl.arange(0, width)[None, :]
    places = total + expert.to(tl.int64) * (left_width * right_width) + (rows * right_width + columns)
    # Only this program adds here, so the order is fixed. An atomic add spares it the wait for a load.
    tl.atomic_add(places, product, (rows < left_width) & (columns < right_width), sem="relaxed")


@triton.jit
def _place_of(tile, row_tiles, column_tiles):
    """A tile's row and column. Eight rows of tiles go together, so that they find their matrix in the cache."""
    first = tile // (8 * column_tiles) * 8
    height = tl.minimum(row_tiles - first, 8)
    within = tile % (8 * column_tiles)
    return first + within % height, within // height


@triton.jit
def _sources(tokens, first_row, gathers: tl.constexpr, count: tl.constexpr):
    """Where an operand has these rows."""
    rows = first_row + tl.arange(0, count)
    return tl.load(tokens + rows) if gathers else rows


@triton.jit
def _load_rows(operand, sources, first_row, first_column, size: tl.constexpr, tma: tl.constexpr, width: tl.constexpr):
    """A block of an operand whose rows have this size: by TMA from `first_row` on, or else of the rows in `sources`."""
    if tma:
        block = operand.load([first_row, first_column])
    else:
        columns = first_column + tl.arange(0, width)[None, :]
        places = operand + sources.to(tl.int64)[:, None] * size + columns
        block = tl.load(places) if size % width == 0 else tl.load(places, columns < size, 0.0)
    return block


@triton.jit
def _load_matrix(
    stack,
    expert,
    start,
    first_column,
    outputs: tl.constexpr,
    depth: tl.constexpr,
    transposed: tl.constexpr,
    tma: tl.constexpr,
    step: tl.constexpr,
    width: tl.constexpr,
):
    """A block of [step, width] of an expert's matrix, seen as [inputs, outputs]."""
    if tma and transposed:
        block = stack.load([expert, start, first_column]).reshape(step, width)
    elif tma:
        block = stack.load([expert, first_column, start]).reshape(width, step).T
    else:
        along = start + tl.arange(0, step)[:, None]
        columns = first_column + tl.arange(0, width)[None, :]
        places = along * outputs + columns if transposed else columns * depth + along
        block = tl.load(
            stack + expert.to(tl.int64) * (outputs * depth) + places, (along < depth) & (columns < outputs), 0.0
        )
    return block


@triton.jit
def _halves(tile):
    """The left and the right half. Stored one after the other, they need half the shared memory."""
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _store(matrix, block, first_row, first_column, size: tl.constexpr, tma: tl.constexpr):
    if tma:
        matrix.store([first_row, first_column], block)
    else:
        rows = first_row + tl.arange(0, block.shape[0])[:, None]
        columns = first_column + tl.arange(0, block.shape[1])[None, :]
        tl.store(matrix + rows.to(tl.int64) * size + columns, block, columns < size)
