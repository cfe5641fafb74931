"""Writes stores and checkpoints: see docs/reference/formats.md."""

import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from megatrain_cli.checkpoint import reader
from megatrain_cli.checkpoint.disk_io import in_order, large_file, write_small_file
from megatrain_cli.checkpoint.tensors import Array, Bytes, Tensor, spans
from megatrain_cli.core.state_format import FORMATS, StateFormat
from megatrain_cli.hardware.direct_io import padded


@dataclass(frozen=True)
class Written:
    """What one writer has put in the folder, in the manifest's terms."""

    data_files: dict[str, int] = field(default_factory=dict)
    tensors: dict[str, reader.TensorEntry] = field(default_factory=dict)
    planes: dict[str, int] = field(default_factory=dict)
    arrays: list[reader.ArrayEntry] = field(default_factory=list)


def checkpoint_bytes_of(byte_count: int) -> int:
    """An upper bound on what an array takes, with its padding, its checksums and its entry in the manifest."""
    return padded(byte_count) + 20 * (byte_count // reader.BLOCK_BYTES) + 512


def arrays_of(tensors: Sequence[Tensor]) -> list[Array]:
    """Each array once, in the order of writing: a tensor's, and then its moments."""
    return list(dict.fromkeys(array for tensor in tensors for array in (tensor.array, *tensor.moments)))


def write_arrays(
    folder: Path,
    tensors: Sequence[Tensor],
    advance: Callable[[int], None],
    *,
    copied: Callable[[Array], None] = lambda _: None,
    machine: int = 0,
) -> Written:
    """Writes one machine's files of arrays. `copied` hears of each array that is done."""
    suffix = f"-{machine}.bin" if machine else ".bin"
    weights = {tensor.array for tensor in tensors if not tensor.is_plane}
    entries: dict[Array, reader.ArrayEntry] = {}
    sizes: dict[str, int] = {}
    for array in arrays_of(tensors):
        file = f"weights{suffix}" if array in weights else f"moments{suffix}"
        offset = sizes.get(file, 0)
        entries[array] = reader.ArrayEntry(
            file=file, offset=offset, bytes=array.byte_count, dtype=array.dtype, shape=array.shape, checksums=[]
        )
        sizes[file] = offset + padded(array.byte_count)
    jobs = (partial(_block, array, *span) for array in entries for span in spans(array.byte_count, reader.BLOCK_BYTES))
    with ExitStack() as stack:
        writers = {file: stack.enter_context(large_file(folder / file, size)) for file, size in sizes.items()}
        blocks = stack.enter_context(in_order(jobs, threads=8))
        for array, entry in entries.items():
            for start, stop in spans(array.byte_count, reader.BLOCK_BYTES):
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
            continue
        written.tensors[tensor.name] = reader.TensorEntry(dtype=tensor.dtype, array=indices[tensor.array])
        if tensor.moments:
            written.tensors[tensor.name]["moments"] = [indices[moment] for moment in tensor.moments]
    return written


def write_manifest(
    folder: Path,
    parts: Sequence[Written],
    files: dict[str, bytes],
    training: dict[str, Any] | None,
    state_format: StateFormat = FORMATS[reader.FULL_STATE],
) -> None:
    """Completes the folder with its small files, and a manifest of what all the writers wrote."""
    for name, content in files.items():
        write_small_file(folder / name, content)
    manifest = reader.Manifest(
        format="store" if training is None else "checkpoint",
        format_version=reader.FORMAT_VERSION,
        training=training or {},
        files={name: reader.checksum(content) for name, content in files.items()},
        data_files={name: size for part in parts for name, size in part.data_files.items()},
        tensors={},
        arrays=[],
    )
    if training is None:
        del manifest["training"]
    if state_format.name != reader.FULL_STATE:
        manifest["state_format"] = state_format.name
    for part in parts:
        earlier = len(manifest["arrays"])
        manifest["arrays"] += part.arrays
        for name, entry in part.tensors.items():
            manifest["tensors"][name] = reader.TensorEntry(dtype=entry["dtype"], array=earlier + entry["array"])
            if "moments" in entry:
                manifest["tensors"][name]["moments"] = [earlier + index for index in entry["moments"]]
        for name, index in part.planes.items():
            manifest.setdefault("planes", {})[name] = earlier + index
    rest = (",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in manifest.items()) + "}\n").encode()
    write_small_file(folder / reader.MANIFEST, reader.seal(rest) + rest)


def _block(array: Array, start: int, stop: int) -> tuple[Bytes, str]:
    block = array.read(start, stop)
    if padding := padded(len(block)) - len(block):
        block = np.pad(block, (0, padding))
    return block, reader.checksum(block)
