"""A run from end to end: check, plan, load or resume, train, export."""

import json
import shlex
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from megatrain_cli import __version__
from megatrain_cli.data.template import read_template
from megatrain_cli.engine.arithmetic import Arithmetic
from megatrain_cli.errors import MegatrainError, RunError, StoppedError
from megatrain_cli.events import Report, TrainingEnded, TrainingStarted, counter
from megatrain_cli.models.companions import read_companions, with_dtype
from megatrain_cli.plan.disk_space import checkpoints_to_keep
from megatrain_cli.plan.planner import Budgets
from megatrain_cli.quantities import counted
from megatrain_cli.recipe.dump import recipe_to_yaml
from megatrain_cli.recipe.schema import Recipe
from megatrain_cli.store.checkpoint_folders import checkpoint_path
from megatrain_cli.store.contents import Contents
from megatrain_cli.store.disk import bytes_under, free_bytes
from megatrain_cli.store.export import write_model
from megatrain_cli.store.state import Store
from megatrain_cli.store.tensors import DTYPE_OF_SETTING, TORCH_NAMES, OverflowingError
from megatrain_cli.train.faults import explaining_faults
from megatrain_cli.train.history import History, identify, is_finished, read_history
from megatrain_cli.train.run_folder import RunFolder, open_run_folder
from megatrain_cli.train.saver import Saver
from megatrain_cli.train.setup import Setup, plan_run, set_up
from megatrain_cli.train.signals import StopRequest
from megatrain_cli.train.start import Starter
from megatrain_cli.train.trainer import Trainer

_METRICS_BYTES_A_STEP = 600


def run_training(recipe: Recipe, report: Report, *, restart: bool = False, stop: StopRequest | None = None) -> str:
    """Returns a line that says how it ended."""
    with open_run_folder(recipe.output.dir) as folder, explaining_faults("The run stopped"):
        inputs = (recipe.model.path, recipe.data.path, recipe.data.chat_template)
        folder.check_ours([Path(path) for path in inputs if path])
        history = History([], None, None) if restart else read_history(folder, report)
        setup = set_up(recipe, report, history.precision)
        identity = identify(setup)
        if not restart and is_finished(history, folder, setup, identity, report):
            return f"The run in {folder.path} is already finished. Use --restart to train it again."
        summary = _run(folder, setup, history, identity, report, stop or StopRequest())
    result = f"The model is in {folder.model}" if recipe.output.export else f"The run is in {folder.path}"
    return f"Trained {counted(summary['steps'], 'step')} to a loss of {summary['final_loss']:.4f}. {result}"


def _run(
    folder: RunFolder, setup: Setup, history: History, identity: dict[str, Any], report: Report, stop: StopRequest
) -> dict[str, Any]:
    recipe = setup.recipe
    arithmetic = Arithmetic(setup.skeleton, setup.device, setup.compile, report)
    plan, budgets = plan_run(setup, arithmetic.compiled, report)
    starter = Starter(setup, history)
    template = recipe.data.chat_template
    files = read_companions(setup.source, read_template(template) if template else None)
    keep = _check_disk(folder, setup, history, starter.contents, files)
    if setup.device.memory is not None:
        setup.device.memory.cap(budgets.device_bytes)
    with ExitStack() as cleanup:
        trainer = Trainer(setup, plan, arithmetic, report, cleanup)
        start = starter.fill(trainer.store, folder, report)
        record = {"identity": identity, "source": start.source}
        resolved = recipe_to_yaml(replace(recipe, train=replace(recipe.train, precision=setup.precision)))
        # Only now, so that a start which fails costs no earlier run its files.
        folder.begin(record, resolved, kept=start.checkpoints, metrics=start.metrics)
        saver = Saver(
            settings=recipe.output,
            keep=keep,
            folder=folder,
            store=trainer.store,
            optimizer=trainer.optimizer,
            contents=start.contents,
            files=files,
            report=report,
        )
        started = _describe(setup, trainer, budgets, start.step)
        report(started)
        with stop.deferring(), closing(saver):
            step = start.step
            for metrics in trainer.steps(after=start.step):
                step, stopping = metrics.step, stop.signal is not None
                folder.log(metrics)
                report(metrics)
                saver.after_step(record | {"step": step}, last=stopping or step == setup.total_steps)
                if stopping:
                    break
            trainer.optimizer.wait()
            saver.wait()
        report(TrainingEnded())
    if stop.signal is not None:
        saved = "The same command goes on from there" if recipe.output.checkpoint_every else "Checkpoints are off"
        raise StoppedError(f"Stopped by {stop.signal.name} after step {step:,}. {saved}.", stop.signal)
    if recipe.output.export or step > start.step:
        folder.discard_model()  # that of a shorter run, which has stayed until a newer state was safe
    if recipe.output.export:
        _export(folder, setup, trainer.store, start.contents, files, report)
    summary = _summarise(folder, started) | {"dtype": recipe.output.dtype}
    summary["plan"] = asdict(plan) | {"compiled": arithmetic.compiled, "checkpoints_kept": keep}
    folder.finish(summary)
    return summary


