"""Measures one real layer on the run's device, with random weights.

It makes the engine's own calls, so a compiled run reuses its graphs. It needs no state on the host: one layer's
weights are drawn on the device, and the prologue reads the zeros that stand in for the embedding.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedConfig

from megatrain_cli.core.frozen import is_lent_transposed
from megatrain_cli.core.layout import Unit
from megatrain_cli.core.placement import Placement
from megatrain_cli.core.shards import rest_of
from megatrain_cli.data.examples import Example
from megatrain_cli.data.packing import MicroBatch, pack
from megatrain_cli.distributed import heartbeat
from megatrain_cli.engine.device_batch import DeviceBatch, DeviceMicroBatch, LayerCalls
from megatrain_cli.engine.gradients.gradient_sum import GradientSum
from megatrain_cli.engine.layer_runner import LayerRunner
from megatrain_cli.engine.row_states import RowStates
from megatrain_cli.engine.tables import RowLookups
from megatrain_cli.hardware.device import Device
from megatrain_cli.models import hf_patches
from megatrain_cli.models.build import deviation_of, small_tensors
from megatrain_cli.models.ops.attention.chunked import RowKeys
from megatrain_cli.models.ops.experts.stub import ExpertsStub
from megatrain_cli.models.ops.linear import Kept, o_proj, worth_keeping
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.plan.cost.unmodelled import leaves_out_experts
from megatrain_cli.plan.job import Job
from megatrain_cli.plan.measured import Cost
from megatrain_cli.runtime import Runtime
from megatrain_cli.state.unit_state import shaped_as

# The micro-batches that are timed have as many tokens as two full ones, or at least this many, if a pass has.
_LEAST_TIMED_TOKENS = 32768
_MOST_ROUNDS = 50

_Micro = TypeVar("_Micro", MicroBatch, DeviceMicroBatch)
_KeptOf = Callable[[DeviceMicroBatch], Kept]
_Run = Callable[[Sequence[DeviceMicroBatch]], None]


class Meter:
    """Times work on a device, and on a GPU finds its peak memory."""

    def __init__(self, device: Device, least_seconds: float = 0.2) -> None:
        self._device = device
        self._least_seconds = least_seconds

    def seconds(self, prepare: Callable[[], object], work: Callable[[], None]) -> float:
        """The mean over some rounds of `work`, each after a call of `prepare` that is not timed."""
        rounds: list[float] = []
        while not rounds or (sum(rounds) < self._least_seconds and len(rounds) < _MOST_ROUNDS):
            prepare()
            self._device.synchronize()
            start = time.perf_counter()
            work()
            self._device.synchronize()
            rounds.append(time.perf_counter() - start)
        return sum(rounds) / len(rounds)

    def peak_bytes(self, work: Callable[[], None]) -> int:
        """The most that `work` has allocated at once. The CPU's allocator does not say, so there it is 0."""
        if not self._device.is_gpu:
            work()
            return 0
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated() - before


class Measurement(NamedTuple):
    """A layer's cost: its seconds for all the examples of `lengths`, and its peaks for a full micro-batch."""

    cost: Cost
    lengths: list[int]


class _Stream(NamedTuple):
    """The tensors that the engine has for a whole pass."""

    hidden: Tensor
    rounded: Tensor
    grad_output: Tensor

    def draw(self) -> None:
        """Fills them anew. A layer that read its own output again and again would soon route all tokens alike."""
        for tensor in self:
            tensor.normal_()


@dataclass(frozen=True)
class _Call:
    """One layer, with all that it needs to run. Each direction binds the weights, and yields what runs it."""

    model: StreamedModel
    runner: LayerRunner
    index: int
    unit: Unit
    weights: list[Tensor]
    casts: Tensor  # room for those of them that FP8 takes
    kept: _KeptOf
    stream: _Stream
    stub: ExpertsStub | None

    @contextmanager
    def forward(self) -> Iterator[_Run]:
        def run(micro_batches: Sequence[DeviceMicroBatch]) -> None:
            for micro in micro_batches:
                output = self.runner.layer_forward(self.index, micro, hidden, self.kept(micro), rounded)
                micro.calls.note_written(self.index, output.written)
                if self.stub is not None:
                    self.stub.take_routing()
            heartbeat.beat()

        hidden, rounded, _ = self.stream
        with self.model.in_fp8(self.casts), self.model.bound(self.unit, self.weights, backward=False):
            yield run

    @contextmanager
    def backward(self) -> Iterator[_Run]:
        def run(micro_batches: Sequence[DeviceMicroBatch]) -> None:
            for micro in micro_batches:
                self.runner.layer_backward(
                    self.index, micro, rounded, self.kept(micro), grad_output, trained, total, None, self._of_experts
                )
            heartbeat.beat()

        _, rounded, grad_output = self.stream
        total = GradientSum(self.unit, rounded.device)
        with (
            self.model.in_fp8(self.casts),
            self.model.bound(self.unit, self.weights, total.tensors) as trained,
            torch.autograd.set_multithreading_enabled(False),
        ):
            yield run

    def _of_experts(self) -> list[tuple[Tensor, Tensor]]:
        """Pairs what a recompute gave the stub with gradients, as the groups of experts would."""
        if self.stub is None:
            return []
        routing = self.stub.take_routing()
        return [(output, torch.ones_like(output)) for output in (routing.hidden, routing.weights)]


