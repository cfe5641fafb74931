"""Files from the Hugging Face hub."""

import errno
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from huggingface_hub import constants, hf_hub_download, snapshot_download
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils.tqdm import disable_progress_bars

from megatrain_cli.errors import DoesNotFitError, InputError, RunError


def download(repository: str, revision: str | None, patterns: list[str], *, first_contact: bool = False) -> Path:
    """Bring the top-level files that match into the hub's cache, and return their folder, named after its commit.

    `first_contact` is for the small files: it adds the folder of further chat templates and shows no bars, and a
    failure then may well be a misspelt name.
    """
    try:
        with disable_progress_bars() if first_contact else nullcontext():
            # Offline, a model that transformers has cached has all its files and no listing of them.
            fetch = partial(snapshot_download, repository, local_files_only=first_contact and constants.HF_HUB_OFFLINE)
            if first_contact:
                revision = _commit_of(repository, revision) or revision
            folder = Path(fetch(revision=revision, allow_patterns=patterns, ignore_patterns="*/*"))
            if first_contact:
                fetch(revision=folder.name, allow_patterns=["additional_chat_templates/*.jinja"])
            return folder
    except GatedRepoError as error:
        raise InputError(
            f"{repository} is gated. Accept its terms on huggingface.co, then run `hf auth login`."
        ) from error
    except RevisionNotFoundError as error:
        raise InputError(f"model.revision: {repository} has no branch, tag or commit named {revision}.") from error
    except (RepositoryNotFoundError, HFValidationError) as error:
        raise InputError(
            f"{repository} is neither a folder nor a model on the hub. "
            "Check the spelling; for a private model, run `hf auth login`."
        ) from error
    except Exception as error:  # the HTTP client and the transfer library each have exceptions of their own
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise DoesNotFitError(
                f"The disk of the hub's cache filled up while {repository} was downloading. Make room, or set HF_HOME "
                "to a folder on a larger disk."
            ) from error
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        if first_contact:
            raise InputError(
                f"{repository} is not a folder, and could not be fetched from the hub ({reason}). "
                "Check the spelling and the network, or give the path of a local copy."
            ) from error
        raise RunError(f"The download of {repository} broke off ({reason}). Run the command again.") from error


def _commit_of(repository: str, revision: str | None) -> str | None:
    """By config.json, as transformers finds it: a mirror may list a newer commit than it has the files of."""
    try:
        return Path(hf_hub_download(repository, "config.json", revision=revision)).parent.name
    except EntryNotFoundError:  # the other files tell what it is instead, or their download says what is wrong
        return None
