"""Where megatrain keeps things between runs, and what tells it that compiled code is out of date. Imports no torch."""

import os
import re
import stat
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from uuid import uuid4

import platformdirs
import xxhash

import megatrain_cli

FOLDER_VARIABLE = "MEGATRAIN_CACHE"
# A compiler that cannot write fails, so a nearly full disk is left alone.
_LEAST_FREE_BYTES = 2**30
_CHECKSUM_BYTES = 16
# Inductor puts its files' paths in the C++ compiler's command without quoting them.
_BREAKS_A_COMMAND = re.compile(r"""[\s'"\\]""")


def cache_folder() -> Path:
    folder = os.environ.get(FOLDER_VARIABLE) or platformdirs.user_cache_dir("megatrain")
    # os.path leaves the ~ where pathlib raises, for a user with no home.
    return Path(os.path.expanduser(folder)).absolute()  # noqa: PTH111


def compiled_folder() -> Path | None:
    """The folder for compiled code, or None where the cache cannot hold any.

    What lies there gets run, so it is this user's alone, though several may share the cache.
    """
    folder = cache_folder() / f"compiled-{os.getuid()}"
    try:
        folder.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
        disk = os.statvfs(folder)
        lacks_room = disk.f_bavail * disk.f_frsize < _LEAST_FREE_BYTES
        if folder.stat().st_uid != os.getuid() or lacks_room or disk.f_flag & os.ST_NOEXEC:
            return None
        folder.chmod(stat.S_IRWXU)  # a compiler may have made it anew, after it was deleted under a run
        with tempfile.TemporaryFile(dir=folder) as file:  # a quota that is used up shows only so
            file.write(b"\0")
    except OSError:
        return None
    return folder


def keep_compiled_graphs() -> None:
    """Moves Inductor's and Triton's caches out of /tmp, unless the user has placed them. Call it before torch loads."""
    # Triton's cache follows Inductor's, where only that is set.
    if "TORCHINDUCTOR_CACHE_DIR" in os.environ or (folder := compiled_folder()) is None:
        return
    # A launch's machines compile the same kernels at once, and over NFS each would replace files that another reads.
    if machine := os.environ.get("GROUP_RANK", "").lstrip("0"):
        folder /= f"machine-{machine}"
    if not _BREAKS_A_COMMAND.search(str(folder)):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
    os.environ.setdefault("TRITON_CACHE_DIR", str(folder / "triton"))


def write_checked(path: Path, content: bytes) -> None:
    """Keeps a small entry behind its checksum, if that can be done. Several processes may write it at once."""
    partial = path.with_name(f"{uuid4().hex}.partial")
    with suppress(OSError):
        try:
            path.parent.mkdir(exist_ok=True)
            partial.write_bytes(xxhash.xxh3_128_digest(content) + content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def read_checked(path: Path) -> bytes | None:
    """What `write_checked` kept, unless it is missing or damaged."""
    try:
        entry = path.read_bytes()
    except OSError:
        return None
    content = entry[_CHECKSUM_BYTES:]
    return content if entry[:_CHECKSUM_BYTES] == xxhash.xxh3_128_digest(content) else None


@cache
def source_digest(*packages: str) -> str:
    """A hash of the source of some of megatrain's packages. The empty name stands for them all."""
    root = Path(megatrain_cli.__file__).parent
    digest = xxhash.xxh3_128(megatrain_cli.__version__.encode())
    for path in sorted(path for package in packages for path in (root / package).rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