class LayerProbe:
    """Runs single layers of a model, on examples of the run's lengths. `whole_row` is as `pack` takes it."""

    def __init__(
        self,
        streamed_model: StreamedModel,
        config: PreTrainedConfig,
        job: Job,
        runtime: Runtime,
        lengths: NDArray[np.int64],
        whole_row: int | None,
    ) -> None:
        self._model = streamed_model
        self._layout = streamed_model.layout
        self._job = job
        self._device = runtime.device.torch
        self._dtype = torch.float32 if job.element_bytes == torch.float32.itemsize else torch.bfloat16
        self._lengths = lengths
        self._whole_row = whole_row
        self._deviation = deviation_of(config)
        # Not drawn: random integers could index out of bounds, which would end all use of a GPU.
        self._small_tensors = small_tensors(config, self._layout, seed=0)
        streamed_model.use_kernels(job.capabilities.kernels)
        row_states = RowStates(self._layout, torch.empty(0, device=self._device))
        self._runner = LayerRunner(streamed_model, self._dtype, job.capabilities, runtime, row_states)

    def measure(self, index: int, placement: Placement, meter: Meter, *, frugal: bool = False) -> Measurement:
        """Runs a layer as the placement has it, but with no row longer than a micro-batch. May run out of memory.

        With `frugal` it has only one micro-batch, and so holds no more than the smallest pass of a run would.
        """
        fullest, typical = self._micro_batches(placement)
        micro_batches = [fullest] if frugal else [fullest, *typical]
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
            batch = self._on_device(micro_batches)
            shape = batch.tokens, self._layout.widths.state
            dtypes = torch.float32, self._dtype, self._dtype
            stream = _Stream(*(torch.empty(shape, dtype=dtype, device=self._device) for dtype in dtypes))
            if self._layout.widths.shared or self._layout.widths.returned:  # it may read what earlier layers leave
                for earlier in range(index):
                    with self._call_of(earlier, placement, batch, stream) as call, call.forward() as forward:
                        stream.draw()
                        forward(batch.micro_batches)
                    del call, forward  # the next layer needs their weights' memory
            backward_seconds = 0.0
            backward_bytes = 0
            with self._call_of(index, placement, batch, stream) as call:
                with call.forward() as forward:
                    forward_seconds, forward_bytes = _measure(forward, batch, stream, meter)
                if index in self._layout.backward_layers:
                    with call.backward() as backward:
                        backward_seconds, backward_bytes = _measure(backward, batch, stream, meter)
        filling = placement.micro_batch_tokens / max(micro.input_ids.size for micro in micro_batches)
        cost = Cost(forward_seconds, backward_seconds, filling * forward_bytes, filling * backward_bytes)
        return Measurement(cost, [length for micro in _timed(micro_batches) for length in _example_lengths(micro)])

    def _micro_batches(self, placement: Placement) -> tuple[MicroBatch, list[MicroBatch]]:
        """One of the longest examples, which may take the most memory, and some of examples that are drawn."""
        limit = placement.micro_batch_tokens
        longest = min(self._job.workload.longest_example, limit)
        rng = np.random.default_rng(0)
        tokens = min(placement.pass_tokens, max(2 * limit, _LEAST_TIMED_TOKENS))
        drawn = self._lengths[rng.integers(len(self._lengths), size=tokens)].clip(max=limit)
        execution = self._model.execution

        def packed(lengths: Sequence[int]) -> list[MicroBatch]:
            rows = (rng.integers(self._layout.vocab_size, size=length, dtype=np.int32) for length in lengths)
            return pack(
                [Example(ids, ids) for ids in rows], limit, self._whole_row, execution.packing, execution.padding
            )

        typical = packed(drawn[drawn.cumsum() <= tokens].tolist())
        if len(typical) > 1 and 2 * typical[-1].input_ids.size < limit:  # a whole step has few such leftovers
            typical.pop()
        return packed([longest] * (limit // longest))[0], typical

    def _on_device(self, batches: Sequence[MicroBatch]) -> DeviceBatch:
        nothing = torch.empty(0, device=self._device)
        batch = DeviceBatch(
            batches,
            [[0] * (len(self._layout.layers) + 1)] * len(batches),
            self._device,
            trained_before=0,
            head_chunk_tokens=1 + sum(micro.input_ids.size for micro in batches),
            capabilities=self._job.capabilities,
            reference=self._model.execution.reference,
            row_keys=RowKeys(nothing, nothing, self._layout.widths.widest_key),
        )
        # The prologue may compute ids from the embedding's integers, so it needs all but the matrices.
        embedding = self._layout.embedding
        drawn = [tensor for tensor in embedding.tensors if tensor.names[0] not in self._small_tensors]
        small = rest_of(embedding, drawn)
        with self._model.bound(small, self._draw(small)):
            for micro in batch.micro_batches:
                _, calls = self._runner.prologue(micro, RowLookups((), {}, None))
                micro.calls = LayerCalls(calls, micro.vary_rows)
        return batch

    def _draw(self, unit: Unit) -> list[Tensor]:
        """A unit's weights, in the dtypes and with the strides that the engine lends them in."""
        forms = self._job.state_format.frozen
        weights = []
        for tensor in unit.tensors:
            dtype = self._dtype if tensor.is_matrix else torch.float32
            if (values := self._small_tensors.get(tensor.names[0])) is not None:
                flat = torch.from_numpy(values).to(self._device, dtype, copy=True)
            else:
                flat = torch.empty(tensor.size, dtype=dtype, device=self._device).normal_(std=self._deviation)
            if not tensor.trained and is_lent_transposed(forms.form_of(tensor, self._job.element_bytes)):
                experts, rows, columns = tensor.shape
                weights.append(flat.view(experts, columns, rows).mT)
            else:
                weights.append(shaped_as(tensor, flat))
        return weights

    def _casts(self, unit: Unit) -> Tensor:
        return torch.empty(unit.fp8_bytes, dtype=torch.uint8, device=self._device)

    def _kept(self, index: int, placement: Placement, tokens: int) -> _KeptOf:
        """Buffers for the outputs that the placement keeps of this layer. Without them, its graphs would be others."""
        layout = self._layout
        layer = self._model.layers[index]
        buffer = partial(torch.empty, tokens, dtype=self._dtype, device=self._device)
        projections = worth_keeping(layer, layout.hidden_size) if index in placement.layers_kept(layout) else []
        buffers = {projection: buffer(projection.out_features) for projection in projections}
        in_slot = None
        if index in placement.kept_on_host(layout) or index in placement.attention_on_device(layout):
            in_slot = buffer(placement.kept_width(layout))
        last = None if placement.keeps_attention else o_proj(layer, layout.hidden_size)

        def kept(micro: DeviceMicroBatch) -> Kept:
            lent: Kept = {projection: micro.tokens_of(tensor) for projection, tensor in buffers.items()}
            if in_slot is not None:
                lent[last or micro.documents.kept] = micro.tokens_of(in_slot)
            return lent

        return kept

    @contextmanager
    def _call_of(self, index: int, placement: Placement, batch: DeviceBatch, stream: _Stream) -> Iterator[_Call]:
        """A layer with weights. Experts that travel in groups have a stub in their place, as in the engine."""
        unit = self._layout.layers[index]
        kept = self._kept(index, placement, batch.tokens)
        if not leaves_out_experts(self._layout, placement, index):
            yield _Call(self._model, self._runner, index, unit, self._draw(unit), self._casts(unit), kept, stream, None)
            return
        block = self._layout.expert_blocks[unit]
        rest = rest_of(unit, block.stacks)
        stub = ExpertsStub(self._dtype)
        with hf_patches.forward_replaced(self._model.model.get_submodule(block.path), stub.forward):
            yield _Call(self._model, self._runner, index, rest, self._draw(rest), self._casts(rest), kept, stream, stub)


def _example_lengths(micro: MicroBatch) -> list[int]:
    """The lengths of its documents, less their padding."""
    documents = np.split(micro.is_token.ravel(), np.cumsum(micro.document_lengths)[:-1])
    return [int(document.sum()) for document in documents]


def _timed(micro_batches: Sequence[_Micro]) -> Sequence[_Micro]:
    """The typical ones, which follow the fullest, or else that one."""
    return micro_batches[1:] or micro_batches


def _measure(run: _Run, batch: DeviceBatch, stream: _Stream, meter: Meter) -> tuple[float, int]:
    """The seconds of the timed micro-batches, and the peak of any. A first round compiles and tunes."""
    stream.draw()
    run(batch.micro_batches)
    stream.draw()
    peak = meter.peak_bytes(partial(run, batch.micro_batches))
    return meter.seconds(stream.draw, partial(run, _timed(batch.micro_batches))), peak
