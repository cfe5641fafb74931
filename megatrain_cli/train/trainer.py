"""The training loop, and the store, optimizer and engine that it drives."""

import gc
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import count

from megatrain_cli.data.workload import item_lengths
from megatrain_cli.distributed.reducer import Reducer
from megatrain_cli.engine.engine import Engine
from megatrain_cli.errors import MegatrainError, NotFiniteError
from megatrain_cli.events import Report, StepFinished
from megatrain_cli.hardware.compiler import Compiler
from megatrain_cli.hardware.copy_engine import CopyEngine
from megatrain_cli.hardware.memory.host import HostMemory
from megatrain_cli.objectives.base import Abandoned, Indices, Objective
from megatrain_cli.objectives.preferences import DpoObjective
from megatrain_cli.objectives.rollouts import GrpoObjective
from megatrain_cli.objectives.supervised import SftObjective
from megatrain_cli.optim.adamw import AdamW
from megatrain_cli.optim.schedule import learning_rate
from megatrain_cli.plan.cost.memory import RUNTIME
from megatrain_cli.run_folder.folder import RunFolder
from megatrain_cli.setup.planning import Planned
from megatrain_cli.setup.run_setup import DTYPES, Setup
from megatrain_cli.setup.state_disk import open_state_disk
from megatrain_cli.setup.weight_loader import Origin
from megatrain_cli.state.allocate import allocate
from megatrain_cli.train.evaluation import Evaluation, evaluate
from megatrain_cli.train.faults import explaining_faults
from megatrain_cli.train.metrics import StepMeter
from megatrain_cli.train.non_finite import non_finite_step, what_is_not_finite


class Trainer:
    """`cleanup` stops the threads and unpins the memory. The store can still be read after that."""

    def __init__(self, setup: Setup, planned: Planned, compiler: Compiler, report: Report, cleanup: ExitStack) -> None:
        self._setup = setup
        self._report = report
        self.evaluation_failure: MegatrainError | None = None
        placement = planned.plan.placement
        device = setup.device
        recipe = setup.recipe
        layout = setup.streamed_model.layout
        ranks = setup.ranks
        if device.memory is not None:
            device.memory.cap(planned.budgets.device_bytes - planned.plan.device_memory[RUNTIME])
        memory = cleanup.enter_context(closing(HostMemory(device, report)))
        clipping = recipe.optimizer.max_grad_norm is not None
        disk_dir = recipe.resources.disk_dir
        disk = open_state_disk(disk_dir, ranks) if disk_dir is not None and planned.plan.disk_bytes else None
        self.store, gradients = allocate(
            layout, planned.plan, DTYPES[setup.precision], clipping, device, memory, report, disk, ranks
        )
        link = CopyEngine(device, memory)
        rereads = placement.rereads_moments
        self.optimizer = AdamW(
            recipe.optimizer, self.store, gradients.whole, device, link, compiler, ranks, rereads_moments=rereads
        )
        cleanup.callback(self.optimizer.close)
        cleanup.callback(link.close)  # first, since its threads may be waiting for the optimizer's
        cleanup.callback(gc.unfreeze)
        self._meter = StepMeter(layout, device, memory, link, planned.rates.link if planned.rates else None, ranks)
        self._engine = Engine(
            streamed_model=setup.streamed_model,
            compiler=compiler,
            store=self.store,
            partial_sums=gradients.partial,
            optimizer=self.optimizer,
            placement=placement,
            device=device,
            memory=memory,
            link=link,
            ranks=ranks,
            reducer=cleanup.enter_context(closing(Reducer(ranks, device))),
        )
        shared = setup, placement, self._engine, self.store, report
        self.feed: Objective
        if recipe.objective.name == "grpo":
            self.feed = GrpoObjective(*shared, memory)
        else:
            self.feed = (DpoObjective if recipe.objective.name == "dpo" else SftObjective)(*shared)

    def meet(self, origin: Origin, folder: RunFolder) -> None:
        """Lets the feed use the starting weights. The store may be filled anew afterwards."""
        self.feed.meet(origin, folder)
        self._engine.weights.forget()

    def steps(
        self,
        order: Iterable[Indices],
        first: int,
        stopping: Callable[[], bool] = lambda: False,
        skipped: Collection[int] = (),
    ) -> Iterator[StepFinished]:
        """`order` has the items of each step from `first` on. `skipped` has the run's earlier skipped steps too.

        Each step's update runs on behind the next step. The store has them all after `optimizer.wait`. No step
        may follow one that has set `evaluation_failure`. `Abandoned` is raised for a step that changed nothing.
        """
        setup = self._setup
        recipe = self._setup.recipe
        self.feed.stopping = stopping
        self.optimizer.skip_steps(sum(step < first for step in skipped))
        self._meter.start()
        prepared = ((indices, self.feed.prepare(indices)) for indices in order)
        upcoming = next(prepared, None)
        has_trained = False
        for step in count(first):
            if upcoming is None:
                return
            indices, make_lesson = upcoming
            lr = learning_rate(recipe.optimizer, step, setup.total_steps)
            if step in skipped:
                self.optimizer.skip_steps(1)
                upcoming = next(prepared, None)
                yield self._meter.finish_skipped(step, lr, self._evaluate_if_due(step))
                continue
            with explaining_faults(f"Step {step}"):
                try:
                    lesson = make_lesson(step)
                except NotFiniteError as error:
                    raise Abandoned(non_finite_step(setup, step, indices, "The logits are not finite")) from error
                self.optimizer.begin_step(step, lr)
                seed = (recipe.train.seed, step) + (setup.ranks.rank,) * (not setup.ranks.is_rank_zero)
                wait = self._engine.queue_step(lesson.batches, lesson.objective, seed, lesson.passes)
                # While the device finishes, so that it does not wait for any of this between steps.
                upcoming = next(prepared, None)
                self._meter.sample_memory()
                self.optimizer.queue_updates()
                result = wait()
                if problem := what_is_not_finite(result):  # the same on every rank
                    if self.optimizer.cancel_step():
                        raise Abandoned(non_finite_step(setup, step, indices, problem))
                    raise non_finite_step(setup, step, indices, problem, is_state_sound=False)
                updating = time.perf_counter()
                self.optimizer.finish_step(result.gradient_norm)
                update_seconds = time.perf_counter() - updating
                results = lesson.results()
            evaluation = self._evaluate_if_due(step)
            if not has_trained:
                # Importing and compiling leave millions of objects, and the GPU would wait for each sweep of them.
                gc.freeze()
                has_trained = True
            yield self._meter.finish(step, lr, lesson, results, result, update_seconds, evaluation)

    def _evaluate_if_due(self, step: int) -> Evaluation | None:
        setup = self._setup
        eval_every = setup.recipe.train.eval_every or setup.total_steps
        if setup.held_out is None or (step % eval_every != 0 and step != setup.total_steps):
            return None
        lengths = item_lengths(setup.held_out, setup.recipe.objective).sum(1)
        evaluation = evaluate(self.feed, lengths, setup.ranks, self._report)
        self.evaluation_failure = evaluation.failure
        return evaluation
