"""Completes prompts: by the fast loop over a paged cache, or where the plan says so, by the plain one."""

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from megatrain_cli.core.capabilities import Capabilities
from megatrain_cli.core.layout import Unit
from megatrain_cli.engine.slots import SlotMaker
from megatrain_cli.engine.tables import Tables
from megatrain_cli.engine.weights import Weights
from megatrain_cli.events import Notice, Report, timed
from megatrain_cli.generation.padded import PaddedLoop
from megatrain_cli.generation.runner import ModelRunner, QueuedTokens
from megatrain_cli.generation.sampler import Sampler, TokenChooser, check_token
from megatrain_cli.generation.scheduler import Prompts, Scheduler
from megatrain_cli.generation.stages import Capturer
from megatrain_cli.hardware.compiler import Compiler
from megatrain_cli.hardware.copy_engine import CopyEngine
from megatrain_cli.hardware.device import Device
from megatrain_cli.hardware.graphs import open_graphs
from megatrain_cli.hardware.memory.disk import DiskMemory
from megatrain_cli.hardware.memory.host import HostMemory
from megatrain_cli.hardware.memory.source_files import SourceFiles
from megatrain_cli.models import hf_patches
from megatrain_cli.models.execution import ExecutionConfig
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.models.transforms import Transform
from megatrain_cli.plan.generation.batches import DecodeBatch
from megatrain_cli.plan.generation.paged import PagedBatch
from megatrain_cli.plan.generation.placement import GenerationPlan
from megatrain_cli.plan.job import DecodeConfig, Decoder
from megatrain_cli.state.allocate import allocate_buffers
from megatrain_cli.state.frozen import FrozenBytes
from megatrain_cli.state.unit_state import ModelState, ShardedState, UnitState, WeightsOnly

# Gets the tokens so far of the sequences that have just had one, and how many more there may yet be in all.
ProgressHook = Callable[[dict[int, list[int]], int], None]

_WARM_UP_PROMPT = 8  # tokens. With the two new ones, they take one page


class DecodingModel(StreamedModel):
    """A model that only generates. For the fast loop it has our attention, and otherwise its own."""

    def __init__(
        self, config: PreTrainedConfig, way: DecodeConfig, device: Device, transforms: tuple[Transform, ...] = ()
    ) -> None:
        attention: Literal["megatrain", "sdpa", "eager"] = way.attention if way.pages is None else "megatrain"
        execution = ExecutionConfig(
            attention, way.reference, transforms=transforms, only_generates=True, embeds_on_host=way.embeds_on_host
        )
        super().__init__(config, device.torch, execution)
        self.model.eval()
        self.chunk_of = self._llama4.span_of
        self.for_plain_loop = partial(DecodingModel, config, replace(way, pages=None), device, transforms)
        if way.pages is None:
            hf_patches.limit_cached_time_steps(self.model)


@dataclass(eq=False)
class Generator:
    """Completes prompts. The fast loop's cache and graphs last from one call to the next, until `release`."""

    job: Decoder
    model: DecodingModel
    weights: Weights
    ram: Tensor  # pinned bytes, for caches on the host
    report: Report
    compiler: Compiler | None = None

    def __post_init__(self) -> None:
        self._device = self.weights.slot_maker.device
        self._runner: ModelRunner | None = None
        self._tables = self._take(self.model)

    def _take(self, model: DecodingModel) -> Tables:
        model.use_kernels(Capabilities.resolve(self._device.features, self.job.layout, self.job.element_bytes).kernels)
        return Tables(model, self.weights)

    @cached_property
    def _capturer(self) -> Capturer | None:
        graphs = open_graphs(self._device)
        return None if graphs is None else Capturer(graphs, self.report)

    @cached_property
    def _plain_loop(self) -> PaddedLoop:
        if self.job.decode_config.pages is None:
            return PaddedLoop(self.job, self.model, self.weights, self._tables, self.ram)
        model = self.model.for_plain_loop()
        return PaddedLoop(self.job, model, self.weights, self._take(model), self.ram)

    def compile(self, batch: DecodeBatch) -> None:
        """Makes two tokens in every place, so that the first real ones wait for no compiling or capturing."""
        if not (isinstance(batch, PagedBatch) and self.compiler is not None and self.compiler.enabled):
            return
        self.report(Notice("Compiling the layers. With resources.compile=false, it starts sooner and runs slower."))
        sampler = Sampler(1.0, 1.0, [0])

        def choose(logits: Tensor, sequences: Sequence[int]) -> Tensor:
            return sampler(logits, sequences).clamp(min=0)  # only a real prompt's logits have to be finite

        prompt = np.zeros(np.clip(batch.longest - 2, 1, _WARM_UP_PROMPT), np.int32)
        with timed(self.report, "Compiling"):
            list(self.completions([prompt] * batch.sequences, [batch], choose, (), max_new_tokens=2))

    def release(self) -> None:
        """Gives the device's memory back. Call it before the weights change, or move to other slots."""
        if self._runner is not None:
            runner = self._runner
            self._runner = None
            runner.close()

    def completions(
        self,
        prompts: Prompts,
        batches: Sequence[DecodeBatch],
        choose: TokenChooser,
        stop_ids: Container[int],
        progress: ProgressHook = lambda *_: None,
        max_new_tokens: int | None = None,
    ) -> Iterator[list[int]]:
        """Each prompt's new tokens, with the stop id if one came. They come in order, as soon as that allows."""
        most = max_new_tokens or self.job.max_new_tokens
        waiting = len(prompts)
        for batch in batches:
            if isinstance(batch, PagedBatch):
                yield from _paged(self._runner_for(batch), Scheduler(prompts, batch, most, stop_ids), choose, progress)
            else:
                waiting -= batch.sequences
                with_waiting = partial(_with_waiting, progress, waiting * most)
                yield from self._plain_loop.complete(prompts, batch, most, choose, stop_ids, with_waiting).values()

    def _runner_for(self, batch: PagedBatch) -> ModelRunner:
        if self._runner is None or self._runner.batch != batch:
            self.release()
            parts = self.model, self.weights, self._tables, self.compiler, self._capturer
            self._runner = ModelRunner(self.job, batch, *parts)
        return self._runner


