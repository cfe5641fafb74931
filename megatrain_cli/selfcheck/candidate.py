"""The engine that trains, on the CPU and with the weights of the self-check's reference."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from megatrain_cli.core.layout import Unit
from megatrain_cli.core.placement import Placement
from megatrain_cli.data.examples import Example
from megatrain_cli.data.packing import MicroBatch, pack
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.engine.engine import Engine
from megatrain_cli.engine.gradients.gradient_sum import tensors_in
from megatrain_cli.errors import UnsupportedError, one_line
from megatrain_cli.events import Event
from megatrain_cli.hardware.compiler import Compiler
from megatrain_cli.hardware.device import Device
from megatrain_cli.hardware.memory.disk import HostTensor
from megatrain_cli.models.execution import ExecutionConfig
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.objectives.sft import SupervisedLoss
from megatrain_cli.plan.job import Job, Plan, Workload
from megatrain_cli.recipe.schema import OptimizerSettings
from megatrain_cli.runtime import Runtime
from megatrain_cli.selfcheck.reference import Reference, compare_logits
from megatrain_cli.selfcheck.shrink import LONGEST_PROBE
from megatrain_cli.state.unit_state import ShardedState, UnitState

_BF16_LOSS_TOLERANCE = 0.1
_ROOM = 128  # tokens: for all the examples in one micro-batch
_WORKLOAD = Workload(_ROOM, 1, _ROOM, _ROOM, _ROOM, trained_share=1, example_length=_ROOM, whole_rows=False)


class _WatchedModel(StreamedModel):
    """Keeps the last logits that it made."""

    logits: Tensor

    def epilogue(self, hidden: Tensor) -> Tensor:
        self.logits = super().epilogue(hidden)
        return self.logits


class Candidate:
    """One way of running a model, which the self-check compares with the reference."""

    _adds_experts = False
    key_width: int  # the most that a chunked row needed

    def __init__(self, reference: Reference, execution: ExecutionConfig) -> None:
        self._device = Device()
        self._reference = reference
        self.streamed_model = _WatchedModel(reference.config, self._device.torch, execution)
        # Keeping is the less plain of the two ways, and a kept layer still recomputes some projections.
        depth = len(self.streamed_model.layers)
        self._placement = Placement(_ROOM, _ROOM, _ROOM, 0, depth, True, True, kept_layers=depth, keeps_attention=True)

    def placed(self, **changes: Any) -> "Candidate":
        other = copy(self)
        other._placement = replace(self._placement, **changes)
        return other

    def in_groups(self, experts_in_group: int, *, adds_experts: bool) -> "Candidate":
        other = self.placed(experts_in_group=experts_in_group, resident_layers=0)
        other._adds_experts = adds_experts
        return other

    def check_logits(self) -> None:
        groups = self._reference.unequal
        with self._built(torch.float32) as engine:
            engine.evaluate([batch for examples in groups for batch in self._pack(examples)], SupervisedLoss(1))
        compare_logits(self.streamed_model.logits, self._reference.logits)

    def check_step(self) -> None:
        self._reference.compare_step(*self._step(torch.float32))

    def check_bf16(self) -> None:
        """Refuses a model that fails in bf16, as some do on mixed dtypes."""
        self._check_rounded("bf16", instead="fp32")

    def check_fp8(self) -> None:
        self._check_rounded("fp8", instead="bf16")

    def _check_rounded(self, precision: str, instead: str) -> None:
        """Gradients need only be finite. On these weights, rounding alone moves some models' by their whole norm."""
        fix = f"Set train.precision={instead}"
        try:
            loss, gradients = self._step(torch.bfloat16)
        except Exception as error:
            raise UnsupportedError(f"it fails in {precision} ({one_line(error)}). {fix}") from error
        finite = all(gradient.isfinite().all() for gradient in gradients.values())
        if not finite or not math.isclose(loss, self._reference.loss, rel_tol=_BF16_LOSS_TOLERANCE):
            raise UnsupportedError(f"in {precision} it is far from plain transformers. {fix}")

    def _step(self, dtype: torch.dtype) -> tuple[float, dict[str, Tensor]]:
        examples = self._reference.equal
        trained = sum(len(example.input_ids) - 1 for example in examples)
        with self._built(dtype) as engine:
            wait = engine.queue_step(self._pack(examples), SupervisedLoss(trained), [0])
            return wait().loss, _gradients(engine)

    def _pack(self, examples: Sequence[Example]) -> list[MicroBatch]:
        execution = self.streamed_model.execution
        return pack(examples, self._placement.micro_batch_tokens, LONGEST_PROBE, execution.packing, execution.padding)

    @contextmanager
    def _built(self, dtype: torch.dtype) -> Iterator[Engine]:
        device = self._device
        job = Job(self.streamed_model.layout, _WORKLOAD, dtype.itemsize, device.features, clipping=True)
        job = replace(job, adds_experts=self._adds_experts)
        plan = Plan(self._placement, fits=True, device_memory={}, host_memory={})
        with ExitStack() as cleanup:
            runtime = Runtime(device, None, Compiler(device, False, _ignore), Ranks(), _ignore, cleanup)
            engine = Engine(self.streamed_model, job, plan, OptimizerSettings(), runtime)
            self._reference.fill(engine.allocation.model_state)
            yield engine
            self.key_width = engine.row_keys.key_width


def _gradients(engine: Engine) -> dict[str, Tensor]:
    """Those of the last step, by name. With clipping they wait for an update, which never comes."""
    buffers = dict(engine.allocation.gradients)
    for update in filter(None, map(engine.optimizer.latest_update, buffers)):
        assert update.download is not None
        update.download.result()
    for table, sums in engine.row_gradients.sums.items():
        buffers[table.unit] = torch.from_numpy(sums[0 : len(sums)]).view(engine.slots.dtype)
    return {
        tensor.names[0]: gradient
        for unit, state in engine.allocation.model_state.items()
        if unit.trained_size
        for tensor, gradient in zip(unit.trained_tensors, tensors_in(_joined(state, buffers), unit), strict=True)
    }


def _joined(state: UnitState, gradients: dict[Unit, HostTensor]) -> Tensor:
    if not isinstance(state, ShardedState):
        return cast(Tensor, gradients[state.unit])
    flat = torch.zeros(state.unit.trained_size)
    for place in state.shards.places:
        if place.start < len(flat):
            shard = cast(Tensor, gradients[place.unit])
            flat[place.start : place.start + place.size] = shard[place.offset : place.offset + place.size]
    return flat


def _ignore(_: Event) -> None:
    pass
