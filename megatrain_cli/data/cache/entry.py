"""One entry of the token cache: a checksum, a value's arrays, the pickle of its other parts, and where that begins.

The arrays lie outside the pickle so that they can be mapped. np.save would bring a mapped array into memory whole.
"""

import io
import pickle
from collections.abc import Callable
from typing import IO, Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from megatrain_cli.data.mapped import blocks, map_file

Advance = Callable[[int], None]

_CHECKSUM_BYTES = 16
_OFFSET_BYTES = 8
# An entry can hold only records of these modules, so that a planted one cannot run code.
_MODULES = ("megatrain_cli.data.examples", "megatrain_cli.data.pipeline.tokenized", "megatrain_cli.events")


def digest_of(file: IO[bytes], advance: Advance = lambda _: None) -> bytes:
    """A hash of the rest of the file."""
    digest = xxhash.xxh3_128()
    while block := file.read(2**22):
        digest.update(block)
        advance(len(block))
    return digest.digest()


def write_entry(file: IO[bytes], value: object, start_progress: Callable[[int], Advance]) -> None:
    """Writes a value whose arrays are flat. `start_progress` is given their size in bytes."""
    arrays: dict[int, NDArray[Any]] = {}  # by their place in the file
    end = _CHECKSUM_BYTES

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: object) -> tuple[str, int, int] | None:
            nonlocal end
            if not isinstance(item, np.ndarray):
                return None
            start = end + -end % item.itemsize
            end = start + item.nbytes
            arrays[start] = item
            return item.dtype.str, start, end

    pickled = io.BytesIO()
    Pickler(pickled).dump(value)
    advance = start_progress(sum(array.nbytes for array in arrays.values()))
    for start, array in arrays.items():
        file.seek(start)
        for block in blocks(array):
            advance(file.write(block.data))
    file.seek(end)
    file.write(pickled.getvalue() + end.to_bytes(_OFFSET_BYTES))
    file.seek(_CHECKSUM_BYTES)
    checksum = digest_of(file)
    file.seek(0)
    file.write(checksum)
    file.flush()


def is_sound(file: IO[bytes], advance: Advance) -> bool:
    checksum = file.read(_CHECKSUM_BYTES)
    advance(len(checksum))
    return checksum == digest_of(file, advance)


def map_entry(file: IO[bytes]) -> Any:
    """The value in a sound entry, with its arrays mapped from the file."""
    content = map_file(file)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: tuple[str, int, int]) -> Any:
            dtype, start, stop = place
            return content[start:stop].view(dtype)

        def find_class(self, module: str, name: str) -> type:
            found = super().find_class(module, name) if module in _MODULES else None
            if not isinstance(found, type) or found.__module__ != module:
                raise pickle.UnpicklingError(f"{module}.{name} has no place in the token cache")
            return found

    pickle_start = int.from_bytes(content[-_OFFSET_BYTES:].tobytes())
    return Unpickler(io.BytesIO(content[pickle_start:].tobytes())).load()
