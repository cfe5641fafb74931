"""The folder in which tokenised data is kept between starts. Nothing that goes wrong with it stops a run."""

import fcntl
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from megatrain_cli.data.cache.digest import Advance
from megatrain_cli.data.cache.entry import Entry, is_sound, map_entry, write_entry
from megatrain_cli.data.mapped import Spool
from megatrain_cli.events import Notice, Report, counter

FOLDER_VARIABLE = "MEGATRAIN_CACHE"

_MOST_BYTES = 50 * 2**30
_MOST_IDLE_SECONDS = 30 * 86400
_QUIET_BYTES = 2**27
# Only files with these suffixes are ever deleted, since the variable may name a folder that holds other things.
_ENTRY = ".megatrain-tokens"
_PARTIAL = ".megatrain-partial"


def cache_folder() -> Path:
    # os.path leaves the ~ where pathlib raises, for a user with no home.
    if chosen := os.environ.get(FOLDER_VARIABLE):
        return Path(os.path.expanduser(chosen)).absolute()  # noqa: PTH111
    base = os.environ.get("XDG_CACHE_HOME", "")
    return Path(base if base.startswith("/") else os.path.expanduser("~/.cache"), "megatrain")  # noqa: PTH111


def progress_if_large(report: Report, task: str, total: int) -> Advance:
    return counter(report, task, total) if total > _QUIET_BYTES else lambda _: None


class TokenCache:
    def __init__(self, report: Report) -> None:
        self._folder = cache_folder() / "tokens"
        self._report = report
        self._has_failed = False
        self._in_use: set[Path] = set()

    def get(self, key: str) -> Entry | None:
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
        except OSError as error:
            fault = f"cannot be read ({error.strerror})"
        self._report(Notice(f"The cached tokens are made again, since {path} {fault}.", warning=True))
        return None

    def put(self, key: str, entry: Entry) -> Entry:
        """Returns the entry as it lies in the cache, or else as it was given."""
        if not self._is_writable():
            return entry
        size = sum(array.nbytes for array in entry.arrays.values())
        try:
            with self._partial_file() as (file, partial):
                write_entry(file, entry, progress_if_large(self._report, "Caching the tokens", size))
                # No fsync: what a power cut leaves fails its checksum.
                partial.replace(self._path(key))
                entry = map_entry(file)
        except OSError as error:
            self._fail(error)
        self._tidy()
        return entry

    def spool(self) -> Spool:
        return Spool(self._folder if self._is_writable() else None, self._fail)

    def _path(self, key: str) -> Path:
        self._in_use.add(path := self._folder / f"{key}{_ENTRY}")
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

    @contextmanager
    def _partial_file(self) -> Iterator[tuple[IO[bytes], Path]]:
        """Locked for as long as its writer lives, which tells it from what a killed one left."""
        while True:
            descriptor, name = tempfile.mkstemp(_PARTIAL, dir=self._folder)
            try:
                with os.fdopen(descriptor, "w+b") as file:
                    with suppress(OSError):  # where there are no locks, nobody can take it for a leftover either
                        fcntl.flock(file, fcntl.LOCK_EX)
                    if Path(name).exists():  # another process may have tidied it away before the lock
                        yield file, Path(name)
                        return
            finally:
                Path(name).unlink(missing_ok=True)

    def _tidy(self) -> None:
        """A process that has an entry mapped keeps its tokens when the entry is deleted."""
        entries = []
        with suppress(OSError):
            for path in self._folder.iterdir():
                with suppress(OSError):
                    if path.suffix == _ENTRY:
                        entries.append((path.stat(), path))
                    elif path.suffix == _PARTIAL:
                        with path.open("r+b") as file:
                            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                            path.unlink()
        kept = 0
        for stat, path in sorted(entries, key=lambda entry: (entry[1] not in self._in_use, -entry[0].st_mtime)):
            is_wanted = kept + stat.st_size <= _MOST_BYTES and time.time() - stat.st_mtime < _MOST_IDLE_SECONDS
            if is_wanted or path in self._in_use:
                kept += stat.st_size
            else:
                with suppress(OSError):
                    path.unlink()
