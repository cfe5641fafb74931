"""The models that a run keeps on its way: best/, those that it has displaced, and exports/.

Each holds a record of its step and its files, so none depends on run.json, and a rename moves all that is known of it.
"""

import json
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from megatrain_cli.checkpoint import written_files
from megatrain_cli.checkpoint.disk_io import write_small_file
from megatrain_cli.run_files import BEST, EARLIER_BEST, EXPORTS, KEPT_RECORD, read_json_object, step_in_name

_FORMAT = {"format": "megatrain kept model", "format_version": 1}


def write_record(folder: Path, step: int, evaluation: Mapping[str, float] | None, checksums: dict[str, str]) -> None:
    stamps = {name: _stamp(folder / name) for name in checksums}
    record = {**_FORMAT, "step": step, "evaluation": evaluation, "files": checksums, "stamps": stamps}
    write_small_file(folder / KEPT_RECORD, (json.dumps(record, indent=2) + "\n").encode())


def _stamp(file: Path) -> list[int]:
    status = file.stat()
    return [status.st_size, status.st_mtime_ns]


def is_kept(folder: Path) -> bool:
    return not folder.is_symlink() and (folder / KEPT_RECORD).is_file()


def step_of(folder: Path) -> int | None:
    """The step whose weights the folder holds. None if it is no kept model, or has lost any of its weights."""
    step = read_json_object(folder / KEPT_RECORD).get("step")
    if not is_kept(folder) or not isinstance(step, int):
        return None
    with suppress(OSError, LookupError, TypeError):
        stamps = read_json_object(folder / KEPT_RECORD, "stamps")
        weights = filter(written_files.names_weights, stamps)
        if all(_stamp(folder / name)[0] == stamps[name][0] for name in weights):
            return step
    return None


def own_files(folder: Path) -> list[str]:
    """Those that nobody has changed, with the record last. Only a file with a new time is read to find that out."""
    if not is_kept(folder):
        return []
    checksums = read_json_object(folder / KEPT_RECORD, "files")
    stamps = read_json_object(folder / KEPT_RECORD, "stamps")
    untouched = [name for name, path in written_files.files_in(folder).items() if stamps.get(name) == _stamp(path)]
    others = {name: checksum for name, checksum in checksums.items() if name not in untouched}
    return [*untouched, *written_files.unchanged_files(folder, others), KEPT_RECORD]


def _in_folder(parent: Path) -> list[Path]:
    found = (path for path in parent.glob("step-*") if re.fullmatch(r"step-[0-9]{6,}", path.name) and is_kept(path))
    return sorted(found, key=step_in_name)


def list_exports(run: Path) -> list[Path]:
    return _in_folder(run / EXPORTS)


def list_bests(run: Path) -> list[Path]:
    """Every model that has been the best and is still there, with best/ last."""
    return [*_in_folder(run / EARLIER_BEST), *filter(is_kept, [run / BEST])]


def list_all(run: Path) -> list[Path]:
    return [*list_bests(run), *list_exports(run)]


def former_bests(steps: Collection[int], held_out_changes: Iterable[int]) -> set[int]:
    """Among the steps that have been the best, the trained ones that were so when the held-out rows changed.

    No later evaluation compares with theirs, so none may displace them for good.
    """
    return {best for change in held_out_changes if (best := best_by(steps, change))}


def best_by(steps: Iterable[int], step: int) -> int | None:
    """Among the steps that have been the best, the one that was so at `step`. Each displaced those before it."""
    return max((each for each in steps if each <= step), default=None)
