"""Writes stores and checkpoints: see docs/reference/formats.md."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from megatrain_cli.checkpoint.io.writing import in_order, large_file, write_small_file
from megatrain_cli.checkpoint.reader import BLOCK_BYTES, FORMAT_VERSION, MANIFEST, checksum, seal
from megatrain_cli.checkpoint.tensors import Array, Bytes, Tensor, spans
from megatrain_cli.hardware.direct_io import padded


@dataclass(frozen=True)
class Written:
    """What one writer has put in the folder, in the manifest's terms."""

    data_files: dict[str, int]
    tensors: dict[str, dict[str, Any]]
    arrays: list[dict[str, Any]]


def checkpoint_bytes_of(byte_count: int) -> int:
    """An upper bound on what an array takes, with its padding, its checksums and its entry in the manifest."""
    return padded(byte_count) + 20 * (byte_count // BLOCK_BYTES) + 512


def write_checkpoint(
    folder: Path,
    tensors: Sequence[Tensor],
    files: dict[str, bytes],
    advance: Callable[[int], None],
    *,
    training: dict[str, Any] | None = None,
) -> None:
    write_manifest(folder, [write_arrays(folder, tensors, advance)], files, training)


def write_arrays(
    folder: Path,
    tensors: Sequence[Tensor],
    advance: Callable[[int], None],
    *,
    moments: dict[Array, tuple[Array, Array]] | None = None,
    copied: Callable[[Array], None] = lambda _: None,
    machine: int = 0,
) -> Written:
    """Arrays go out in the tensors' order, each followed by its moments. `copied` hears of each one that is done."""
    moments = moments or {}
    of_weights, of_moments = (f"{kind}{f'-{machine}' * bool(machine)}.bin" for kind in ("weights", "moments"))
    entries: dict[Array, dict[str, Any]] = {}
    sizes: dict[str, int] = {}
    for values in dict.fromkeys(tensor.array for tensor in tensors):
        for name, array in ((of_weights, values), *((of_moments, moment) for moment in moments.get(values, ()))):
            place = {"file": name, "offset": sizes.setdefault(name, 0), "bytes": array.byte_count}
            entries[array] = place | {"dtype": array.dtype, "shape": array.shape, "checksums": []}
            sizes[name] += padded(array.byte_count)
    with ExitStack() as stack:
        writers = {name: stack.enter_context(large_file(folder / name, size)) for name, size in sizes.items()}
        for array, stop, block, block_checksum in stack.enter_context(in_order(_block_jobs(entries), threads=8)):
            writers[entries[array]["file"]](block)
            entries[array]["checksums"].append(block_checksum)
            advance(stop - (stop - 1) // BLOCK_BYTES * BLOCK_BYTES)
            if stop == array.byte_count:
                copied(array)
    number = {array: index for index, array in enumerate(entries)}
    listed = {
        tensor.name: {"dtype": tensor.dtype, "array": number[tensor.array]}
        | ({"moments": [number[moment] for moment in moments[tensor.array]]} if tensor.array in moments else {})
        for tensor in tensors
    }
    return Written(sizes, listed, list(entries.values()))


def write_manifest(
    folder: Path, parts: Sequence[Written], files: dict[str, bytes], training: dict[str, Any] | None
) -> None:
    for name, content in files.items():
        write_small_file(folder / name, content)
    tensors: dict[str, dict[str, Any]] = {}
    arrays: list[dict[str, Any]] = []
    for part in parts:
        for name, entry in part.tensors.items():
            tensors[name] = entry | {"array": len(arrays) + entry["array"]}
            if "moments" in entry:
                tensors[name]["moments"] = [len(arrays) + number for number in entry["moments"]]
        arrays += part.arrays
    manifest = {
        "format": "store" if training is None else "checkpoint",
        "format_version": FORMAT_VERSION,
        **({} if training is None else {"training": training}),
        "files": {name: checksum(content) for name, content in files.items()},
        "data_files": {name: size for part in parts for name, size in part.data_files.items()},
        "tensors": tensors,
        "arrays": arrays,
    }
    rest = (",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in manifest.items()) + "}\n").encode()
    write_small_file(folder / MANIFEST, seal(rest) + rest)


def _block_jobs(arrays: dict[Array, Any]) -> Iterator[Callable[[], tuple[Array, int, Bytes, str]]]:
    return (partial(_block, array, *span) for array in arrays for span in spans(array.byte_count, BLOCK_BYTES))


def _block(array: Array, start: int, stop: int) -> tuple[Array, int, Bytes, str]:
    block = array.read(start, stop)
    if padding := padded(len(block)) - len(block):
        block = np.pad(block, (0, padding))
    return array, stop, block, checksum(block)