def _check_disk(folder: RunFolder, setup: Setup, history: History, contents: Contents, files: dict[str, bytes]) -> int:
    output = setup.recipe.output
    small_files, metrics = sum(map(len, files.values())), _METRICS_BYTES_A_STEP * min(setup.total_steps, 10**5)
    return checkpoints_to_keep(
        output,
        steps=range(history.step + 1, setup.total_steps + 1),
        existing=len(history.checkpoints),
        checkpoint_bytes=contents.checkpoint_bytes() + small_files + metrics,
        export_bytes=(contents.export_bytes(DTYPE_OF_SETTING.get(output.dtype)) + small_files) * output.export,
        held_bytes=bytes_under(folder.model) if history.checkpoints else 0,
        room=max(0, free_bytes(folder.path) + folder.replaceable_bytes() - metrics),
    )


def _export(
    folder: RunFolder, setup: Setup, store: Store, contents: Contents, files: dict[str, bytes], report: Report
) -> None:
    setting = setup.recipe.output.dtype
    dtype = DTYPE_OF_SETTING.get(setting)
    tensors = [tensor for state in store.values() for tensor in contents.tensors_of(state, dtype)[0]] + contents.unused
    advance = counter(report, "Writing the model", contents.export_bytes(dtype))
    try:
        with folder.new_model() as staging:
            write_model(staging, tensors, with_dtype(files, dtype and TORCH_NAMES[dtype]), advance)
    except (OSError, MegatrainError) as error:
        cause = f"{error.strerror}. Check the disk, and its free space." if isinstance(error, OSError) else str(error)
        checkpoint = checkpoint_path(folder.path, setup.total_steps)
        if checkpoint.is_dir():
            option = ["--dtype", "fp32" if isinstance(error, OverflowingError) else setting]
            words = [
                "megatrain",
                "convert",
                str(checkpoint),
                str(folder.model),
                *(option if option[1] != "auto" else []),
            ]
            cause += f"\nThe checkpoint is intact. This finishes the job:\n  {shlex.join(words)}"
        raise RunError(f"The export failed: {cause}") from error


def _describe(setup: Setup, trainer: Trainer, budgets: Budgets, steps_done: int) -> TrainingStarted:
    rates = trainer.meter.link_rates
    return TrainingStarted(
        model=setup.source.hub_id or setup.source.folder.name,
        device=setup.device.name,
        precision=setup.precision,
        parameters=setup.skeleton.layout.parameters,
        total_steps=setup.total_steps,
        steps_done=steps_done,
        device_budget_bytes=budgets.device_bytes if budgets.on_gpu else None,
        host_budget_bytes=budgets.host_bytes,
        link_h2d_gb_per_s=rates.h2d_gb_per_s if rates else None,
        link_d2h_gb_per_s=rates.d2h_gb_per_s if rates else None,
    )


def _summarise(folder: RunFolder, started: TrainingStarted) -> dict[str, Any]:
    lines = [json.loads(line) for line in folder.read_metrics().splitlines()]
    facts = ("model", "device", "precision", "parameters", "link_h2d_gb_per_s", "link_d2h_gb_per_s")
    peaks = ("device_peak_bytes", "host_peak_bytes")
    return {
        "megatrain_version": __version__,
        **{name: getattr(started, name) for name in facts},
        "steps": lines[-1]["step"],
        **{name: sum(line[name] for line in lines) for name in ("tokens", "trained_tokens", "seconds")},
        "final_loss": lines[-1]["loss"],
        **{name: max((line[name] for line in lines if line[name]), default=None) for name in peaks},
    }
