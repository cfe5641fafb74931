"""The names of the files in a run folder, and how to find its checkpoints and its result."""

import json
import re
from contextlib import suppress
from pathlib import Path

from megatrain_cli.errors import InputError

CHECKPOINTS = "checkpoints"
COMPLETIONS = "completions.jsonl"
METRICS = "metrics.jsonl"
MODEL = "model"
RECIPE = "recipe.yaml"
RECORD = "run.json"  # written first, so it marks the other files as a run's own
REFERENCE_SCORES = "reference-scores.bin"
REPORT = "report.png"
SUMMARY = "summary.json"
TENSORBOARD = "tensorboard"
WANDB = "wandb"


def is_output_name(name: str) -> bool:
    """Whether a run may write this name at the top of its folder. It is never taken for data that lies beside it."""
    files = (COMPLETIONS, METRICS, RECIPE, RECORD, REFERENCE_SCORES, REPORT, SUMMARY)
    folders = (CHECKPOINTS, MODEL, TENSORBOARD, WANDB)
    return name in files or name in folders or re.fullmatch(r"beside-earlier-.+", name) is not None


def checkpoint_path(run: Path, step: int) -> Path:
    return run / CHECKPOINTS / f"step-{step:06d}"


def step_in_name(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def list_checkpoints(run: Path) -> list[Path]:
    """The newest first. Whatever else a user keeps there is left alone."""
    found = [path for path in (run / CHECKPOINTS).glob("step-*") if re.fullmatch(r"step-[0-9]{6,}", path.name)]
    return sorted(filter(Path.is_dir, found), key=step_in_name, reverse=True)


def is_run(folder: Path) -> bool:
    return bool(list_checkpoints(folder)) or (folder / RECORD).exists()


def result_of(run: Path) -> Path:
    """Its newest checkpoint, which has every bit, unless the run went on with checkpoints off."""
    checkpoints = list_checkpoints(run)
    finished_at = 0
    with suppress(OSError, ValueError, LookupError, TypeError):
        summary = json.loads((run / SUMMARY).read_bytes())
        finished_at = summary["steps"] if summary["dtype"] else 0
    if checkpoints and step_in_name(checkpoints[0]) >= finished_at:
        return checkpoints[0]
    if not (run / MODEL).is_dir():
        raise InputError(f"The run in {run} has no checkpoint or model of its latest step. Name the folder to use.")
    return run / MODEL
