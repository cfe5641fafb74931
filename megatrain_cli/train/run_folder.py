"""The files of a run. Each change to them leaves a folder that the same command can go on from."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from megatrain_cli.errors import InputError
from megatrain_cli.events import Notice, Report, StepFinished
from megatrain_cli.models.companions import is_companion
from megatrain_cli.store.archive import is_archive
from megatrain_cli.store.curve_files import curve_files
from megatrain_cli.store.disk import bytes_under, locked, remove, staged_folder, sync_folder, write_small_file
from megatrain_cli.store.run_files import (
    CHECKPOINTS,
    COMPLETIONS,
    METRICS,
    MODEL,
    RECORD,
    REFERENCE_SCORES,
    SUMMARY,
    checkpoint_path,
    list_checkpoints,
)

_FORMAT = "megatrain run"
FORMAT_VERSION = 1
_STAGING = ".partial"
_DISCARDED = ".discarded"
_RESULTS = (SUMMARY, MODEL, METRICS, COMPLETIONS, REFERENCE_SCORES, "recipe.yaml", _STAGING, _DISCARDED)


class RunFolder:
    def __init__(self, path: Path, report: Report) -> None:
        self._report = report
        self.path = path
        self.model = path / MODEL
        self.staging = path / _STAGING

    def checkpoints(self) -> list[Path]:
        return list_checkpoints(self.path)

    def record(self) -> dict[str, Any] | None:
        """What identifies the run here. None unless one got through a step."""
        logged = (self.path / METRICS).exists() and (self.path / METRICS).stat().st_size
        if not (logged or self.model.exists() or (self.path / SUMMARY).exists()):
            return None
        record = self._read(RECORD)
        if record.get("format_version") != FORMAT_VERSION:
            raise InputError(
                f"{self.path / RECORD} has format version {record.get('format_version')}, and this megatrain knows "
                f"version {FORMAT_VERSION}. Upgrade megatrain, or choose another output.dir."
            )
        return record

    def summary(self) -> dict[str, Any] | None:
        """None unless a run has finished here."""
        return self._read(SUMMARY, "steps", "dtype") if (self.path / SUMMARY).exists() else None

    def check_ours(self, inputs: Iterable[Path]) -> None:
        """Refuse if starting here would remove a file that no run wrote, or one that this run reads."""
        checkpoints = self.path / CHECKPOINTS
        if os.path.lexists(checkpoints) and not (
            checkpoints.is_dir() and checkpoints.stat().st_dev == self.path.stat().st_dev
        ):
            raise InputError(
                f"output.dir: {checkpoints} must be a folder on the run's own disk, since checkpoints are renamed into "
                "it. Remove it, and put output.dir on the disk that should hold them."
            )
        is_run = any(map(is_archive, self.checkpoints()))
        with suppress(InputError):
            is_run = is_run or self._read(RECORD).get("format") == _FORMAT
        for result in (*(self.path / name for name in (RECORD, *_RESULTS)), *self.checkpoints()):
            if os.path.lexists(result) and not is_run:
                raise InputError(f"output.dir: {result} was not written by a run. Move it, or choose another folder.")
            for path in inputs:
                if path.resolve().is_relative_to(result.resolve()):
                    raise InputError(f"output.dir: this run would replace its own input, {path}. Choose another.")

    def replaceable_bytes(self) -> int:
        """What is on the disk now, and will give way to what this run writes."""
        return bytes_under(self.model, self.staging, self.path / _DISCARDED, *self.checkpoints())

    def begin(self, record: dict[str, Any], recipe_yaml: str, *, kept: list[Path], metrics: bytes) -> None:
        """Removes what an earlier run wrote, and nothing else. With checkpoints to keep, its model stays too."""
        for name in (SUMMARY, _STAGING, _DISCARDED):
            remove(self.path / name)
        if not kept:
            self.discard_model()
            # The scores carry a fingerprint, and may have taken hours.
            scores = [self.path / REFERENCE_SCORES] * (record["identity"]["objective.name"] != "dpo")
            for path in (*curve_files(self.path), self.path / COMPLETIONS, *scores):
                remove(path)
        for stale in (path for path in reversed(self.checkpoints()) if path not in kept):
            self._discard(stale)
        remove(self.path / METRICS)
        self.write(RECORD, _encode({"format": _FORMAT, "format_version": FORMAT_VERSION} | record))
        self.write("recipe.yaml", recipe_yaml.encode())
        self.write(METRICS, metrics)

    def log(self, metrics: StepFinished) -> None:
        self.append(METRICS, json.dumps(metrics.fields()))

    def append(self, name: str, line: str) -> None:
        with (self.path / name).open("a") as file:
            file.write(line + "\n")

    def read_metrics(self) -> bytes:
        return (self.path / METRICS).read_bytes()

    @contextmanager
    def new_checkpoint(self, step: int, keep: int) -> Iterator[None]:
        """Fill `staging`. Older checkpoints go only once this one is on the disk."""
        (self.path / CHECKPOINTS).mkdir(exist_ok=True)
        sync_folder(self.path)
        with staged_folder(checkpoint_path(self.path, step), self.staging):
            yield
        for older in self.checkpoints()[keep:]:
            self._discard(older)

    @contextmanager
    def new_model(self) -> Iterator[None]:
        """Fill `staging`."""
        self.discard_model()  # an earlier one, which has stayed until now
        with staged_folder(self.model, self.staging):
            yield

    def discard_model(self) -> None:
        """Files that a user has put beside the export are moved to a folder of their own."""
        paths = list(self.model.iterdir()) if self.model.is_dir() and not self.model.is_symlink() else []
        theirs = [path for path in paths if not (is_companion(path) or path.match("model*.safetensors*"))]
        if theirs:
            places = (self.path / f"beside-earlier-model-{number}" for number in count(1))
            place = next(place for place in places if not os.path.lexists(place))
            place.mkdir()
            for path in theirs:
                path.rename(place / path.name)
            self._report(Notice(f"{self.model} is being replaced. The files that you added to it are now in {place}."))
        self._discard(self.model)

    def finish(self, summary: dict[str, Any]) -> None:
        self.write(SUMMARY, _encode(summary))

    def _discard(self, path: Path) -> None:
        # Moved aside first, or a kill would leave half a folder under a name that promises a whole one.
        if os.path.lexists(path):
            path.rename(self.path / _DISCARDED)
            remove(self.path / _DISCARDED)

    def _read(self, name: str, *required: str) -> dict[str, Any]:
        try:
            values = dict(json.loads((self.path / name).read_bytes()))
            return values | {key: values[key] for key in required}
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise InputError(f"{self.path / name} is damaged ({error!r}). Restore or remove it.") from error

    def write(self, name: str, content: bytes) -> None:
        partial = self.path / f".{name}.partial"
        write_small_file(partial, content)
        partial.replace(self.path / name)


def _encode(values: dict[str, Any]) -> bytes:
    return (json.dumps(values, indent=2) + "\n").encode()


@contextmanager
def open_run_folder(path: Path, report: Report) -> Iterator[RunFolder]:
    """Holds the lock that keeps a second run out."""
    created = [folder for folder in (path, *path.parents) if not os.path.lexists(folder)]
    with ExitStack() as stack:
        try:
            path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(
                locked(path, f"output.dir: another run is using {path}. Wait for it, or choose another.")
            )
        except OSError as error:
            raise InputError(f"output.dir: {path} cannot be used: {error.strerror}. Choose another folder.") from error
        try:
            if not os.access(path, os.W_OK):
                raise InputError(f"output.dir: {path} cannot be written to. Choose another folder.")
            yield RunFolder(path, report)
        finally:
            with suppress(OSError):  # a run that was refused leaves no empty folder
                for folder in created:
                    folder.rmdir()
