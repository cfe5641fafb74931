"""Tensors that are read a piece at a time, wherever they lie. No torch here: `convert` should not wait for it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.core.layout import WORDS_PER_INTEGER
from megatrain_cli.core.quantization import Quantization
from megatrain_cli.errors import InputError
from megatrain_cli.state.floats import as_bytes, as_floats

# Dtypes go by their safetensors names.
FLOAT_BYTES = {"BF16": 2, "F16": 2, "F32": 4}
INTEGER_TYPES = {"BOOL": "?", "U8": "u1", "I8": "i1", "I16": "<i2", "I32": "<i4", "I64": "<i8"}  # as numpy has them
SHORT = "F24"  # our own, for checkpoints: the top three bytes of an fp32 value
VALUE_BYTES = FLOAT_BYTES | {name: np.dtype(code).itemsize for name, code in INTEGER_TYPES.items()}
DTYPE_OF_SETTING = {"bf16": "BF16", "fp16": "F16", "fp32": "F32"}
TORCH_NAMES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}
PIECE_SIZE = 2**21  # elements
_SHORTEST_READ_BYTES = 2**16  # a shorter one takes about as long

Bytes = NDArray[np.uint8]


class DamagedError(InputError):
    """A file is not as it was written."""

    def __init__(self, fault: str) -> None:
        super().__init__(f"{fault}. Copy or download it again.")
        self.fault = fault


class OverflowingError(InputError):
    """A value is too large for the dtype that was asked for."""


@dataclass(frozen=True, eq=False)
class Array:
    """Values in a file or in the live state, which are read on demand."""

    dtype: str
    shape: tuple[int, ...]
    byte_count: int
    origin: str  # for messages
    read: Callable[[int, int], Bytes]  # from one byte up to another
    is_mapped: bool = False  # so reading it would kill the process, if its file were to shrink
    block_bytes: int = 1  # a read takes as long as that of all the blocks that it touches

    def read_floats(self, start: int, stop: int) -> NDArray[np.float32]:
        width = FLOAT_BYTES[self.dtype]
        return as_floats(self.read(start * width, stop * width), self.dtype)

    def read_integers(self, start: int, stop: int) -> NDArray[np.float32]:
        """Integers as a unit holds them: 64 bits each, seen as fp32 values, which `start` and `stop` count."""
        width = VALUE_BYTES[self.dtype]
        content = self.read(start // WORDS_PER_INTEGER * width, stop // WORDS_PER_INTEGER * width)
        return content.view(INTEGER_TYPES[self.dtype]).astype(np.int64).view(np.float32)

    def in_memory(self) -> "Array":
        content = self.read(0, self.byte_count).copy()
        return replace(self, read=lambda start, stop: content[start:stop])


@dataclass(frozen=True, eq=False)
class Packed:
    """A quantised matrix, or a stack of them, as a model's files have it."""

    quantization: Quantization
    rows: int
    columns: int
    experts: int | None  # None for a plain matrix
    transposed: bool  # a copy in floats has the transpose
    parts: tuple["Tensor", ...]  # the stored tensors, in the order of `Quantization.parts`

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a copy in floats."""
        matrix = (self.columns, self.rows) if self.transposed else (self.rows, self.columns)
        return matrix if self.experts is None else (self.experts, *matrix)


@dataclass(frozen=True)
class Tensor:
    """A named array. `dtype` is what the model calls for. The array may be wider: during training it is fp32."""

    name: str
    dtype: str
    array: Array
    moments: tuple[Array, ...] = ()  # to be written with it, in a checkpoint of full state
    is_plane: bool = False  # it is no weight, but a moment of any other state format
    packed: Packed | None = None  # what the array decodes, if the files hold it quantised

    @property
    def byte_count(self) -> int:
        if self.dtype == self.array.dtype:
            return self.array.byte_count
        return self.array.byte_count // FLOAT_BYTES[self.array.dtype] * FLOAT_BYTES[self.dtype]

    def rounded(self) -> Array:
        """The values in `dtype`."""
        if self.dtype == self.array.dtype:
            return self.array
        return replace(self.array, dtype=self.dtype, byte_count=self.byte_count, read=self._read_rounded)

    def _read_rounded(self, start: int, stop: int) -> Bytes:
        width = FLOAT_BYTES[self.dtype]
        values = self.array.read_floats(start // width, stop // width)
        if self.dtype == "F32":
            return values.view(np.uint8)
        with np.errstate(over="ignore", invalid="ignore"):
            halves = as_bytes(values, self.dtype).view(np.uint16)
        infinite = halves & 0x7FFF == (0x7F80 if self.dtype == "BF16" else 0x7C00)
        if np.isfinite(too_large := values[infinite]).any():
            wider = "bf16 or fp32" if self.dtype == "F16" else "fp32"
            raise OverflowingError(
                f"{self.name} holds {too_large[np.isfinite(too_large)][0]:.6g}, which is too large for "
                f"{TORCH_NAMES[self.dtype]}. Choose {wider}."
            )
        return halves.view(np.uint8)


def shortened(array: Array) -> Array:
    """An array of F32 whose low bytes are all zero, without them."""

    def read(start: int, stop: int) -> Bytes:
        first = start // 3
        words = array.read(4 * first, 4 * -(-stop // 3))
        content = np.empty(len(words) // 4 * 3, np.uint8)
        for byte in range(3):  # several times quicker than copying rows of three
            content[byte::3] = words[byte + 1 :: 4]
        return content[start - 3 * first : stop - 3 * first]

    return replace(array, dtype=SHORT, byte_count=array.byte_count // 4 * 3, read=read)


def lengthened(array: Array) -> Array:
    """An array of F24 as F32."""

    def read(start: int, stop: int) -> Bytes:
        first = start // 4
        content = array.read(3 * first, 3 * -(-stop // 4))
        words = np.zeros(len(content) // 3 * 4, np.uint8)
        for byte in range(3):
            words[byte + 1 :: 4] = content[byte::3]
        return words[start - 4 * first : stop - 4 * first]

    return replace(array, dtype="F32", byte_count=array.byte_count // 3 * 4, read=read)


def dtype_for(stored: str, wanted: str | None, is_buffer: bool) -> str:
    """The dtype to export in. A buffer stays in fp32: rounding a router's bias changes which experts it picks."""
    if wanted is None or stored in INTEGER_TYPES or (is_buffer and stored == "F32"):
        return stored
    return wanted


def rows_at(
    read_floats: Callable[[int, int], NDArray[np.float32]], width: int, ids: Sequence[int], block_bytes: int
) -> NDArray[np.float64]:
    """Some rows of a table. Those that lie within about one of its array's blocks are read together."""
    wanted = np.array(ids, np.int64)
    blocks = wanted * width * FLOAT_BYTES["BF16"] // max(block_bytes, _SHORTEST_READ_BYTES)
    rows = np.empty((len(wanted), width))
    for block in np.unique(blocks):
        near = wanted[blocks == block]
        first = int(near.min())
        span = read_floats(first * width, (int(near.max()) + 1) * width).reshape(-1, width)
        rows[blocks == block] = span[near - first]
    return rows


def spans(size: int, step: int | None = None) -> Iterator[tuple[int, int]]:
    step = step or PIECE_SIZE
    return ((start, min(start + step, size)) for start in range(0, size, step))
