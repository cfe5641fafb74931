"""A step's pass through the model: forward a layer at a time, the head, then backward.

Every micro-batch passes through a unit while that unit is on the device. The pass only queues work: the host reads
nothing from the device until the step is over, but for the ids that a table on the host is looked up by, and for how
many tokens chose each group of experts. A step whose activations fit nowhere takes several passes.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from megatrain_cli.core.expert_groups import sum_slot_size
from megatrain_cli.data.packing import MicroBatch, in_passes
from megatrain_cli.distributed.device_collectives import RankReducer
from megatrain_cli.engine.activations import KeptOutputs, SavedTensors
from megatrain_cli.engine.aux_loss import AuxLoss
from megatrain_cli.engine.device_batch import DeviceBatch, DeviceMicroBatch
from megatrain_cli.engine.embedding_and_head import EmbeddingAndHead, TeacherOutput
from megatrain_cli.engine.experts.phases import GroupedLayers
from megatrain_cli.engine.gradients.gradient_sum import GradientSum
from megatrain_cli.engine.gradients.reducer import GradientReducer, PartialSums
from megatrain_cli.engine.host_tables import RowGradients
from megatrain_cli.engine.layer_runner import LayerRunner
from megatrain_cli.engine.row_states import RowStates
from megatrain_cli.engine.slots import Slot, SlotMaker
from megatrain_cli.engine.tables import Tables
from megatrain_cli.engine.token_loss import TokenLoss
from megatrain_cli.engine.weights import Weights
from megatrain_cli.hardware.streams import StreamEvent
from megatrain_cli.models.ops.attention.chunked import RowKeys
from megatrain_cli.models.ops.linear import Kept
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.optim.optimizer import Optimizer
from megatrain_cli.plan.job import Job, Plan
from megatrain_cli.recipe.schema import OptimizerSettings
from megatrain_cli.runtime import Runtime
from megatrain_cli.state.allocate import Allocation


@dataclass(frozen=True)
class StepResult:
    """What a step found, over all ranks, and where this one's time went."""

    loss: float
    gradient_norm: float
    seconds: float
    wait_seconds: dict[str, float]