def _paged(
    runner: ModelRunner, scheduler: Scheduler, choose: TokenChooser, progress: ProgressHook
) -> Iterator[list[int]]:
    """The fast loop. It reads a pass's tokens once the next pass is queued, so that the device never waits for it.

    That delay is always one pass, so which sequences share a pass does not depend on how fast anything runs.
    """
    earlier: QueuedTokens | None = None
    while not scheduler.is_done:
        queued = None
        if groups := scheduler.admit():
            queued = runner.read_prompts(groups, choose)
        elif sequences := scheduler.wanting_tokens():
            queued = runner.decode(sequences, choose)
        if earlier is not None:
            so_far = {}
            for sequence, token in earlier.wait():
                if scheduler.is_running(sequence):
                    scheduler.add_token(sequence, check_token(token))
                    so_far[sequence.number] = sequence.tokens
            progress(so_far, scheduler.tokens_left)
            yield from scheduler.take_finished()
        earlier = queued


def _with_waiting(progress: ProgressHook, waiting_tokens: int, so_far: dict[int, list[int]], left: int) -> None:
    progress(so_far, left + waiting_tokens)


def open_generator(
    model: DecodingModel,
    plan: GenerationPlan,
    dtype: torch.dtype,
    device: Device,
    fill: Callable[[ModelState], object],
    report: Report,
    cleanup: ExitStack,
    disk: DiskMemory | None = None,
    compiler: Compiler | None = None,
) -> Generator:
    """A generator with weights of its own, and no training beside it."""
    memory = cleanup.enter_context(closing(HostMemory(device, report)))
    files = cleanup.enter_context(closing(SourceFiles()))
    places = dict.fromkeys(plan.resident, device) | dict.fromkeys(plan.on_disk, disk)
    state_format = plan.decoder.state_format

    def state_of(unit: Unit) -> UnitState:
        place = places.get(unit) or memory
        groups = plan.groups_of(unit)
        states: ModelState = {}
        for part in groups.units if groups else (unit,):
            states[part] = WeightsOnly(part, dtype, place, state_format)
            if part.frozen_matrices:
                frozen_place = files if unit in plan.in_files else place
                states[part].frozen = FrozenBytes(part, state_format.frozen, dtype.itemsize, frozen_place)
        return states[unit] if groups is None else ShardedState(unit, groups, states)

    model_state = {unit: state_of(unit) for unit in plan.decoder.layout.units}
    fill(model_state)
    slots = SlotMaker(dtype, device, cleanup.enter_context(closing(CopyEngine(device, memory))), timed=False)
    ram = memory.zeros(max(decode_batch.host_bytes for decode_batch in plan.decode_batches), torch.uint8, pin_from=0)
    tensors = allocate_buffers(plan.buffers, device, memory)
    weights = Weights(plan.decoder.layout, model_state, None, slots, tensors, compiler)
    cleanup.enter_context(weights.holding((), plan.held_less_experts))
    generator = Generator(plan.decoder, model, weights, ram, report, compiler)
    cleanup.callback(generator.release)
    return generator
