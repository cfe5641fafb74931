"""Files from the Hugging Face hub."""

from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError

from megatrain_cli.errors import InputError


def download(repository: str, revision: str | None, patterns: list[str]) -> Path:
    """Bring the top-level files that match into the hub's cache, and return their folder, named after its commit."""
    try:
        return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"))
    except GatedRepoError as error:
        raise InputError(
            f"model.path: {repository} is gated. Accept its terms on huggingface.co, then run `hf auth login`."
        ) from error
    except RevisionNotFoundError as error:
        raise InputError(f"model.revision: {repository} has no branch, tag or commit named {revision}.") from error
    except (RepositoryNotFoundError, HFValidationError) as error:
        raise InputError(
            f"model.path: {repository} is neither a folder nor a model on the hub. "
            "Check the spelling; for a private model, run `hf auth login`."
        ) from error
    except OSError as error:
        reason = str(error).strip().splitlines()[0]
        raise InputError(
            f"model.path: {repository} is not a folder, and could not be fetched from the hub ({reason}). "
            "Check the spelling and the network, or give the path of a local copy."
        ) from error
