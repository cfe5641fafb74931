"""One optimizer step, and the state, optimizer, engine and objective that make it."""

import gc
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial

from megatrain_cli.core.placement import Placement
from megatrain_cli.data.packing import whole_row_length
from megatrain_cli.data.steps import item_lengths
from megatrain_cli.distributed.ranks import add_up
from megatrain_cli.engine.engine import Engine
from megatrain_cli.errors import MegatrainError, NotFiniteError, RunError, StepInterrupted
from megatrain_cli.events import Notice, Progress, Report
from megatrain_cli.generation.generator import DecodingModel, Generator
from megatrain_cli.hardware.compiler import Compiler
from megatrain_cli.objectives.base import InitialWeights, StepBatch, objective_class
from megatrain_cli.objectives.batcher import Batcher, Indices
from megatrain_cli.objectives.rollouts import RolloutRunner
from megatrain_cli.optim.schedule import learning_rate
from megatrain_cli.plan.cost.memory import RUNTIME
from megatrain_cli.plan.report.forecast import Planned
from megatrain_cli.probes.rates import measure_update
from megatrain_cli.run_folder.folder import RunFolder
from megatrain_cli.runtime import Runtime
from megatrain_cli.setup.planning import open_state_disk
from megatrain_cli.setup.run_setup import Setup
from megatrain_cli.setup.socket_binding import bound_to_gpu_socket
from megatrain_cli.train.faults import explaining_faults, non_finite_step, what_is_not_finite
from megatrain_cli.train.metrics import StepMeter


class NotFiniteEvaluationError(RunError):
    """An evaluation ran to its end, and its loss is a NaN or an infinity."""


class Trainer:
    """Trains, skips and evaluates, and notes each step in `meter`. `cleanup` stops its threads."""

    _upcoming: tuple[Indices, Callable[[int], StepBatch]] | None  # the next step's rows, and what makes its batch

    def __init__(
        self,
        setup: Setup,
        planned: Planned,
        compiler: Compiler,
        report: Report,
        cleanup: ExitStack,
        stop_is_asked: Callable[[], bool] = lambda: False,
    ) -> None:
        self._setup = setup
        self._report = report
        self._stop_is_asked = stop_is_asked
        runtime = _open_runtime(setup, planned, compiler, report, cleanup)
        teacher = setup.teacher.engine_for(planned.job, planned.plan, runtime) if setup.teacher else None
        self._engine = Engine(
            setup.streamed_model,
            planned.job,
            planned.plan,
            setup.recipe.optimizer,
            runtime,
            setup.recipe.train.seed,
            teacher,
        )
        cleanup.callback(gc.unfreeze)
        self.model_state = self._engine.allocation.model_state
        self.teacher_state = teacher.allocation.model_state if teacher else {}
        self.optimizer = self._engine.optimizer
        layouts = [job.layout for job in planned.job.with_teacher]
        self.meter = StepMeter(layouts, runtime, planned.rates.link if planned.rates else None)
        self.objective = objective_class(setup.recipe.objective.name)(
            settings=setup.recipe.objective,
            data=setup.data,
            order=setup.order,
            batcher=_build_batcher(setup, planned.plan.placement),
            engine=self._engine,
            model_state=self.model_state,
            reference_state=self._engine.allocation.reference or None,
            rollout_runner=_build_rollout_runner(setup, planned, self._engine, runtime.compiler, stop_is_asked, report),
            device=setup.device,
            ranks=setup.ranks,
            report=report,
        )
        self._learning_rate = partial(learning_rate, setup.recipe.optimizer, total_steps=setup.total_steps)
        self.has_trained = False  # since this start

    def prepare_reference(self, initial: InitialWeights, folder: RunFolder) -> None:
        """Lets the objective use the starting weights. The state may be loaded anew afterwards."""
        self.objective.prepare_reference(initial, folder)
        self._engine.weights.forget()

    def begin(self, step_rows: Iterable[Indices], skipped_so_far: int = 0) -> None:
        """Takes the rows of each step that is still to come."""
        self.optimizer.skip_steps(skipped_so_far)
        self.meter.start()
        self._prepared = self.objective.prepare_each(step_rows)
        self._upcoming = next(self._prepared, None)

    def train_step(self, step: int) -> None:
        """Forward, backward and update. The host's part of the update runs on until `optimizer.wait`.

        Raises StepInterrupted for a step that failed and changed nothing.
        """
        assert self._upcoming is not None
        rows, make_batch = self._upcoming
        lr = self._learning_rate(step)
        dropout_seed: tuple[int, ...] = (self._setup.recipe.train.seed, step)
        if not self._setup.ranks.is_rank_zero:
            dropout_seed += (self._setup.ranks.rank,)
        with explaining_faults(f"Step {step}"):
            try:
                batch = make_batch(step)
            except NotFiniteError as error:
                raise self._not_finite(step, rows, "The logits are not finite", is_state_sound=True) from error
            self.optimizer.begin_step(step, lr)
            wait = self._engine.queue_step(batch.micro_batches, batch.loss, dropout_seed, batch.passes)
            # While the device finishes, so that it does not wait for any of this between steps.
            self._upcoming = next(self._prepared, None)
            if self._setup.device.memory is not None:
                self._setup.device.memory.sample()
            self.optimizer.queue_updates()
            result = wait()
            if problem := what_is_not_finite(result):  # the same on every rank
                raise self._not_finite(step, rows, problem, is_state_sound=self.optimizer.cancel_step())
            updating = time.perf_counter()
            self.optimizer.finish_step(result.gradient_norm)
            self.meter.note_trained(step, lr, batch, result, update_seconds=time.perf_counter() - updating)
        self.objective.steps_done = step
        if not self.has_trained:
            # Importing and compiling leave millions of objects, and the GPU would wait for each sweep of them.
            gc.freeze()
            self.has_trained = True

    def skip_step(self, step: int) -> None:
        self.optimizer.skip_steps(1)
        self._upcoming = next(self._prepared, None)
        self.objective.steps_done = step
        self.meter.note_skipped(step, self._learning_rate(step))

    def evaluate(self) -> dict[str, float]:
        """Measures the objective on the held-out rows. Any failure is a StepInterrupted, since no weight changes."""
        held_out = self._setup.data.held_out
        assert held_out is not None
        lengths = item_lengths(held_out, self._setup.recipe.objective).sum(1)
        try:
            sums = add_up(self._setup.ranks.main.together(lambda: self._evaluate_share(lengths), StepInterrupted))
            results = self.objective.finish_evaluation(sums)
            if not math.isfinite(loss := results["loss"]):
                raise NotFiniteEvaluationError(
                    f"The evaluation's loss is {loss}. Check the held-out rows, or lower optimizer.lr."
                )
        except StepInterrupted as interruption:
            if interruption.failure is None:
                self._report(Notice("The evaluation is left out, so that the run can stop at once.", warning=True))
            raise
        except MegatrainError as error:
            raise StepInterrupted(error) from error
        self._report(Progress("Evaluating", len(lengths), len(lengths), unit="rows"))
        return results

    def _evaluate_share(self, lengths: Indices) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        with explaining_faults("The evaluation stopped"):
            for done, rows in self.objective.batcher.in_rounds(lengths):
                if self._stop_is_asked():
                    raise StepInterrupted
                self._report(Progress("Evaluating", done, len(lengths), unit="rows"))
                if len(rows):
                    for name, share in self.objective.evaluate(rows).items():
                        totals[name] += share
        return totals

    def _not_finite(self, step: int, rows: Indices, problem: str, *, is_state_sound: bool) -> Exception:
        error = non_finite_step(self._setup.recipe, self._setup.data.train, step, rows, problem, is_state_sound)
        return StepInterrupted(error) if is_state_sound else error


