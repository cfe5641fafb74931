"""Every record that `data.path` or `data.eval_path` leads to, in order."""

import functools
import os
import zipfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from megatrain_cli.data.formats.columns import Columns, Task
from megatrain_cli.data.readers.file_reader import FileReader, RowLimit
from megatrain_cli.data.records import (
    Record,
    SourceError,
    SuspectData,
    explaining_read_errors,
    labelled,
    refusing_suspect_data,
)
from megatrain_cli.data.sources.folders import FOR_EVALUATION, files_in_folder, files_of_glob
from megatrain_cli.data.sources.hub import download_split
from megatrain_cli.events import Notice, Progress, Report
from megatrain_cli.quantities import counted, some
from megatrain_cli.recipe.paths import expand_glob
from megatrain_cli.recipe.schema import DataSettings
from megatrain_cli.recipe.sources import DataSource, Format, as_sources

_PROGRESS_BYTES = 2**18


class Source:
    """An entry of `data.path`, with its files found."""

    def __init__(self, entry: DataSource, settings: DataSettings, report: Report, task: Task) -> None:
        self.path = entry.path
        self.format: Format = entry.format or settings.format
        renamed = settings.columns if entry.columns is None else entry.columns
        self.columns = Columns(renamed, task, settings.ignore_columns)
        self.files = _find_files(entry, report)
        # Within a zip archive. A folder's split has chosen its files already.
        self.split = entry.split if self.files == [self.path] or entry.split == FOR_EVALUATION else None
        self.settings = settings
        self.max_rows = entry.max_rows

    def stats(self) -> list[os.stat_result]:
        with explaining_read_errors(f"a file of {self.path}"):
            return [path.stat() for path in self.files]

    def records(self, report: Report, *, is_sample: bool = False) -> Iterator[Record]:
        """The records of its files, up to `max_rows`. For a sample, only the opening of a long plain text is read."""
        # A folder of many files would repeat what is said of each.
        report_once = functools.cache(refusing_suspect_data(report, self.settings.allow))
        limit = RowLimit(self.max_rows)
        reader = FileReader(self.settings, self.columns, self.format, self.split, report_once, is_sample, limit)
        if self.files != [self.path]:
            report(Notice(f"Found {counted(len(self.files), 'file')} for {self.path}."))
        task = f"Tokenizing {Path(self.path).name}"
        sizes = [stat.st_size for stat in self.stats()]
        total = sum(sizes)
        empty = []
        before = 0
        reported = 0
        for path, size in zip(self.files, sizes, strict=True):
            record = None
            for record, position in reader.read(path):
                yield record
                if reported + _PROGRESS_BYTES <= before + position < total:
                    reported = before + position
                    report(Progress(task, reported, total))
            before += size
            if record is None:
                empty.append(path)
            if limit.left == 0:
                report(Notice(f"Read only the first {counted(self.max_rows or 0, 'row')} of {self.path} (max_rows)."))
                break
        if total:
            report(Progress(task, total, total))
        if len(empty) == len(self.files):
            raise SourceError(f"{self.path} holds no rows.")
        if empty:
            report(Notice(f"No rows in {counted(len(empty), 'file')}, such as {empty[0]}.", warning=True))


def open_sources(settings: DataSettings, report: Report, task: Task = "examples") -> list[Source]:
    """Finds the files of all entries, so that a mistake in the last shows before the first has been tokenized."""
    report = refusing_suspect_data(report, settings.allow)
    entries = as_sources(settings.path)
    sources = [Source(entry, settings, report, task) for entry in entries]
    if repeated := [name for (name, *_), count in Counter(_readings(sources)).items() if count > 1]:
        text = f"Listed more than once, and so read more than once: {some(repeated)}."
        # An entry that is written twice asks for its rows twice. Entries that differ may overlap by mistake.
        distinct = {repr(entry): source for entry, source in zip(entries, sources, strict=True)}
        if max(Counter(_readings(list(distinct.values()))).values()) > 1:
            report(SuspectData(text, kind="mixed_files", advice="Give entries that do not overlap."))
        else:
            report(Notice(text, warning=True))
    return sources


def for_eval_path(settings: DataSettings) -> DataSettings:
    """The settings with the entries of data.eval_path, if any, in place of those of data.path."""
    entries = as_sources(settings.eval_path or ())
    return replace(settings, path=tuple(replace(entry, split=entry.split or FOR_EVALUATION) for entry in entries))


def local_files(settings: DataSettings) -> list[Path]:
    """The files of both data.path and data.eval_path, less those of hub ids."""
    files = []
    for label, path in (("data.path", settings.path), ("data.eval_path", for_eval_path(settings).path)):
        on_disk = [entry for entry in as_sources(path) if isinstance(entry.path, Path)]
        with labelled(label):
            files += [file for entry in on_disk for file in _find_files(entry, lambda _: None)]
    return files


def _readings(sources: list[Source]) -> Iterator[tuple[str, str | None, str]]:
    """Each file, with what is read of it: another split of an archive, or other columns, are other rows."""
    for source in sources:
        for path in source.files:
            split = source.split if source.split and zipfile.is_zipfile(path) else None
            yield str(path.resolve()), split, str(sorted(source.columns.renamed.items()))


def _find_files(entry: DataSource, report: Report) -> list[Path]:
    path = entry.path
    if isinstance(path, str):
        return download_split(entry, report)
    if entry.revision is not None or entry.name is not None:
        raise SourceError(f"`name` and `revision` are for a hub id, and {path} is on disk. Give just the path to read.")
    if path.is_dir():
        return files_in_folder(path, entry.split, report)
    if path.exists():
        if entry.split not in (None, "train", FOR_EVALUATION) and not zipfile.is_zipfile(path):
            raise SourceError(f"{path} is a single file, which has no splits. Remove `split`.")
        return [path]
    if matches := expand_glob(path):
        return files_of_glob(path, matches, entry.split, report)
    raise SourceError(f"there is no file {path}. Check the path.")
