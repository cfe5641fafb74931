"""Holds each data set of the hub to one commit, for as long as a run lasts."""

from dataclasses import replace

from megatrain_cli.data.records import labelled
from megatrain_cli.data.sources.hub import commit_of, download_split, last_download
from megatrain_cli.data.sources.splits import FOR_EVALUATION
from megatrain_cli.errors import InputError
from megatrain_cli.events import Notice, Report
from megatrain_cli.recipe.earlier_run import EarlierRun, hub_reference
from megatrain_cli.recipe.schema import DataSettings
from megatrain_cli.recipe.sources import DataPath, DataSource


def pin_commits(settings: DataSettings, run: EarlierRun | None, report: Report) -> tuple[DataSettings, dict[str, str]]:
    """Download each hub id, and give it its commit as `revision`. Also returns the run's commits, with these."""
    commits = {} if run is None else run.commits

    def pin(entry: DataSource, split: str | None) -> DataSource:
        if not isinstance(entry.path, str):
            return entry
        reference = hub_reference(f"datasets/{entry.path}", entry.revision)
        wanted = replace(entry, split=split)
        known = commits.get(reference)
        if known is None and run is not None and not run.records_commits:
            known = commit_of(last_download(wanted))  # the best guess at what such a run read
        if known is not None and _is_available(replace(wanted, revision=known), report):
            commit: str | None = known
            if run is not None:
                report(Notice(f"Reading {entry.path} at commit {known[:7]}, as the run began with it."))
        else:
            commit = commit_of(download_split(wanted, report))
        if commit is None:
            return entry
        commits[reference] = commit
        return replace(entry, revision=commit)

    def pin_all(path: DataPath, default_split: str | None) -> DataPath:
        if not isinstance(path, tuple):
            return path
        return tuple(pin(entry, entry.split or default_split) for entry in path)

    with labelled("data.path"):
        settings = replace(settings, path=pin_all(settings.path, None))
    if settings.eval_path is not None:
        with labelled("data.eval_path"):
            settings = replace(settings, eval_path=pin_all(settings.eval_path, FOR_EVALUATION))
    return settings, commits


def _is_available(entry: DataSource, report: Report) -> bool:
    """False if the commit has been squashed away, or lacks a split that is new. Tokens are compared in any case."""
    try:
        download_split(entry, report)
    except InputError:
        return False
    return True
