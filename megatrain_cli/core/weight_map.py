"""How the tensors in a model's files lie in the module's parameters and buffers."""

import math
from dataclasses import dataclass

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Header:
    """What is known of a stored tensor without reading it."""

    shape: Shape
    origin: str  # for messages


@dataclass(frozen=True)
class Window:
    """A strided view of a row-major tensor, counted in values."""

    name: str
    offset: int
    strides: tuple[int, ...]


@dataclass(frozen=True)
class BlockMapping:
    """A block of values that a stored tensor and one of the module's have in common."""

    shape: Shape
    stored: Window
    held: Window  # named by the first of a layout tensor's names


@dataclass(frozen=True)
class WeightMap:
    # For each tensor of the layout, the patches that make it up. A tied weight may be stored more than once.
    copies: dict[str, list[tuple[BlockMapping, ...]]]
    buffers: frozenset[str]  # those of the layout's tensors that are no parameters
    cut_off: frozenset[str] = frozenset()  # the stored tensors of layers that model.overrides removed

    def stored_buffers(self) -> set[str]:
        return {
            block_mapping.stored.name for name in self.buffers for copy in self.copies[name] for block_mapping in copy
        }


def row_major(shape: Shape) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def whole(shape: Shape, stored: str, held: str) -> BlockMapping:
    return BlockMapping((math.prod(shape),), Window(stored, 0, (1,)), Window(held, 0, (1,)))
