"""The engine that trains, on the CPU and with the weights of the plain run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from copy import copy
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from megatrain_cli.core.layout import Unit
from megatrain_cli.core.placement import Placement
from megatrain_cli.data.examples import Example
from megatrain_cli.data.packing import MicroBatch, pack
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.distributed.reducer import Reducer
from megatrain_cli.engine.engine import Engine
from megatrain_cli.engine.gradients.gradient_sum import tensors_in
from megatrain_cli.events import Event
from megatrain_cli.hardware.compiler import Compiler
from megatrain_cli.hardware.copy_engine import CopyEngine
from megatrain_cli.hardware.device import Device
from megatrain_cli.hardware.memory.disk import HostTensor
from megatrain_cli.hardware.memory.host import HostMemory
from megatrain_cli.models.execution import ExecutionConfig
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.objectives.sft import SupervisedLoss
from megatrain_cli.optim.optimizer import Optimizer
from megatrain_cli.plan.job import Plan
from megatrain_cli.recipe.schema import OptimizerSettings
from megatrain_cli.selfcheck.reference import Step
from megatrain_cli.selfcheck.shrink import LONGEST_PROBE
from megatrain_cli.state.allocate import allocate
from megatrain_cli.state.sharded import ShardedState
from megatrain_cli.state.unit_state import UnitState

_ROOM = 128  # tokens: for all the examples in one micro-batch


class _WatchedModel(StreamedModel):
    logits: Tensor

    def epilogue(self, hidden: Tensor) -> Tensor:
        self.logits = super().epilogue(hidden)
        return self.logits


class Candidate:
    key_width: int  # the most that a row in pieces needed

    def __init__(self, config: PreTrainedConfig, execution: ExecutionConfig, weights: dict[str, Tensor]) -> None:
        self._device = Device()
        self._weights = weights
        self.streamed_model = _WatchedModel(config, self._device.torch, execution)
        # Keeping is the less plain of the two ways, and a kept layer still recomputes some projections.
        depth = len(self.streamed_model.layers)
        self._placement = Placement(_ROOM, _ROOM, _ROOM, 0, depth, True, True, kept_layers=depth, keeps_attention=True)

    def placed(self, **changes: Any) -> "Candidate":
        other = copy(self)
        other._placement = replace(self._placement, **changes)
        return other

    def logits(self, groups: Sequence[Sequence[Example]]) -> Tensor:
        with self._engine(torch.float32) as (engine, _):
            engine.evaluate([batch for examples in groups for batch in self._pack(examples)], SupervisedLoss(1))
        return self.streamed_model.logits

    def step(self, examples: Sequence[Example], dtype: torch.dtype) -> Step:
        trained = sum(len(example.input_ids) - 1 for example in examples)
        with self._engine(dtype) as (engine, gradients):
            wait = engine.queue_step(self._pack(examples), SupervisedLoss(trained), [0])
            return Step(wait().loss, gradients())

    def _pack(self, examples: Sequence[Example]) -> list[MicroBatch]:
        execution = self.streamed_model.execution
        return pack(examples, self._placement.micro_batch_tokens, LONGEST_PROBE, execution.packing, execution.padding)

    @contextmanager
    def _engine(self, dtype: torch.dtype) -> Iterator[tuple[Engine, Callable[[], dict[str, Tensor]]]]:
        """Also yields a function that gives the gradients, after a step."""
        device = self._device
        layout = self.streamed_model.layout
        placement = self._placement
        memory = HostMemory(device, _ignore)
        compiler = Compiler(device, False, _ignore)
        plan = Plan(placement, _ROOM, True, {}, {})
        alone = Ranks()
        store, buffers = allocate(layout, plan, dtype, True, device, memory, _ignore, None, alone)
        for unit, state in store.items():
            for tensor in unit.tensors:
                state.write(tensor.offset, self._weights[tensor.names[0]].flatten().numpy())

        def gradients() -> dict[str, Tensor]:
            for update in filter(None, map(optimizer.latest_update, buffers.whole)):
                assert update.download is not None
                update.download.result()
            flats = {unit: _joined(state, buffers.whole) for unit, state in store.items() if unit.trained_size}
            return {
                tensor.names[0]: gradient
                for unit, flat in flats.items()
                for tensor, gradient in zip(unit.trained_tensors, tensors_in(flat, unit), strict=True)
            }

        with (
            closing(CopyEngine(device, memory)) as link,
            closing(Optimizer(OptimizerSettings(), store, buffers.whole, device, link, compiler, alone)) as optimizer,
        ):
            engine = Engine(
                streamed_model=self.streamed_model,
                compiler=compiler,
                store=store,
                partial_sums=buffers.partial,
                optimizer=optimizer,
                placement=placement,
                device=device,
                memory=memory,
                link=link,
                ranks=alone,
                reducer=Reducer(alone, device),
            )
            yield engine, gradients
            self.key_width = engine.row_keys.key_width


def _joined(state: UnitState, gradients: dict[Unit, HostTensor]) -> Tensor:
    if not isinstance(state, ShardedState):
        return cast(Tensor, gradients[state.unit])
    flat = torch.zeros(state.unit.trained_size)
    for place in state.division.places:
        if place.start < len(flat):
            shard = cast(Tensor, gradients[place.unit])
            flat[place.start : place.start + place.size] = shard[place.offset : place.offset + place.size]
    return flat


def _ignore(_: Event) -> None:
    pass
