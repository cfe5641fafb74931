"""How the experts' Triton matmuls are cut into tiles, and how they load and store those."""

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
def properties(device: torch.device) -> Any:
    return torch.cuda.get_device_properties(device)


def tiling_for(*operands: Tensor, height: int = EXPERT_TILE) -> Tiling:
    if height == FEW_TOKENS_TILE:
        return FEW_TOKENS
    steps = (step for operand in operands for step in (operand.data_ptr(), operand.shape[-1] * operand.itemsize))
    aligned = all(step % _TMA_ALIGNMENT == 0 for step in steps)
    return HOPPER if aligned and properties(operands[0].device).major == 9 else PORTABLE


def blocks_of(operand: Tensor, block: list[int], tma: bool) -> Any:
    """The operand as a kernel takes it."""
    return TensorDescriptor.from_tensor(operand, block) if tma else operand


@triton.jit
def place_of(tile, row_tiles, column_tiles):
    """A tile's row and column. Eight rows of tiles go together, so that they find their matrix in the cache."""
    first = tile // (8 * column_tiles) * 8
    height = tl.minimum(row_tiles - first, 8)
    within = tile % (8 * column_tiles)
    return first + within % height, within // height


@triton.jit
def sources_of(tokens, first_row, gathers: tl.constexpr, count: tl.constexpr):
    """Where an operand has these rows."""
    rows = first_row + tl.arange(0, count)
    return tl.load(tokens + rows) if gathers else rows


@triton.jit
def load_rows(operand, sources, first_row, first_column, size: tl.constexpr, tma: tl.constexpr, width: tl.constexpr):
    """A block of an operand whose rows have this size: by TMA from `first_row` on, or else of the rows in `sources`."""
    if tma:
        block = operand.load([first_row, first_column])
    else:
        columns = first_column + tl.arange(0, width)[None, :]
        places = operand + sources.to(tl.int64)[:, None] * size + columns
        block = tl.load(places) if size % width == 0 else tl.load(places, columns < size, 0.0)
    return block


@triton.jit
def load_matrix(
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
def halves(tile):
    """The left and the right half. Stored one after the other, they need half the shared memory."""
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def store_block(matrix, block, first_row, first_column, size: tl.constexpr, tma: tl.constexpr):
    if tma:
        matrix.store([first_row, first_column], block)
    else:
        rows = first_row + tl.arange(0, block.shape[0])[:, None]
        columns = first_column + tl.arange(0, block.shape[1])[None, :]
        tl.store(matrix + rows.to(tl.int64) * size + columns, block, columns < size)


@triton.jit
def zero_unused_rows(output, used_rows, row_count, outputs: tl.constexpr):
    """The programs share the rows that no expert has."""
    for row in range(used_rows + tl.program_id(0), row_count, tl.num_programs(0)):
        for start in range(0, outputs, 1024):
            columns = start + tl.arange(0, 1024)
            tl.store(output + tl.cast(row, tl.int64) * outputs + columns, 0.0, columns < outputs)
