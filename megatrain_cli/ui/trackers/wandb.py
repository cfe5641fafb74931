"""Logs to Weights & Biases: one run there for a run here, however often it is resumed."""

import os
import secrets
from pathlib import Path
from typing import Any

import wandb

from megatrain_cli.events import TrainingStarted
from megatrain_cli.run_folder.curve_files import WANDB, WANDB_ID_FILE, WANDB_ID_PREFIX

_LAST_STEP = "megatrain-last-step"


class WeightsAndBiases:
    def __init__(self, run: Path, anchor: Path, started: TrainingStarted, recipe: dict[str, Any]) -> None:
        folder = anchor / WANDB
        run_id = _run_id(folder)
        self._run = wandb.init(
            dir=anchor,
            id=run_id,
            resume="allow",
            project=os.environ.get("WANDB_PROJECT") or "megatrain",
            name=os.environ.get("WANDB_NAME") or run.name,
            config=recipe | {name: getattr(started, name) for name in ("parameters", "device", "precision")},
            allow_val_change=True,  # a resumed run may have more steps, or other resources
            # The process to measure is the one that trains.
            settings=wandb.Settings(console="off", use_dot_wandb=False, x_stats_pid=os.getppid()),
        )
        # wandb cannot take a step back. Online, it drops those that it has; offline, it does not know which they are.
        notes = folder.glob(f"offline-run-*-{run_id}/{_LAST_STEP}") if self._run.offline else ()
        self._last_step = max((int(note.read_text() or 0) for note in notes), default=0)
        if self._run.disabled:
            self.whereabouts = "wandb is disabled by its own settings, and logs nothing."
        elif self._run.offline:
            self.whereabouts = f"Logging to wandb offline, in {run / WANDB}"
        else:
            self.whereabouts = f"Logging to wandb at {self._run.url}"

    def log(self, step: int, scalars: dict[str, float]) -> None:
        if step > self._last_step:
            self._run.log(scalars, step=step, commit=True)
            self._last_step = step

    def finish(self, succeeded: bool) -> None:
        self._run.finish(exit_code=0 if succeeded else 1)
        if self._run.offline:
            Path(self._run.dir).with_name(_LAST_STEP).write_text(str(self._last_step))


def _run_id(folder: Path) -> str:
    """The file is removed when a run starts from its first step."""
    folder.mkdir(exist_ok=True)
    file = folder / WANDB_ID_FILE
    if not (file.exists() and file.read_text().strip()):
        file.write_text(f"{WANDB_ID_PREFIX}{secrets.token_hex(6)}\n")
    return file.read_text().strip()
