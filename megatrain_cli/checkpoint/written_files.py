"""Tells the files that megatrain wrote, and that nobody has changed since, from all others."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import xxhash

from megatrain_cli.checkpoint.hf_export import INDEX, index_of
from megatrain_cli.checkpoint.reader import BLOCK_BYTES, MANIFEST, Checkpoint
from megatrain_cli.checkpoint.safetensors_file import encode_header, read_safetensors
from megatrain_cli.checkpoint.tensors import FLOAT_BYTES, Tensor, spans
from megatrain_cli.distributed import heartbeat
from megatrain_cli.errors import InputError

_SHARD = re.compile(r"model(-[0-9]{5,}-of-[0-9]{5,})?\.safetensors")
_ARRAYS = re.compile(r"(weights|moments)(-[0-9]+)?\.bin")


def names_weights(name: str) -> bool:
    """Whether an export, a store or a checkpoint keeps its tensors, or its list of them, under this name."""
    return bool(_SHARD.fullmatch(name) or _ARRAYS.fullmatch(name)) or name in (INDEX, MANIFEST)


def files_in(folder: Path) -> dict[str, Path]:
    """The regular files, by relative name. A link is never megatrain's, so none is listed or followed."""
    if folder.is_symlink() or not folder.is_dir():
        return {}
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    return {str(path.relative_to(folder)): path for path in paths if path.is_file() and not path.is_symlink()}


def file_checksum(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            digest.update(block)
            heartbeat.beat()
    return digest.hexdigest()


def unchanged_files(folder: Path, checksums: dict[str, str]) -> list[str]:
    unchanged = []
    for name, path in files_in(folder).items():
        with suppress(OSError):  # a file that cannot be read is not known to be unchanged
            if name in checksums and file_checksum(path) == checksums[name]:
                unchanged.append(name)
    return unchanged


def checkpoint_files(folder: Path) -> list[str]:
    """A checkpoint's own files, with the manifest last. Its arrays go by name: changed, they are of no use."""
    checksums: dict[str, str] = {}
    with suppress(OSError, ValueError, LookupError, TypeError):
        checksums = dict(json.loads((folder / MANIFEST).read_bytes())["files"])
    names = files_in(folder)
    arrays = [name for name in names if _ARRAYS.fullmatch(name)]
    return [*arrays, *unchanged_files(folder, checksums), *(names.keys() & {MANIFEST})]


def exported_weights(folder: Path, checkpoint: Checkpoint) -> list[str]:
    """The shards, and their index, that are just as an export of this checkpoint writes them."""
    shards: dict[str, list[Tensor]] = {}
    paths = files_in(folder)
    for name in filter(_SHARD.fullmatch, paths):
        with suppress(OSError, InputError):
            shards[name] = read_safetensors(paths[name])
    saved = {tensor.name: tensor for tensor in checkpoint.tensors}
    if {tensor.name for tensors in shards.values() for tensor in tensors} != saved.keys():
        return []
    found = []
    for name, tensors in shards.items():
        with suppress(OSError, InputError), paths[name].open("rb") as file:
            header = encode_header(tensors)
            if file.read(len(header)) == header and all(_is_copy(each, saved[each.name]) for each in tensors):
                found.append(name)
    sizes = {name: {tensor.name: tensor.byte_count for tensor in tensors} for name, tensors in shards.items()}
    with suppress(OSError, ValueError):
        if INDEX in paths and json.loads(paths[INDEX].read_bytes()) == index_of(sizes):
            found.append(INDEX)
    return found


def remove_files(folder: Path, names: Sequence[str]) -> None:
    """Removes these files in order, and each folder that this leaves empty, `folder` included."""
    for name in names:
        (folder / name).unlink(missing_ok=True)
        _remove_empty(folder / parent for parent in Path(name).parents[:-1])
    _remove_empty([folder])


def _remove_empty(folders: Iterable[Path]) -> None:
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()


def _is_copy(tensor: Tensor, saved: Tensor) -> bool:
    """Whether `tensor` holds the values of `saved`, rounded to its own dtype."""
    dtypes = {tensor.dtype, saved.array.dtype}
    if tensor.array.shape != saved.array.shape or (len(dtypes) > 1 and not dtypes <= FLOAT_BYTES.keys()):
        return False
    expected = replace(saved, dtype=tensor.dtype).rounded()
    for span in spans(expected.byte_count, BLOCK_BYTES):
        if not np.array_equal(tensor.array.read(*span), expected.read(*span)):
            return False
        heartbeat.beat()
    return True
