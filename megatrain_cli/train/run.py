"""A run from end to end: check, plan, load or resume, train, export."""

import gc
from contextlib import ExitStack, closing, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NoReturn

import torch

from megatrain_cli.checkpoint.disk_io import try_writing
from megatrain_cli.data.sources.resolve import local_files
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.errors import InputError, LateFailureError, RunError, StepInterrupted, StoppedError
from megatrain_cli.events import Notice, Report, TrainingEnded, timed
from megatrain_cli.hardware.compiler import Compiler
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.plan.disk_space import DiskPlan, warn_of_no_best, warn_of_no_merge
from megatrain_cli.plan.job import Budgets
from megatrain_cli.plan.report.forecast import Planned
from megatrain_cli.quantities import counted
from megatrain_cli.recipe.dump import recipe_to_yaml
from megatrain_cli.recipe.schema import Recipe
from megatrain_cli.run_files import ADAPTER, EXAMPLES, MODEL
from megatrain_cli.run_folder.folder import RunFolder
from megatrain_cli.run_folder.records import Identity, parse_metrics
from megatrain_cli.run_folder.shared import open_shared_folder
from megatrain_cli.scoreboard import Scoreboard
from megatrain_cli.setup.adapters import with_trained_rows
from megatrain_cli.setup.amendments import (
    announce_amendment,
    check_new_tokens,
    saved_data,
    settle_checkpoint,
    with_amendments,
)
from megatrain_cli.setup.identity import check_same, check_same_recipe, check_same_setup, identify
from megatrain_cli.setup.inputs import check_data_stays_visible
from megatrain_cli.setup.kernel_check import check_for_training
from megatrain_cli.setup.planning import budgets_of, check_fit, disk_plan_of, fits_eagerly, plan_run
from megatrain_cli.setup.rank_device import open_rank_device
from megatrain_cli.setup.resume import (
    ResumeState,
    held_out_changes,
    is_finished,
    read_resume_state,
    record_in,
    record_of,
)
from megatrain_cli.setup.run_setup import Setup, set_up
from megatrain_cli.setup.teacher import Teacher
from megatrain_cli.setup.weight_loader import Start, WeightLoader
from megatrain_cli.train.adapter_export import AdapterExport
from megatrain_cli.train.checkpointer import Checkpointer, check_room_for_frozen_file, examples_file
from megatrain_cli.train.faults import check_a_step_is_left, explaining_faults, skipped_steps
from megatrain_cli.train.judge import Judge
from megatrain_cli.train.loop import TrainingLoop
from megatrain_cli.train.reporter import Reporter
from megatrain_cli.train.results import (
    Summary,
    Target,
    convert_command,
    describe_outcome,
    describe_start,
    export_model,
    summarize,
)
from megatrain_cli.train.signals import StopRequest, after_a_stop
from megatrain_cli.train.trainer import Trainer


class PlanOutdatedError(RunError):
    """The plan does not fit without torch.compile, which has failed."""


