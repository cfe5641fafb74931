"""What a run folder holds already, and whether this start may go on from it."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatrain_cli.errors import InputError
from megatrain_cli.events import Notice, Report
from megatrain_cli.recipe.dump import recipe_to_dict
from megatrain_cli.store.archive import Archive, open_archive
from megatrain_cli.store.fill import fill_from_files
from megatrain_cli.store.tensors import DamagedError
from megatrain_cli.train.export_dtype import is_exported_as_asked
from megatrain_cli.train.run_folder import RunFolder
from megatrain_cli.train.setup import Setup

# With the config, the weights and the tokens, these decide the result. Paths do not: files may move.
_KEYS = {
    "model": ("init", "overrides", "attention", "freeze", "trust_remote_code"),
    "data": ("shuffle",),
    "objective": ("name",),
    "train": ("batch_size", "batch_tokens", "seed"),
    "optimizer": ("lr", "betas", "eps", "weight_decay", "max_grad_norm", "schedule", "warmup_steps"),
}
_BY_CONTENT = {"config": "the model's config.json", "tokens": "the data's tokens", "stop_ids": "the model's stop ids"}
_WAY_OUT = "Choose another output.dir, or use --restart to discard that run."


@dataclass(frozen=True)
class History:
    checkpoints: list[Archive]  # newest first; their arrays are not checked yet
    record: dict[str, Any] | None  # `identity`, `source` and `total_steps`, as in docs/formats.md
    summary: dict[str, Any] | None

    @property
    def precision(self) -> Any:
        return self.record["identity"]["train.precision"] if self.record else None

    @property
    def step(self) -> int:
        return step_of(self.checkpoints[0]) if self.checkpoints else 0


def step_of(checkpoint: Archive) -> int:
    return int((checkpoint.training or {})["step"])


def read_history(folder: RunFolder, report: Report) -> History:
    checkpoints = []
    for path in folder.checkpoints():
        try:
            checkpoints.append(open_archive(path))
        except DamagedError as error:
            report(passed_over(path, error))
    return History(checkpoints, checkpoints[0].training if checkpoints else folder.record(), folder.summary())


def passed_over(checkpoint: Path, error: DamagedError) -> Notice:
    return Notice(f"The checkpoint {checkpoint.name} is damaged, and is passed over: {error.fault}.", warning=True)


def none_is_sound(folder: RunFolder) -> InputError:
    return InputError(
        f"No checkpoint in {folder.path} is sound, and nothing was deleted. Restore one from a copy, or use --restart "
        "to train from the beginning."
    )


def identify(setup: Setup) -> dict[str, Any]:
    recipe = recipe_to_dict(setup.recipe)
    settings = setup.recipe.objective
    objective: dict[str, Any] = {}
    if settings.name != "sft":
        objective = {"beta": settings.effective_beta}
    if setup.sampling is not None:  # a reward by its name alone, so that one which failed can be mended
        objective |= {key: recipe["objective"][key] for key in ("group_size", "max_new_tokens", "temperature")}
        objective |= {"rewards": [re.sub(r"^/.*/(?=[^/]*$)", "", spec) for spec in settings.rewards]}
    return {
        **({"stop_ids": sorted(setup.sampling.ending.stop_ids)} if setup.sampling else {}),
        **{f"objective.{key}": value for key, value in objective.items()},
        **{f"{section}.{key}": recipe[section][key] for section, keys in _KEYS.items() for key in keys},
        "train.precision": setup.precision,
        "config": setup.source.config_json,
        "tokens": setup.examples.summary.fingerprint,
    }


def is_finished(history: History, folder: RunFolder, setup: Setup, identity: dict[str, Any], report: Report) -> bool:
    """Raises unless this start is the same run as the one in the folder, and can do what is asked."""
    if history.record is not None:
        _check_same_run(history.record, folder, setup, identity, report)
    summary, output = history.summary, setup.recipe.output
    if summary is None and not folder.checkpoints() and folder.model.exists():
        # Killed between the export and the summary.
        summary = {"steps": folder.read_metrics().count(b"\n"), "dtype": output.dtype}
    done = summary["steps"] if summary else history.step
    if setup.total_steps < done:
        raise InputError(
            f"{folder.path} has trained {done:,} steps, and the recipe asks for {setup.total_steps:,}. {_WAY_OUT}"
        )
    exported = (
        summary is not None and folder.model.is_dir() and is_exported_as_asked(summary, setup, history.checkpoints)
    )
    if summary is not None and setup.total_steps == done and (exported or not output.export):
        return True
    if history.checkpoints:
        if history.step < done:
            text = f"The newest checkpoint is of step {history.step:,}, so the steps up to {done:,} are trained again."
            report(Notice(text, warning=True))
        if (planned := (history.record or {})["total_steps"]) != setup.total_steps:
            text = f"The run was to have {planned:,} steps and now has {setup.total_steps:,}; the schedule follows."
            report(Notice(text, warning=setup.total_steps < planned))
        return False
    if folder.checkpoints():
        raise none_is_sound(folder)
    if summary is not None:
        raise InputError(
            f"The run in {folder.path} has finished and has no checkpoint, so it cannot train further or export "
            f"again. {_WAY_OUT}"
        )
    if history.record is not None:
        report(Notice(f"The run in {folder.path} stopped before its first checkpoint. It starts again."))
    return False


def _check_same_run(
    record: dict[str, Any], folder: RunFolder, setup: Setup, identity: dict[str, Any], report: Report
) -> None:
    before = record["identity"]
    changed = [
        _BY_CONTENT.get(name) or f"{name} ({json.dumps(before[name])}, now {json.dumps(value)})"
        for name, value in identity.items()
        if before.get(name, value) != value
    ]
    if not changed and _weights_differ(record["source"], setup, report):
        changed.append(f"the model's weights (now those of {setup.recipe.model.path})")
    if changed:
        raise InputError(f"{folder.path} holds a run that differs in: {'; '.join(changed)}.\n{_WAY_OUT}")


def _weights_differ(source: dict[str, str] | None, setup: Setup, report: Report) -> bool:
    if source is None or source["stamp"] == setup.source.stamp():
        return False
    if not setup.source.stamp():
        report(Notice(f"{setup.source.folder} holds no weights now, so they are not compared.", warning=True))
        return False
    return fill_from_files(None, setup.open_weights(), report) != source["fingerprint"]
