"""Stands in for a tensor while transformers converts weights, and records where each block of values came from."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple

from megatrain_cli.core.weight_map import BlockMapping, Shape, Window, row_major


class UnfollowedError(Exception):
    """The conversion does more than move blocks of values."""


class _Extent(NamedTuple):
    """Where a block lies along one axis."""

    start: int
    length: int
    stride: int  # in the stored tensor


@dataclass(frozen=True)
class _StoredBlock:
    """A block of one stored tensor."""

    name: str
    offset: int
    extents: tuple[_Extent, ...]


@dataclass(frozen=True)
class TracedTensor:
    """A tensor with no values, which knows where they came from. Its methods are torch's.

    Sizes that do not fit together raise ValueError.
    """

    shape: Shape
    _blocks: tuple[_StoredBlock, ...]

    @staticmethod
    def of(name: str, shape: Shape) -> "TracedTensor":
        extents = tuple(_Extent(0, *pair) for pair in zip(shape, row_major(shape), strict=True))
        return TracedTensor(shape, (_StoredBlock(name, 0, extents),))

    def block_mappings(self, held: str) -> tuple[BlockMapping, ...]:
        strides = row_major(self.shape)
        return tuple(
            BlockMapping(
                tuple(extent.length for extent in block.extents),
                Window(block.name, block.offset, tuple(extent.stride for extent in block.extents)),
                Window(
                    held, sum(axis.start * stride for axis, stride in zip(block.extents, strides, strict=True)), strides
                ),
            )
            for block in self._blocks
        )

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function.__name__ not in vars(cls):
            raise UnfollowedError(function.__name__)
        return getattr(cls, function.__name__)(*args, **kwargs or {})

    def __getattr__(self, name: str) -> Any:
        raise (AttributeError if name.startswith("_") else UnfollowedError)(name)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def size(self, dim: int) -> int:
        return self.shape[dim]

    def contiguous(self) -> "TracedTensor":
        return self

    def to(self, _dtype: object) -> "TracedTensor":
        """Weights are held in fp32, whatever they are stored in."""
        return self

    def __getitem__(self, index: object) -> "TracedTensor":
        result = self
        for dim, span in enumerate(index if isinstance(index, tuple) else (index,)):
            if not isinstance(span, slice) or span.step not in (None, 1):
                raise UnfollowedError("indexing")
            start, stop, _ = span.indices(self.shape[dim])
            result = result.narrow(dim, start, stop - start)
        return result

    def unflatten(self, dim: int, sizes: Sequence[int]) -> "TracedTensor":
        dim %= self.ndim
        known = math.prod(size for size in sizes if size != -1)
        sizes = [self.shape[dim] // known if size == -1 else size for size in sizes]
        return self.reshape((*self.shape[:dim], *sizes, *self.shape[dim + 1 :]))

    def transpose(self, dim0: int, dim1: int) -> "TracedTensor":
        order = list(range(self.ndim))
        order[dim0] = dim1
        order[dim1] = dim0
        return self._with_axes(order)

    def unsqueeze(self, dim: int) -> "TracedTensor":
        dim %= self.ndim + 1
        return self._with_axes([*range(dim), None, *range(dim, self.ndim)])

    def narrow(self, dim: int, start: int, length: int) -> "TracedTensor":
        blocks = []
        for block in self._blocks:
            extent = block.extents[dim]
            first = max(extent.start, start)
            last = min(extent.start + extent.length, start + length)
            if first < last:
                extents = _with(block.extents, dim, _Extent(first - start, last - first, extent.stride))
                blocks.append(_StoredBlock(block.name, block.offset + (first - extent.start) * extent.stride, extents))
        return TracedTensor(_with(self.shape, dim, length), tuple(blocks))

    def chunk(self, chunks: int, dim: int = 0) -> list["TracedTensor"]:
        size = self.shape[dim]
        step = -(-size // chunks)
        return [self.narrow(dim, start, min(step, size - start)) for start in range(0, size, step)]

    def split(self, sizes: Sequence[int], dim: int = 0) -> list["TracedTensor"]:
        *starts, total = accumulate(sizes, initial=0)
        if total != self.shape[dim]:
            raise ValueError("the parts do not add up")
        return [self.narrow(dim, start, size) for start, size in zip(starts, sizes, strict=True)]

    @staticmethod
    def cat(parts: Sequence["TracedTensor"], dim: int = 0) -> "TracedTensor":
        if len({_with(part.shape, dim, 0) for part in parts}) != 1:
            raise ValueError("the parts differ in shape")
        *starts, size = accumulate((part.shape[dim] for part in parts), initial=0)
        blocks = (
            replace(block, extents=_with(block.extents, dim, extent._replace(start=extent.start + start)))
            for part, start in zip(parts, starts, strict=True)
            for block in part._blocks
            for extent in [block.extents[dim]]
        )
        return TracedTensor(_with(parts[0].shape, dim, size), tuple(blocks))

    @staticmethod
    def stack(parts: Sequence["TracedTensor"], dim: int = 0) -> "TracedTensor":
        return TracedTensor.cat([part.unsqueeze(dim) for part in parts], dim)

    def reshape(self, shape: Sequence[int]) -> "TracedTensor":
        """Follows only what interleaving needs: one axis becomes two, or two become one."""
        shape = tuple(shape)
        longer, shorter = sorted((shape, self.shape), key=len, reverse=True)
        for dim in range(len(longer) - 1):
            if (*longer[:dim], longer[dim] * longer[dim + 1], *longer[dim + 2 :]) == shorter:
                blocks = (_split if longer is shape else _joined)(self._blocks, dim, *longer[dim : dim + 2])
                return TracedTensor(shape, tuple(blocks))
        raise UnfollowedError("reshape")

    def _with_axes(self, order: Sequence[int | None]) -> "TracedTensor":
        """Its axes in this order, where None is a new one."""
        blocks = (
            replace(block, extents=tuple(_Extent(0, 1, 0) if axis is None else block.extents[axis] for axis in order))
            for block in self._blocks
        )
        return TracedTensor(tuple(1 if axis is None else self.shape[axis] for axis in order), tuple(blocks))


def _split(blocks: Sequence[_StoredBlock], dim: int, outer: int, inner: int) -> list[_StoredBlock]:
    result = []
    for block in blocks:
        _, length, stride = block.extents[dim]
        if length != outer * inner:
            raise UnfollowedError("reshape")
        pair = _Extent(0, outer, stride * inner), _Extent(0, inner, stride)
        result.append(replace(block, extents=(*block.extents[:dim], *pair, *block.extents[dim + 1 :])))
    return result


def _joined(blocks: Sequence[_StoredBlock], dim: int, _outer: int, inner: int) -> list[_StoredBlock]:
    result = []
    for block in blocks:
        rows, row = block.extents[dim : dim + 2]
        for index in range(rows.length):
            extent = row._replace(start=(rows.start + index) * inner + row.start)
            extents = (*block.extents[:dim], extent, *block.extents[dim + 2 :])
            result.append(_StoredBlock(block.name, block.offset + index * rows.stride, extents))
    return result


def _with(values: tuple[Any, ...], index: int, value: object) -> tuple[Any, ...]:
    changed = list(values)
    changed[index] = value
    return tuple(changed)
