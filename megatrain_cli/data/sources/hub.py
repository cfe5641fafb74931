"""The files of a data set on the Hugging Face hub, held to one commit for as long as a run lasts.

`datasets` finds and fetches them, but does not read them: it would turn a CSV's `007` into 7, and merge the keys of
JSON rows.
"""

import json
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from megatrain_cli.data.cache.token_cache import key_of
from megatrain_cli.data.records import SourceError, labelled
from megatrain_cli.data.sources.folders import FOR_EVALUATION, choose_split
from megatrain_cli.errors import RunError, raise_if_hub_cache_is_full
from megatrain_cli.events import Notice, Report
from megatrain_cli.recipe.earlier_run import EarlierRun, hub_reference
from megatrain_cli.recipe.schema import DataSettings
from megatrain_cli.recipe.sources import DataPath, DataSource
from megatrain_cli.system.caches import cache_folder

_SNAPSHOT = re.compile("/snapshots/([0-9a-f]{40})/")


class _UnreachableError(SourceError):
    """The hub gave no answer, as opposed to a refusal."""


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
            known = _commit_of(_last_download(wanted))  # the best guess at what such a run read
        commit = None
        if known is not None:
            # The commit may have been squashed away, or lack a split that is new. Tokens are compared in any case.
            with suppress(SourceError):
                download_split(replace(wanted, revision=known), report)
                commit = known
                if run is not None:
                    report(Notice(f"Reading {entry.path} at commit {known[:7]}, as the run began with it."))
        commit = commit or _commit_of(download_split(wanted, report))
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


def download_split(entry: DataSource, report: Report) -> list[Path]:
    """The files of an entry whose path is a hub id."""
    recalled = _last_download(entry)
    if recalled and entry.revision is not None and _commit_of(recalled) == entry.revision:
        return recalled  # a commit never changes
    try:
        files = _download(str(entry.path), entry.name, entry.split, entry.revision, report)
    except _UnreachableError:
        if not recalled:
            raise
        report(Notice(f"The hub cannot be reached, so {entry.path} is read as it was last downloaded.", warning=True))
        files = recalled
    with suppress(OSError):  # the token cache warns of its folder, and the hub is then asked again
        for listing in {_listing(entry), _listing(replace(entry, revision=_commit_of(files) or entry.revision))}:
            listing.parent.mkdir(parents=True, exist_ok=True)
            partial = listing.with_suffix(f".{os.getpid()}")
            partial.write_text(json.dumps(list(map(str, files))))
            partial.replace(listing)
    return files


def _last_download(entry: DataSource) -> list[Path]:
    """The files that the entry last led to. Empty unless all are still in the hub's cache."""
    try:
        files = list(map(Path, json.loads(_listing(entry).read_bytes())))
        return files if all(map(Path.is_file, files)) else []
    except (OSError, ValueError, TypeError):
        return []


def _commit_of(files: list[Path]) -> str | None:
    """The commit whose folder in the hub's cache holds these files. None for files from elsewhere."""
    commits = {found[1] if (found := _SNAPSHOT.search(str(file))) else None for file in files}
    return commits.pop() if len(commits) == 1 else None


def _listing(entry: DataSource) -> Path:
    # The hub's own cache cannot tell a whole split from the part of one that some download got through.
    choice = (entry.path, entry.name, entry.split)
    key = key_of(*choice) if entry.revision is None else key_of(*choice, entry.revision)
    return cache_folder() / "hub" / f"{key}.json"


def _download(repository: str, name: str | None, split: str | None, revision: str | None, report: Report) -> list[Path]:
    import datasets  # takes seconds, which data on disk can spare

    local_copy = f"Or fetch it with `hf download {repository} --repo-type dataset --local-dir DIR`, and give DIR."
    try:
        files = datasets.load_dataset_builder(repository, name, revision=revision).config.data_files
    except Exception as error:  # datasets, the hub's library and the HTTP client each have exceptions of their own
        # A plain FileNotFoundError is how datasets reports a hub that is down.
        is_refusal = isinstance(error, datasets.exceptions.FileNotFoundDatasetsError | ValueError)
        raise (SourceError if is_refusal else _UnreachableError)(
            f"{repository} is not on disk, and could not be opened on the hub ({_reason(error)}). Check the "
            "spelling and the network. A gated or private set needs `hf auth login`, and one with several subsets "
            f"needs {{path: {repository}, name: SUBSET}}. {local_copy}"
        ) from error
    if not files:  # datasets has turned to its cache of converted rows
        raise _UnreachableError(f"the hub cannot be reached to list {repository}. Check the network. {local_copy}")
    splits = {str(key): list(urls) for key, urls in files.items()}
    urls = splits[choose_split(list(splits), split, repository, report)]
    try:
        return [Path(path) for path in datasets.DownloadManager(record_checksums=False).download(urls)]
    except Exception as error:
        raise_if_hub_cache_is_full(error, repository)
        raise RunError(f"The download of {repository} broke off ({_reason(error)}). Run the command again.") from error


def _reason(error: Exception) -> str:
    return " ".join(str(error).partition("Example of usage")[0].split())[:400] or type(error).__name__
