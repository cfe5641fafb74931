"""Reads stores and checkpoints, which share one format: see docs/reference/formats.md. Every byte read is checked."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import xxhash

from megatrain_cli import __version__
from megatrain_cli.checkpoint.io.reading import map_file, read_file
from megatrain_cli.checkpoint.tensors import FLOAT_BYTES, Array, Bytes, DamagedError, Tensor
from megatrain_cli.errors import InputError
from megatrain_cli.hardware.direct_io import padded

MANIFEST = "megatrain.json"
FORMAT_VERSION = 1
BLOCK_BYTES = 2**22

_Reader = Callable[[Path, int, int, int], Bytes]


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    tensors: list[Tensor]
    moments: dict[str, tuple[Array, Array]]  # by tensor name; none in a store
    files: dict[str, bytes]
    training: dict[str, Any] | None  # None in a store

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
    path = folder / MANIFEST
    try:
        manifest = _read_manifest(path)
        return _from_manifest(folder, manifest)
    except FileNotFoundError as error:
        raise _damaged(Path(error.filename), "is missing") from error
    except OSError as error:
        raise InputError(f"{error.filename or folder} cannot be read: {error.strerror}.") from error
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise _damaged(path, "is not a valid manifest") from error


def _read_manifest(path: Path) -> dict[str, Any]:
    content = path.read_bytes()
    manifest: dict[str, Any] = json.loads(content)
    first_line, _, rest = content.partition(b"\n")
    sound = content == seal(rest) + rest
    version = manifest["format_version"]
    # Where the first line has the form of a checksum, it decides whether the version can be believed.
    if version > FORMAT_VERSION and (sound or len(first_line) + 1 != len(seal(rest))):
        raise InputError(
            f"{path} has format version {version}, and megatrain {__version__} knows versions up to {FORMAT_VERSION}. "
            "Upgrade megatrain."
        )
    if not sound:
        raise _damaged(path, "does not match its checksum" + f", and gives format version {version}" * (version != 1))
    return manifest


def _from_manifest(folder: Path, manifest: dict[str, Any]) -> Checkpoint:
    files = {name: _inside(folder, name).read_bytes() for name in manifest["files"]}
    for name, content in files.items():
        if checksum(content) != manifest["files"][name]:
            raise _damaged(folder / name, "does not match its checksum")
    for name, size in manifest["data_files"].items():
        if (found := _inside(folder, name).stat().st_size) != size:
            raise _damaged(folder / name, f"has {found:,} bytes, not {size:,}")
    # A bad sector under a mapping kills the process. A checkpoint is read, so that the fault can be named.
    read = read_file if "training" in manifest else map_file
    arrays = [_array(folder, entry, manifest["data_files"][entry["file"]], read) for entry in manifest["arrays"]]
    entries = manifest["tensors"]
    return Checkpoint(
        folder,
        [Tensor(name, entry["dtype"], arrays[entry["array"]]) for name, entry in entries.items()],
        {name: (arrays[e["moments"][0]], arrays[e["moments"][1]]) for name, e in entries.items() if "moments" in e},
        files,
        manifest.get("training"),
    )


def _inside(folder: Path, name: str) -> Path:
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise DamagedError(f"{folder / MANIFEST} names {name}, which is outside its folder")
    return folder / name


def _array(folder: Path, entry: dict[str, Any], file_size: int, read: _Reader) -> Array:
    dtype = entry["dtype"]
    shape = tuple(entry["shape"])
    size = entry["bytes"]
    offset = entry["offset"]
    fits = 0 <= offset <= file_size - padded(size) and len(entry["checksums"]) == -(-size // BLOCK_BYTES)
    if not fits or (dtype in FLOAT_BYTES and size != math.prod(shape) * FLOAT_BYTES[dtype]):
        raise ValueError("an array's sizes disagree")
    path = folder / entry["file"]
    return Array(dtype, shape, size, str(path), partial(_read_checked, read, path, entry))


def _read_checked(read: _Reader, path: Path, entry: dict[str, Any], start: int, stop: int) -> Bytes:
    first = start // BLOCK_BYTES * BLOCK_BYTES
    last = min(-(-stop // BLOCK_BYTES) * BLOCK_BYTES, padded(entry["bytes"]))
    content = read(path, entry["offset"], first, last)
    for block in range(first, last, BLOCK_BYTES):
        if checksum(content[block - first : block - first + BLOCK_BYTES]) != entry["checksums"][block // BLOCK_BYTES]:
            raise _damaged(path, f"does not match its checksum near byte {entry['offset'] + block:,}")
    return content[start - first : stop - first]


def _damaged(path: Path, fault: str) -> DamagedError:
    return DamagedError(f"{path} {fault}")
