"""The engine that trains, on the CPU and with the weights of the plain run."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from megatrain_cli.data.examples import Example
from megatrain_cli.data.packing import MicroBatch, pack
from megatrain_cli.engine.engine import Engine
from megatrain_cli.engine.gradients import tensors_in
from megatrain_cli.events import Event
from megatrain_cli.hardware.compiler import Compiler
from megatrain_cli.hardware.device import Device
from megatrain_cli.hardware.host_memory import HostMemory
from megatrain_cli.hardware.link import Link
from megatrain_cli.models.method import Method
from megatrain_cli.models.shrink import LONGEST_PROBE
from megatrain_cli.models.skeleton import Skeleton
from megatrain_cli.objectives.sft import SupervisedLoss
from megatrain_cli.optim.adamw import AdamW
from megatrain_cli.plan.job import Placement, Plan
from megatrain_cli.recipe.schema import OptimizerSettings
from megatrain_cli.selfcheck.plain import Step
from megatrain_cli.store.allocate import allocate

_ROOM = 128  # tokens: for all the examples in one micro-batch


class _WatchedSkeleton(Skeleton):
    logits: Tensor

    def epilogue(self, hidden: Tensor) -> Tensor:
        self.logits = super().epilogue(hidden)
        return self.logits


class Trial:
    def __init__(self, config: PreTrainedConfig, method: Method, weights: dict[str, Tensor]) -> None:
        self._device = Device()
        self._weights = weights
        self.skeleton = _WatchedSkeleton(config, self._device.torch, method)

    def logits(self, groups: Sequence[Sequence[Example]]) -> Tensor:
        with self._engine(torch.float32) as (engine, _):
            engine.evaluate([batch for examples in groups for batch in self._pack(examples)], SupervisedLoss(1))
        return self.skeleton.logits

    def step(self, examples: Sequence[Example], dtype: torch.dtype) -> Step:
        trained = sum(len(example.input_ids) - 1 for example in examples)
        with self._engine(dtype) as (engine, gradients):
            wait = engine.queue_step(self._pack(examples), SupervisedLoss(trained), [0])
            return Step(wait().loss, gradients)

    def _pack(self, examples: Sequence[Example]) -> list[MicroBatch]:
        method = self.skeleton.method
        return pack(examples, _ROOM, LONGEST_PROBE, method.packing, method.padding)

    @contextmanager
    def _engine(self, dtype: torch.dtype) -> Iterator[tuple[Engine, dict[str, Tensor]]]:
        """Also yields where the gradients will be."""
        device, layout = self._device, self.skeleton.layout
        # Keeping is the less plain of the two ways, and a kept layer still recomputes some projections.
        depth = len(layout.layers)
        placement = Placement(_ROOM, _ROOM, _ROOM, 0, depth, True, True, kept_layers=depth, keeps_attention=True)
        memory, compiler = HostMemory(device, _ignore), Compiler(device, False, _ignore)
        store, buffers = allocate(layout, Plan(placement, _ROOM, True, {}, {}), dtype, True, device, memory, _ignore)
        for unit, state in store.items():
            for tensor in unit.tensors:
                state.write(tensor.offset, self._weights[tensor.names[0]].flatten().numpy())
        gradients = {
            tensor.names[0]: gradient
            for unit, flat in buffers.whole.items()
            for tensor, gradient in zip(unit.trained_tensors, tensors_in(flat, unit), strict=True)
        }
        with (
            closing(Link(device, memory)) as link,
            closing(AdamW(OptimizerSettings(), store, buffers.whole, device, link, compiler)) as optimizer,
        ):
            engine = Engine(
                skeleton=self.skeleton,
                compiler=compiler,
                store=store,
                partial_sums={},
                optimizer=optimizer,
                placement=placement,
                device=device,
                memory=memory,
                link=link,
            )
            yield engine, gradients


def _ignore(_: Event) -> None:
    pass
