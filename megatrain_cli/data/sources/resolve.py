"""Every record that `data.path` or `data.eval_path` leads to, in order."""

import functools
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from megatrain_cli.data.formats.columns import Columns, Task
from megatrain_cli.data.readers.compression import buffered
from megatrain_cli.data.readers.file_reader import FileReader
from megatrain_cli.data.readers.text_decoding import explaining_read_errors
from megatrain_cli.data.records import Record
from megatrain_cli.data.row_errors import SuspectData, refusing_suspect_data
from megatrain_cli.data.sources.folders import files_in_folder, files_of_glob
from megatrain_cli.data.sources.hub import download_split
from megatrain_cli.data.sources.splits import FOR_EVALUATION, some
from megatrain_cli.errors import InputError
from megatrain_cli.events import Notice, Progress, Report
from megatrain_cli.quantities import counted
from megatrain_cli.recipe.paths import expand_glob
from megatrain_cli.recipe.schema import DataSettings
from megatrain_cli.recipe.sources import DataSource, Format, as_sources

_PROGRESS_CHARACTERS = 2**18


class Source:
    """An entry of `data.path`, with its files found."""

    def __init__(self, entry: DataSource, settings: DataSettings, report: Report, task: Task = "examples") -> None:
        self.format: Format = entry.format or settings.format
        self.columns = Columns(
            settings.columns if entry.columns is None else entry.columns, task, settings.ignore_columns
        )
        self._allowed = settings.allow
        self._quoted_cells = settings.quoted_cells
        self.files = _find_files(entry, refusing_suspect_data(report, settings.allow))
        self._path = entry.path
        self._text_rows = settings.text_rows
        self._report = report
        self.split = entry.split if self._is_file or entry.split == FOR_EVALUATION else None  # within a zip archive

    @property
    def _is_file(self) -> bool:
        return self.files == [self._path]

    def records(self, report: Report | None = None) -> Iterator[Record]:
        report = report or self._report
        # A folder of many files would repeat what is said of each.
        report_once = functools.cache(refusing_suspect_data(report, self._allowed))
        reader = FileReader(self.columns, self._text_rows, self.split, self.format, report_once, self._quoted_cells)
        if not self._is_file:
            report(Notice(f"Found {counted(len(self.files), 'file')} for {self._path}."))
        with explaining_read_errors(f"data.path: a file of {self._path}"):
            sizes = [path.stat().st_size for path in self.files]
        task = f"Tokenising {Path(self._path).name}"
        total = sum(sizes)
        empty = []
        before = 0
        reported = 0
        unreported = 0
        for path, size in zip(self.files, sizes, strict=True):
            record = None
            with explaining_read_errors(f"data.path: {path}"), buffered(path.open("rb", buffering=0)) as stream:
                for record in reader.read(stream, str(path)):
                    yield record
                    unreported += record.size
                    is_due = size and unreported >= _PROGRESS_CHARACTERS  # a pipe has neither a size nor a position
                    if is_due and reported < (done := before + stream.tell()) < total:
                        report(Progress(task, done, total))
                        reported = done
                        unreported = 0
            before += size
            if record is None:
                empty.append(path)
        if total:
            report(Progress(task, total, total))
        if len(empty) == len(self.files):
            raise InputError(f"data.path: {self._path} holds no rows.")
        if empty:
            report(Notice(f"No rows in {counted(len(empty), 'file')}, such as {empty[0]}.", warning=True))


def open_sources(settings: DataSettings, report: Report, task: Task = "examples") -> list[Source]:
    """All at once, so that a mistake in the last is found before the first has been tokenised."""
    return _open(as_sources(settings.path), settings, report, task)


def open_eval_sources(settings: DataSettings, report: Report, task: Task = "examples") -> list[Source]:
    with naming_eval_path():
        return _open(_eval_entries(settings), settings, report, task)


def local_files(settings: DataSettings) -> list[Path]:
    def files_of(entries: tuple[DataSource, ...]) -> list[Path]:
        on_disk = [entry for entry in entries if isinstance(entry.path, Path)]
        return [file for entry in on_disk for file in _find_files(entry, lambda _: None)]

    files = files_of(as_sources(settings.path))
    with naming_eval_path():
        return files + files_of(_eval_entries(settings))


def warn_of_overlap(trained: list[Source], held_out: list[Source], report: Report) -> None:
    if held_out and (shared := set(_readings(trained)) & set(_readings(held_out))):
        names = some(sorted(name for name, *_ in shared))
        text = f"data.path and data.eval_path both read {names}, so those rows are trained, and not evaluated."
        report(Notice(text, warning=True))


@contextmanager
def naming_eval_path() -> Iterator[None]:
    """The readers blame `data.path`."""
    try:
        yield
    except InputError as error:
        raise InputError(re.sub(r"^data\.path|(?<=entries of )data\.path", "data.eval_path", str(error))) from error


def _eval_entries(settings: DataSettings) -> tuple[DataSource, ...]:
    entries = () if settings.eval_path is None else as_sources(settings.eval_path)
    return tuple(replace(entry, split=entry.split or FOR_EVALUATION) for entry in entries)


def _open(entries: tuple[DataSource, ...], settings: DataSettings, report: Report, task: Task) -> list[Source]:
    sources = [Source(entry, settings, report, task) for entry in entries]
    if repeated := [name for (name, *_), count in Counter(_readings(sources)).items() if count > 1]:
        text = f"Listed more than once, and so read more than once: {some(repeated)}."
        # An entry that is written twice asks for its rows twice. Entries that differ may overlap by mistake.
        distinct = {repr(entry): source for entry, source in zip(entries, sources, strict=True)}
        if max(Counter(_readings(list(distinct.values()))).values()) > 1:
            doubt = SuspectData(text, kind="mixed_files", advice="Give entries that do not overlap.")
            refusing_suspect_data(report, settings.allow)(doubt)
        else:
            report(Notice(text, warning=True))
    return sources


def _readings(sources: list[Source]) -> Iterator[tuple[str, str | None, str]]:
    """Another split of an archive, or other columns of a file, are other rows."""
    for source in sources:
        for path in source.files:
            split = source.split if source.split and zipfile.is_zipfile(path) else None
            yield str(path.resolve()), split, str(sorted(source.columns.renamed.items()))


def _find_files(entry: DataSource, report: Report) -> list[Path]:
    path = entry.path
    if isinstance(path, str):
        return download_split(entry, report)
    if entry.revision is not None:
        raise InputError(f"data.path: `revision` chooses a commit of a hub id, and {path} is on disk. Remove it.")
    if entry.name is not None:
        raise InputError(f"data.path: `name` chooses a subset of a hub id, and {path} is on disk. Give its own folder.")
    if path.is_dir():
        return files_in_folder(path, entry.split, report)
    if path.exists():
        if entry.split not in (None, "train", FOR_EVALUATION) and not zipfile.is_zipfile(path):
            raise InputError(f"data.path: {path} is a single file, which has no splits. Remove `split`.")
        return [path]
    if matches := expand_glob(path):
        return files_of_glob(path, matches, entry.split, report)
    raise InputError(f"data.path: there is no file {path}. Check the path.")
