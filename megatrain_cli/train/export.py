"""Writes a run's result."""

import shlex

from megatrain_cli.errors import DiskError, MegatrainError, RunError
from megatrain_cli.events import Report, counter
from megatrain_cli.models.companions import with_dtype
from megatrain_cli.store.contents import Contents
from megatrain_cli.store.export import write_model
from megatrain_cli.store.run_files import checkpoint_path
from megatrain_cli.store.state import Store
from megatrain_cli.store.tensors import DTYPE_OF_SETTING, TORCH_NAMES, OverflowingError
from megatrain_cli.train.run_folder import RunFolder
from megatrain_cli.train.setup import Setup


def export_model(
    folder: RunFolder, setup: Setup, store: Store, contents: Contents, files: dict[str, bytes], report: Report
) -> None:
    setting = setup.recipe.output.dtype
    dtype = DTYPE_OF_SETTING.get(setting)
    tensors = [tensor for state in store.values() for tensor in contents.tensors_of(state, dtype)[0]] + contents.unused
    try:
        folder.discard_model()  # an earlier one, which has stayed until now
        with folder.new_model() as staging:
            advance = counter(report, "Writing the model", contents.export_bytes(dtype))
            write_model(staging, tensors, with_dtype(files, dtype and TORCH_NAMES[dtype]), advance)
    except (OSError, MegatrainError) as error:
        message = (
            str(DiskError("The export failed", error)) if isinstance(error, OSError) else f"The export failed: {error}"
        )
        checkpoint = checkpoint_path(folder.path, setup.total_steps)
        if checkpoint.is_dir():
            wanted = "fp32" if isinstance(error, OverflowingError) else setting
            command = [
                "megatrain",
                "convert",
                str(checkpoint),
                str(folder.model),
                *["--dtype", wanted] * (wanted != "auto"),
                *["--trust-remote-code"] * (wanted != "auto" and setup.source.with_code),
            ]
            message += f"\nThe checkpoint is intact. This finishes the job:\n  {shlex.join(command)}"
        raise RunError(message) from error
