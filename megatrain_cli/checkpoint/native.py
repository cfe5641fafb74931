"""Reads and writes stores and checkpoints, which share one format: see docs/reference/formats.md."""

import json
import math
import shlex
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from operator import add
from pathlib import Path, PurePosixPath
from typing import Any, NotRequired, TypedDict

import numpy as np
import xxhash

from megatrain_cli import __version__
from megatrain_cli.checkpoint.disk_io import in_order, large_file, map_file, read_file, write_small_file
from megatrain_cli.checkpoint.quantized.values import decoded_array
from megatrain_cli.checkpoint.tensors import (
    SHORT,
    VALUE_BYTES,
    Array,
    Bytes,
    DamagedError,
    Packed,
    Tensor,
    lengthened,
    spans,
)
from megatrain_cli.core.quantization import Quantization
from megatrain_cli.core.state_format import FORMATS, StateFormat
from megatrain_cli.errors import DiskError, InputError
from megatrain_cli.hardware.direct_io import padded
from megatrain_cli.models.source.adapter_folder import CONFIG as ADAPTER_CONFIG
from megatrain_cli.run_files import CHECKPOINTS, RECIPE

MANIFEST = "megatrain.json"
# Version 2 adds compact state and quantised frozen tensors, and 3 the checkpoints of LoRA.
# All else is version 1, which earlier releases open.
FIRST_VERSION = 1
_SECOND_VERSION = 2
FORMAT_VERSION = 3
BLOCK_BYTES = 2**22
# The state format whose moments have the source's names and shapes. A manifest that names no format has this one.
FULL_STATE = "full"
# The stem of the files of frozen weights, which a run's checkpoints share.
FROZEN = "frozen"


class FrozenFileError(InputError):
    """A checkpoint's file of frozen weights is damaged. The model that its run began from has the same values."""

    def __init__(self, fault: str, checkpoint: Path) -> None:
        fix = "Copy that file again, from any sound checkpoint of the same run."
        recipe = checkpoint.parent.parent / RECIPE
        if checkpoint.parent.name == CHECKPOINTS and recipe.is_file():
            command = shlex.join(["megatrain", "train", str(recipe), "output.export=true"])
            fix = (
                "The run's other checkpoints may share that file. A resume takes those weights from the starting "
                f"model. Run this, and use the run's model/ or a new checkpoint:\n  {command}"
            )
        super().__init__(f"The frozen weights of {checkpoint.name} are damaged: {fault}. {fix}")
        self.fault = fault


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
    # Of a tensor that is kept quantised, whose `array` then has its codes.
    packed: NotRequired[dict[str, Any]]
    scales: NotRequired[list[int]]  # its further arrays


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
    # The checksums of the tensors in the shared files, which are no wider than in the source.
    frozen: dict[str, list[str]] = field(default_factory=dict)

    @property
    def precision(self) -> str | None:
        """The arithmetic of the run that wrote this checkpoint. None for a store."""
        return None if self.training is None else str(self.training["identity"]["train.precision"])

    def model_tensors(self) -> list[Tensor]:
        """The tensors in the dtypes of a default export: the source's, or fp32 after fp32 arithmetic."""
        if self.precision != "fp32":
            return self.tensors
        return [
            replace(tensor, dtype="F32" if tensor.name in self.frozen else tensor.array.dtype)
            for tensor in self.tensors
        ]


def checksum(content: Bytes | bytes) -> str:
    return xxhash.xxh3_64_hexdigest(content.data if isinstance(content, np.ndarray) else content)


def seal(rest: bytes) -> bytes:
    """The manifest's first line, which holds the checksum of the rest."""
    return f'{{"checksum": "{checksum(rest)}",\n'.encode()


def is_checkpoint(folder: Path) -> bool:
    return (folder / MANIFEST).exists()


