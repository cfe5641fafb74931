"""The dtype of a run's export."""

from typing import Any

from megatrain_cli.checkpoint.reader import Checkpoint
from megatrain_cli.setup.run_setup import Setup


def export_dtype(setup: Setup) -> str:
    """The value of output.dtype that applies. It stays `auto` where each tensor keeps its dtype in the source."""
    setting = setup.recipe.output.dtype
    # fp32 arithmetic learns with updates that are too small for a narrower dtype to hold.
    return "fp32" if setting == "auto" and setup.precision == "fp32" else setting


def is_exported_as_asked(summary: dict[str, Any], setup: Setup, checkpoints: list[Checkpoint]) -> bool:
    """Whether a finished run's model needs no new export. `checkpoints` has the newest first."""
    if summary["dtype"] == export_dtype(setup):
        return True
    if summary["dtype"] != setup.recipe.output.dtype:
        return False
    # Earlier releases rounded to the source's dtype after fp32 arithmetic too. The last checkpoint has what was lost.
    if not checkpoints or (checkpoints[0].training or {})["step"] != summary["steps"]:
        return True
    return all(tensor.dtype == tensor.array.dtype for tensor in checkpoints[0].tensors)
