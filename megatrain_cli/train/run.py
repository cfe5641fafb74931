"""A run from end to end: check, plan, load or resume, train, export."""

import json
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from signal import Signals
from typing import Any

from megatrain_cli.checkpoint.io.trial_write import try_writing
from megatrain_cli.data.sources.resolve import local_files
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.errors import DiskError, MegatrainError, NotFiniteError, RunError, StoppedError
from megatrain_cli.events import Notice, Report, TrainingEnded
from megatrain_cli.hardware.compiler import Compiler
from megatrain_cli.objectives.base import Abandoned
from megatrain_cli.objectives.equal_rewards import EqualRewardsWatch
from megatrain_cli.plan.report.forecast import plan_fields
from megatrain_cli.quantities import counted
from megatrain_cli.recipe.dump import recipe_to_yaml
from megatrain_cli.recipe.schema import Recipe
from megatrain_cli.run_folder.data_beside_run import check_data_stays_visible
from megatrain_cli.run_folder.folder import RunFolder
from megatrain_cli.run_folder.shared import open_shared_folder
from megatrain_cli.setup.agreement import check_same, check_same_recipe, check_same_setup
from megatrain_cli.setup.export_dtype import export_dtype
from megatrain_cli.setup.identity import identify
from megatrain_cli.setup.planning import budgets_of, check_fit, disk_plan_of, plan_run
from megatrain_cli.setup.rank_device import open_rank_device
from megatrain_cli.setup.resume import ResumeState, explaining_new_refusals, is_finished, read_resume_state, record_of
from megatrain_cli.setup.run_setup import Setup, set_up
from megatrain_cli.setup.weight_loader import Start, WeightLoader
from megatrain_cli.train.checkpointer import Checkpointer
from megatrain_cli.train.export import export_model
from megatrain_cli.train.faults import explaining_faults
from megatrain_cli.train.rank_notices import RankNotices
from megatrain_cli.train.replanning import PlanOutdatedError, Replanner, free_the_first_start, uncompiled
from megatrain_cli.train.signals import StopRequest, after_a_stop
from megatrain_cli.train.skipping import check_a_step_is_left, skipped_steps
from megatrain_cli.train.summary import describe_start, summarise
from megatrain_cli.train.trainer import Trainer


def run_training(
    recipe: Recipe,
    display: Report,
    *,
    restart: bool = False,
    stop: StopRequest | None = None,
    ranks: Ranks | None = None,
) -> str:
    """Returns a line that says how it ended."""
    ranks = ranks or Ranks()
    stop = stop or StopRequest()
    ranks.watch(recipe.resources.rank_timeout.count, stop.relay, after_a_stop(recipe.output, restart))
    replanner = Replanner(display)
    report = RankNotices(replanner, ranks)
    check_same_recipe(ranks, recipe, restart)
    discarding = restart and ranks.may_discard()
    if restart and not discarding:
        report(Notice("torchrun has restarted the ranks, so --restart discards nothing this time.", warning=True))
    with open_shared_folder(recipe.output.dir, report, ranks) as folder, explaining_faults("The run stopped"):
        inputs = (recipe.model.path, *local_files(recipe.data), recipe.data.chat_template)
        folder.check_ours([Path(path) for path in inputs if path])
        check_data_stays_visible(recipe)
        if discarding and folder.checkpoints():
            newest = folder.checkpoints()[0].name
            report(Notice(f"--restart discards the run up to {newest}, once the model has loaded.", warning=True))
        history = ResumeState([], None, None) if discarding else read_resume_state(folder, report)
        check_same(ranks, {"the checkpoints that it can read": [own.folder.name for own in history.checkpoints]})
        device = open_rank_device(recipe.resources.device, ranks, report)
        with explaining_new_refusals(history):
            setup = set_up(recipe, device, report, history.precision, ranks, ranks.topology)
        check_a_step_is_left(setup)
        identity = identify(setup)
        check_same_setup(ranks, setup, identity)
        if not discarding and ranks.on_rank_zero(lambda: is_finished(history, folder, setup, identity, report)):
            return f"The run in {folder.path} is already finished. Use --restart to train it again."
        resolved = recipe_to_yaml(replace(recipe, train=replace(recipe.train, precision=setup.precision)))
        if ranks.is_local_rank_zero and (recipe.output.export or recipe.output.checkpoint_every is not None):
            try_writing(folder.path)
        outcome = None
        with suppress(PlanOutdatedError):
            outcome = _run(folder, setup, history, identity, resolved, report, stop, replanner)
        if outcome is None:
            setup = uncompiled(setup)
            free_the_first_start(setup)
            outcome = _run(
                folder, setup, read_resume_state(folder, report), identity, resolved, report, stop, replanner
            )
        summary, signal = outcome
        if signal is not None:
            text = f"Stopped by {signal.name} after step {summary['steps']:,}."
            raise StoppedError(f"{text} {after_a_stop(recipe.output, restart)}", signal)
    result = f"The model is in {folder.model}" if recipe.output.export else f"The run is in {folder.path}"
    measure = "loss" if setup.sampling is None else "reward"
    return f"Trained {counted(summary['steps'], 'step')} to a {measure} of {summary[f'final_{measure}']:.4f}. {result}"