def open_checkpoint(folder: Path, *, mapped: bool = True) -> Checkpoint:
    """Checks the manifest, the small files and the other files' sizes. Arrays are checked as they are read.

    Any damage to the frozen weights shows only then, as a FrozenFileError, since a resume can do without them.
    A store is `mapped`, unless it is to be read for as long as a run lasts.
    """
    try:
        return _from_manifest(folder, _read_manifest(folder / MANIFEST), mapped)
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
        claim = "" if version in range(FIRST_VERSION, FORMAT_VERSION + 1) else f", and gives format version {version}"
        raise DamagedError(f"{path} does not match its checksum{claim}")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and megatrain {__version__} knows versions up to {FORMAT_VERSION}. "
            "Upgrade megatrain."
        )
    return manifest


def _from_manifest(folder: Path, manifest: Manifest, mapped: bool) -> Checkpoint:
    files = {name: _inside(folder, name).read_bytes() for name in manifest["files"]}
    for name, content in files.items():
        if checksum(content) != manifest["files"][name]:
            raise DamagedError(f"{folder / name} does not match its checksum")
    for name in manifest["data_files"]:
        if not name.startswith(FROZEN):
            _check_size(folder, manifest, name)
    arrays = [_array(folder, manifest, entry, mapped) for entry in manifest["arrays"]]
    tensors = manifest["tensors"]
    moments = {name: entry["moments"] for name, entry in tensors.items() if "moments" in entry}
    entries = {name: manifest["arrays"][entry["array"]] for name, entry in tensors.items()}
    return Checkpoint(
        folder,
        [_tensor(name, entry, arrays) for name, entry in tensors.items()],
        files,
        manifest.get("training"),
        manifest.get("state_format", FULL_STATE),
        {name: tuple(arrays[index] for index in indices) for name, indices in moments.items()},
        {name: arrays[index] for name, index in manifest.get("planes", {}).items()},
        {name: entry["checksums"] for name, entry in entries.items() if entry["file"].startswith(FROZEN)},
    )


def _tensor(name: str, entry: TensorEntry, arrays: list[Array]) -> Tensor:
    if "packed" not in entry:
        return Tensor(name, entry["dtype"], arrays[entry["array"]])
    sizes = dict(entry["packed"])
    encoding = sizes.pop("quantization")
    quantization = Quantization(**encoding | {"block": tuple(encoding["block"])})
    parts = tuple(Tensor(name, arrays[index].dtype, arrays[index]) for index in (entry["array"], *entry["scales"]))
    packed = Packed(quantization, **sizes, parts=parts)
    wanted = [(packed.experts or 1) * part.byte_count for part in quantization.parts(packed.rows, packed.columns)]
    if [part.byte_count for part in parts] != wanted:
        raise ValueError("a packed tensor's sizes disagree")
    return Tensor(name, entry["dtype"], decoded_array(packed), packed=packed)


def _entry(tensor: Tensor, indices: dict[Array, int]) -> TensorEntry:
    first, *others = (indices[array] for array in _weight_arrays(tensor))
    entry = TensorEntry(dtype=tensor.dtype, array=first)
    if tensor.moments:
        entry["moments"] = [indices[moment] for moment in tensor.moments]
    if (packed := tensor.packed) is not None:
        sizes = {name: getattr(packed, name) for name in ("rows", "columns", "experts", "transposed")}
        entry["packed"] = {"quantization": asdict(packed.quantization), **sizes}
        entry["scales"] = others
    return entry


def _renumbered(entry: TensorEntry, place_of: Callable[[int], int]) -> TensorEntry:
    """The entry for another list of arrays."""
    renumbered = entry.copy()
    renumbered["array"] = place_of(entry["array"])
    if "moments" in entry:
        renumbered["moments"] = list(map(place_of, entry["moments"]))
    if "scales" in entry:
        renumbered["scales"] = list(map(place_of, entry["scales"]))
    return renumbered


def _weight_arrays(tensor: Tensor) -> list[Array]:
    return [tensor.array] if tensor.packed is None else [part.array for part in tensor.packed.parts]


def _check_size(folder: Path, manifest: Manifest, name: str) -> None:
    size = manifest["data_files"][name]
    try:
        found = _inside(folder, name).stat().st_size
    except FileNotFoundError as error:
        raise DamagedError(f"{folder / name} is missing") from error
    if found != size:
        raise DamagedError(f"{folder / name} has {found:,} bytes, not {size:,}")


