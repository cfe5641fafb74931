"""Reads and writes safetensors files a piece at a time.

The library checks a file, but holds whole tensors to read them and whole shards to write them, and its mapped pages
count against the process. Here a piece is all that is ever in memory.
"""

import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from megatrain_cli.errors import InputError

FLOAT_BYTES = {"BF16": 2, "F16": 2, "F32": 4}
PIECE_SIZE = 2**21  # elements


@dataclass(frozen=True)
class TensorHeader:
    name: str
    dtype: str
    shape: tuple[int, ...]
    byte_count: int

    @property
    def item_bytes(self) -> int:
        return self.byte_count // max(1, math.prod(self.shape))


@dataclass(frozen=True)
class StoredTensor(TensorHeader):
    path: Path
    byte_offset: int

    def read_bytes(self, start: int, stop: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.byte_offset + start)
            content = file.read(stop - start)
        if len(content) != stop - start:
            raise InputError(f"{self.path} was cut short while it was in use. Restore the file.")
        return content

    def read_floats(self, start: int, stop: int) -> NDArray[np.float32]:
        width = FLOAT_BYTES[self.dtype]
        content = self.read_bytes(start * width, stop * width)
        if self.dtype == "BF16":
            return (np.frombuffer(content, np.uint16).astype(np.uint32) << 16).view(np.float32)
        return np.frombuffer(content, f"<f{width}").astype(np.float32, copy=False)


def pieces(size: int) -> Iterator[tuple[int, int]]:
    return ((start, min(start + PIECE_SIZE, size)) for start in range(0, size, PIECE_SIZE))


def float_header(name: str, dtype: str, shape: tuple[int, ...]) -> TensorHeader:
    return TensorHeader(name, dtype, shape, math.prod(shape) * FLOAT_BYTES[dtype])


def read_headers(path: Path) -> list[StoredTensor]:
    try:
        with path.open("rb") as file:
            opening = file.read(8)
            if opening == b"version ":
                raise InputError(f"{path} is a git-lfs pointer, not the weights. Run `git lfs pull` in its folder.")
            with safe_open(path, "numpy"):  # checks the header against the file's size
                header_bytes = int.from_bytes(opening, "little")
                header = json.loads(file.read(header_bytes))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Copy or download it again.") from error
    except SafetensorError as error:
        raise InputError(f"{path} is cut short or damaged ({error}). Copy or download it again.") from error
    header.pop("__metadata__", None)
    tensors = []
    for name, entry in header.items():
        start, stop = entry["data_offsets"]
        shape = tuple(entry["shape"])
        tensors.append(StoredTensor(name, entry["dtype"], shape, stop - start, path, 8 + header_bytes + start))
    return tensors


def write_file(path: Path, headers: Sequence[TensorHeader], content: Iterator[memoryview]) -> None:
    """`content` yields the tensors' bytes, in the order of their headers."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for header in headers:
        span = [offset, offset + header.byte_count]
        entries[header.name] = {"dtype": header.dtype, "shape": header.shape, "data_offsets": span}
        offset += header.byte_count
    encoded = json.dumps(entries, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        file.writelines(content)
        file.flush()
        os.fsync(file.fileno())
