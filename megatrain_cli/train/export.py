"""Writes a run's result."""

import shlex

from megatrain_cli.checkpoint.export_index import ExportIndex
from megatrain_cli.checkpoint.folder_lock import FolderLostError
from megatrain_cli.checkpoint.hf_export import Shard, cut_into_shards, write_index, write_shard
from megatrain_cli.checkpoint.tensors import DTYPE_OF_SETTING, TORCH_NAMES, OverflowingError
from megatrain_cli.errors import DiskError, MegatrainError, RunError
from megatrain_cli.events import Report, counter
from megatrain_cli.models.source.auxiliary_files import with_dtype
from megatrain_cli.run_files import checkpoint_path
from megatrain_cli.run_folder.folder import RunFolder
from megatrain_cli.run_folder.shared import write_together
from megatrain_cli.setup.run_setup import Setup
from megatrain_cli.state.unit_state import ModelState


def export_model(
    folder: RunFolder, setup: Setup, model_state: ModelState, export_index: ExportIndex, report: Report
) -> None:
    """Writes the Hugging Face folder. All ranks call this together, and each machine writes the units that it owns."""
    dtype = DTYPE_OF_SETTING.get(setup.export_dtype)
    if dtype is None and export_index.export_bytes(None) == export_index.export_bytes("F32"):
        dtype = "F32"  # for the config: where the source is an fp32 run's checkpoint, that names a narrower one
    ranks = setup.ranks
    states = [state for state in model_state.values() if ranks.writes(state.owner)]
    tensors = export_index.model_tensors(states, dtype)
    shards = cut_into_shards(tensors)
    counts = ranks.main.gather(len(shards))

    def write_part() -> list[Shard]:
        advance = counter(report, "Writing the model", sum(tensor.byte_count for tensor in tensors))
        written = []
        for index, shard in enumerate(shards, start=sum(counts[: ranks.rank])):
            folder.check_held()
            written.append(write_shard(folder.staging, shard, index, sum(counts), advance))
        return written

    def complete(parts: list[list[Shard]]) -> None:
        written = [shard for part in parts for shard in part]
        files = with_dtype(setup.auxiliary_files, dtype and TORCH_NAMES[dtype])
        folder.record_model(write_index(folder.staging, written, files))

    try:
        write_together(ranks, ranks.main, folder, folder.new_model, write_part, complete)
    except FolderLostError:
        raise
    except (OSError, MegatrainError) as error:
        raise RunError(_explain_failure(error, folder, setup)) from error


def _explain_failure(error: OSError | MegatrainError, folder: RunFolder, setup: Setup) -> str:
    cause = DiskError("The export failed", error) if isinstance(error, OSError) else f"The export failed: {error}"
    checkpoint = checkpoint_path(folder.path, setup.total_steps)
    if not checkpoint.is_dir():
        return str(cause)
    dtype = "fp32" if isinstance(error, OverflowingError) else setup.recipe.output.dtype
    command = ["megatrain", "convert", str(checkpoint), str(folder.model)]
    if dtype != "auto":
        command += ["--dtype", dtype]
        if setup.source.with_code:
            command.append("--trust-remote-code")
    return f"{cause}\nThe checkpoint is intact. This finishes the job:\n  {shlex.join(command)}"
