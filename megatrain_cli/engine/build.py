"""Assembles the model's state, the optimizer and the engine, for training and for the self-check alike."""

from contextlib import ExitStack, closing
from typing import NamedTuple

from megatrain_cli.distributed.reducer import Reducer
from megatrain_cli.engine.engine import Engine
from megatrain_cli.events import Report
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.optim.optimizer import Optimizer
from megatrain_cli.plan.job import Job, Plan
from megatrain_cli.recipe.schema import OptimizerSettings
from megatrain_cli.runtime import Runtime
from megatrain_cli.state.allocate import Allocation


class EngineParts(NamedTuple):
    """What `build_engine` has assembled."""

    allocation: Allocation
    optimizer: Optimizer
    engine: Engine


def build_engine(
    streamed_model: StreamedModel,
    job: Job,
    plan: Plan,
    settings: OptimizerSettings,
    runtime: Runtime,
    report: Report,
    cleanup: ExitStack,
) -> EngineParts:
    """Allocates all that the plan lists. `cleanup` stops the threads, after which the state can still be read."""
    allocation = Allocation(job, plan, runtime, report)
    optimizer = Optimizer(settings, allocation, runtime, rereads_moments=plan.placement.rereads_moments)
    cleanup.callback(optimizer.close)
    cleanup.callback(runtime.copy_engine.close)  # first, since its threads may be waiting for the optimizer's
    reducer = cleanup.enter_context(closing(Reducer(runtime.ranks, runtime.device)))
    engine = Engine(streamed_model, job.capabilities, plan.placement, allocation, optimizer, reducer, runtime)
    return EngineParts(allocation, optimizer, engine)
