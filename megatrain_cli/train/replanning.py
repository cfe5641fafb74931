"""Plans a run again where torch.compile fails after the plan has counted on it.

Eager layers take more memory. Nearly all compiling happens in the first step, so starting again then loses nothing.
"""

import gc
from dataclasses import replace

import torch

from megatrain_cli.errors import RunError
from megatrain_cli.events import Event, Notice, Report, StepFinished, TrainingStarted
from megatrain_cli.hardware.compiler import Compiler
from megatrain_cli.hardware.device import Device
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.plan.placing import plan_of
from megatrain_cli.setup import planning
from megatrain_cli.setup.run_setup import Setup


class PlanOutdatedError(RunError):
    """The plan does not fit without torch.compile, which has failed."""


class Replanner:
    """Stands before the display, to which a run that starts again is still one run."""

    def __init__(self, display: Report) -> None:
        self._display = display
        self._has_started = False
        self._has_stepped = False

    def __call__(self, event: Event) -> None:
        if isinstance(event, TrainingStarted):
            if self._has_started:
                return
            self._has_started = True
        elif isinstance(event, StepFinished):
            self._has_stepped = True
        self._display(event)

    def watch(self, compiler: Compiler, setup: Setup, planned: planning.Planned) -> None:
        """Has the compiler raise PlanOutdatedError, where running eagerly would exceed the budgets."""

        def check_the_plan(failure: str) -> None:
            eager = planning.job_of(setup, compiled=False, on_gpu=planned.budgets.on_gpu)
            if plan_of(eager, planned.budgets, planned.plan.placement).fits:
                return
            unplanned = f"{failure}, and running eagerly takes more memory than was planned."
            if self._has_stepped or setup.ranks.groups.everyone is not None:
                self._display(Notice(f"{unplanned} If that runs out, set resources.compile=false.", warning=True))
            else:
                self._display(Notice(f"{unplanned} Planning again for that, which is slower.", warning=True))
                raise PlanOutdatedError(unplanned)

        compiler.before_running_eagerly = check_the_plan


def uncompiled(setup: Setup) -> Setup:
    """The setup for the second start. Its streamed model is new, since the old one holds the first start's buffers."""
    recipe = replace(setup.recipe, resources=replace(setup.recipe.resources, compile=False))
    streamed_model = StreamedModel(setup.source.config, setup.device.torch, setup.streamed_model.execution)
    return replace(setup, recipe=recipe, streamed_model=streamed_model)


def free_the_first_start(device: Device) -> None:
    torch.compiler.reset()
    gc.collect()
    device.free_cache()