class Engine:
    """Runs the passes of a step. It allocates all that the plan lists, and starts the optimizer.

    A teacher is an engine too, of a job that only evaluates. It takes each pass forward just before its student does.
    """

    def __init__(
        self,
        streamed_model: StreamedModel,
        job: Job,
        plan: Plan,
        settings: OptimizerSettings,
        runtime: Runtime,
        seed: int = 0,
        teacher: "Engine | None" = None,
    ) -> None:
        layout = streamed_model.layout
        placement = plan.placement
        self.allocation = Allocation(job, plan, runtime)
        kernels = job.capabilities.kernels
        self.optimizer = Optimizer(
            settings, self.allocation, runtime, kernels, rereads_moments=placement.rereads_moments, seed=seed
        )
        runtime.cleanup.callback(self.optimizer.close)
        runtime.cleanup.callback(runtime.copy_engine.close)  # first, since its threads may wait for the optimizer's
        reducer = runtime.cleanup.enter_context(closing(RankReducer(runtime.ranks, runtime.device)))

        model_state = self.allocation.model_state
        tensors = self.allocation.tensors
        dtype = model_state[layout.head].dtype
        self._layout = layout
        self._streamed_model = streamed_model
        streamed_model.use_kernels(job.capabilities.kernels)
        row_states = RowStates(layout, tensors["row states"][0])
        self._runner = LayerRunner(streamed_model, dtype, job.capabilities, runtime, row_states)
        self._device = runtime.device
        self._ranks = runtime.ranks
        self._placement = placement
        self._capabilities = job.capabilities
        self._compiler = runtime.compiler
        self.teacher = teacher
        # With the teacher's, so that one meter has the waits of both.
        self.slots: SlotMaker = teacher.slots if teacher else SlotMaker(dtype, runtime.device, runtime.copy_engine)
        self.weights = Weights(layout, model_state, self.optimizer, self.slots, tensors, runtime.compiler)
        self._bound = partial(self.weights.bound, streamed_model)
        saved = placement.inputs_on_host(layout)
        self._inputs = SavedTensors(
            "input",
            layout.widths.state,
            tensors["input slots"],
            self.slots,
            passing=range(saved.stop),
            staying=range(saved.stop, len(layout.layers) + 1),  # the last feeds the head
            on_host=dict(zip(saved, tensors["inputs on host"], strict=True)),
        )
        self._kept = KeptOutputs(streamed_model, placement, tensors, self.slots)
        self.row_keys = RowKeys(tensors["row keys"][0], tensors["row key gradients"][0], layout.widths.widest_key)
        resident = {unit for unit, state in self.weights.states.items() if state.uploaded is None}
        sum_slot = Slot(tensors["sum slot"][0], self.slots) if tensors["sum slot"] else None
        sum_size = sum_slot_size(layout, placement.experts_in_group)
        self._sums = PartialSums(self.allocation.partial_sums, resident, sum_slot, sum_size, self.optimizer)
        self._reduce_gradient = GradientReducer(self.weights, self._sums, self.slots.waits, self._ranks, reducer)
        self._tables = Tables(streamed_model, self.weights)
        self._ends = EmbeddingAndHead(layout, self._tables, self._bound, self._runner, self._reduce_gradient)
        self._grouped = GroupedLayers(
            streamed_model,
            self.weights,
            self._runner,
            self._reduce_gradient,
            runtime.compiler,
            tensors,
            placement.micro_batch_tokens,
            job.adds_experts,
        )
        self.row_gradients = RowGradients(tensors["row sums"], self._reduce_gradient, self.optimizer, runtime)
        self._aux_loss: AuxLoss | None = None

    def queue_step(
        self, batches: Sequence[MicroBatch], token_loss: TokenLoss, seed: Sequence[int], passes: Sequence[slice] = ()
    ) -> Callable[[], StepResult]:
        """Queues a step, which sends every unit's gradient to the optimizer. Call the result to wait for it.

        `seed` decides the dropout, and how FP8 rounds the weights. `passes` are runs of the micro-batches, for where
        it matters which share one. All ranks must have equally many.
        """
        start = self._device.compute.record_event()
        passes = passes or list(in_passes(batches, self._placement.pass_tokens))
        self._aux_loss = AuxLoss(self._streamed_model.balancing) if self._streamed_model.balancing else None
        rounding_seed = None if token_loss.compares_scores else seed
        losses = []
        if self._aux_loss is not None:  # the first pass's backward needs the routing of the whole step
            for batch in self._on_device(batches, passes[1:], seed):
                with self._as_in_training(rounding_seed):
                    self._forward(batch, saving=False)
                self._inputs.release(len(self._layout.layers))
        # On a thread of its own, autograd frees a gradient whenever that thread next runs, so the peak would vary.
        with torch.autograd.set_multithreading_enabled(False), self._as_in_training(rounding_seed):
            for span, batch in zip(passes, self._on_device(batches, passes, seed), strict=True):
                self._sums.first_pass = span == passes[0]
                self._sums.last_pass = span == passes[-1]
                losses.append(self._run_pass(batch, token_loss, self._loss_for(batches[span], token_loss)))
        if self._aux_loss is not None:
            losses.append(self._aux_loss.loss())
        totals = torch.stack([torch.stack(losses).sum(), self._reduce_gradient.take_squared_norm()])
        return partial(self._result, totals, start, self._device.compute.record_event())

    def _as_in_training(self, seed: Sequence[int] | None = None) -> AbstractContextManager[None]:
        """Has the layers compute in FP8, if the run trains so."""
        if not self._layout.in_fp8:
            return nullcontext()
        return self._streamed_model.in_fp8(self.allocation.tensors["fp8 weights"][0], seed)

    def _result(self, totals: Tensor, start: StreamEvent, end: StreamEvent) -> StepResult:
        end.wait()
        seconds = start.seconds_until(end)
        waits = self.slots.waits.collect()
        loss, squared_norm = totals.tolist()
        squared_norm += self.row_gradients.cross_terms()
        arrived = time.perf_counter()
        loss, squared_norm = map(sum, zip(*self._ranks.main.gather((loss, squared_norm)), strict=True))
        if self._ranks.topology.size > 1:
            waited = time.perf_counter() - arrived
            seconds += waited
            waits["ranks"] += waited
        return StepResult(loss, squared_norm**0.5, seconds, waits)

    def evaluate(self, batches: Sequence[MicroBatch], token_loss: TokenLoss, *, as_in_training: bool = False) -> float:
        """The loss, by forward passes alone and with no dropout. The other ranks take no part.

        It is computed without FP8, as the exported model will run. Scores that a step's own are to be compared with
        must be rounded `as_in_training`, or the rounding would count as a change of the model.
        """
        self._aux_loss = None
        losses = []
        passes = list(in_passes(batches, self._placement.pass_tokens))
        arithmetic = self._as_in_training() if as_in_training else nullcontext()
        with self._streamed_model.evaluating(), torch.no_grad(), arithmetic:
            for span, batch in zip(passes, self._on_device(batches, passes, [0]), strict=True):
                loss_of = self._loss_for(batches[span], token_loss)
                losses.append(loss_of(batch, self._forward(batch, saving=False), token_loss, None))
                self._inputs.release(len(self._layout.layers))
        loss = float(torch.stack(losses).sum())
        self.slots.waits.collect()  # they are not the next step's
        return loss

    def _loss_for(self, batches: Sequence[MicroBatch], token_loss: TokenLoss) -> Callable[..., Tensor]:
        """What gives a pass's loss. Where that needs the teacher, its layers are run now."""
        if token_loss.head.divergence is None:
            return self._ends.loss
        assert self.teacher is not None
        return partial(self._ends.divergence_loss, teacher=self.teacher._teach(batches))

    def _teach(self, batches: Sequence[MicroBatch]) -> TeacherOutput:
        """Takes the student's pass through all the layers. The output lasts until the next call."""
        self._streamed_model.model.eval()
        with torch.no_grad(), self._compiler.apart():
            (hidden,) = (self._forward(batch, saving=False) for batch in self._on_device(batches, [slice(None)], [0]))
        self._inputs.release(len(self._layout.layers))  # no copy ever waits for this slot
        return TeacherOutput(self._ends, hidden)

    def _on_device(
        self, batches: Sequence[MicroBatch], passes: Iterable[slice], seed: Sequence[int]
    ) -> Iterator[DeviceBatch]:
        """Uploads one pass's tokens at a time. Each is emptied before the next, which needs its memory."""
        seeds = list(zip(*dropout_seeds(seed, len(self._layout.layers) + 1, len(batches)), strict=True))
        trained_before = 0
        for span in passes:
            batch = DeviceBatch(
                batches[span],
                seeds[span],
                self._device.torch,
                trained_before=trained_before,
                head_chunk_tokens=self._placement.head_chunk_tokens,
                capabilities=self._capabilities,
                reference=self._streamed_model.execution.reference,
                row_keys=self.row_keys,
            )
            yield batch
            trained_before += len(batch.trained)
            batch.micro_batches.clear()
            batch.rows_in_use.clear()

    def _run_pass(self, batch: DeviceBatch, token_loss: TokenLoss, loss_of: Callable[..., Tensor]) -> Tensor:
        """Forward, loss and backward. Returns the loss."""
        layout = self._layout
        hidden = self._forward(batch, saving=True)
        if self._aux_loss is not None:
            self._aux_loss.close(self._reduce_gradient.sum_over_ranks)
        end_sum = GradientSum(self._tables.head, self._device.torch)
        loss = loss_of(batch, hidden, token_loss, end_sum)
        shares_sum = layout.tied and layout.embedding_trains
        if not shares_sum:
            self._reduce_gradient(end_sum)
            del end_sum  # the layers need its memory
        self._backward(batch, hidden)
        if layout.embedding_trains:
            if not shares_sum:
                end_sum = GradientSum(self._tables.embedding, self._device.torch)
            self._ends.embedding_backward(batch, hidden, end_sum)
            self._reduce_gradient(end_sum)
            self.row_gradients.send(batch.rows_in_use.values())
        self._inputs.release(len(layout.layers))
        return loss

    def _forward(self, batch: DeviceBatch, *, saving: bool) -> Tensor:
        """Returns the last layer's output."""
        layers = self.weights.layers
        self.weights.prefetch(self._tables.embedding)
        self.weights.prefetch(layers[0])
        self._inputs.begin_pass(batch.tokens)
        self._kept.begin_pass(batch.tokens)
        rounded = self._inputs.create(0)
        hidden = torch.empty_like(rounded, dtype=torch.float32)
        self._ends.embed(batch, hidden)
        rounded.copy_(hidden)
        for index, following in enumerate((*layers[1:], self._tables.head)):
            if index not in self._grouped:
                self.weights.prefetch(following)
            if saving:
                self._inputs.save(index)
            rounded = self._inputs.create(index + 1)
            run_layer = partial(self._layer_forward, index, hidden, rounded)
            with self._bound(layers[index], "forward"), self._kept.writing(index, saving=saving) as kept:
                if index in self._grouped:
                    self._grouped.forward(index, batch, hidden, kept, rounded, run_layer)
                    self.weights.prefetch(following)  # behind the groups, whose updates come before its own
                else:
                    for micro in batch.micro_batches:
                        run_layer(micro, kept(micro))
            self._inputs.release(index)
        return rounded

    def _layer_forward(self, index: int, hidden: Tensor, rounded: Tensor, micro: DeviceMicroBatch, kept: Kept) -> None:
        output = self._runner.layer_forward(index, micro, hidden, kept, rounded)
        micro.calls.note_written(index, output.written)
        if self._aux_loss is not None:
            self._aux_loss.count(output.router_logits, micro.is_token)

    def _backward(self, batch: DeviceBatch, grad_output: Tensor) -> None:
        """Carries `grad_output` back, in place, as far as anything is trained."""
        layout = self._layout
        layers = self.weights.layers
        for index in reversed(layout.backward_layers):
            if index - 1 in layout.backward_layers:
                self.weights.prefetch(layers[index - 1])
                self._inputs.prefetch(index - 1)
                self._kept.prefetch(index - 1)
            elif layout.embedding_trains:
                self.weights.prefetch(self._tables.embedding)
            calls = layout.calls_of[layout.layers[index]]  # each gives the unit a share of its gradient
            if index not in self._grouped:
                self._reduce_gradient.expect(layout.layers[index], first=index == calls[-1])
            hidden = self._inputs.acquire(index)
            total = GradientSum(layers[index], self._device.torch)
            run_backward = self._grouped.backward if index in self._grouped else self._layer_backward
            with self._kept.reading(index) as kept:
                run_backward(index, batch, hidden, kept, grad_output, total, self._aux_loss)
            self._inputs.release(index)
            self._reduce_gradient.begin(total, first=index == calls[-1], last=index == calls[0])
            del total
        self._reduce_gradient.finish()

    def _layer_backward(
        self,
        index: int,
        batch: DeviceBatch,
        hidden: Tensor,
        kept: Callable[[DeviceMicroBatch], Kept],
        grad_output: Tensor,
        total: GradientSum,
        aux_loss: AuxLoss | None,
    ) -> None:
        with self._bound(total.unit, "backward", total) as parameters:
            for micro in self._runner.in_backward_order(index, batch, hidden, kept):
                self._runner.layer_backward(index, micro, hidden, kept(micro), grad_output, parameters, total, aux_loss)


def dropout_seeds(seed: Sequence[int], units: int, micro_batches: int) -> list[list[int]]:
    """A seed for each unit and micro-batch, so that no generator's state has to be kept."""
    words = np.random.SeedSequence(seed).generate_state(units * micro_batches, np.uint64)
    seeds: list[list[int]] = words.reshape(units, micro_batches).tolist()
    return seeds
