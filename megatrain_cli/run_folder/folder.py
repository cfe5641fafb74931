"""The files of a run. Each change to them leaves a folder that the same command can go on from."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, cast

from megatrain_cli.checkpoint import written_files
from megatrain_cli.checkpoint.disk_io import bytes_under, remove, staged_folder, sync_folder, write_small_file
from megatrain_cli.checkpoint.folder_lock import FolderLostError, HeldFolder, hold_folder
from megatrain_cli.checkpoint.native import checksum, is_checkpoint
from megatrain_cli.errors import DiskError, InputError
from megatrain_cli.events import Notice, Report, StepFinished
from megatrain_cli.models.source.adapter_folder import BASE_RECORD, CONFIG
from megatrain_cli.models.source.auxiliary_files import is_auxiliary_file
from megatrain_cli.models.source.cards import CARD
from megatrain_cli.recipe.objective_specs import OBJECTIVES
from megatrain_cli.run_files import (
    ADAPTER,
    BEST,
    CHECKPOINTS,
    COMPLETIONS,
    EARLIER_BEST,
    EXAMPLES,
    EXPORTS,
    KEPT_RECORD,
    METRICS,
    MODEL,
    RECIPE,
    RECORD,
    REFERENCE_SCORES,
    ROUND,
    SUMMARY,
    checkpoint_path,
    curve_files,
    has_results,
    list_checkpoints,
    read_json_object,
    step_in_name,
)
from megatrain_cli.run_folder import kept_models
from megatrain_cli.run_folder.line_log import LineLog
from megatrain_cli.run_folder.records import FinishedRun, RunRecord, parse_metrics
from megatrain_cli.scoreboard import Scoreboard

_FORMAT = "megatrain run"
FORMAT_VERSION = 1
_STAGING = ".partial"
_DISCARDED = ".discarded"
_EXPORTS = (MODEL, ADAPTER)
_RESULTS = (SUMMARY, MODEL, METRICS, COMPLETIONS, REFERENCE_SCORES, RECIPE, _STAGING, _DISCARDED)


class RunFolder:
    """A run's folder. `path`, `model`, `adapter` and `best` are for reading and for messages.

    Changes go through the lock's anchor.
    """

    def __init__(self, path: Path, report: Report, held: HeldFolder | None = None) -> None:
        self._report = report
        self.path = path
        self.model = path / MODEL
        self.adapter = path / ADAPTER
        self.best = path / BEST
        self.held = held
        self._root = held.anchor if held else path
        self.staging = self._root / _STAGING
        self._logs: dict[str, LineLog] = {}
        # What `begin` has written, and all since.
        self._record: RunRecord | None = None
        self._recipe_checksum = ""
        self._exported: dict[str, dict[str, str]] = {}  # the checksums of each export's files
        self._metrics = bytearray()
        self.held_out_changes: Sequence[int] = ()  # the steps after which those rows changed

    def checkpoints(self) -> list[Path]:
        return list_checkpoints(self.path)

    def record(self) -> RunRecord | None:
        """What identifies the run here. None unless one got through a step."""
        if not has_results(self.path):
            return None
        record = self._read(RECORD)
        if record.get("format_version") != FORMAT_VERSION:
            raise InputError(
                f"{self.path / RECORD} has format version {record.get('format_version')}, and this megatrain knows "
                f"version {FORMAT_VERSION}. Upgrade megatrain, or choose another output.dir."
            )
        return cast(RunRecord, record)

    def finished_run(self) -> FinishedRun | None:
        """None unless a run has finished here."""
        if not (self.path / SUMMARY).exists():
            return None
        summary = self._read(SUMMARY, "steps", "dtype")
        adapter = read_json_object(self.path / SUMMARY, "lora")
        return FinishedRun(summary["steps"], summary["dtype"], not adapter or bool(adapter.get("merged_dtype")))

    def stored_scores(self, amended_after: int = 0) -> Scoreboard:
        """Those of metrics.jsonl as an earlier start left it. Empty if that cannot be read."""
        try:
            return Scoreboard.of(parse_metrics((self.path / METRICS).read_bytes()), amended_after)
        except (OSError, ValueError, LookupError, AttributeError, RecursionError):
            return Scoreboard()

    def kept_step(self, name: str) -> int | None:
        """The step whose weights best/, or a folder of exports/, holds."""
        return kept_models.step_of(self._root / name)

    def check_free_for_kept(self, *, best: bool, exports: bool) -> None:
        """Refuse if something of the user's stands where the run is to keep its models."""
        if best and os.path.lexists(self.best) and not kept_models.is_kept(self.best):
            fix = "Move it, or set output.keep_best=false."
            raise InputError(f"output.dir: {self.best} was not written by a run. {fix}")
        if best:
            self._check_on_our_disk(EARLIER_BEST, "models")
        if exports:
            self._check_on_our_disk(EXPORTS, "models")

    def _check_on_our_disk(self, name: str, contents: str) -> None:
        folder = self.path / name
        if os.path.lexists(folder) and not (folder.is_dir() and folder.stat().st_dev == self.path.stat().st_dev):
            raise InputError(
                f"output.dir: {folder} must be a folder on the run's own disk, since {contents} are renamed into "
                "it. Remove it, and put output.dir on the disk that should hold them."
            )

    def check_ours(self, inputs: Iterable[Path], *, is_lora: bool = False) -> None:
        """Refuse if starting here would remove a file that no run wrote, or one that this run reads."""
        self._check_on_our_disk(CHECKPOINTS, "checkpoints")
        is_run = any(map(is_checkpoint, self.checkpoints()))
        with suppress(InputError):
            is_run = is_run or self._read(RECORD).get("format") == _FORMAT
        names = (RECORD, *_RESULTS, ADAPTER) if is_lora or self._recorded(ADAPTER) else (RECORD, *_RESULTS)
        for result in (*(self.path / name for name in names), *self.checkpoints(), *kept_models.list_all(self.path)):
            if os.path.lexists(result) and not is_run:
                raise InputError(f"output.dir: {result} was not written by a run. Move it, or choose another folder.")
            for path in inputs:
                if path.resolve().is_relative_to(result.resolve()):
                    raise InputError(f"output.dir: this run would replace its own input, {path}. Choose another.")

    def model_bytes(self) -> int:
        """What replacing the model and the adapter should free. It goes by names, and so reads no weights."""
        sizes = []
        for export in _EXPORTS:
            files = written_files.files_in(self.path / export)
            sizes += [files[name].stat().st_size for name in files.keys() & self._recorded(export)]
        return sum(sizes)

    def replaceable_bytes(self) -> int:
        """What is on the disk now, and will give way to what this run writes."""
        leftovers = (self.staging, *self.path.glob(f"{_DISCARDED}*"))
        return self.model_bytes() + bytes_under(*leftovers, *self.checkpoints(), *kept_models.list_all(self.path))

    def check_held(self) -> None:
        if self.held is not None and not self.held.is_held():
            raise FolderLostError(
                f"{self.path} was moved, removed or taken over by another run, so this run stops and writes nothing "
                "more there. If you moved the folder, give its new place as output.dir to go on."
            )

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Guards a change to the folder, and words its errors with the path that the user knows."""
        self.check_held()
        try:
            yield
        except OSError as error:
            self.check_held()
            if error.filename and Path(str(error.filename)).is_relative_to(self._root):
                error.filename = str(self.path / Path(error.filename).relative_to(self._root))
            raise

    def begin(self, record: RunRecord, recipe_yaml: str, *, kept: Sequence[Path], metrics: bytes) -> None:
        """Removes what an earlier run wrote, and nothing else. With checkpoints to keep, its model stays too."""
        self._record = record
        self._recipe_checksum = checksum(recipe_yaml.encode())
        root = self._root
        with self.writing():
            remove(root / SUMMARY)
            remove(root / _DISCARDED)  # what an earlier release was removing when it was killed
            for discarded in list(root.glob(f"{_DISCARDED}-*")):
                self._empty(discarded)
            self._discard(self.staging)
            if not kept:
                self._discard(root / MODEL)
                # To any other run, a folder of that name is the user's.
                if record["identity"].get("lora.rank") or self._recorded(ADAPTER):
                    self._discard(root / ADAPTER)
                # Reference scores carry a fingerprint, and may have taken hours.
                if OBJECTIVES[record["identity"]["objective.name"]].reference != "scores":
                    remove(root / REFERENCE_SCORES)
                for path in (*curve_files(root), root / COMPLETIONS):
                    remove(path)
            # Judge.begin takes best/ back to a resumed step, since it may first have to write that step's.
            for model in kept_models.list_exports(root) if kept else kept_models.list_all(root):
                if not kept or step_in_name(model) > step_in_name(kept[0]):
                    self._discard_kept(model)
            kept_names = {path.name for path in kept}
            for checkpoint in reversed(list_checkpoints(root)):
                if checkpoint.name not in kept_names:
                    self._discard(checkpoint)
            self.check_held()
            unedited = self._recipe_checksum, read_json_object(root / RECORD, "written").get("recipe")
            if (root / RECIPE).is_file() and written_files.file_checksum(root / RECIPE) not in unedited:
                self._set_aside(root / RECIPE, Path(RECIPE))
            remove(root / METRICS)
        self._exported = {ADAPTER: self._recorded(ADAPTER)} if kept and self._recorded(ADAPTER) else {}
        self.record_export(MODEL, self._recorded(MODEL) if kept else {})
        self.write(RECIPE, recipe_yaml.encode())
        self.write(METRICS, metrics)
        self._metrics = bytearray(metrics)

    def discard_staging(self) -> None:
        """Removes what a kill left half written."""
        with self.writing():
            self._discard(self.staging)

    def log(self, metrics: StepFinished) -> None:
        line = json.dumps(metrics.fields())
        self._metrics += f"{line}\n".encode()
        self.append(METRICS, line)

    def append(self, name: str, line: str) -> None:
        """A line that the disk refuses is written later, so that it costs no training."""
        log = self._logs.setdefault(name, LineLog(self._root / name))
        was_behind = bool(log.waiting)
        log.waiting += f"{line}\n".encode()
        try:
            with self.writing():
                log.flush()
        except OSError as error:
            if not was_behind:
                failure = DiskError(f"{name} cannot be written", error)
                text = f"{failure} Training goes on and keeps the lines, but the next checkpoint needs that disk too."
                self._report(Notice(text, warning=True))

    def read_metrics(self) -> bytes:
        """Every step's line, also those that the disk has not taken yet."""
        return bytes(self._metrics)

    @contextmanager
    def new_checkpoint(self, step: int, keep: int, *, in_doubt: bool) -> Iterator[None]:
        """Makes a checkpoint of what is written to `staging` within.

        The disk has room for `keep` checkpoints and this one, which then displaces the oldest.

        A state that is `in_doubt` displaces only an earlier one that was, so those from before a divergence stay.
        """
        with self.writing():
            held = list_checkpoints(self._root)
            for surplus in held[:-keep] if in_doubt else held[keep:]:
                self._discard(surplus)
            (self._root / CHECKPOINTS).mkdir(exist_ok=True)
            sync_folder(self._root)
            with self._staged(checkpoint_path(self._root, step)):
                yield
            if not in_doubt:
                for older in list_checkpoints(self._root)[keep:]:
                    self._discard(older)
        self.settle_best(step)

    @contextmanager
    def new_kept(self, name: str, step: int) -> Iterator[None]:
        """Makes best/, or a folder of exports/, of what is written to `staging` within, with its record."""
        destination = self._earlier_best(step) if name == BEST else self._root / name
        with self.writing():
            self._discard(destination)
            destination.parent.mkdir(exist_ok=True)
            sync_folder(self._root)
            with self._staged(destination):
                yield
        if name == BEST:
            self.settle_best(step)

    def settle_best(self, step: int) -> None:
        """Makes best/ the model that was best at this step, and removes each other that no checkpoint needs.

        A resume needs the one that was best at its step, unless the checkpoint has those very weights. The best on
        former held-out rows stays too.
        """
        best = self._root / BEST
        with self.writing():
            steps = {path: kept_models.step_of(path) for path in kept_models.list_bests(self._root)}
            places = {held: path for path, held in steps.items() if held is not None and held <= step}
            if places and (wanted := places[max(places)]) != best:
                # Both are whole before and after these renames, so the next start mends a kill between them.
                if (displaced := steps.get(best)) is None:
                    self._discard(best)
                else:
                    self._discard(self._earlier_best(displaced))
                    best.rename(self._earlier_best(displaced))
                wanted.rename(best)
                sync_folder(self._root)
            needed = {max(places, default=None), *kept_models.former_bests(places, self.held_out_changes)}
            for saved in map(step_in_name, list_checkpoints(self._root)):
                needed |= {kept_models.best_by(places, saved)} - {saved}
            for path in kept_models.list_bests(self._root):
                if kept_models.step_of(path) not in places.keys() & needed:
                    self._discard_kept(path)
            if steps:
                with suppress(OSError):
                    (self._root / EARLIER_BEST).rmdir()

    def _earlier_best(self, step: int) -> Path:
        return self._root / EARLIER_BEST / checkpoint_path(self._root, step).name

    def _discard_kept(self, folder: Path) -> None:
        self._discard(folder)
        if folder.parent != self._root:
            with suppress(OSError):
                folder.parent.rmdir()

    @contextmanager
    def new_export(self, name: str) -> Iterator[None]:
        """Makes the model or the adapter of what is written to `staging` within. Call `record_export` before leaving.

        An earlier one has stayed until now. A new adapter also outdates the model that was merged from the last.
        """
        with self.writing():
            for outdated in dict.fromkeys((MODEL, name)):
                if os.path.lexists(self._root / outdated):
                    self._discard(self._root / outdated)
                    self.record_export(outdated, {})
            with self._staged(self._root / name):
                yield

    def record_export(self, name: str, checksums: dict[str, str]) -> None:
        """Writes run.json, with what the export wrote, which is all that a later one may remove."""
        assert self._record is not None
        self._exported[name] = checksums
        written = {"recipe": self._recipe_checksum, **self._exported}
        content = {"format": _FORMAT, "format_version": FORMAT_VERSION, **self._record, "written": written}
        self.write(RECORD, _encode(content))

    def finish(self, steps: int, summary: Mapping[str, object]) -> None:
        """Completes the logs, and writes the summary, which marks the run as finished."""
        try:
            self.flush_logs()
        except OSError as error:
            # With no summary, the same command restores the metrics from the last checkpoint.
            if not checkpoint_path(self._root, steps).is_dir():
                self.write(SUMMARY, _encode(summary))
            raise DiskError("Every step is trained and saved as asked, but the logs lack lines", error) from error
        self.write(SUMMARY, _encode(summary))

    def flush_logs(self) -> None:
        with self.writing():
            for log in self._logs.values():
                log.flush()

    @contextmanager
    def _staged(self, destination: Path) -> Iterator[None]:
        """Fill `staging`, which becomes `destination` once all of it is on the disk."""
        self._discard(self.staging)
        self.staging.mkdir()
        with staged_folder(destination, self.staging, self.check_held, lambda: not self.held or self.held.is_owned()):
            yield

    def _discard(self, folder: Path) -> None:
        self.check_held()
        if os.path.lexists(folder):
            # Moved aside first, or a kill would leave half a folder under a name that promises a whole one.
            self._empty(folder.rename(self._root / f"{_DISCARDED}-{folder.name}"))

    def _empty(self, discarded: Path) -> None:
        """Removes the run's files from a discarded folder, and keeps the rest. It may be repeated after a kill."""
        name = discarded.name.removeprefix(f"{_DISCARDED}-")
        if name in _EXPORTS:
            removable = written_files.unchanged_files(discarded, self._recorded(name))
        elif name == _STAGING:
            removable = [file for file in written_files.files_in(discarded) if _may_be_staged(discarded, file)]
        elif name == BEST or kept_models.is_kept(discarded):
            removable = kept_models.own_files(discarded)
        elif name.startswith("step-"):
            removable = written_files.checkpoint_files(discarded)
        else:
            return
        self.check_held()
        written_files.remove_files(discarded, removable)
        if os.path.lexists(discarded):
            self._set_aside(discarded, Path(name))

    def _set_aside(self, path: Path, original: Path) -> None:
        names = (f"beside-earlier-{original.stem.lstrip('.')}-{number}{original.suffix}" for number in count(1))
        name = next(name for name in names if not os.path.lexists(self._root / name))
        path.rename(self._root / name)
        text = f"What you may have added to or changed in the earlier {original} is kept in {self.path / name}."
        self._report(Notice(text))

    def _recorded(self, export: str) -> dict[str, str]:
        """The checksums of what the export wrote. Earlier releases recorded none, so their model is kept whole."""
        return read_json_object(self._root / RECORD, "written", export)

    def _read(self, name: str, *required: str) -> dict[str, Any]:
        try:
            values = dict(json.loads((self.path / name).read_bytes()))
            return values | {key: values[key] for key in required}
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise InputError(f"{self.path / name} is damaged ({error!r}). Restore or remove it.") from error

    def write(self, name: str, content: bytes) -> None:
        partial = self._root / f".{name}.partial"
        with self.writing():
            try:
                write_small_file(partial, content)
            except OSError:
                partial.unlink(missing_ok=True)  # it would hold room on a disk that has none
                raise
            self.check_held()
            partial.replace(self._root / name)