def run_training(
    recipe: Recipe,
    display: Report,
    *,
    restart: bool = False,
    amend: bool = False,
    stop: StopRequest | None = None,
    ranks: Ranks | None = None,
) -> str:
    """Trains the run that a recipe describes, from wherever it stands. Returns a line that says how it ended."""
    ranks = ranks or Ranks()
    stop = stop or StopRequest()
    what_next = after_a_stop(recipe.output, restart)
    ranks.watch(recipe.resources.rank_timeout.count, stop.exchange_signal, what_next)
    report = Reporter(display, ranks)
    check_same_recipe(ranks, recipe, restart, amend)
    discarding = restart and ranks.may_discard()
    if restart and not discarding:
        report(Notice("torchrun has restarted the ranks, so --restart discards nothing this time.", warning=True))
    with open_shared_folder(recipe.output.dir, report, ranks) as folder, explaining_faults("The run stopped"):
        resume = _inspect_folder(folder, recipe, ranks, report, discarding=discarding)
        resume = settle_checkpoint(resume, folder, ranks, report, amend=amend)
        device = open_rank_device(recipe.resources.device, ranks, report)
        if recipe.train.precision == "fp8" and not device.is_gpu:
            report(Notice("The CPU emulates FP8, which gives a GPU's rounding but is slower than bf16."))
        setup = set_up(
            recipe, device, report, resume.precision, ranks, ranks.topology, training=True, saved=saved_data(resume)
        )
        if setup.source.adapter is not None:
            folder.check_ours([setup.source.folder], is_lora=setup.is_lora)
        if setup.teacher is not None:
            folder.check_ours(setup.teacher.folders, is_lora=setup.is_lora)
        check_a_step_is_left(recipe.train, setup.total_steps)
        identity = identify(setup)
        check_same_setup(setup, identity)
        setup = with_amendments(setup, resume, identity)
        if not discarding and ranks.on_rank_zero(lambda: is_finished(resume, folder, setup, identity, report)):
            unmerged = _how_to_merge(folder, setup) if setup.is_lora and folder.adapter.is_dir() else ""
            if unmerged:  # a merge that was killed holds the room that the next one needs
                ranks.on_rank_zero(folder.discard_staging)
            return ranks.on_rank_zero(lambda: _already_finished(folder, setup, resume)) + unmerged
        announce_amendment(setup, resume, report)
        check_new_tokens(setup, resume, report)
        if ranks.is_local_rank_zero and setup.saves:
            try_writing(folder.path)
        settled = replace(recipe, lora=setup.recipe.lora, train=replace(recipe.train, precision=setup.precision))
        recipe_yaml = recipe_to_yaml(settled)
        if recipe.lora.rank is not None and recipe.model.init == "pretrained":
            budgets = budgets_of(recipe.resources, device, lambda _: None, ranks)
            _check_fit_by_config(setup, bool(setup.compile), folder, resume, budgets)
            setup = with_trained_rows(setup, resume)
        run = _Run(setup, identity, recipe_yaml, examples_file(setup), folder, report, stop, what_next)
        with suppress(PlanOutdatedError):
            return run.carry_out(resume)
        setup = _uncompiled(setup)
        run = replace(run, setup=setup)
        # Nothing refers to the first start now, so its memory can be given back.
        torch.compiler.reset()
        gc.collect()
        setup.device.free_cache()
        return run.carry_out(read_resume_state(folder, report))


def _inspect_folder(
    folder: RunFolder, recipe: Recipe, ranks: Ranks, report: Report, *, discarding: bool
) -> ResumeState:
    """Refuses a folder in which the run would do harm. Returns what the run can go on from."""
    inputs = (recipe.model.path, *local_files(recipe.data), recipe.data.chat_template)
    folder.check_ours([Path(path) for path in inputs if path], is_lora=recipe.lora.rank is not None)
    teacher = recipe.objective.teacher
    # The folder would hold a run, which as a teacher stands for its newest checkpoint.
    if teacher is not None and Path(teacher).is_absolute() and Path(teacher).resolve() == folder.path.resolve():
        raise InputError(f"output.dir: this run would replace its own input, the teacher in {teacher}. Choose another.")
    folder.check_free_for_kept(best=recipe.wants_best, exports=recipe.output.export_every is not None)
    check_data_stays_visible(recipe)
    if discarding and folder.checkpoints():
        newest = folder.checkpoints()[0].name
        report(Notice(f"--restart discards the run up to {newest}, once the model has loaded.", warning=True))
    resume = ResumeState() if discarding else read_resume_state(folder, report)
    readable = [checkpoint.folder.name for checkpoint in resume.checkpoints]
    check_same(ranks, {"the checkpoints that it can read": readable})
    return resume


def _already_finished(folder: RunFolder, setup: Setup, resume: ResumeState) -> str:
    scores = folder.stored_scores()
    steps = scores.last.step if scores.last else setup.total_steps
    steps = resume.finished.steps if resume.finished else steps
    further = ", or raise train.patience to go on" if steps < setup.total_steps and resume.checkpoints else ""
    outcome = describe_outcome(folder, setup, scores, steps)
    return f"The run in {folder.path} is already finished.{outcome} Use --restart to train it again{further}."


