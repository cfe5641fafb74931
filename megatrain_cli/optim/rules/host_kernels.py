"""Compiles the host's kernels with numba, and keeps them between runs.

numba's own cache does not serve. It misses a change in any file but the kernel's, lets two processes write different
kernels to one file, and stops the run on a full disk or a damaged entry.
"""

import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import xxhash
from numba.core import serialize
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult

from megatrain_cli.system.caches import compiled_folder, read_checked, source_digest, write_checked


def compile_kernel(function: Callable[..., None]) -> Callable[..., None]:
    """The function, compiled or loaded when it is first called. What it closes over must be plain constants."""
    # Machine code is linked by name, so two variants that were compiled by different processes must not share one.
    constants = [cell.cell_contents for cell in function.__closure__ or ()]
    function.__qualname__ += f"_{xxhash.xxh3_64_hexdigest(ascii(constants).encode())}"
    # numpy's error model drops the check for division by zero, which would keep the loops from being vectorised.
    kernel: Any = numba.njit(function, nogil=True, error_model="numpy")
    if (folder := compiled_folder()) is not None:
        kernel._cache = _KernelCache(folder / "numba", f"{function.__module__}.{function.__qualname__}")
    compiled: Callable[..., None] = kernel
    return compiled


class _KernelCache(NullCache):  # type: ignore[misc]
    """A file for each signature and processor."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._key = name, source_digest("optim/rules", "core"), numba.__version__, sys.version, _numba_settings()

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        if (pickled := read_checked(self._path(sig, target_context.codegen()))) is None:
            return None
        target_context.refresh()
        return CompileResult._rebuild(target_context, *pickle.loads(pickled))

    def save_overload(self, sig: Any, cres: Any) -> None:
        write_checked(self._path(sig, cres.codegen), serialize.dumps(cres._reduce()))

    def _path(self, signature: Any, codegen: Any) -> Path:
        return self._folder / xxhash.xxh3_128_hexdigest(ascii((self._key, signature, codegen.magic_tuple())).encode())


def _numba_settings() -> list[tuple[str, str]]:
    """Some change the machine code, such as NUMBA_OPT."""
    return sorted(setting for setting in os.environ.items() if setting[0].startswith("NUMBA_"))
