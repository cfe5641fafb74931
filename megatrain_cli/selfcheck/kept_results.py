"""Keeps the self-check's result, so that a later start with the same model, request and software need not repeat it.

The check draws its weights from fixed seeds, so nothing else can change its result. A refusal is never kept.
"""

import io
import os
import pickle
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from pathlib import Path
from typing import TypeVar

import torch
import xxhash
from transformers import PreTrainedConfig

from megatrain_cli.system.caches import compiled_folder, read_checked, source_digest, write_checked

_Result = TypeVar("_Result")
_File = tuple[str, int, int]  # its path, size and time

_LIBRARY_SETTINGS = re.compile(r"(PY)?TORCH_|TRANSFORMERS_|USE_|ATEN_|MKL_|ONEDNN_|DNNL_|OMP_|NUMBA_")
_INSTALLED = re.compile(r".*\.(dist-info|egg-info|pth)|(site|user)customize\.py")


def checked_once(check: Callable[..., _Result], config: PreTrainedConfig, *others: object) -> _Result:
    """`check(config, *others)`, or what that gave in an earlier run. Do not use it once a user's code has run."""
    if (path := _entry(check, config, others)) is None:
        return check(config, *others)
    if (content := read_checked(path)) is not None:
        files, pickled = pickle.loads(content)
        if _are_unchanged(files):
            kept: _Result = pickle.loads(pickled)
            return kept
    result = check(config, *others)
    write_checked(path, pickle.dumps((_loaded_files(), pickle.dumps(result))))
    return result


def _entry(check: Callable[..., object], config: PreTrainedConfig, others: object) -> Path | None:
    """The result's file, or None where no key would be sure to cover all that the result depends on."""
    has_own_code = bool(getattr(config, "auto_map", None))
    program = _loaded_files().get("__main__")  # one that is no file may have patched anything, unseen
    if has_own_code or program is None or (folder := compiled_folder()) is None:
        return None
    anywhere = copy(config)
    anywhere.name_or_path = ""
    try:
        return folder / "self-check" / _digest(check.__qualname__, anywhere, others, program, _software())
    except (pickle.PicklingError, AttributeError, TypeError, ValueError):  # a config may hold any object
        return None


def _software() -> list[object]:
    """With what is installed but not loaded, since transformers chooses its code by that."""
    installed = []
    for folder in sys.path:
        with suppress(OSError):
            installed += sorted(path.name for path in Path(folder).iterdir() if _INSTALLED.fullmatch(path.name))
    settings = sorted(setting for setting in os.environ.items() if _LIBRARY_SETTINGS.match(setting[0]))
    return [source_digest(""), sys.version, installed, settings, dict(torch.cpu.get_capabilities())]


def _loaded_files() -> dict[str, _File]:
    """By the module's name. They show an edit to a library, which its version would not."""
    # Through the namespace, since asking a lazy module for what it lacks makes it import.
    paths = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in sys.modules.copy().items()}
    return {name: file for name, path in paths.items() if isinstance(path, str) and (file := _as_it_is(path))}


def _as_it_is(path: str) -> _File | None:
    with suppress(OSError):
        status = Path(path).stat()
        return path, status.st_size, status.st_mtime_ns
    return None


def _are_unchanged(earlier: dict[str, _File]) -> bool:
    loaded = _loaded_files()
    return all((loaded.get(name) or _as_it_is(file[0])) == file for name, file in earlier.items())


def _digest(*parts: object) -> str:
    """A hash of every attribute, at any depth. Equal values get the same one in any process."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: object) -> str | None:
            return repr(sorted(map(_digest, item))) if isinstance(item, set | frozenset) else None

    pickler = Pickler(pickled := io.BytesIO())
    pickler.fast = True  # or it would matter which equal strings are one object
    pickler.dump(parts)
    return xxhash.xxh3_128_hexdigest(pickled.getvalue())