def _may_be_staged(staging: Path, name: str) -> bool:
    """Whether a killed save or export may have left this file. Such files are incomplete, so they go by name."""
    is_auxiliary = name.endswith(".py") or is_auxiliary_file(staging / Path(name).parts[0])
    is_small = name in (KEPT_RECORD, METRICS, EXAMPLES, ROUND, CONFIG, BASE_RECORD, CARD)
    return is_auxiliary or is_small or written_files.names_weights(name)


def _encode(values: Mapping[str, object]) -> bytes:
    return (json.dumps(values, indent=2) + "\n").encode()


@contextmanager
def open_run_folder(path: Path, report: Report) -> Iterator[RunFolder]:
    """Holds the lock that keeps a second run out."""
    created = [folder for folder in (path, *path.parents) if not os.path.lexists(folder)]

    def remove_created() -> None:
        with suppress(OSError):
            for folder in created:
                folder.rmdir()

    with ExitStack() as stack:
        stack.callback(remove_created)  # a run that was refused leaves no empty folder
        try:
            path.mkdir(parents=True, exist_ok=True)
            if not os.access(path, os.W_OK):
                raise InputError(f"output.dir: {path} cannot be written to. Choose another folder.")
            if_taken = f"output.dir: another run is using {path}. Wait for it, or choose another."
            held = stack.enter_context(hold_folder(path, if_taken, report))
        except OSError as error:
            raise InputError(f"output.dir: {path} cannot be used: {error.strerror}. Choose another folder.") from error
        run_folder = RunFolder(path, report, held)
        try:
            yield run_folder
        finally:
            with suppress(OSError, FolderLostError):  # one more try, for a run that stops early
                run_folder.flush_logs()
