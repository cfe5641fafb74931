"""The folder in which tokenized data is kept between starts. Nothing that goes wrong with it stops a run.

An entry holds a checksum, a value's arrays, the pickle of its other parts, and where that begins.
The arrays lie outside the pickle so that they can be mapped. np.save would bring a mapped array into memory whole.
"""

import fcntl
import glob
import io
import os
import pickle
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from megatrain_cli.data.examples import Spool, blocks, map_file
from megatrain_cli.events import Notice, Report, counter
from megatrain_cli.system.caches import FOLDER_VARIABLE, cache_folder

Advance = Callable[[int], None]

_CHECKSUM_BYTES = 16
_OFFSET_BYTES = 8
# An entry can hold only records of these modules, so that a planted one cannot run code.
_MODULES = ("megatrain_cli.data.examples", "megatrain_cli.data.pipeline.tokenized", "megatrain_cli.events")

_MOST_BYTES = 50 * 2**30
_MOST_IDLE_SECONDS = 30 * 86400
_QUIET_BYTES = 2**27
# Only files with these suffixes are ever deleted, since the variable may name a folder that holds other things.
_ENTRY = ".megatrain-tokens"
_PARTIAL = ".megatrain-partial"

Value = TypeVar("Value")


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


def key_of(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(ascii(parts).encode())


def progress_if_large(report: Report, task: str, total: int) -> Advance:
    return counter(report, task, total) if total > _QUIET_BYTES else lambda _: None


class TokenCache:
    """Values by key, with their arrays mapped from the disk. Several processes may share it."""

    def __init__(self, report: Report) -> None:
        self._folder = cache_folder() / "tokens"
        self._report = report
        self._has_failed = False
        self._in_use: set[Path] = set()

    def get(self, key: str) -> Any:
        """The value that was put under this key, or None."""
        path = self._path(key)
        self._tidy()
        try:
            with path.open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                if is_sound(file, progress_if_large(self._report, "Checking the cached tokens", size)):
                    with suppress(OSError):  # a read-only cache still serves
                        os.utime(path)
                    return map_entry(file)
            fault = "is damaged or cut off"
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, pickle.UnpicklingError) as error:
            fault = f"cannot be read ({error})"
        self._report(Notice(f"The cached tokens are made again, since {path} {fault}.", warning=True))
        return None

    def put(self, key: str, value: Value) -> Value:
        """Returns the value as it lies in the cache, or else as it was given."""
        if not self._is_writable():
            return value
        try:
            with tempfile.NamedTemporaryFile(suffix=_PARTIAL, dir=self._folder, delete=False) as file:
                try:
                    with suppress(OSError):  # where there are no locks, nobody can take it for a leftover either
                        fcntl.flock(file, fcntl.LOCK_EX)
                    write_entry(file, value, lambda total: progress_if_large(self._report, "Caching the tokens", total))
                    # No fsync: what a power cut leaves fails its checksum.
                    Path(file.name).replace(self._path(key))
                    value = map_entry(file)
                finally:
                    Path(file.name).unlink(missing_ok=True)
        except OSError as error:
            self._fail(error)
        self._tidy()
        return value

    def spool(self) -> Spool:
        return Spool(self._folder if self._is_writable() else None, self._fail)

    def _path(self, key: str) -> Path:
        path = self._folder / f"{key}{_ENTRY}"
        self._in_use.add(path)
        return path

    def _is_writable(self) -> bool:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            self._fail(error)
        return not self._has_failed

    def _fail(self, error: OSError) -> None:
        if not self._has_failed:
            text = (
                f"The tokens cannot be cached in {self._folder} ({error.strerror or error}), so the next start makes "
                f"them again, and this one may hold them in memory. Make room, or set {FOLDER_VARIABLE} to another "
                "folder."
            )
            self._report(Notice(text, warning=True))
        self._has_failed = True

    def _tidy(self) -> None:
        """Deletes leftovers, and idle or surplus entries. A process that has one mapped keeps its tokens."""
        entries = []
        for path in map(Path, glob.glob(f"{glob.escape(str(self._folder))}/*")):  # noqa: PTH207  # which never raises
            with suppress(OSError):
                # A writer locks its file before the first byte, and holds the lock for as long as it lives.
                if path.suffix == _PARTIAL and path.stat().st_size:
                    with path.open("r+b") as file:
                        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        path.unlink()
                elif path.suffix in (_ENTRY, _PARTIAL):
                    entries.append((path.stat(), path))
        total = 0
        for stat, path in sorted(entries, key=lambda entry: (entry[1] not in self._in_use, -entry[0].st_mtime)):
            is_wanted = total + stat.st_size <= _MOST_BYTES and time.time() - stat.st_mtime < _MOST_IDLE_SECONDS
            if is_wanted or path in self._in_use:
                total += stat.st_size
            else:
                with suppress(OSError):
                    path.unlink()
