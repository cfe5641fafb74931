"""Assembles the model's state, the optimizer and the engine, as a plan has placed them."""

from contextlib import ExitStack, closing
from dataclasses import dataclass

import torch

from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.distributed.reducer import Reducer
from megatrain_cli.engine.engine import Engine
from megatrain_cli.events import Report
from megatrain_cli.hardware.compiler import Compiler
from megatrain_cli.hardware.copy_engine import CopyEngine
from megatrain_cli.hardware.device import Device
from megatrain_cli.hardware.memory.disk import DiskMemory
from megatrain_cli.hardware.memory.host import HostMemory
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.optim.optimizer import Optimizer
from megatrain_cli.plan.job import Plan
from megatrain_cli.recipe.schema import OptimizerSettings
from megatrain_cli.state.allocate import allocate
from megatrain_cli.state.unit_state import ModelState


@dataclass(frozen=True)
class EngineParts:
    model_state: ModelState
    optimizer: Optimizer
    engine: Engine
    memory: HostMemory
    copy_engine: CopyEngine


def build_engine(
    streamed_model: StreamedModel,
    plan: Plan,
    dtype: torch.dtype,
    settings: OptimizerSettings,
    *,
    device: Device,
    compiler: Compiler,
    ranks: Ranks,
    disk: DiskMemory | None,
    report: Report,
    cleanup: ExitStack,
) -> EngineParts:
    """Allocates all that training needs. `cleanup` stops the threads, after which the state can still be read."""
    memory = cleanup.enter_context(closing(HostMemory(device, report)))
    clipping = settings.max_grad_norm is not None
    model_state, gradients = allocate(streamed_model.layout, plan, dtype, clipping, device, memory, report, disk, ranks)
    copy_engine = CopyEngine(device, memory)
    rereads = plan.placement.rereads_moments
    optimizer = Optimizer(
        settings, model_state, gradients.whole, device, copy_engine, compiler, ranks, rereads_moments=rereads
    )
    cleanup.callback(optimizer.close)
    cleanup.callback(copy_engine.close)  # first, since its threads may be waiting for the optimizer's
    engine = Engine(
        streamed_model=streamed_model,
        compiler=compiler,
        store=model_state,
        partial_sums=gradients.partial,
        optimizer=optimizer,
        placement=plan.placement,
        device=device,
        memory=memory,
        link=copy_engine,
        ranks=ranks,
        reducer=cleanup.enter_context(closing(Reducer(ranks, device))),
    )
    return EngineParts(model_state, optimizer, engine, memory, copy_engine)
