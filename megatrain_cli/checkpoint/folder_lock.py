"""Keeps a folder to one writer, on any machine, and lets that writer see when it has lost the folder."""

import errno
import fcntl
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from megatrain_cli.checkpoint.disk_io import locked, opened
from megatrain_cli.errors import InputError, RunError
from megatrain_cli.events import Notice, Report

_LOCK = ".megatrain-lock"
_OWNER_PREFIX = ".megatrain-owner-"
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)


class FolderLostError(RunError):
    """The folder was moved, removed or taken over, so nothing more may be written at its path."""


@dataclass(frozen=True)
class HeldFolder:
    """A folder that this process has locked."""

    path: Path
    # The same folder by way of a descriptor. It cannot lead to another folder that is later given `path`.
    anchor: Path
    # An empty file, which the next holder removes. A network lock can lapse with no word to its holder.
    owner_file: str

    def is_owned(self) -> bool:
        """Whether the folder still exists, wherever it lies, and no one has taken it over."""
        try:
            (self.anchor / self.owner_file).open("rb").close()  # NFS would answer a stat from its cache
        except OSError as error:
            if error.errno not in _GONE:
                raise
            return False
        return True

    def is_held(self) -> bool:
        """Whether the folder is owned, and still lies at `path`."""
        return self.is_owned() and _is_at(self.anchor, self.path)


@contextmanager
def anchored(folder: Path) -> Iterator[Path]:
    """Yields a path that leads to this very folder, even once it is moved."""
    with opened(folder, os.O_DIRECTORY) as descriptor:
        yield _path_of(descriptor)


@contextmanager
def hold_folder(path: Path, if_taken: str, report: Report) -> Iterator[HeldFolder]:
    # Earlier releases know only the lock on the folder itself.
    with anchored(path) as anchor, locked(anchor, if_taken), _locked_file(anchor / _LOCK, path, if_taken, report):
        for earlier in anchor.glob(f"{_OWNER_PREFIX}*"):
            earlier.unlink(missing_ok=True)
        owner_file = anchor / f"{_OWNER_PREFIX}{uuid.uuid4().hex}"
        owner_file.touch()
        try:
            yield HeldFolder(path, anchor, owner_file.name)
        finally:
            with suppress(OSError):
                owner_file.unlink()  # this fails if the lock file is now another holder's
                (anchor / _LOCK).unlink()


@contextmanager
def lock_file(path: Path, if_taken: str, report: Report) -> Iterator[None]:
    """Holds a lock that other machines see. The file is removed on leaving, and one that a kill left is reused."""
    with _locked_file(path, path.parent, if_taken, report) as anchor:
        try:
            yield
        finally:
            with suppress(OSError):
                if _is_at(anchor, path):
                    path.unlink()


@contextmanager
def _locked_file(path: Path, folder: Path, if_taken: str, report: Report) -> Iterator[Path]:
    """Locks a file, and yields an anchor to it. NFS and Lustre share a lock only on a file open for writing."""
    while True:
        with opened(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW) as descriptor:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(if_taken) from None
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
                text = f"The file system of {folder} has no locks, so a writer on another machine is not kept out."
                report(Notice(text, warning=True))
            if _is_at(_path_of(descriptor), path):  # or else the last holder removed it on leaving
                yield _path_of(descriptor)
                return


def _path_of(descriptor: int) -> Path:
    return Path(f"/proc/self/fd/{descriptor}")


def _is_at(anchor: Path, path: Path) -> bool:
    try:
        return anchor.samefile(path)
    except OSError as error:
        if error.errno not in _GONE:
            raise
        return False
