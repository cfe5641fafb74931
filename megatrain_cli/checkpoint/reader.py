"""Reads stores and checkpoints, which share one format: see docs/reference/formats.md. Every byte read is checked."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, NotRequired, TypedDict

import numpy as np
import xxhash

from megatrain_cli import __version__
from megatrain_cli.checkpoint.disk_io import map_file, read_file
from megatrain_cli.checkpoint.tensors import FLOAT_BYTES, Array, Bytes, DamagedError, Tensor
from megatrain_cli.errors import InputError
from megatrain_cli.hardware.direct_io import padded

MANIFEST = "megatrain.json"
FORMAT_VERSION = 1
BLOCK_BYTES = 2**22
# The state format whose moments have the source's names and shapes. A manifest that names no format has this one.
FULL_STATE = "full"


class ArrayEntry(TypedDict):
    file: str
    offset: int
    bytes: int
    dtype: str
    shape: Sequence[int]
    checksums: list[str]  # one for each block


class TensorEntry(TypedDict):
    dtype: str
    array: int  # a place in the manifest's `arrays`
    moments: NotRequired[list[int]]


class Manifest(TypedDict):
    format: str
    format_version: int
    training: NotRequired[dict[str, Any]]
    files: dict[str, str]  # their checksums
    data_files: dict[str, int]  # their sizes
    tensors: dict[str, TensorEntry]
    arrays: list[ArrayEntry]
    state_format: NotRequired[str]
    planes: NotRequired[dict[str, int]]  # the arrays of the moments, where the format is named


@dataclass(frozen=True)
class Checkpoint:
    """An open checkpoint, or a store, which has no moments and no `training`."""

    folder: Path
    tensors: list[Tensor]
    files: dict[str, bytes]
    training: dict[str, Any] | None
    state_format: str
    moments: dict[str, tuple[Array, ...]]  # of full state, by the tensor's name
    planes: dict[str, Array]  # of any other

    @property
    def precision(self) -> str | None:
        """The arithmetic of the run that wrote this checkpoint. None for a store."""
        return None if self.training is None else str(self.training["identity"]["train.precision"])

    def model_tensors(self) -> list[Tensor]:
        """The tensors in the dtypes of a default export: the source's, or fp32 after fp32 arithmetic."""
        if self.precision != "fp32":
            return self.tensors
        return [replace(tensor, dtype=tensor.array.dtype) for tensor in self.tensors]


def checksum(content: Bytes | bytes) -> str:
    return xxhash.xxh3_64_hexdigest(content.data if isinstance(content, np.ndarray) else content)


def seal(rest: bytes) -> bytes:
    """The manifest's first line, which holds the checksum of the rest."""
    return f'{{"checksum": "{checksum(rest)}",\n'.encode()


def is_checkpoint(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def open_checkpoint(folder: Path) -> Checkpoint:
    """Checks the manifest, the small files and every file's size. Arrays are checked as they are read."""
    try:
        return _from_manifest(folder, _read_manifest(folder / MANIFEST))
    except FileNotFoundError as error:
        raise DamagedError(f"{error.filename} is missing") from error
    except OSError as error:
        raise InputError(f"{error.filename or folder} cannot be read: {error.strerror}.") from error
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedError(f"{folder / MANIFEST} is not a valid manifest") from error


def _read_manifest(path: Path) -> Manifest:
    content = path.read_bytes()
    manifest: Manifest = json.loads(content)
    version = manifest["format_version"]
    rest = content.partition(b"\n")[2]
    if content != seal(rest) + rest:
        claim = "" if version == FORMAT_VERSION else f", and gives format version {version}"
        raise DamagedError(f"{path} does not match its checksum{claim}")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and megatrain {__version__} knows versions up to {FORMAT_VERSION}. "
            "Upgrade megatrain."
        )
    return manifest


def _from_manifest(folder: Path, manifest: Manifest) -> Checkpoint:
    files = {name: _inside(folder, name).read_bytes() for name in manifest["files"]}
    for name, content in files.items():
        if checksum(content) != manifest["files"][name]:
            raise DamagedError(f"{folder / name} does not match its checksum")
    for name, size in manifest["data_files"].items():
        if (found := _inside(folder, name).stat().st_size) != size:
            raise DamagedError(f"{folder / name} has {found:,} bytes, not {size:,}")
    arrays = [_array(folder, manifest, entry) for entry in manifest["arrays"]]
    tensors = manifest["tensors"]
    moments = {name: entry["moments"] for name, entry in tensors.items() if "moments" in entry}
    return Checkpoint(
        folder,
        [Tensor(name, entry["dtype"], arrays[entry["array"]]) for name, entry in tensors.items()],
        files,
        manifest.get("training"),
        manifest.get("state_format", FULL_STATE),
        {name: tuple(arrays[index] for index in indices) for name, indices in moments.items()},
        {name: arrays[index] for name, index in manifest.get("planes", {}).items()},
    )


def _inside(folder: Path, name: str) -> Path:
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise DamagedError(f"{folder / MANIFEST} names {name}, which is outside its folder")
    return folder / name


def _array(folder: Path, manifest: Manifest, entry: ArrayEntry) -> Array:
    path = folder / entry["file"]
    dtype = entry["dtype"]
    size = entry["bytes"]
    offset = entry["offset"]
    checksums = entry["checksums"]
    fits = 0 <= offset <= manifest["data_files"][entry["file"]] - padded(size)
    wrong_shape = dtype in FLOAT_BYTES and size != math.prod(entry["shape"]) * FLOAT_BYTES[dtype]
    if not fits or wrong_shape or len(checksums) != -(-size // BLOCK_BYTES):
        raise ValueError("an array's sizes disagree")
    # A bad sector under a mapping kills the process. A checkpoint is read, so that the fault can be named.
    read = read_file if "training" in manifest else map_file

    def read_checked(start: int, stop: int) -> Bytes:
        first = start // BLOCK_BYTES * BLOCK_BYTES
        last = min(-(-stop // BLOCK_BYTES) * BLOCK_BYTES, padded(size))
        content = read(path, offset, first, last)
        for block in range(first, last, BLOCK_BYTES):
            if checksum(content[block - first : block - first + BLOCK_BYTES]) != checksums[block // BLOCK_BYTES]:
                raise DamagedError(f"{path} does not match its checksum near byte {offset + block:,}")
        return content[start - first : stop - first]

    return Array(dtype, tuple(entry["shape"]), size, str(path), read_checked)
