"""The files of a run, and the lock that keeps two runs out of one folder."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from megatrain_cli.errors import DoesNotFitError, InputError
from megatrain_cli.events import StepFinished
from megatrain_cli.quantities import format_bytes

FORMAT_VERSION = 1
# The record is written first and removed last, so it marks all the others as a run's own.
_RECORD = "run.json"
_RESULTS = ("summary.json", "model", "model.partial", "metrics.jsonl", "recipe.yaml")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model"

    def earlier_identity(self) -> dict[str, Any] | None:
        """None unless an earlier run got through a step here."""
        metrics = self.path / "metrics.jsonl"
        if not metrics.exists() or not metrics.stat().st_size:
            return None
        record = self._read(_RECORD)
        if record.get("format_version") != FORMAT_VERSION:
            raise InputError(
                f"{self.path / _RECORD} has format version {record.get('format_version')}, and this megatrain knows "
                f"version {FORMAT_VERSION}. Upgrade megatrain, or choose another output.dir."
            )
        identity: dict[str, Any] = record["identity"]
        return identity

    def summary(self) -> dict[str, Any] | None:
        """None unless a run has finished here."""
        return self._read("summary.json") if (self.path / "summary.json").exists() else None

    def check_ours(self, inputs: Iterable[Path]) -> None:
        """Refuse if starting here would remove a file that no run wrote, or one that this run reads."""
        for result in (self.path / name for name in _RESULTS):
            if os.path.lexists(result) and not (self.path / _RECORD).exists():
                raise InputError(f"output.dir: {result} was not written by a run. Move it, or choose another folder.")
            for path in inputs:
                if path.resolve().is_relative_to(result.resolve()):
                    raise InputError(
                        f"output.dir: this run would replace its own input, {path}. Choose another folder."
                    )

    def check_room(self, export_bytes: int) -> None:
        free = shutil.disk_usage(self.path).free + sum(file.stat().st_size for file in self.model.glob("*"))
        if export_bytes > free:
            raise DoesNotFitError(
                f"The trained model takes {format_bytes(export_bytes)}, and the disk of {self.path} has "
                f"{format_bytes(free)} free. Make room, or change output.dir, output.dtype or output.export."
            )

    def begin(self, identity: dict[str, Any], recipe_yaml: str) -> None:
        """Removes what an earlier run wrote, and nothing else."""
        for result in (self.path / name for name in _RESULTS):
            if result.is_dir() and not result.is_symlink():
                shutil.rmtree(result)
            else:
                result.unlink(missing_ok=True)
        self._write(_RECORD, json.dumps({"format_version": FORMAT_VERSION, "identity": identity}, indent=2) + "\n")
        self._write("recipe.yaml", recipe_yaml)

    def log(self, metrics: StepFinished) -> None:
        with (self.path / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(asdict(metrics)) + "\n")

    def finish(self, summary: dict[str, Any]) -> None:
        self._write("summary.json", json.dumps(summary, indent=2) + "\n")

    def _read(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.path / name).read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"{self.path / name} is damaged ({error}). Use --restart to discard that run.") from error

    def _write(self, name: str, text: str) -> None:
        partial = self.path / f".{name}.partial"
        partial.write_text(text, encoding="utf-8")
        partial.replace(self.path / name)


@contextmanager
def open_run_folder(path: Path) -> Iterator[RunFolder]:
    """The lock is the kernel's, on the folder itself, so a killed run leaves none behind."""
    created = [folder for folder in (path, *path.parents) if not os.path.lexists(folder)]
    try:
        path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise InputError(f"output.dir: {path} cannot be used: {error.strerror}. Choose another folder.") from error
    try:
        if not os.access(path, os.W_OK):
            raise InputError(f"output.dir: {path} cannot be written to. Choose another folder.")
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            created = []
            raise InputError(f"output.dir: another run is using {path}. Wait for it, or choose another.") from None
        yield RunFolder(path)
    finally:
        with suppress(OSError):  # a run that was refused leaves no empty folder
            for folder in created:
                folder.rmdir()
        os.close(descriptor)
