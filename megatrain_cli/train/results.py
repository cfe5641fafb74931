"""What a run leaves behind, its exported model and summary.json, and what the display is told of it at the start."""

import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from megatrain_cli import __version__
from megatrain_cli.checkpoint.export_index import ExportIndex
from megatrain_cli.checkpoint.folder_lock import FolderLostError
from megatrain_cli.checkpoint.hf_export import Shard, cut_into_shards, write_index, write_shard
from megatrain_cli.checkpoint.tensors import DTYPE_OF_SETTING, TORCH_NAMES, OverflowingError
from megatrain_cli.core.rates import Rates
from megatrain_cli.errors import DiskError, MegatrainError, RunError
from megatrain_cli.events import Report, TrainingStarted, counter
from megatrain_cli.models.source.auxiliary_files import with_dtype
from megatrain_cli.plan.report.forecast import Planned
from megatrain_cli.quantities import counted
from megatrain_cli.run_files import ADAPTER, BEST, MODEL, checkpoint_path
from megatrain_cli.run_folder import kept_models
from megatrain_cli.run_folder.folder import RunFolder
from megatrain_cli.run_folder.records import parse_metrics
from megatrain_cli.run_folder.shared import write_together
from megatrain_cli.scoreboard import Scoreboard
from megatrain_cli.setup.run_setup import Setup
from megatrain_cli.state.unit_state import ModelState
from megatrain_cli.train.model_card import model_card

WriteError = OSError | MegatrainError

_OF_THE_START = (
    *("model", "device", "precision", "parameters"),
    *("link_h2d_gb_per_s", "link_d2h_gb_per_s", "ranks", "machines"),
)


@dataclass(frozen=True)
class Target:
    """Where in the run folder the live weights are exported to."""

    name: str  # model, adapter, best, or a folder of exports/
    step: int  # the last that is done
    scores: Scoreboard  # with any evaluation of that step

    @property
    def is_result(self) -> bool:
        return self.name in (MODEL, ADAPTER)

    def staged(self, folder: RunFolder) -> AbstractContextManager[None]:
        """Makes the export of what is written to `folder.staging` within. Call `record` before leaving."""
        return folder.new_export(self.name) if self.is_result else folder.new_kept(self.name, self.step)

    def record(self, folder: RunFolder, checksums: dict[str, str]) -> None:
        if self.is_result:
            folder.record_export(self.name, checksums)
        else:
            evaluation = self.scores.at(self.step)
            kept_models.write_record(folder.staging, self.step, evaluation.metrics if evaluation else None, checksums)

    @contextmanager
    def explaining_failure(self, folder: RunFolder, of_result: Callable[[WriteError], str]) -> Iterator[None]:
        """Turns a failed write into a RunError. `of_result` words it for the run's result, which can be made again."""
        try:
            yield
        except FolderLostError:
            raise
        except (OSError, MegatrainError) as error:
            if self.is_result:
                raise RunError(of_result(error)) from error
            what = f"The weights of step {self.step:,} were not written to {folder.path / self.name}"
            raise RunError(with_cause(what, error)) from error


def with_cause(what: str, error: WriteError) -> str:
    return str(DiskError(what, error)) if isinstance(error, OSError) else f"{what}: {error}"


def export_model(
    folder: RunFolder, setup: Setup, model_state: ModelState, export_index: ExportIndex, report: Report, target: Target
) -> None:
    """Writes the Hugging Face folder. All ranks call this together, and each machine writes the units that it owns."""
    dtype = DTYPE_OF_SETTING.get(setup.export_dtype)
    if dtype is None and export_index.export_bytes(None) == export_index.export_bytes("F32"):
        dtype = "F32"  # for the config: where the source is an fp32 run's checkpoint, that names a narrower one
    if target.name == BEST:
        dtype = setup.best_dtype(export_index)
    ranks = setup.ranks
    states = [state for state in model_state.values() if ranks.writes(state.owner)]
    tensors = export_index.model_tensors(states, dtype)
    shards = cut_into_shards(tensors)
    counts = ranks.main.gather(len(shards))

    def write_part() -> list[Shard]:
        task = "Writing the model" if target.is_result else f"Writing {target.name}/"
        advance = counter(report, task, sum(tensor.byte_count for tensor in tensors))
        written = []
        for index, shard in enumerate(shards, start=sum(counts[: ranks.rank])):
            folder.check_held()
            written.append(write_shard(folder.staging, shard, index, sum(counts), advance))
        return written

    def complete(parts: list[list[Shard]]) -> None:
        written = [shard for part in parts for shard in part]
        files = with_dtype(setup.auxiliary_files, dtype and TORCH_NAMES[dtype])
        files = files | model_card(setup, target.step, target.scores, is_adapter=False)
        target.record(folder, write_index(folder.staging, written, files))

    with target.explaining_failure(folder, lambda error: _explain_failure(error, folder, setup, target.step)):
        write_together(ranks, ranks.main, folder, lambda: target.staged(folder), write_part, complete)