def _how_to_merge(folder: RunFolder, setup: Setup) -> str:
    """What a closing line adds, if the run's adapter has no merged model."""
    if folder.model.exists() or setup.recipe.model.init == "random":
        return ""
    return f"\nThis merges the adapter:\n  {convert_command(folder.adapter, folder, setup)}"


def _check_fit_by_config(
    setup: Setup, compiled: bool, folder: RunFolder, resume: ResumeState, budgets: Budgets
) -> None:
    """Call this before opening the weights, so that nothing is downloaded for a run that cannot fit."""
    expected = setup.expected_export_index()
    check_fit(setup, compiled, disk_plan_of(setup, folder, resume, expected), expected, budgets)


def _uncompiled(setup: Setup) -> Setup:
    """The setup for a second start. Its streamed models are new, since the old ones hold the first start's buffers."""
    recipe = replace(setup.recipe, resources=replace(setup.recipe.resources, compile=False))
    streamed_model = StreamedModel(setup.source.config, setup.device.torch, setup.streamed_model.execution)
    teacher = setup.teacher and Teacher(setup.teacher.model, setup.teacher.streamed_model.execution, setup.device.torch)
    return replace(setup, recipe=recipe, streamed_model=streamed_model, teacher=teacher)


@dataclass(frozen=True)
class _Run:
    """A run that has passed its checks."""

    setup: Setup
    identity: Identity
    recipe_yaml: str
    examples: bytes  # the content of each checkpoint's examples.npz
    folder: RunFolder
    report: Reporter
    stop: StopRequest
    what_next: str  # said after a stop

    def carry_out(self, resume: ResumeState) -> str:
        setup = self.setup
        with timed(self.report, "Starting the compiler"):
            compiler = Compiler(setup.device, setup.compile, self.report)
        loader, planned = self._plan(compiler, resume)
        try:
            with ExitStack() as cleanup, setup.ranks.leaving_on_failure(), explaining_faults("The run stopped"):
                trainer = Trainer(setup, planned, compiler, self.report, cleanup, self.stop.is_asked)
                start = self._load(trainer, loader, resume, planned.disk)
                steps_done = self._train(trainer, planned, start, resume)
        except LateFailureError as failure:
            self._rescue(trainer, start, planned, failure)
        if (signal := self.stop.agree(setup.ranks)) is not None:
            when = f"after step {steps_done:,}. {self.what_next}" if steps_done else "before the first step."
            raise StoppedError(f"Stopped by {signal.name} {when}", signal)
        summary = setup.ranks.on_rank_zero(lambda: summarize(self.folder, setup, planned, compiler.enabled))
        return self._finish(trainer, start, planned, summary)

    def _plan(self, compiler: Compiler, resume: ResumeState) -> tuple[WeightLoader, Planned]:
        setup = self.setup
        check_same(setup.ranks, {"whether torch.compile works": compiler.enabled})
        budgets = budgets_of(setup.recipe.resources, setup.device, self.report, setup.ranks)
        if not (resume.checkpoints and setup.recipe.model.freeze):  # only the checkpoint knows its frozen dtypes
            _check_fit_by_config(setup, compiler.enabled, self.folder, resume, budgets)
        budgets = check_for_training(setup, compiler.enabled, budgets, self.report)
        loader = WeightLoader(setup, resume, self.report)
        if setup.teacher is not None:
            with setup.ranks.fetching():
                setup.teacher.open_weights()
        disk = disk_plan_of(setup, self.folder, resume, loader.export_index)
        planned = plan_run(setup, compiler, disk, loader.export_index, budgets, self.report)
        if warning := warn_of_no_best(planned.disk):
            self.report(Notice(warning, warning=True))
        if warning := warn_of_no_merge(planned.disk):
            self.report(Notice(warning, warning=True))
        compiler.before_running_eagerly = partial(self._replan_if_needed, planned)
        return loader, planned

    def _replan_if_needed(self, planned: Planned, failure: str) -> None:
        """Raises PlanOutdatedError where torch.compile has failed, and eager layers would exceed the budgets.

        Nearly all compiling happens in the first step, so starting again then loses nothing.
        """
        if fits_eagerly(self.setup, planned):
            return
        unplanned = f"{failure}, and running eagerly takes more memory than was planned."
        if self.report.has_stepped or self.setup.ranks.groups.everyone is not None:
            self.report(Notice(f"{unplanned} If that runs out, set resources.compile=false.", warning=True))
        else:
            self.report(Notice(f"{unplanned} Planning again for that, which is slower.", warning=True))
            raise PlanOutdatedError(unplanned)

    def _load(self, trainer: Trainer, loader: WeightLoader, resume: ResumeState, disk: DiskPlan) -> Start:
        """Loads the state, and cuts the folder back to its step. The objective sees the starting weights meanwhile."""
        setup = self.setup
        if resume.checkpoints and resume.record is not None:
            # Before the checkpoint is loaded, since the objective may put the starting weights in the state.
            trainer.prepare_reference(loader.initial_weights(resume.record["source"]), self.folder)
        start = loader.load(trainer.model_state, self.folder)
        if setup.teacher is not None:
            recorded = resume.record.get("teacher") if resume.record and resume.checkpoints else None
            start = replace(start, teacher=setup.teacher.load(trainer.teacher_state, setup.ranks, recorded))
        if start.restored_frozen and start.step < setup.total_steps:
            check_room_for_frozen_file(disk, start.checkpoints)
        kept = start.checkpoints
        if setup.recipe.output.checkpoint_every is not None:
            # One more stays until the next save needs its room: the newest may be that of a run which has diverged.
            kept = kept[: disk.keep + 1] if start.step < setup.total_steps else kept[: disk.keep]
        if setup.ranks.is_rank_zero:
            # Only now, so that a start which fails costs no earlier run its files.
            record = record_of(setup, self.identity, start.source, start.teacher)
            self.folder.begin(record, self.recipe_yaml, kept=kept, metrics=start.metrics)
        setup.ranks.on_rank_zero(setup.ranks.note_discarded)
        if not resume.checkpoints:
            trainer.prepare_reference(loader.initial_weights(start.source), self.folder)
        return start

    def _train(self, trainer: Trainer, planned: Planned, start: Start, resume: ResumeState) -> int:
        """Runs the loop, and returns the number of the last step that is done."""
        setup = self.setup
        metrics = parse_metrics(start.metrics)
        only_exports_again = resume.finished is not None and start.step == setup.total_steps
        trainer.objective.steps_done = start.step
        for checkpoint in resume.checkpoints:
            if record_in(checkpoint)["step"] == start.step:
                trainer.objective.restore(checkpoint.files)
        trainer.objective.begin(self.folder, start.step, [] if only_exports_again else metrics)
        files = setup.auxiliary_files | {EXAMPLES: self.examples}
        if setup.is_lora:
            files = files | AdapterExport(self.folder, setup, trainer.model_state, start, self.report).small_files()
        checkpointer = Checkpointer(
            setup=setup,
            keep=planned.disk.keep,
            folder=self.folder,
            record=record_of(setup, self.identity, start.source, start.teacher),
            trainer=trainer,
            export_index=setup.checkpoint_index(start.export_index),
            files=files,
            loaded=start.checkpoints[0] if start.checkpoints and not start.restored_frozen else None,
            report=self.report,
        )
        checkpointer.warn_of_a_hasty_launcher(planned.pace.step.seconds if planned.pace else 0)
        loaded = next((each for each in resume.checkpoints if record_in(each)["step"] == start.step), None)
        self.folder.held_out_changes = held_out_changes(loaded, setup) if loaded else []
        judge = Judge(
            setup=setup,
            trainer=trainer,
            checkpointer=checkpointer,
            folder=self.folder,
            report=self.report,
            export=partial(self._write, trainer, start),
            keeps_best=planned.disk.keeps_best,
            scores=Scoreboard.of(metrics, setup.amended_after),
            has_new_held_out=start.step < setup.total_steps and start.step in self.folder.held_out_changes,
        )
        try:
            evaluates = not start.step and setup.data.held_out is not None
            with timed(self.report, "Compiling, and evaluating") if evaluates and setup.compile else nullcontext():
                judge.begin(start.step)
        except StepInterrupted as interruption:  # there is nothing new to save
            if interruption.failure is not None:
                raise interruption.failure from None
            return start.step
        self.report.pass_on()
        self.report(describe_start(setup, planned, start.step))
        judge.show()
        loop = TrainingLoop(
            setup=setup,
            trainer=trainer,
            checkpointer=checkpointer,
            judge=judge,
            folder=self.folder,
            report=self.report,
            stop=self.stop,
            steps_done=start.step,
            skipped_steps=skipped_steps(setup.recipe.train, start.step, metrics, self.report),
        )
        # A failure ends the other ranks while signals are still deferred, so that torchrun's cannot hide its cause.
        with self.stop.deferring(), setup.ranks.leaving_on_failure(), explaining_faults("The run stopped"):
            skipped_so_far = sum(step <= start.step for step in loop.skipped_steps)
            trainer.begin(setup.order.steps(after=start.step), skipped_so_far)
            with closing(checkpointer):
                loop.run()
        if loop.steps_done:
            self.report(TrainingEnded())
        return loop.steps_done

    def _rescue(self, trainer: Trainer, start: Start, planned: Planned, failure: LateFailureError) -> NoReturn:
        """Exports a model that has trained every step, though its last save or evaluation failed."""
        self.report(TrainingEnded())
        if self.stop.agree(self.setup.ranks) is not None or not self.setup.recipe.output.export:
            raise RunError(str(failure)) from failure
        try:
            self._export(trainer, start, planned)
        except RunError as error:
            raise RunError(f"{failure}\n{error}") from error
        result = f"adapter is in {self.folder.adapter}" if self.setup.is_lora else f"model is in {self.folder.model}"
        raise RunError(f"{failure} The trained {result}.") from failure

    def _export(self, trainer: Trainer, start: Start, planned: Planned) -> str | None:
        """Writes the model, or else the adapter. Returns the dtype of the model that is merged from that, if any."""
        setup = self.setup
        lines = parse_metrics(self.folder.read_metrics())  # which only rank 0 has in full
        step, scores = setup.ranks.on_rank_zero(lambda: (lines[-1]["step"], Scoreboard.of(lines)))
        self._write(trainer, start, Target(ADAPTER if setup.is_lora else MODEL, step, scores))
        if not (setup.is_lora and planned.disk.merges):
            return None
        return AdapterExport(self.folder, setup, trainer.model_state, start, self.report).write_merged()

    def _write(self, trainer: Trainer, start: Start, target: Target) -> None:
        """Exports the live weights, which under LoRA are the adapter."""
        if self.setup.is_lora:
            AdapterExport(self.folder, self.setup, trainer.model_state, start, self.report).write_adapter(target)
        else:
            export_model(self.folder, self.setup, trainer.model_state, start.export_index, self.report, target)

    def _finish(self, trainer: Trainer, start: Start, planned: Planned, summary: Summary) -> str:
        """Exports the model and writes the summary. Returns the closing line."""
        recipe = self.setup.recipe
        if recipe.output.export:
            merged_dtype = self._export(trainer, start, planned)
            summary = replace(summary, lora=summary.lora and replace(summary.lora, merged_dtype=merged_dtype))
        elif (earlier := self.folder.adapter if self.setup.is_lora else self.folder.model).exists():
            text = f"output.export is off, so {earlier} is still the earlier export."
            self.report(Notice(text, warning=True))
        if self.setup.ranks.is_rank_zero:
            self.folder.finish(summary.steps, summary.fields())
        result = f"The model is in {self.folder.model}" if recipe.output.export else f"The run is in {self.folder.path}"
        if recipe.output.export and self.setup.is_lora:
            merged = f", and the merged model in {self.folder.model}" if planned.disk.merges else ""
            result = f"The adapter is in {self.folder.adapter}{merged}{_how_to_merge(self.folder, self.setup)}"
        metric = recipe.objective.spec.headline
        trained = f"Trained {counted(summary.steps, 'step')} to a {metric} of {summary.final[metric]:.4f}."
        return f"{trained}{describe_outcome(self.folder, self.setup, summary.scores, summary.steps)} {result}"