def _open_runtime(setup: Setup, planned: Planned, compiler: Compiler, report: Report, cleanup: ExitStack) -> Runtime:
    measure = partial(measure_update, setup.device, setup.dtype, planned.job.state_format)
    ranks_here = setup.ranks.topology.per_machine
    cleanup.enter_context(bound_to_gpu_socket(setup.device, ranks_here, planned.plan.host_bytes, measure, report))
    if setup.device.memory is not None:
        setup.device.memory.cap(planned.budgets.device_bytes - planned.plan.device_memory[RUNTIME])
    disk_dir = setup.recipe.resources.disk_dir
    disk = open_state_disk(disk_dir, setup.ranks) if disk_dir is not None and planned.plan.disk_bytes else None
    return Runtime(setup.device, disk, compiler, setup.ranks, report, cleanup)


def _build_batcher(setup: Setup, placement: Placement) -> Batcher:
    objective = setup.recipe.objective
    micro_batch_tokens = placement.micro_batch_tokens
    if (asked := setup.recipe.resources.micro_batch_tokens) != "auto":
        micro_batch_tokens = min(micro_batch_tokens, max(asked, int(setup.lengths.max())))
    # An evaluation samples once for each prompt, where a row's length counts a whole group.
    sampled_round = setup.workload.most_tokens * setup.workload.round_steps * objective.completions_per_prompt
    return Batcher(
        row_lengths=setup.lengths,
        placement=placement,
        execution=setup.streamed_model.execution,
        ranks=setup.ranks,
        whole_row=None if objective.spec.samples else whole_row_length(setup.data.train.lengths),
        micro_batch_tokens=micro_batch_tokens,
        round_tokens=sampled_round if objective.spec.samples else placement.pass_tokens,
    )


def _build_rollout_runner(
    setup: Setup,
    planned: Planned,
    engine: Engine,
    compiler: Compiler,
    stop_is_asked: Callable[[], bool],
    report: Report,
) -> RolloutRunner | None:
    decoder = planned.job.sampling
    if setup.sampling is None or decoder is None:
        return None
    model = DecodingModel(
        setup.source.config, decoder.decode_config, setup.device, setup.streamed_model.execution.transforms
    )
    (host_cache,) = engine.allocation.tensors["sampling cache"]
    return RolloutRunner(
        sampling=setup.sampling,
        generator=Generator(decoder, model, engine.weights, host_cache, report, compiler),
        placement=planned.plan.placement,
        lending_memory=engine.allocation.lending_to_sampling,
        seed=setup.recipe.train.seed,
        temperature=setup.recipe.objective.temperature,
        stop_is_asked=stop_is_asked,
        report=report,
    )
