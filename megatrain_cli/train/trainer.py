"""The training loop, and the store, optimizer and engine that it drives."""

import gc
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import count

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.data.examples import UNTRAINED, Example
from megatrain_cli.data.packing import MicroBatch, pack, whole_row_length
from megatrain_cli.engine.engine import Engine, StepResult
from megatrain_cli.errors import MegatrainError, RunError
from megatrain_cli.events import Report, StepFinished
from megatrain_cli.hardware.compiler import Compiler
from megatrain_cli.hardware.host_memory import HostMemory
from megatrain_cli.hardware.link import Link
from megatrain_cli.objectives.sft import SupervisedLoss
from megatrain_cli.optim.adamw import AdamW
from megatrain_cli.optim.schedule import learning_rate
from megatrain_cli.plan.memory import RUNTIME
from megatrain_cli.store.allocate import allocate
from megatrain_cli.train.evaluation import evaluate
from megatrain_cli.train.faults import explaining_faults
from megatrain_cli.train.meter import StepMeter
from megatrain_cli.train.planning import Planned
from megatrain_cli.train.setup import DTYPES, Setup
from megatrain_cli.train.state_disk import open_state_disk


class Trainer:
    """`cleanup` stops the threads and unpins the memory. The store can still be read after that."""

    def __init__(self, setup: Setup, planned: Planned, compiler: Compiler, report: Report, cleanup: ExitStack) -> None:
        self._setup = setup
        self._report = report
        self.evaluation_failure: MegatrainError | None = None
        self._placement = planned.plan.placement
        self._longest = int(setup.examples.lengths.max())
        self._whole_row = whole_row_length(setup.examples.lengths)
        device, recipe, layout = setup.device, setup.recipe, setup.skeleton.layout
        if device.memory is not None:
            device.memory.cap(planned.budgets.device_bytes - planned.plan.device_memory[RUNTIME])
        memory = cleanup.enter_context(closing(HostMemory(device, report)))
        clipping = recipe.optimizer.max_grad_norm is not None
        disk_dir = recipe.resources.disk_dir
        disk = open_state_disk(disk_dir) if disk_dir is not None and planned.plan.disk_bytes else None
        self.store, gradients = allocate(
            layout, planned.plan, DTYPES[setup.precision], clipping, device, memory, report, disk
        )
        link, rereads = Link(device, memory), self._placement.rereads_moments
        self.optimizer = AdamW(
            recipe.optimizer, self.store, gradients.whole, device, link, compiler, rereads_moments=rereads
        )
        cleanup.callback(self.optimizer.close)
        cleanup.callback(link.close)  # first, since its threads may be waiting for the optimizer's
        cleanup.callback(gc.unfreeze)
        self._meter = StepMeter(layout, device, link, planned.rates.link if planned.rates else None)
        self._engine = Engine(
            skeleton=setup.skeleton,
            compiler=compiler,
            store=self.store,
            partial_sums=gradients.partial,
            optimizer=self.optimizer,
            placement=self._placement,
            device=device,
            memory=memory,
            link=link,
        )

    def steps(
        self, order: Iterable[NDArray[np.int64]], first: int, stopping: Callable[[], bool] = lambda: False
    ) -> Iterator[StepFinished]:
        """`order` has the examples of each step from `first` on.

        Each step's update runs on behind the next step. The store has them all after `optimizer.wait`. No step
        may follow one that has set `evaluation_failure`.
        """
        setup, recipe = self._setup, self._setup.recipe
        lengths, eval_every = setup.examples.lengths, recipe.train.eval_every or setup.total_steps
        limit = self._placement.micro_batch_tokens
        if recipe.resources.micro_batch_tokens != "auto":  # a longer held-out example must not raise it for training
            limit = min(limit, max(recipe.resources.micro_batch_tokens, self._longest))
        self._meter.start()
        packed = ((indices, self._pack([setup.examples[index] for index in indices], limit)) for indices in order)
        upcoming = next(packed, None)
        for step in count(first):
            if upcoming is None:
                return
            indices, batches = upcoming
            trained_tokens = sum(int((batch.targets != UNTRAINED).sum()) for batch in batches)
            lr = learning_rate(recipe.optimizer, step, setup.total_steps)
            self.optimizer.begin_step(step, lr)
            with explaining_faults(f"Step {step}"):
                wait = self._engine.queue_step(batches, SupervisedLoss(trained_tokens), (recipe.train.seed, step))
                # While the device finishes, so that it does not wait for any of this between steps.
                upcoming = next(packed, None)
                self._meter.sample_memory()
                self.optimizer.queue_updates()
                result = wait()
                _check_finite(step, result)
                updating = time.perf_counter()
                self.optimizer.finish_step(result.gradient_norm)
                update_seconds = time.perf_counter() - updating
            evaluation = None
            if setup.held_out is not None and (step % eval_every == 0 or step == setup.total_steps):
                packer, walk = (
                    partial(self._pack, limit=self._placement.micro_batch_tokens),
                    self._placement.walk_tokens,
                )
                evaluation = evaluate(self._engine, setup.held_out, walk, packer, stopping, self._report)
                self.evaluation_failure = evaluation.failure
            if step == first:
                # Importing and compiling leave millions of objects, and the GPU would wait for each sweep of them.
                gc.freeze()
            yield self._meter.finish(
                step, lr, lengths[indices].tolist(), trained_tokens, result, update_seconds, evaluation
            )

    def _pack(self, examples: Sequence[Example], limit: int) -> list[MicroBatch]:
        method = self._setup.skeleton.method
        return pack(examples, limit, self._whole_row, method.packing, method.padding)


def _check_finite(step: int, result: StepResult) -> None:
    for name, value in (("loss", result.loss), ("gradient norm", result.gradient_norm)):
        if not math.isfinite(value):
            raise RunError(
                f"The {name} is {value} at step {step}, so the run stops. "
                "Lower optimizer.lr or add optimizer.warmup_steps. Then train with --restart, or give a checkpoint as "
                "model.path with a new output.dir."
            )
