"""What is computed for one micro-batch in one unit. These are the functions that torch.compile sees."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from megatrain_cli.core.capabilities import Capabilities
from megatrain_cli.engine.aux_loss import AuxLoss
from megatrain_cli.engine.device_batch import DeviceBatch, DeviceMicroBatch
from megatrain_cli.engine.divergence import PartOfDivergence
from megatrain_cli.engine.gradients.gradient_sum import GradientSum, gradients_of
from megatrain_cli.engine.row_states import RowStates
from megatrain_cli.engine.tables import RowLookups
from megatrain_cli.engine.token_loss import TokenLoss
from megatrain_cli.models.layer_stub import LayerCall
from megatrain_cli.models.ops.linear import Kept, keeping
from megatrain_cli.models.ops.recurrent.call import RecurrentCall, StatesLeft, announcing
from megatrain_cli.models.streamed import LayerOutput, StreamedModel
from megatrain_cli.runtime import Runtime

_Result = TypeVar("_Result")


class HandBack(torch.autograd.Function):
    """Stands for a recompute's output without reading it, so that the compiler drops the last matmul."""

    @staticmethod
    def forward(context: Any, output: Tensor, alike: Tensor) -> Tensor:
        return torch.empty_like(alike)

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return grad_output, None


class _TargetLogProbability(torch.autograd.Function):
    """The negative cross-entropy of each token, in fp32. It keeps only the logits, and its backward is fused."""

    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor) -> Tensor:
        row_lse = logits.float().logsumexp(-1)
        context.save_for_backward(logits, targets, row_lse)
        return logits.gather(-1, targets[:, None])[:, 0].float() - row_lse

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        logits, targets, row_lse = context.saved_tensors
        is_target = torch.arange(logits.shape[-1], device=logits.device) == targets[:, None]
        gradient = (logits - row_lse[:, None]).exp_().neg_().add_(is_target).mul_(grad_output[:, None])
        return gradient.to(logits.dtype), None


class _PartOfSoftmax(torch.autograd.Function):
    """For some of the logits: their normaliser's logarithm, and the target's logit, or 0 if it is not among them."""

    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        row_lse = logits.float().logsumexp(-1)
        width = logits.shape[-1]
        context.save_for_backward(logits, targets, row_lse)
        found = logits.gather(-1, targets.clamp(0, width - 1)[:, None])[:, 0].float()
        return row_lse, found.where((targets >= 0) & (targets < width), 0)

    @staticmethod
    def backward(context: Any, grad_lse: Tensor, grad_target: Tensor) -> tuple[Tensor, None]:
        logits, targets, row_lse = context.saved_tensors
        is_target = torch.arange(logits.shape[-1], device=logits.device) == targets[:, None]
        gradient = (logits - row_lse[:, None]).exp_().mul_(grad_lse[:, None])
        return gradient.addcmul_(is_target, grad_target[:, None]).to(logits.dtype), None


def _forward(
    streamed_model: StreamedModel, layer: nn.Module, hidden: Tensor, call: LayerCall, rounded: Tensor
) -> LayerOutput:
    output = streamed_model.run_layer(layer, hidden, call)
    hidden.copy_(output.hidden)
    rounded.copy_(output.hidden)
    return LayerOutput(hidden, output.written, output.router_logits)


def _as_far_as_experts(streamed_model: StreamedModel, layer: nn.Module, hidden: Tensor, call: LayerCall) -> None:
    """Runs a layer for what the stub of its experts notes. Nothing reads the output, so the compiler drops the rest."""
    streamed_model.run_layer(layer, hidden.clone(), call)


def _recompute(streamed_model: StreamedModel, layer: nn.Module, hidden: Tensor, call: LayerCall) -> LayerOutput:
    output = streamed_model.run_layer(layer, hidden.float(), call)
    anchor = HandBack.apply(output.hidden.to(hidden.dtype), hidden.detach())
    return LayerOutput(anchor, output.written, output.router_logits)


def _logits(streamed_model: StreamedModel, hidden: Tensor, temperature: float) -> Tensor:
    logits = streamed_model.epilogue(hidden.float())
    return logits if temperature == 1 else logits.float() / temperature


