"""The names of the files in a run folder, and how to find its checkpoints, its curves and its result."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatrain_cli.errors import InputError
from megatrain_cli.events import Notice, Report

ADAPTER = "adapter"
BEST = "best"
CHECKPOINTS = "checkpoints"
COMPLETIONS = "completions.jsonl"
EARLIER_BEST = "earlier-best"  # what was best/ at the steps of the checkpoints, and on former held-out rows
EXPORTS = "exports"
KEPT_RECORD = ".megatrain.json"  # in best/, and in each folder of those two
METRICS = "metrics.jsonl"
EXAMPLES = "examples.npz"  # in each checkpoint
ROUND = "round.npz"  # in a checkpoint that falls within a round of GRPO
MODEL = "model"
RECIPE = "recipe.yaml"
RECORD = "run.json"  # written first, so it marks the other files as a run's own
REFERENCE_SCORES = "reference-scores.bin"
REPORT = "report.png"
SUMMARY = "summary.json"
TENSORBOARD = "tensorboard"
WANDB = "wandb"
REPORT_MARK = "megatrain report"  # the PNG's Software entry
EVENTS_NAME = "events.out.tfevents.{}.megatrain"
WANDB_ID_FILE = "megatrain-run-id"
WANDB_ID_PREFIX = "megatrain-"  # wandb puts the id in its folders' names

_WANDB_RUN = re.compile(f"(offline-)?run-[0-9_]+-{WANDB_ID_PREFIX}[0-9a-f]{{12}}")
_PNG_HEADER_BYTES = 256


def is_output_name(name: str) -> bool:
    """Whether a run may write this name at the top of its folder. It is never taken for data that lies beside it."""
    files = (COMPLETIONS, METRICS, RECIPE, RECORD, REFERENCE_SCORES, REPORT, SUMMARY)
    folders = (ADAPTER, CHECKPOINTS, MODEL, TENSORBOARD, WANDB)
    return name in files or name in folders or re.fullmatch(r"beside-earlier-.+", name) is not None


def checkpoint_path(run: Path, step: int) -> Path:
    return run / CHECKPOINTS / f"step-{step:06d}"


def export_name(step: int) -> str:
    return f"{EXPORTS}/step-{step:06d}"


def step_in_name(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def list_checkpoints(run: Path) -> list[Path]:
    """The newest first. Whatever else a user keeps there is left alone."""
    found = [path for path in (run / CHECKPOINTS).glob("step-*") if re.fullmatch(r"step-[0-9]{6,}", path.name)]
    return sorted(filter(Path.is_dir, found), key=step_in_name, reverse=True)


def is_run(folder: Path) -> bool:
    return bool(list_checkpoints(folder)) or (folder / RECORD).exists()


def has_results(run: Path) -> bool:
    """Whether anything but a checkpoint shows that the run got through a step."""
    has_metrics = (run / METRICS).exists() and (run / METRICS).stat().st_size > 0
    return has_metrics or (run / MODEL).exists() or (run / SUMMARY).exists()


def read_json_object(path: Path, *keys: str) -> dict[str, Any]:
    """The object in a JSON file, or the one that `keys` lead to within it. Empty if it is missing or damaged."""
    try:
        found = json.loads(path.read_bytes())
        for key in keys:
            found = found[key]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def result_of(run: Path, doing: str, report: Report) -> Path:
    """The folder to take where a command is given a run. `doing` opens the notice of it."""
    result = _latest_weights(run)
    report(Notice(f"{doing} {result}."))
    point_to_best(run, result, report)
    return result


def _latest_weights(run: Path) -> Path:
    """Its newest checkpoint, which has every bit, unless the run went on with checkpoints off."""
    checkpoints = list_checkpoints(run)
    summary = read_json_object(run / SUMMARY)
    is_merged = bool(read_json_object(run / SUMMARY, "lora").get("merged_dtype")) and (run / MODEL).is_dir()
    if is_merged and not read_json_object(run / RECORD, "source"):
        return run / MODEL  # nothing else holds a random base
    finished_at = summary.get("steps", 0) if summary.get("dtype") else 0
    if checkpoints and step_in_name(checkpoints[0]) >= finished_at:
        return checkpoints[0]
    if read_json_object(run / RECORD, "written", ADAPTER) and (run / ADAPTER).is_dir():
        return run / ADAPTER
    if not (run / MODEL).is_dir():
        raise InputError(f"The run in {run} has no checkpoint or model of its latest step. Name the folder to use.")
    return run / MODEL


def point_to_best(run: Path, taken: Path, report: Report) -> None:
    """Warns if a command takes the run's latest weights from `taken`, and best/ has others that scored better."""
    best_step = read_json_object(run / BEST / KEPT_RECORD).get("step")
    summary = read_json_object(run / SUMMARY)
    step = step_in_name(taken) if taken.parent.name == CHECKPOINTS else summary.get("steps")
    # best/ falls behind once output.keep_best is turned off.
    if not isinstance(best_step, int) or best_step == step or best_step != summary.get("best_step", best_step):
        return
    record = read_json_object(run / RECORD)
    if record.get("source") is None and record.get("identity", {}).get("lora.rank"):
        return  # best/ has an adapter, and no file its random base
    which = f"step {best_step:,}" if best_step else "the starting model"
    text = f"The run's best evaluation was of {which}, which is not what {taken} has. To use it, give {run / BEST}."
    report(Notice(text, warning=True))


def curve_files(run: Path) -> list[Path]:
    """What would mislead once the run has started again from its first step."""
    found = [*(run / WANDB).glob(WANDB_ID_FILE), *(run / TENSORBOARD).glob(EVENTS_NAME.format("*"))]
    for path in (run / WANDB).glob("*"):
        # The folders, and wandb's links into them, such as latest-run.
        if _WANDB_RUN.match(str(path.readlink()) if path.is_symlink() else path.name):
            found.append(path)
    if is_our_picture(run / REPORT):
        found.append(run / REPORT)
    return found


def is_our_picture(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return REPORT_MARK.encode() in file.read(_PNG_HEADER_BYTES)
    return False
