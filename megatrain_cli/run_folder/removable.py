"""Which files in a run's model and staging folders the run may remove, where no checksums were recorded."""

from contextlib import suppress
from pathlib import Path

from megatrain_cli.checkpoint.reader import open_checkpoint
from megatrain_cli.checkpoint.tensors import TORCH_NAMES
from megatrain_cli.checkpoint.written_files import exported_weights, files_in, names_weights
from megatrain_cli.errors import InputError
from megatrain_cli.models.source.auxiliary_files import is_auxiliary_file, with_dtype
from megatrain_cli.run_files import METRICS


def reproducible_files(model: Path, checkpoints: list[Path]) -> list[str]:
    """The files of a model that an export of one of these checkpoints would write again.

    Earlier releases recorded no checksums, and neither does a `convert` that finishes a failed export.
    """
    paths = files_in(model)
    found: set[str] = set()
    for folder in checkpoints if paths else []:
        with suppress(InputError, OSError):
            checkpoint = open_checkpoint(folder)
            for dtype in (None, *TORCH_NAMES.values()):
                files = with_dtype(checkpoint.files, dtype)
                shared = (files.keys() & paths.keys()) - {METRICS}
                found.update(name for name in shared if paths[name].read_bytes() == files[name])
            found.update(exported_weights(model, checkpoint))
    return sorted(found)


def unfinished_files(staging: Path) -> list[str]:
    """The files that a killed save or export may have left. They are incomplete, so they go by name."""
    return [
        name
        for name in files_in(staging)
        if names_weights(name)
        or name == METRICS
        or name.endswith(".py")
        or is_auxiliary_file(staging / Path(name).parts[0])
    ]
