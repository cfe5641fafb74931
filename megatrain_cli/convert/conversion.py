"""`megatrain convert`: tensor by tensor, under the source's names."""

import os
from contextlib import closing
from dataclasses import replace
from functools import cache
from pathlib import Path

from megatrain_cli.convert.architecture import Architecture
from megatrain_cli.errors import DoesNotFitError, InputError, RunError
from megatrain_cli.events import Notice, Report, counter
from megatrain_cli.models.companions import read_companions, with_dtype
from megatrain_cli.models.location import Location, locate
from megatrain_cli.quantities import counted, format_bytes
from megatrain_cli.recipe.paths import HUB_ID
from megatrain_cli.store.archive import is_archive, open_archive
from megatrain_cli.store.archive_writer import write_archive
from megatrain_cli.store.checkpoint_folders import list_checkpoints
from megatrain_cli.store.disk import PAGE, bytes_under, free_bytes, staged_folder
from megatrain_cli.store.export import write_model
from megatrain_cli.store.source_weights import SourceWeights, match_weights, open_tensors
from megatrain_cli.store.tensors import DTYPE_OF_SETTING, TORCH_NAMES, Tensor


def convert_model(
    source: str, destination: Path, to: str | None, dtype: str | None, max_shard_bytes: int | None, report: Report
) -> str:
    """Returns a line that says what was written."""
    destination = destination.expanduser().absolute()
    try:
        if os.path.lexists(destination) and (not destination.is_dir() or any(destination.iterdir())):
            raise InputError(f"{destination} already exists, and is never overwritten. Remove it, or choose another.")
        location, is_ours = _find(source, report)
        to = to or ("hf" if is_ours else "store")
        if to == "store" and max_shard_bytes is not None:
            raise InputError("--max-shard-size applies to Hugging Face folders. Add --to hf, or leave it out.")
        with closing(Architecture(location.folder)) as architecture:
            tensors = _copy(location, architecture, destination.resolve(), to, dtype, max_shard_bytes, report)
    except OSError as error:
        where = error.filename or destination
        raise RunError(f"{where}: {error.strerror or error}. Check the disk, and its free space.") from error
    size = format_bytes(sum(tensor.byte_count for tensor in tensors))
    kind = "store" if to == "store" else "Hugging Face model"
    return f"Wrote a {kind} of {counted(len(tensors), 'tensor')}, {size}, to {destination}"


def _find(source: str, report: Report) -> tuple[Location, bool]:
    """Also returns whether it is a store, a checkpoint or a run."""
    path = Path(source).expanduser().absolute()
    if not path.exists():
        if not HUB_ID.fullmatch(source):
            raise InputError(f"{source} is neither a folder nor a hub id. Check the spelling.")
        return locate(source), False
    if not path.is_dir():
        raise InputError(f"{path} is a file. Give the folder that holds the model's weights and its config.json.")
    is_run = bool(checkpoints := list_checkpoints(path)) or (path / "run.json").exists()
    if is_run:
        if not checkpoints and not (path / "model").is_dir():
            raise InputError(f"The run in {path} has no checkpoint or model yet. Let it train until it saves one.")
        path = checkpoints[0] if checkpoints else path / "model"
        report(Notice(f"Converting {path}."))
    if is_archive(path) or checkpoints:
        open_archive(path)  # so that a damaged config is named as such
    return locate(str(path)), is_run or is_archive(path)


def _copy(
    source: Location,
    architecture: Architecture,
    destination: Path,
    to: str,
    dtype: str | None,
    max_shard_bytes: int | None,
    report: Report,
) -> list[Tensor]:
    if source.hub_id is not None:
        architecture.layout()  # refuse before downloading
    found = open_tensors(source.folder, source.fetch_weights)

    @cache
    def check() -> SourceWeights:
        return match_weights(found, architecture.layout(), source.folder, overridden=False)

    tensors, files = found, read_companions(source)
    if dtype is not None:
        unused = {tensor.name for tensor in check().unused}
        tensors = [
            tensor if tensor.name in unused else replace(tensor, dtype=DTYPE_OF_SETTING[dtype]) for tensor in found
        ]
        files = with_dtype(files, TORCH_NAMES[DTYPE_OF_SETTING[dtype]])
    total = sum(tensor.byte_count for tensor in tensors)
    staging = destination.with_name(f".{destination.name}.partial")
    needed = total + total // 2**17 + 2 * PAGE * len(tensors) + sum(map(len, files.values()))
    if needed > (free := free_bytes(destination) + bytes_under(staging)):
        raise DoesNotFitError(
            f"{destination} would take {format_bytes(needed)}, and its disk has {format_bytes(free)} free. "
            "Make room, or choose another disk or a smaller --dtype."
        )
    count = counter(report, "Converting", total)

    def advance(byte_count: int) -> None:
        count(byte_count)
        # The copy has not waited for the architecture, but the last bytes do: nothing unchecked may look complete.
        nonlocal total
        total -= byte_count
        if not total or architecture.is_known():
            check()

    with staged_folder(destination, staging):
        if to == "store":
            write_archive(staging, [replace(tensor, array=tensor.rounded()) for tensor in tensors], files, advance)
        else:
            write_model(staging, tensors, files, advance, max_shard_bytes)
        check()
    return tensors