def _inside(folder: Path, name: str) -> Path:
    if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
        raise DamagedError(f"{folder / MANIFEST} names {name}, which is outside its folder")
    return folder / name


def _array(folder: Path, manifest: Manifest, entry: ArrayEntry, mapped: bool) -> Array:
    path = _inside(folder, entry["file"])
    dtype = entry["dtype"]
    size = entry["bytes"]
    offset = entry["offset"]
    checksums = entry["checksums"]
    fits = 0 <= offset <= manifest["data_files"][entry["file"]] - padded(size)
    width = 3 if dtype == SHORT else VALUE_BYTES.get(dtype)
    wrong_shape = width is not None and size != math.prod(entry["shape"]) * width
    if not fits or wrong_shape or len(checksums) != -(-size // BLOCK_BYTES):
        raise ValueError("an array's sizes disagree")
    # A bad sector under a mapping kills the process. A checkpoint is read, so that the fault can be named.
    mapped = mapped and "training" not in manifest
    read = map_file if mapped else partial(read_file, cached="training" not in manifest)

    def read_checked(start: int, stop: int) -> Bytes:
        first = start // BLOCK_BYTES * BLOCK_BYTES
        last = min(-(-stop // BLOCK_BYTES) * BLOCK_BYTES, padded(size))
        content = read(path, offset, first, last)
        for block in range(first, last, BLOCK_BYTES):
            if checksum(content[block - first : block - first + BLOCK_BYTES]) != checksums[block // BLOCK_BYTES]:
                raise DamagedError(f"{path} does not match its checksum near byte {offset + block:,}")
        return content[start - first : stop - first]

    def read_frozen(start: int, stop: int) -> Bytes:
        try:
            _check_size(folder, manifest, entry["file"])
            return read_checked(start, stop)
        except DamagedError as error:
            raise FrozenFileError(error.fault, folder) from error
        except (DiskError, OSError) as error:
            cause = error.__cause__ or error
            raise FrozenFileError(f"{path} cannot be read ({getattr(cause, 'strerror', cause)})", folder) from error

    is_frozen = entry["file"].startswith(FROZEN)
    reader = read_frozen if is_frozen else read_checked
    array = Array(dtype, tuple(entry["shape"]), size, str(path), reader, mapped, BLOCK_BYTES)
    return lengthened(array) if dtype == SHORT else array


@dataclass(frozen=True)
class Written:
    """What one writer has put in the folder, in the manifest's terms."""

    data_files: dict[str, int] = field(default_factory=dict)
    tensors: dict[str, TensorEntry] = field(default_factory=dict)
    planes: dict[str, int] = field(default_factory=dict)
    arrays: list[ArrayEntry] = field(default_factory=list)


def written_in(folder: Path, file: str) -> Written:
    """What a checkpoint's manifest says of one file of weights that have no moments."""
    manifest = _read_manifest(folder / MANIFEST)
    arrays = {index: entry for index, entry in enumerate(manifest["arrays"]) if entry["file"] == file}
    places = {index: place for place, index in enumerate(arrays)}
    tensors = {
        name: _renumbered(entry, places.__getitem__)
        for name, entry in manifest["tensors"].items()
        if entry["array"] in places
    }
    sizes = {name: size for name, size in manifest["data_files"].items() if name == file}
    return Written(sizes, tensors, arrays=list(arrays.values()))


def array_file(stem: str, machine: int) -> str:
    return f"{stem}-{machine}.bin" if machine else f"{stem}.bin"


def checkpoint_bytes_of(byte_count: int) -> int:
    """An upper bound on what an array takes, with its padding, its checksums and its entry in the manifest."""
    return padded(byte_count) + 20 * (byte_count // BLOCK_BYTES) + 512


def arrays_of(tensors: Sequence[Tensor]) -> list[Array]:
    """Each array once, in the order of writing: a tensor's, and then its moments."""
    return list(dict.fromkeys(array for tensor in tensors for array in (*_weight_arrays(tensor), *tensor.moments)))


def write_arrays(
    folder: Path,
    tensors: Sequence[Tensor],
    advance: Callable[[int], None],
    *,
    copied: Callable[[Array], None] = lambda _: None,
    machine: int = 0,
    weights_stem: str = "weights",
) -> Written:
    """Writes one machine's files of arrays. `copied` hears of each array that is done."""
    weights = {array for tensor in tensors if not tensor.is_plane for array in _weight_arrays(tensor)}
    entries: dict[Array, ArrayEntry] = {}
    sizes: dict[str, int] = {}
    for array in arrays_of(tensors):
        file = array_file(weights_stem if array in weights else "moments", machine)
        offset = sizes.get(file, 0)
        entries[array] = ArrayEntry(
            file=file, offset=offset, bytes=array.byte_count, dtype=array.dtype, shape=array.shape, checksums=[]
        )
        sizes[file] = offset + padded(array.byte_count)
    jobs = (partial(_block, array, *span) for array in entries for span in spans(array.byte_count, BLOCK_BYTES))
    with ExitStack() as stack:
        writers = {file: stack.enter_context(large_file(folder / file, size)) for file, size in sizes.items()}
        blocks = stack.enter_context(in_order(jobs, threads=8))
        for array, entry in entries.items():
            for start, stop in spans(array.byte_count, BLOCK_BYTES):
                block, block_checksum = next(blocks)
                writers[entry["file"]](block)
                entry["checksums"].append(block_checksum)
                advance(stop - start)
            copied(array)
    indices = {array: index for index, array in enumerate(entries)}
    written = Written(sizes, arrays=list(entries.values()))
    for tensor in tensors:
        if tensor.is_plane:
            written.planes[tensor.name] = indices[tensor.array]
        else:
            written.tensors[tensor.name] = _entry(tensor, indices)
    return written


def write_manifest(
    folder: Path,
    parts: Sequence[Written],
    files: dict[str, bytes],
    training: dict[str, Any] | None,
    state_format: StateFormat = FORMATS[FULL_STATE],
) -> None:
    """Completes the folder with its small files, and a manifest of what all the writers wrote."""
    for name, content in files.items():
        write_small_file(folder / name, content)
    version = FIRST_VERSION if state_format.name == FULL_STATE else _SECOND_VERSION
    manifest = Manifest(
        format="store" if training is None else "checkpoint",
        format_version=FORMAT_VERSION if ADAPTER_CONFIG in files else version,
        training=training or {},
        files={name: checksum(content) for name, content in files.items()},
        data_files={name: size for part in parts for name, size in part.data_files.items()},
        tensors={},
        arrays=[],
    )
    if training is None:
        del manifest["training"]
    if state_format.name != FULL_STATE:
        manifest["state_format"] = state_format.name
    for part in parts:
        earlier = len(manifest["arrays"])
        manifest["arrays"] += part.arrays
        for name, entry in part.tensors.items():
            manifest["tensors"][name] = _renumbered(entry, partial(add, earlier))
        for name, index in part.planes.items():
            manifest.setdefault("planes", {})[name] = earlier + index
    # A reader of the first version would take an amended run's steps from the wrong place in its data.
    if (training or {}).get("amendments") or any("packed" in entry for entry in manifest["tensors"].values()):
        manifest["format_version"] = max(manifest["format_version"], _SECOND_VERSION)
    rest = (",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in manifest.items()) + "}\n").encode()
    write_small_file(folder / MANIFEST, seal(rest) + rest)


def block_checksums(array: Array) -> list[str]:
    """What a manifest would record of the array."""
    jobs = (partial(_block, array, *span) for span in spans(array.byte_count, BLOCK_BYTES))
    with in_order(jobs, threads=8) as blocks:
        return [block_checksum for _, block_checksum in blocks]


def _block(array: Array, start: int, stop: int) -> tuple[Bytes, str]:
    block = array.read(start, stop)
    if padding := padded(len(block)) - len(block):
        block = np.pad(block, (0, padding))
    return block, checksum(block)
