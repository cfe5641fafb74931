"""The files of a data set on the Hugging Face hub.

`datasets` finds and fetches them, but does not read them: it would turn a CSV's `007` into 7, and merge the keys of
JSON rows.
"""

import errno
import json
import os
from pathlib import Path

import xxhash

from megatrain_cli.data.cache import cache_folder
from megatrain_cli.data.folders import choose_split
from megatrain_cli.errors import DoesNotFitError, InputError, RunError
from megatrain_cli.events import Notice, Report


class _UnreachableError(InputError):
    """The hub gave no answer, as opposed to a refusal."""


def download_split(repository: str, name: str | None, split: str | None, report: Report) -> list[Path]:
    # The hub's own cache cannot tell a whole split from the part of one that some download got through.
    listing = cache_folder() / "hub" / f"{xxhash.xxh3_128_hexdigest(ascii((repository, name, split)).encode())}.json"
    try:
        files = _download(repository, name, split, report)
    except _UnreachableError:
        if not (files := _recall(listing)):
            raise
        report(Notice(f"The hub cannot be reached, so {repository} is read as it was last downloaded.", warning=True))
        return files
    try:
        listing.parent.mkdir(parents=True, exist_ok=True)
        partial = listing.with_suffix(f".{os.getpid()}")
        partial.write_text(json.dumps(list(map(str, files))))
        partial.replace(listing)
    except OSError as error:
        text = f"{listing.parent} cannot be written ({error.strerror}), so {repository} will need the hub next time."
        report(Notice(text, warning=True))
    return files


def _recall(listing: Path) -> list[Path]:
    try:
        files = list(map(Path, json.loads(listing.read_bytes())))
        return files if all(map(Path.is_file, files)) else []
    except (OSError, ValueError, TypeError):
        return []


def _download(repository: str, name: str | None, split: str | None, report: Report) -> list[Path]:
    try:
        import datasets
    except ImportError as error:
        raise InputError(
            f"data.path: {repository} is not on disk, and a hub id needs `pip install datasets`. Or check the path."
        ) from error
    local_copy = f"Or fetch it with `hf download {repository} --repo-type dataset --local-dir DIR`, and give DIR."
    try:
        files = datasets.load_dataset_builder(repository, name).config.data_files
    except Exception as error:  # datasets, the hub's library and the HTTP client each have exceptions of their own
        # A plain FileNotFoundError is how datasets reports a hub that is down.
        is_refusal = isinstance(error, datasets.exceptions.FileNotFoundDatasetsError | ValueError)
        raise (InputError if is_refusal else _UnreachableError)(
            f"data.path: {repository} is not on disk, and could not be opened on the hub ({_reason(error)}). Check the "
            "spelling and the network. A gated or private set needs `hf auth login`, and one with several subsets "
            f"needs {{path: {repository}, name: SUBSET}}. {local_copy}"
        ) from error
    if not files:  # datasets has turned to its cache of converted rows
        raise _UnreachableError(
            f"data.path: the hub cannot be reached to list {repository}. Check the network. {local_copy}"
        )
    splits = {str(key): list(urls) for key, urls in files.items()}
    urls = splits[choose_split(list(splits), split, repository, report)]
    try:
        return [Path(path) for path in datasets.DownloadManager(record_checksums=False).download(urls)]
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise DoesNotFitError(
                f"The disk of the hub's cache filled up while {repository} was downloading. Make room, or set HF_HOME "
                "to a folder on a larger disk."
            ) from error
        raise RunError(f"The download of {repository} broke off ({_reason(error)}). Run the command again.") from error


def _reason(error: Exception) -> str:
    return " ".join(str(error).partition("Example of usage")[0].split())[:400] or type(error).__name__