def _log_probabilities(streamed_model: StreamedModel, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
    result: Tensor = _TargetLogProbability.apply(_logits(streamed_model, hidden, temperature), targets)
    return result


def _part_of_softmax(
    streamed_model: StreamedModel, hidden: Tensor, targets: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    result: tuple[Tensor, Tensor] = _PartOfSoftmax.apply(_logits(streamed_model, hidden, temperature), targets)
    return result


def _part_of_divergence(
    streamed_model: StreamedModel, hidden: Tensor, teacher_logits: Tensor, reverse: bool
) -> tuple[Tensor, ...]:
    result: tuple[Tensor, ...] = PartOfDivergence.apply(_logits(streamed_model, hidden, 1.0), teacher_logits, reverse)
    return result


def mixed_precision(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Autocast that runs the matmuls in the weights' bf16, and leaves norms and residual sums of fp32 inputs so."""
    return torch.autocast(device.type, torch.bfloat16, dtype == torch.bfloat16, cache_enabled=False)


class LayerRunner:
    """Runs one micro-batch through a bound unit. A seed has the recompute draw the dropout that the forward did.

    A layer's `hidden`, `rounded` and `grad_output` are the whole pass's, and only the micro-batch's part is touched.
    """

    def __init__(
        self,
        streamed_model: StreamedModel,
        dtype: torch.dtype,
        capabilities: Capabilities,
        runtime: Runtime,
        row_states: RowStates,
    ) -> None:
        self._row_states = row_states
        self._streamed_model = streamed_model
        self._generator = runtime.device.generator
        self._compiler = runtime.compiler
        self._uncompiled = capabilities.uncompiled_layers
        self._mixed_precision = partial(mixed_precision, runtime.device.torch, dtype)

    def prologue(self, micro: DeviceMicroBatch, lookups: RowLookups) -> tuple[Tensor, list[LayerCall]]:
        self._generator.manual_seed(micro.seeds[-1])
        with self._mixed_precision(), lookups:
            return self._streamed_model.prologue(
                micro.input_ids, micro.position_ids, micro.documents, earlier_ids=micro.earlier_ids
            )

    def layer_forward(
        self, index: int, micro: DeviceMicroBatch, hidden: Tensor, kept: Kept, rounded: Tensor
    ) -> LayerOutput:
        """Runs a layer. The output overwrites `hidden`, which is fp32, or its rounding would pile up over the layers.

        `rounded` gets a copy in the arithmetic's dtype, for the next layer's recompute. `kept` has buffers for
        the outputs of projections and attention.
        """
        return self._without_autograd(_forward, index, micro, hidden, kept, micro.of(rounded))

    def note_routing(self, index: int, micro: DeviceMicroBatch, hidden: Tensor, kept: Kept) -> None:
        """Runs a layer whose experts are stubbed, and leaves `hidden` as it is."""
        self._without_autograd(_as_far_as_experts, index, micro, hidden, kept)

    def _without_autograd(
        self,
        function: Callable[..., _Result],
        index: int,
        micro: DeviceMicroBatch,
        hidden: Tensor,
        kept: Kept,
        *others: Tensor,
    ) -> _Result:
        """Calls a function of a layer as the forward pass does: it fills `kept`, and passes recurrent states on."""
        inputs = (self._streamed_model.layers[index], micro.of(hidden), micro.calls[index], *others)
        recurrent = self._row_states.call_of(index, micro.documents)

        def attempt(run: Callable[..., _Result]) -> _Result:
            self._generator.manual_seed(micro.seeds[index])
            with torch.no_grad(), self._mixed_precision(), keeping(kept, filled=False), announcing(recurrent):
                return run(self._streamed_model, *inputs)

        result = attempt(function) if index in self._uncompiled else self._compiler.run(function, attempt)
        self._row_states.pass_on(recurrent)
        return result

    def in_backward_order(
        self, index: int, batch: DeviceBatch, hidden: Tensor, kept: Callable[[DeviceMicroBatch], Kept]
    ) -> Iterator[DeviceMicroBatch]:
        """Each micro-batch, when it can be recomputed. A long row's chunks come in reverse, once its keys are made."""
        for chunks in batch.in_rows():
            for micro in chunks[:-1]:
                self.note_keys(index, micro, hidden, kept(micro))
            yield from reversed(chunks)

    def note_keys(self, index: int, micro: DeviceMicroBatch, hidden: Tensor, kept: Kept) -> None:
        """Runs a chunk of a row until it has left its keys or recurrent states, for the later chunks' backward."""
        inputs = self._streamed_model.layers[index], micro.of(hidden).to(torch.float32, copy=True), micro.calls[index]
        recurrent = self._row_states.call_for_states(index, micro.documents)
        self._generator.manual_seed(micro.seeds[index])  # for the dropout of adapters
        with torch.no_grad(), self._mixed_precision(), keeping(kept, filled=True), announcing(recurrent):
            if recurrent is not None:
                with suppress(StatesLeft):
                    self._streamed_model.run_layer(*inputs)
            else:
                self._streamed_model.note_keys(*inputs)
        self._row_states.pass_on(recurrent)

    def recompute(
        self,
        index: int,
        micro: DeviceMicroBatch,
        layer_input: Tensor,
        kept: Kept,
        recurrent: RecurrentCall | None = None,
    ) -> LayerOutput:
        """Runs a layer with autograd, on one micro-batch's input. The hidden state that it returns has no values."""
        layer = self._streamed_model.layers[index]
        if recurrent is None:
            recurrent = self._row_states.call_of(index, micro.documents, needs_gradient=layer_input.requires_grad)

        def attempt(recompute: Callable[..., LayerOutput]) -> LayerOutput:
            self._generator.manual_seed(micro.seeds[index])
            with self._mixed_precision(), keeping(kept, filled=True), announcing(recurrent):
                return recompute(self._streamed_model, layer, layer_input, micro.calls[index])

        if index in self._uncompiled:
            return attempt(_recompute)
        return self._compiler.run(_recompute, attempt, in_blocks=micro.in_blocks)

    def layer_backward(
        self,
        index: int,
        micro: DeviceMicroBatch,
        hidden: Tensor,
        kept: Kept,
        grad_output: Tensor,
        weights: Sequence[Tensor],
        total: GradientSum,
        aux_loss: AuxLoss | None,
        other_outputs: Callable[[], Sequence[tuple[Tensor, Tensor]]] = tuple,
    ) -> None:
        """Recomputes a layer, carries `grad_output` back through it in place, and adds its weights' gradients up.

        `other_outputs` gives any further tensors of the recompute that have gradients, each with its own.
        """
        hidden = micro.of(hidden).requires_grad_()
        grad_output = micro.of(grad_output)
        arguments = micro.calls.needing_gradients(index)
        recurrent = self._row_states.call_of(index, micro.documents, needs_gradient=True)
        states = self._row_states.needing_gradients(recurrent)
        output = self.recompute(index, micro, hidden, kept, recurrent)
        balancing = aux_loss.grad_outputs(output.router_logits, micro.is_token) if aux_loss else []
        pairs = [(output.hidden, grad_output), *micro.calls.grad_outputs_of_written(index, output.written), *balancing]
        pairs += self._row_states.grad_outputs(recurrent)
        pairs += other_outputs()
        # Not part of the attempt: it adds to the sums, so it must never be tried twice.
        hidden_gradient, *gradients = gradients_of(pairs, [hidden, *weights, *arguments, *states])
        del output, balancing, pairs
        if states:
            self._row_states.pass_back(gradients.pop())
        assert hidden_gradient is not None
        grad_output.copy_(hidden_gradient)
        total.add(gradients[: len(weights)])
        micro.calls.add_gradients(arguments, gradients[len(weights) :])

    def head(
        self, weights: Sequence[Tensor], hidden: Tensor, targets: Tensor, token_loss: TokenLoss, span: slice
    ) -> tuple[Tensor, tuple[Tensor | None, ...]]:
        """A chunk's loss. With it, the gradient of `hidden` and then those of the weights, unless autograd is off.

        For a divergence, the `targets` are the teacher's logits.
        """
        temperature = token_loss.head.temperature

        def attempt(log_probabilities: Callable[..., Tensor]) -> Tensor:
            with self._mixed_precision():
                return log_probabilities(self._streamed_model, hidden.requires_grad_(), targets, temperature)

        if token_loss.head.divergence is None:
            scores = self._compiler.run(_log_probabilities, attempt)
        else:
            scores = self.divergence(hidden, targets, reverse=token_loss.head.divergence == "reverse")[0]
        loss = token_loss(scores, span=span)
        return loss.detach(), gradients_of([(loss, None)], [hidden, *weights])

    def shard_of_head(self, hidden: Tensor, targets: Tensor, seed: int, temperature: float) -> tuple[Tensor, Tensor]:
        """A shard's part of the softmax. Its rows must be bound, and `targets` count from the first of them."""

        def attempt(part_of_softmax: Callable[..., tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
            self._generator.manual_seed(seed)
            with self._mixed_precision():
                return part_of_softmax(self._streamed_model, hidden.requires_grad_(), targets, temperature)

        return self._compiler.run(_part_of_softmax, attempt)

    def logits(self, hidden: Tensor) -> Tensor:
        """A teacher's, by the head or the shard of it that is bound."""

        def attempt(logits: Callable[..., Tensor]) -> Tensor:
            with torch.no_grad(), self._mixed_precision():
                return logits(self._streamed_model, hidden, 1.0)

        with self._compiler.apart():
            return self._compiler.run(_logits, attempt)

    def divergence(self, hidden: Tensor, teacher_logits: Tensor, *, reverse: bool) -> tuple[Tensor, ...]:
        """What `PartOfDivergence` gives for the head, or the shard of it, that is bound."""

        def attempt(part_of_divergence: Callable[..., tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
            with self._mixed_precision():
                return part_of_divergence(self._streamed_model, hidden.requires_grad_(), teacher_logits, reverse)

        return self._compiler.run(_part_of_divergence, attempt)
