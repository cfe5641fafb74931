"""The training loop, and the store, optimizer and engine that it drives."""

import gc
import math
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import islice

from megatrain_cli.data.examples import UNTRAINED
from megatrain_cli.data.packing import pack
from megatrain_cli.data.steps import step_indices
from megatrain_cli.engine.arithmetic import Arithmetic
from megatrain_cli.engine.engine import Engine, WalkResult
from megatrain_cli.errors import RunError
from megatrain_cli.events import Report, StepFinished
from megatrain_cli.hardware.host import usable_cores
from megatrain_cli.hardware.host_memory import HostMemory
from megatrain_cli.hardware.link import Link
from megatrain_cli.objectives.sft import SupervisedLoss
from megatrain_cli.optim.host_adamw import HostAdamW
from megatrain_cli.optim.schedule import learning_rate
from megatrain_cli.plan.planner import Plan
from megatrain_cli.store.state import allocate_store
from megatrain_cli.train.faults import explaining_faults
from megatrain_cli.train.meter import StepMeter
from megatrain_cli.train.setup import DTYPES, Setup


class Trainer:
    """`cleanup` stops the threads and unpins the memory. The store can still be read after that."""

    def __init__(self, setup: Setup, plan: Plan, arithmetic: Arithmetic, report: Report, cleanup: ExitStack) -> None:
        self._setup = setup
        self._plan = plan
        device, recipe = setup.device, setup.recipe
        memory = cleanup.enter_context(closing(HostMemory(device, report)))
        self.store = allocate_store(setup.skeleton.layout.units, DTYPES[setup.precision], memory, report)
        link = Link(device, memory)
        # One core is left to the threads that feed the GPU.
        threads = max(1, usable_cores() - 1) if device.is_gpu else usable_cores()
        self.optimizer = HostAdamW(recipe.optimizer, self.store, memory, link, threads)
        cleanup.callback(self.optimizer.close)
        cleanup.callback(link.close)  # first, since its threads may be waiting for the optimizer's
        cleanup.callback(gc.unfreeze)
        self.meter = StepMeter(setup.skeleton.layout, device, link)
        self._engine = Engine(
            skeleton=setup.skeleton,
            arithmetic=arithmetic,
            store=self.store,
            optimizer=self.optimizer,
            plan=plan,
            device=device,
            memory=memory,
            link=link,
            reference_attention=recipe.model.attention == "eager",
        )

    def steps(self, after: int) -> Iterator[StepFinished]:
        """Each step's update runs on behind the next step. The store has them all after `optimizer.wait`."""
        setup, recipe = self._setup, self._setup.recipe
        lengths = setup.examples.lengths
        longest = int(lengths.max())
        self.meter.start()
        for step, indices in islice(
            enumerate(step_indices(lengths, recipe.train, recipe.data.shuffle), 1), after, None
        ):
            examples = [setup.examples[index] for index in indices]
            batches = pack(examples, self._plan.micro_batch_tokens, longest, recipe.data.packing)
            trained_tokens = sum(int((batch.targets != UNTRAINED).sum()) for batch in batches)
            lr = learning_rate(recipe.optimizer, step, setup.total_steps)
            self.optimizer.begin_step(step, lr)
            with explaining_faults(f"Step {step}"):
                walk = self._engine.step(batches, SupervisedLoss(trained_tokens), (recipe.train.seed, step))
                _check_finite(step, walk)
                self.optimizer.finish_step(walk.gradient_norm)
            if step == after + 1:
                # Importing and compiling leave millions of objects, and the GPU would wait for each sweep of them.
                gc.freeze()
            yield self.meter.finish(step, lr, lengths[indices].tolist(), trained_tokens, walk)


def _check_finite(step: int, walk: WalkResult) -> None:
    for name, value in (("loss", walk.loss), ("gradient norm", walk.gradient_norm)):
        if not math.isfinite(value):
            raise RunError(
                f"The {name} is {value} at step {step}, so the run stops. "
                "Lower optimizer.lr or add optimizer.warmup_steps. Then train with --restart, or give a checkpoint as "
                "model.path with a new output.dir."
            )
