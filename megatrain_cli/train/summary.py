"""What is said of a run as a whole: to the display at its start, and in summary.json at its end."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass

from megatrain_cli import __version__
from megatrain_cli.core.rates import Rates
from megatrain_cli.events import TrainingStarted
from megatrain_cli.plan.report.forecast import Planned
from megatrain_cli.run_folder.folder import RunFolder
from megatrain_cli.run_folder.records import parse_metrics
from megatrain_cli.setup.run_setup import Setup

_OF_THE_START = (
    *("model", "device", "precision", "parameters"),
    *("link_h2d_gb_per_s", "link_d2h_gb_per_s", "ranks", "machines"),
)


@dataclass(frozen=True)
class Summary:
    """summary.json."""

    started: TrainingStarted  # the file has those of its fields that `_OF_THE_START` names
    steps: int
    tokens: int
    trained_tokens: int
    seconds: float
    final: dict[str, float]  # metrics of the last trained step. The file has each as `final_NAME`
    device_peak_bytes: int | None
    host_peak_bytes: int
    dtype: str | None  # of the export
    plan: Mapping[str, object]
    method: Mapping[str, object]
    rates: Rates | None

    def fields(self) -> dict[str, object]:
        fields = asdict(self)
        del fields["started"], fields["final"]
        started = {name: getattr(self.started, name) for name in _OF_THE_START}
        final = {f"final_{name}": value for name, value in self.final.items()}
        return {"megatrain_version": __version__, **started, **fields, **final}


def describe_start(setup: Setup, planned: Planned, steps_done: int) -> TrainingStarted:
    budgets = planned.budgets
    rates = planned.rates.link if planned.rates else None
    return TrainingStarted(
        model=setup.source.name,
        device=setup.device.name,
        precision=setup.precision,
        parameters=setup.layout.parameters,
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


def summarize(folder: RunFolder, setup: Setup, planned: Planned, compiled: bool) -> Summary:
    lines = parse_metrics(folder.read_metrics())
    last_trained = next((line for line in reversed(lines) if not line.get("skipped")), lines[-1])
    final_metrics = ("loss", *setup.recipe.objective.spec.final_metrics)
    return Summary(
        started=describe_start(setup, planned, steps_done=0),
        steps=lines[-1]["step"],
        tokens=sum(line["tokens"] for line in lines),
        trained_tokens=sum(line["trained_tokens"] for line in lines),
        seconds=sum(line["seconds"] for line in lines),
        final={name: last_trained[name] for name in final_metrics if name in last_trained},
        device_peak_bytes=max(line["device_peak_bytes"] or 0 for line in lines) or None,
        host_peak_bytes=max(line["host_peak_bytes"] for line in lines),
        dtype=setup.export_dtype if setup.recipe.output.export else None,
        plan={**planned.fields(), "compiled": compiled},
        method=setup.streamed_model.execution.fields(),
        rates=planned.rates,
    )