def _explain_failure(error: WriteError, folder: RunFolder, setup: Setup, step: int) -> str:
    cause = with_cause("The export failed", error)
    checkpoint = checkpoint_path(folder.path, step)
    if not checkpoint.is_dir():
        return cause
    command = convert_command(checkpoint, folder, setup, error)
    return f"{cause}\nThe checkpoint is intact. This finishes the job:\n  {command}"


def convert_command(source: Path, folder: RunFolder, setup: Setup, error: WriteError | None = None) -> str:
    """The command that makes model/ of the run's checkpoint or adapter, and avoids any error that the run met."""
    dtype = "fp32" if isinstance(error, OverflowingError) else setup.recipe.output.dtype
    command = ["megatrain", "convert", str(source), str(folder.model)]
    if dtype != "auto":
        command += ["--dtype", dtype]
    if setup.source.with_code and (setup.is_lora or dtype != "auto"):  # a plain copy builds no model
        command.append("--trust-remote-code")
    return shlex.join(command)


@dataclass(frozen=True)
class LoraSummary:
    """What summary.json says of an adapter."""

    trained_parameters: int
    merged_dtype: str | None = None  # None if there is no model/, and `auto` where each tensor has the base's dtype


@dataclass(frozen=True)
class Summary:
    """summary.json."""

    started: TrainingStarted  # the file has those of its fields that `_OF_THE_START` names
    steps: int
    tokens: int
    trained_tokens: int
    seconds: float
    final: dict[str, float]  # metrics of the last trained step. The file has each as `final_NAME`
    scores: Scoreboard
    stopped_early: bool  # by train.patience
    device_peak_bytes: int | None
    host_peak_bytes: int
    dtype: str | None  # of the export
    lora: LoraSummary | None
    plan: Mapping[str, object]
    method: Mapping[str, object]
    rates: Rates | None

    def fields(self) -> dict[str, object]:
        fields = asdict(self)
        del fields["started"], fields["final"], fields["scores"]
        started = {name: getattr(self.started, name) for name in _OF_THE_START}
        final = {f"final_{name}": value for name, value in self.final.items()}
        scores = self.scores
        judged = {
            "initial_eval_loss": scores.start and scores.start.loss,
            "best_eval_loss": scores.best and scores.best.loss,
            "best_step": scores.best and scores.best.step,
            "last_eval_loss": scores.last.loss if scores.last and scores.last.step else None,
        }
        return {"megatrain_version": __version__, **started, **fields, **final, **judged}


def describe_outcome(folder: RunFolder, setup: Setup, scores: Scoreboard, steps: int) -> str:
    """The closing line's sentences on the evaluations, each after a space."""
    sentences = []
    if steps < setup.total_steps:
        idle = counted(scores.since_best, "evaluation")
        sentences.append(f"train.patience ended it, after {idle} with no gain.")
    if scores.best is not None and (verdict := scores.verdict()):
        which = "best weights" if scores.best.step else "best weights, which are the starting ones,"
        sentences.append(verdict)
        if folder.kept_step(BEST) == scores.best.step:
            sentences.append(f"The {which} are in {folder.best}.")
        elif scores.best.step == steps:
            sentences.append("The last weights are the best.")
        else:
            sentences.append(f"The {which} are not kept here.")
    return "".join(f" {sentence}" for sentence in sentences)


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
        round_steps=setup.workload.round_steps,
        samples=setup.sampling is not None,
    )


def summarize(folder: RunFolder, setup: Setup, planned: Planned, compiled: bool) -> Summary:
    lines = parse_metrics(folder.read_metrics())
    last_trained = next((line for line in reversed(lines) if not line.get("skipped")), lines[-1])
    final_metrics = ("loss", *setup.recipe.objective.spec.final_metrics)
    trained = sum(tensor.size for unit in setup.layout.units for tensor in unit.trained_tensors)
    return Summary(
        started=describe_start(setup, planned, steps_done=0),
        steps=lines[-1]["step"],
        tokens=sum(line["tokens"] for line in lines),
        trained_tokens=sum(line["trained_tokens"] for line in lines),
        seconds=sum(line["seconds"] for line in lines),
        final={name: last_trained[name] for name in final_metrics if name in last_trained},
        scores=Scoreboard.of(lines),
        stopped_early=lines[-1]["step"] < setup.total_steps,
        device_peak_bytes=max(line["device_peak_bytes"] or 0 for line in lines) or None,
        host_peak_bytes=max(line["host_peak_bytes"] for line in lines),
        dtype=setup.export_dtype if setup.recipe.output.export else None,
        lora=LoraSummary(trained) if setup.is_lora else None,
        plan={**planned.fields(), "compiled": compiled},
        method=setup.streamed_model.execution.fields(),
        rates=planned.rates,
    )
