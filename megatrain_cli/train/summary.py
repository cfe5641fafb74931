"""What is said of a run as a whole: to the display at its start, and in summary.json at its end."""

import json
from typing import Any

from megatrain_cli import __version__
from megatrain_cli.events import TrainingStarted
from megatrain_cli.run_folder.folder import RunFolder
from megatrain_cli.setup.planning import Planned
from megatrain_cli.setup.run_setup import Setup


def describe_start(setup: Setup, planned: Planned, steps_done: int) -> TrainingStarted:
    budgets = planned.budgets
    rates = planned.rates.link if planned.rates else None
    return TrainingStarted(
        model=setup.source.name,
        device=setup.device.name,
        precision=setup.precision,
        parameters=setup.streamed_model.layout.parameters,
        total_steps=setup.total_steps,
        steps_done=steps_done,
        device_budget_bytes=budgets.device_bytes if budgets.on_gpu else None,
        host_budget_bytes=budgets.host_bytes,
        link_h2d_gb_per_s=setup.topology.size * rates.h2d_gb_per_s if rates else None,
        link_d2h_gb_per_s=setup.topology.size * rates.d2h_gb_per_s if rates else None,
        objective=setup.recipe.objective.name,
        ranks=setup.topology.size,
        machines=setup.topology.machines,
    )


def summarise(folder: RunFolder, started: TrainingStarted) -> dict[str, Any]:
    lines = [json.loads(line) for line in folder.read_metrics().splitlines()]
    last_trained = next((line for line in reversed(lines) if not line.get("skipped")), lines[-1])
    facts = (
        "model",
        "device",
        "precision",
        "parameters",
        "link_h2d_gb_per_s",
        "link_d2h_gb_per_s",
        "ranks",
        "machines",
    )
    peaks = ("device_peak_bytes", "host_peak_bytes")
    return {
        "megatrain_version": __version__,
        **{name: getattr(started, name) for name in facts},
        "steps": lines[-1]["step"],
        **{name: sum(line[name] for line in lines) for name in ("tokens", "trained_tokens", "seconds")},
        "final_loss": last_trained["loss"],
        **{f"final_{name}": last_trained[name] for name in ("accuracy", "margin", "reward") if name in last_trained},
        **{name: max((line[name] for line in lines if line[name]), default=None) for name in peaks},
    }