def _run(
    folder: RunFolder,
    setup: Setup,
    history: ResumeState,
    identity: dict[str, Any],
    recipe_yaml: str,
    report: RankNotices,
    stop: StopRequest,
    replanner: Replanner,
) -> tuple[dict[str, Any], Signals | None]:
    """Returns the summary, and the signal that stopped the run if one did."""
    recipe = setup.recipe
    ranks = setup.ranks
    compiler = Compiler(setup.device, setup.compile, report)
    check_same(ranks, {"whether torch.compile works": compiler.enabled})
    files = setup.auxiliary_files
    # Going by the config first, so that nothing is downloaded for a run that cannot fit.
    budgets = budgets_of(recipe.resources, setup.device, report, ranks)
    expected = setup.export_index_by_config()
    check_fit(setup, compiler.enabled, disk_plan_of(setup, folder, history, expected, files), expected, budgets)
    weight_loader = WeightLoader(setup, history)
    disk = disk_plan_of(setup, folder, history, weight_loader.contents, files)
    planned = plan_run(setup, compiler.enabled, disk, weight_loader.contents, budgets, report)
    replanner.watch(compiler, setup, planned)
    keep = planned.disk.keep
    with ExitStack() as cleanup, ranks.leaving_on_failure(), explaining_faults("The run stopped"):
        trainer = Trainer(setup, planned, compiler, report, cleanup)
        if history.checkpoints:
            trainer.meet(weight_loader.origin((history.record or {})["source"], report), folder)
        start = weight_loader.fill(trainer.store, folder, report)
        record = record_of(setup, identity, start.source)
        kept = start.checkpoints
        if recipe.output.checkpoint_every is not None:
            # One more stays until the next save needs its room: the newest may be that of a run which has diverged.
            kept = kept[: keep + 1] if start.step < setup.total_steps else kept[:keep]
        # Only now, so that a start which fails costs no earlier run its files.
        folder.begin(record, recipe_yaml, kept=kept, metrics=start.metrics)
        ranks.on_rank_zero(ranks.note_discarded)
        if not history.checkpoints:
            trainer.meet(weight_loader.origin(start.source, report), folder)
        trainer.feed.resume_after(start.step, folder)
        checkpointer = Checkpointer(
            settings=recipe.output,
            keep=keep,
            folder=folder,
            store=trainer.store,
            optimizer=trainer.optimizer,
            contents=start.contents,
            files=files,
            report=report,
            ranks=ranks,
        )
        checkpointer.warn_of_a_hasty_launcher(planned.pace.step.seconds if planned.pace else 0)
        started = describe_start(setup, planned, start.step)
        report.pass_on()
        report(started)
        with stop.deferring(), ranks.leaving_on_failure(), explaining_faults("The run stopped"), closing(checkpointer):
            late_failure = _train(
                setup,
                trainer,
                checkpointer,
                folder,
                record,
                start,
                stop,
                report,
                was_finished=history.summary is not None,
            )
        report(TrainingEnded())
    signal = stop.agree(ranks.main.gather)
    summary = ranks.on_rank_zero(lambda: summarise(folder, started))
    summary["dtype"] = export_dtype(setup) if recipe.output.export else None
    summary["plan"] = plan_fields(planned.plan, planned.disk, planned.pace) | {"compiled": compiler.enabled}
    summary["method"] = setup.streamed_model.execution.fields()
    summary["rates"] = asdict(planned.rates) if planned.rates else None
    finished = signal is None
    try:
        if finished and recipe.output.export:
            export_model(folder, setup, trainer.store, start.contents, files, report)
    except RunError as error:
        raise RunError(f"{late_failure}\n{error}" if late_failure else str(error)) from error
    if late_failure is not None:
        rescued = f" The trained model is in {folder.model}." if finished and recipe.output.export else ""
        raise RunError(f"{late_failure}{rescued}") from late_failure
    if finished and not recipe.output.export and folder.model.exists():
        report(Notice(f"output.export is off, so {folder.model} is still the earlier export.", warning=True))
    if finished:
        folder.finish(summary)
    return summary, signal


