"""Triton kernels that move the operands and results of FP8 matmuls. Import this only where Triton is.

All matrices are contiguous, and their widths are multiples of 16. A transpose may have more columns than the matrix has
rows, up to the end of the last tile, and those get zeros.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs
# Triton reads a kernel's annotations itself, and has no Python type for a pointer.

import triton
import triton.language as tl
from torch import Tensor

_TILE = 128  # each way, so that both layouts are written in whole lines of the cache
_WARPS = 8
_BLOCK = 2048


def _tiles(matrix: Tensor) -> tuple[int]:
    height, width = matrix.shape
    return (triton.cdiv(height, _TILE) * triton.cdiv(width, _TILE),)


def cast(values: Tensor, codes: Tensor, factors: Tensor, transposed: Tensor | None, transposed_factors: Tensor) -> None:
    """Writes the codes in one layout or both, from one read of the values. Each row has a factor for each layout."""
    sizes = *values.shape, 0 if transposed is None else transposed.shape[1], _TILE
    _cast[_tiles(values)](values, codes, factors, transposed, transposed_factors, *sizes, num_warps=_WARPS)


def transpose(codes: Tensor, transposed: Tensor) -> None:
    _transpose[_tiles(codes)](codes, transposed, *codes.shape, transposed.shape[1], _TILE, num_warps=_WARPS)


def add(total: Tensor, gradient: Tensor) -> None:
    """total += gradient. For two dtypes, torch's own kernel reads a value at a time."""
    _add[(triton.cdiv(total.numel(), _BLOCK),)](total, gradient, total.numel(), _BLOCK, num_warps=_WARPS)


@triton.jit
def _tile(height, width, tile: tl.constexpr):
    """This program's rows and columns, the places of their values, and which of those exist."""
    across = tl.cdiv(width, tile)
    rows = tl.program_id(0) // across * tile + tl.arange(0, tile)
    columns = tl.program_id(0) % across * tile + tl.arange(0, tile)
    places = rows[:, None].to(tl.int64) * width + columns[None, :]
    return rows, columns, places, (rows[:, None] < height) & (columns[None, :] < width)


@triton.jit
def _store_transposed(transposed, codes, rows, columns, width, padded_height):
    places = columns[None, :].to(tl.int64) * padded_height + rows[:, None]
    tl.store(transposed + places, codes, (rows[:, None] < padded_height) & (columns[None, :] < width))


@triton.jit(do_not_specialize=["height"])
def _cast(values, codes, factors, transposed, transposed_factors, height, width, padded_height, tile: tl.constexpr):
    rows, columns, places, inside = _tile(height, width, tile)
    block = tl.load(values + places, inside, 0.0).to(tl.float32)
    factor = tl.load(factors + rows, rows < height, 0.0)
    tl.store(codes + places, (block * factor[:, None]).to(tl.float8e4nv), inside)
    if transposed is not None:
        factor = tl.load(transposed_factors + rows, rows < height, 0.0)
        _store_transposed(transposed, (block * factor[:, None]).to(tl.float8e4nv), rows, columns, width, padded_height)


@triton.jit(do_not_specialize=["height"])
def _transpose(codes, transposed, height, width, padded_height, tile: tl.constexpr):
    rows, columns, places, inside = _tile(height, width, tile)
    _store_transposed(transposed, tl.load(codes + places, inside, 0), rows, columns, width, padded_height)


@triton.jit
def _add(total, gradient, size, block: tl.constexpr):
    places = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    inside = places < size
    tl.store(total + places, tl.load(total + places, inside) + tl.load(gradient + places, inside), inside)
