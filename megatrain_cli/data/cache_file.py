"""One entry of the token cache: its arrays, a JSON index, the index's length, and a checksum of all that."""

import json
import os
from collections.abc import Callable
from typing import IO, Any, NamedTuple

import xxhash
from numpy.typing import NDArray

from megatrain_cli.data.mapped import blocks, map_file

_CHECKSUM_BYTES = 16
_LENGTH_BYTES = 8
_READ_BYTES = 2**23

Advance = Callable[[int], None]


class Entry(NamedTuple):
    arrays: dict[str, NDArray[Any]]  # flat
    facts: dict[str, Any]  # for JSON


def write_entry(file: IO[bytes], entry: Entry, advance: Advance) -> None:
    checksum, places = xxhash.xxh3_128(), {}

    def write(content: bytes | memoryview) -> None:
        checksum.update(content)
        file.write(content)

    for name, array in entry.arrays.items():
        places[name] = array.dtype.str, file.tell(), array.nbytes
        for block in blocks(array):
            write(block.data)
            advance(block.nbytes)
        write(bytes(-array.nbytes % 8))
    index = json.dumps({"arrays": places, "facts": entry.facts}).encode()
    write(index + len(index).to_bytes(_LENGTH_BYTES, "little"))
    file.write(checksum.digest())
    file.flush()


def is_sound(file: IO[bytes], advance: Advance) -> bool:
    checksum, left = xxhash.xxh3_128(), os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES
    while left > 0 and (content := file.read(min(left, _READ_BYTES))):
        checksum.update(content)
        left -= len(content)
        advance(len(content))
    stored = file.read()
    advance(len(stored))
    return stored == checksum.digest()


def map_entry(file: IO[bytes]) -> Entry:
    """Of a file that is sound."""
    content = map_file(file)[:-_CHECKSUM_BYTES]
    length = int.from_bytes(content[-_LENGTH_BYTES:].tobytes(), "little")
    index = json.loads(content[-_LENGTH_BYTES - length : -_LENGTH_BYTES].tobytes())
    arrays = {name: content[at : at + size].view(dtype) for name, (dtype, at, size) in index["arrays"].items()}
    return Entry(arrays, index["facts"])
