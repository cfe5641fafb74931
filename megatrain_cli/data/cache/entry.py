"""One entry of the token cache: its arrays, a JSON index, the index's length, and a checksum of all that."""

import json
import os
from typing import IO, Any, NamedTuple

from numpy.typing import NDArray

from megatrain_cli.data.cache.digest import Advance, digest_of
from megatrain_cli.data.mapped import blocks, map_file

_CHECKSUM_BYTES = 16
_LENGTH_BYTES = 8


class Entry(NamedTuple):
    arrays: dict[str, NDArray[Any]]  # flat
    facts: dict[str, Any]  # for JSON


def write_entry(file: IO[bytes], entry: Entry, advance: Advance) -> None:
    places = {}
    for name, array in entry.arrays.items():
        places[name] = array.dtype.str, file.tell(), array.nbytes
        for block in blocks(array):
            file.write(block.data)
            advance(block.nbytes)
        file.write(bytes(-array.nbytes % 8))
    index = json.dumps({"arrays": places, "facts": entry.facts}).encode()
    file.write(index + len(index).to_bytes(_LENGTH_BYTES, "little"))
    file.flush()
    file.write(digest_of(file, file.tell()))
    file.flush()


def is_sound(file: IO[bytes], advance: Advance) -> bool:
    size = max(0, os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES)
    digest = digest_of(file, size, advance)
    stored = os.pread(file.fileno(), _CHECKSUM_BYTES, size)
    advance(len(stored))
    return stored == digest


def map_entry(file: IO[bytes]) -> Entry:
    """Of a file that is sound."""
    content = map_file(file)[:-_CHECKSUM_BYTES]
    length = int.from_bytes(content[-_LENGTH_BYTES:].tobytes(), "little")
    index = json.loads(content[-_LENGTH_BYTES - length : -_LENGTH_BYTES].tobytes())
    arrays = {name: content[at : at + size].view(dtype) for name, (dtype, at, size) in index["arrays"].items()}
    return Entry(arrays, index["facts"])