def _train(
    setup: Setup,
    trainer: Trainer,
    checkpointer: Checkpointer,
    folder: RunFolder,
    record: dict[str, Any],
    start: Start,
    stop: StopRequest,
    report: RankNotices,
    *,
    was_finished: bool,
) -> MegatrainError | None:
    """Returns a failure that comes after the last step's update, when an export may still rescue the result."""
    step = start.step
    order = islice(setup.step_order(), step, None)
    gather = setup.ranks.main.gather
    only_exports_again = was_finished and step == setup.total_steps
    earlier_lines = [] if only_exports_again else start.metrics.splitlines()
    rewards = EqualRewardsWatch(map(json.loads, earlier_lines), folder.path)
    has_trained = False
    try:
        for metrics in trainer.steps(order, step + 1, stop.is_asked, skipped_steps(setup, start, report)):
            step = metrics.step
            stopping = stop.agree(gather) is not None or trainer.evaluation_failure is not None
            has_trained = has_trained or not metrics.skipped
            folder.log(metrics)
            report(metrics)
            report.pass_on()
            rewards.note(metrics.fields())
            if rewards.must_stop(at_the_end=step == setup.total_steps):
                break  # unsaved, since nothing was learnt
            checkpointer.after_step(record | {"step": step}, last=stopping or step == record["total_steps"])
            if stopping:
                break
        trainer.optimizer.wait()
        checkpointer.wait()
        rewards.check(at_the_end=step == setup.total_steps)
    except Abandoned as abandoned:
        try:
            if has_trained:  # or a copy of the newest checkpoint would in time displace an older one
                # If the run has diverged, the weights that gave the failed step are huge, though still finite.
                in_doubt = isinstance(abandoned.failure, NotFiniteError)
                checkpointer.after_step(record | {"step": step}, last=True, in_doubt=in_doubt)
            trainer.optimizer.wait()
            checkpointer.wait()
        except RunError as error:
            if abandoned.failure is None:
                raise
            raise RunError(f"{abandoned.failure}\n{error}") from error
        if abandoned.failure is not None:
            raise abandoned.failure from None
        if not step and (signal := stop.agree(gather)) is not None:
            raise StoppedError(f"Stopped by {signal.name} before the first step.", signal) from None
    except DiskError as error:
        if step < record["total_steps"]:
            raise
        trainer.optimizer.wait()
        return error
    if trainer.evaluation_failure is not None and step < record["total_steps"]:
        raise trainer.evaluation_failure
    return trainer.evaluation_failure
