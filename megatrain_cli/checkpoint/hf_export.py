"""Writes tensors as an ordinary Hugging Face folder."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from megatrain_cli.checkpoint.io.writing import in_order, large_file, write_small_file
from megatrain_cli.checkpoint.reader import checksum
from megatrain_cli.checkpoint.safetensors_file import encode_header
from megatrain_cli.checkpoint.source_weights import SAFETENSORS, index_name
from megatrain_cli.checkpoint.tensors import Tensor, spans

INDEX = index_name(SAFETENSORS)
MAX_SHARD_BYTES = 5 * 10**9
_PIECE_BYTES = 2**22


@dataclass(frozen=True)
class Shard:
    """A file that has been written."""

    tensor_bytes: dict[str, int]
    checksum: str  # of the file


Listing = dict[str, Shard]  # by file name


def write_model(
    folder: Path,
    tensors: Sequence[Tensor],
    files: dict[str, bytes],
    advance: Callable[[int], None],
    max_shard_bytes: int | None = None,
) -> None:
    """Writes the whole folder. `advance` is told of the tensors' bytes as they are written."""
    shards = cut_into_shards(tensors, max_shard_bytes)
    write_index(folder, write_shards(folder, shards, 0, len(shards), advance), files)


def write_shards(
    folder: Path, shards: list[list[Tensor]], before: int, total: int, advance: Callable[[int], None]
) -> Listing:
    """Writes some of the `total` shards. Other writers have `before` that come ahead of these."""
    listing: Listing = {}
    for number, shard in enumerate(shards, start=before + 1):
        name = SAFETENSORS if total == 1 else f"model-{number:05d}-of-{total:05d}.safetensors"
        sizes = {tensor.name: tensor.byte_count for tensor in shard}
        listing[name] = Shard(sizes, _write_shard(folder / name, shard, advance))
    return listing


def index_of(shards: dict[str, dict[str, int]]) -> dict[str, Any]:
    """The index of these files, each given as its tensors' bytes by name."""
    return {
        "metadata": {"total_size": sum(sum(sizes.values()) for sizes in shards.values())},
        "weight_map": {name: shard for shard, sizes in shards.items() for name in sizes},
    }


def write_index(folder: Path, listing: Listing, files: dict[str, bytes]) -> dict[str, str]:
    """Completes the folder, and returns the checksum of each of its files."""
    if len(listing) > 1:
        index = index_of({name: shard.tensor_bytes for name, shard in listing.items()})
        files = {INDEX: (json.dumps(index, indent=2) + "\n").encode(), **files}
    # Last, since nothing loads a folder that has no config.
    for name in sorted(files, key=lambda name: name == "config.json"):
        write_small_file(folder / name, files[name])
    checksums = {name: shard.checksum for name, shard in listing.items()}
    return checksums | {name: checksum(content) for name, content in files.items()}


def _write_shard(path: Path, tensors: list[Tensor], advance: Callable[[int], None]) -> str:
    """Writes one file, and returns its checksum."""
    # Widest values first, so that every tensor is aligned for readers that map the file.
    tensors = sorted(tensors, key=lambda tensor: -tensor.byte_count // max(1, math.prod(tensor.array.shape)))
    header = encode_header(tensors)
    arrays = [tensor.rounded() for tensor in tensors]
    jobs = (partial(array.read, *span) for array in arrays for span in spans(array.byte_count, _PIECE_BYTES))
    size = len(header) + sum(array.byte_count for array in arrays)
    digest = xxhash.xxh3_64(header)
    with large_file(path, size) as write, in_order(jobs, threads=8) as pieces:
        write(np.frombuffer(header, np.uint8))
        for piece in pieces:
            write(piece)
            digest.update(piece.data)
            advance(len(piece))
    return digest.hexdigest()


def cut_into_shards(tensors: Sequence[Tensor], limit: int | None = None) -> list[list[Tensor]]:
    """Groups the tensors into files of at most `limit` bytes. A larger tensor gets a file to itself."""
    shards: list[list[Tensor]] = []
    room = 0
    for tensor in tensors:
        needed = tensor.byte_count + len(encode_header([tensor]))  # the limit is on the file
        if not shards or needed > room:
            shards.append([])
            room = limit or MAX_SHARD_BYTES
        shards[-1].append(tensor)
        room -= needed
    return shards
