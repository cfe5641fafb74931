"""A run from end to end: check, plan, load, train, export."""

from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from megatrain_cli import __version__
from megatrain_cli.data.template import read_template
from megatrain_cli.errors import InputError, RunError
from megatrain_cli.events import Notice, Report, TrainingEnded, TrainingStarted
from megatrain_cli.models.companions import read_companions
from megatrain_cli.plan.planner import Budgets
from megatrain_cli.quantities import counted
from megatrain_cli.recipe.dump import recipe_to_yaml
from megatrain_cli.recipe.schema import Recipe
from megatrain_cli.store.export import ExportedTensor, export, list_tensors
from megatrain_cli.store.fill import fill_from_files, fill_randomly
from megatrain_cli.store.source_weights import SourceWeights, open_weights
from megatrain_cli.train.identity import changes, identify
from megatrain_cli.train.run_folder import RunFolder, open_run_folder
from megatrain_cli.train.setup import DTYPES, Setup, plan_run, set_up
from megatrain_cli.train.trainer import Trainer


def run_training(recipe: Recipe, report: Report, *, restart: bool = False) -> str:
    """Returns a line that says how it ended."""
    with open_run_folder(recipe.output.dir) as folder:
        folder.check_ours(
            [Path(path) for path in (recipe.model.path, recipe.data.path, recipe.data.chat_template) if path]
        )
        setup = set_up(recipe, report)
        identity = identify(setup)
        if not restart and _is_finished(folder, setup, identity, report):
            return f"The run in {folder.path} is already finished. Use --restart to train it again."
        try:
            summary = _run(folder, setup, identity, report)
        except OSError as error:
            where = error.filename or folder.path
            raise RunError(f"{where}: {error.strerror or error}. Check the disk, and its free space.") from error
    result = f"The model is in {folder.model}" if recipe.output.export else f"The metrics are in {folder.path}"
    return f"Trained {counted(summary['steps'], 'step')} to a loss of {summary['final_loss']:.4f}. {result}"


def _is_finished(folder: RunFolder, setup: Setup, identity: dict[str, Any], report: Report) -> bool:
    earlier = folder.earlier_identity()
    if earlier is None:
        return False
    changed = changes(earlier, identity)
    summary = folder.summary()
    if summary is not None and summary["steps"] != setup.total_steps:
        changed.append(f"the number of steps ({summary['steps']}, now {setup.total_steps})")
    if summary is not None and setup.recipe.output.export and not folder.model.is_dir():
        changed.append("output.export (it left no model)")
    if changed:
        raise InputError(
            f"{folder.path} holds a run that differs in: {'; '.join(changed)}.\n"
            "Choose another output.dir, or use --restart to discard that run."
        )
    if summary is None:
        report(Notice(f"The run in {folder.path} stopped early and has no checkpoint. It starts again from step 1."))
    return summary is not None


def _run(folder: RunFolder, setup: Setup, identity: dict[str, Any], report: Report) -> dict[str, Any]:
    recipe, source = setup.recipe, setup.source
    plan, budgets = plan_run(setup, report)
    weights = None
    if recipe.model.init == "pretrained":
        weights = open_weights(source.folder, setup.skeleton.layout, source.fetch_weights, bool(recipe.model.overrides))
    tensors, files = _prepare_export(setup, weights) if recipe.output.export else ([], {})
    folder.check_room(sum(tensor.header.byte_count for tensor in tensors) + sum(map(len, files.values())))
    if setup.device.memory is not None:
        setup.device.memory.cap(budgets.device_bytes)
    with ExitStack() as cleanup:
        trainer = Trainer(setup, plan, report, cleanup)
        if weights is None:
            fill_randomly(trainer.store, source.config.initializer_range or 0.02, recipe.train.seed, report)
        else:
            fill_from_files(trainer.store, weights, report)
        # Only now, so that a start which fails costs no earlier run its files.
        folder.begin(identity, recipe_to_yaml(replace(recipe, train=replace(recipe.train, precision=setup.precision))))
        summary = _train(trainer, folder, setup, budgets, report)
    if recipe.output.export:
        export(trainer.store, tensors, files, folder.model, report)
    summary["plan"] = asdict(plan) | {"compiled": trainer.arithmetic.compiled}
    folder.finish(summary)
    return summary


def _prepare_export(setup: Setup, weights: SourceWeights | None) -> tuple[list[ExportedTensor], dict[str, bytes]]:
    """Before training, so that the result does not depend on the source still being there days later."""
    dtype = DTYPES.get(setup.recipe.output.dtype)
    if dtype is None and weights is None:
        dtype = next((known for known in DTYPES.values() if known == setup.source.config.dtype), DTYPES["fp32"])
    template_path = setup.recipe.data.chat_template
    files = read_companions(setup.source, dtype, read_template(template_path) if template_path else None)
    return list_tensors(setup.skeleton.layout, weights, dtype), files


def _train(trainer: Trainer, folder: RunFolder, setup: Setup, budgets: Budgets, report: Report) -> dict[str, Any]:
    rates = trainer.meter.link_rates
    started = TrainingStarted(
        model=setup.source.hub_id or setup.source.folder.name,
        device=setup.device.name,
        precision=setup.precision,
        parameters=setup.skeleton.layout.parameters,
        total_steps=setup.total_steps,
        steps_done=0,
        device_budget_bytes=budgets.device_bytes if budgets.on_gpu else None,
        host_budget_bytes=budgets.host_bytes,
        link_h2d_gb_per_s=rates.h2d_gb_per_s if rates else None,
        link_d2h_gb_per_s=rates.d2h_gb_per_s if rates else None,
    )
    report(started)
    totals = dict.fromkeys(("tokens", "trained_tokens", "seconds"), 0)
    for metrics in trainer.steps():
        folder.log(metrics)
        report(metrics)
        totals = {name: total + getattr(metrics, name) for name, total in totals.items()}
    report(TrainingEnded())
    facts = ("model", "device", "precision", "parameters", "link_h2d_gb_per_s", "link_d2h_gb_per_s")
    return {
        "megatrain_version": __version__,
        **{name: getattr(started, name) for name in facts},
        "steps": metrics.step,
        **totals,
        "final_loss": metrics.loss,
        "device_peak_bytes": metrics.device_peak_bytes,
        "host_peak_bytes": metrics.host_peak_bytes,
    }
