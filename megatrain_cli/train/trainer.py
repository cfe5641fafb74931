"""The training loop, and the store, optimizer and engine that it drives."""

import gc
import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import torch

from megatrain_cli.data.examples import UNTRAINED
from megatrain_cli.data.packing import pack
from megatrain_cli.data.steps import step_indices
from megatrain_cli.engine.arithmetic import Arithmetic
from megatrain_cli.engine.engine import Engine, WalkResult
from megatrain_cli.errors import DoesNotFitError, RunError
from megatrain_cli.events import Report, StepFinished
from megatrain_cli.hardware.host import usable_cores
from megatrain_cli.hardware.host_memory import HostMemory
from megatrain_cli.hardware.link import Link
from megatrain_cli.objectives.sft import SupervisedLoss
from megatrain_cli.optim.host_adamw import HostAdamW
from megatrain_cli.optim.schedule import learning_rate
from megatrain_cli.plan.planner import Plan
from megatrain_cli.store.state import allocate_store
from megatrain_cli.train.meter import StepMeter
from megatrain_cli.train.setup import DTYPES, Setup


class Trainer:
    """`cleanup` stops the threads and unpins the memory. The store can still be read after that."""

    def __init__(self, setup: Setup, plan: Plan, report: Report, cleanup: ExitStack) -> None:
        self._setup = setup
        self._plan = plan
        device, recipe = setup.device, setup.recipe
        memory = cleanup.enter_context(closing(HostMemory(device, report)))
        self.store = allocate_store(setup.skeleton.layout.units, DTYPES[setup.precision], memory, report)
        link = Link(device, memory)
        # One core is left to the threads that feed the GPU.
        threads = max(1, usable_cores() - 1) if device.is_gpu else usable_cores()
        self._optimizer = HostAdamW(recipe.optimizer, self.store, memory, link, threads)
        cleanup.callback(self._optimizer.close)
        cleanup.callback(link.close)  # first, since its threads may be waiting for the optimizer's
        cleanup.callback(gc.unfreeze)
        self.meter = StepMeter(setup.skeleton.layout, device, link)
        self.arithmetic = Arithmetic(setup.skeleton, device.generator, setup.compile, report)
        with _device_faults("Starting"):
            self._engine = Engine(
                skeleton=setup.skeleton,
                arithmetic=self.arithmetic,
                store=self.store,
                optimizer=self._optimizer,
                plan=plan,
                device=device,
                memory=memory,
                link=link,
                reference_attention=recipe.model.attention == "eager",
            )

    def steps(self) -> Iterator[StepFinished]:
        """Each step's update runs on behind the next step. The store has them all when this ends."""
        setup, recipe = self._setup, self._setup.recipe
        lengths = setup.examples.lengths
        longest = int(lengths.max())
        self.meter.start()
        for step, indices in enumerate(step_indices(lengths, recipe.train, recipe.data.shuffle), start=1):
            examples = [setup.examples[index] for index in indices]
            batches = pack(examples, self._plan.micro_batch_tokens, longest, recipe.data.packing)
            trained_tokens = sum(int((batch.targets != UNTRAINED).sum()) for batch in batches)
            lr = learning_rate(recipe.optimizer, step, setup.total_steps)
            self._optimizer.begin_step(step, lr)
            with _device_faults(f"Step {step}"):
                walk = self._engine.step(batches, SupervisedLoss(trained_tokens), (recipe.train.seed, step))
                _check_finite(step, walk)
                self._optimizer.finish_step(walk.gradient_norm)
            if step == 1:
                # Importing and compiling leave millions of objects, and the GPU would wait for each sweep of them.
                gc.freeze()
            yield self.meter.finish(step, lr, lengths[indices].tolist(), trained_tokens, walk)
        self._optimizer.wait()


def _check_finite(step: int, walk: WalkResult) -> None:
    for name, value in (("loss", walk.loss), ("gradient norm", walk.gradient_norm)):
        if not math.isfinite(value):
            raise RunError(
                f"The {name} is {value} at step {step}, so the run stops. "
                "Lower optimizer.lr, or add optimizer.warmup_steps."
            )


@contextmanager
def _device_faults(when: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise DoesNotFitError(
            f"{when}: the GPU ran out of memory. Lower resources.micro_batch_tokens, or check that no other program "
            "has taken some of it."
        ) from error
    except torch.AcceleratorError as error:
        reason = str(error).splitlines()[0]
        raise RunError(f"{when}: the GPU reported a fault ({reason}). Check it with nvidia-smi and dmesg.") from error
