"""A layer whose experts travel in groups, run in phases so that each group serves all the tokens of a pass at once.

The layer's code cannot be paused at its experts. So it runs with a stub in their place, which notes what they are
given. The groups then run, and where the layer needs their result, it runs again with the stub answering that.

Most layers only add the experts' output to their own. Their forward then runs once, and the experts' output has the
gradient of the layer's. Any other, such as one with a norm after its experts, also takes the phases in brackets:

    forward     the layer; the groups; [the layer]
    backward    the layer; [the groups; the layer, back to its experts]; the groups' backward; the layer's backward
"""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from megatrain_cli.core.expert_groups import pairs_at_once
from megatrain_cli.engine.aux_loss import AuxLoss
from megatrain_cli.engine.device_batch import DeviceBatch, DeviceMicroBatch
from megatrain_cli.engine.experts.groups import ExpertGroups
from megatrain_cli.engine.gradients.gradient_sum import GradientSum, gradients_of
from megatrain_cli.engine.gradients.reducer import GradientReducer
from megatrain_cli.engine.layer_runner import LayerRunner
from megatrain_cli.engine.weights import Weights
from megatrain_cli.hardware.compiler import Compiler
from megatrain_cli.models import hf_patches
from megatrain_cli.models.ops.experts.stub import ExpertsStub, Routing
from megatrain_cli.models.ops.linear import Kept, keeping, o_proj, plain_linears
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.state.allocate import Tensors

KeptOf = Callable[[DeviceMicroBatch], Kept]
Sweep = Callable[[], Iterator[DeviceMicroBatch]]


@dataclass(eq=False)
class GroupedLayers:
    """Runs the forward and the backward of the layers that have groups. `index in` says whether one has."""

    streamed_model: StreamedModel
    weights: Weights
    runner: LayerRunner
    reduce_gradient: GradientReducer
    compiler: Compiler
    tensors: Tensors
    micro_batch_tokens: int
    adds_experts: bool

    def __post_init__(self) -> None:
        self._groups = ExpertGroups(self.streamed_model, self.weights, self.compiler)
        self._stub = ExpertsStub(self.weights.slot_maker.dtype)
        self._bound = partial(self.weights.bound, self.streamed_model)

    def __contains__(self, index: int) -> bool:
        return index in self._groups.blocks

    def forward(
        self,
        index: int,
        batch: DeviceBatch,
        hidden: Tensor,
        kept: KeptOf,
        rounded: Tensor,
        run_layer: Callable[[DeviceMicroBatch, Kept], None],
    ) -> None:
        """Runs a layer that is bound. `run_layer` overwrites a micro-batch's part of `hidden` and of `rounded`."""
        self._groups.prefetch(index)
        notes = _RoutingNotes(self._buffer("expert inputs", index, batch))
        with self._stubbed(index):
            if self.adds_experts:
                for micro in batch.micro_batches:
                    run_layer(micro, kept(micro))
                    notes.add(micro, self._stub.take_routing())
                self._add_outputs(index, notes.routing, hidden)
                rounded.copy_(hidden)
                return
            for micro in batch.micro_batches:
                self.runner.note_routing(index, micro, hidden, self._kept_by_attention(index, micro, kept(micro)))
                notes.add(micro, self._stub.take_routing())
            outputs = self._outputs(index, batch, notes.routing)
            for micro in batch.micro_batches:
                known = self._kept_by_attention(index, micro, kept(micro))
                others = {operation: buffer for operation, buffer in kept(micro).items() if operation not in known}
                with keeping(known, filled=True), self._stub.answering(micro.tokens_of(outputs)):
                    run_layer(micro, others)

    def backward(
        self,
        index: int,
        batch: DeviceBatch,
        hidden: Tensor,
        kept: KeptOf,
        grad_output: Tensor,
        total: GradientSum,
        aux_loss: AuxLoss | None,
    ) -> None:
        """Carries `grad_output` back in place, sends off the groups' gradients, and adds the rest's to `total`."""
        self._groups.prefetch(index, backward=self.adds_experts)
        sweep = partial(self.runner.in_backward_order, index, batch, hidden, kept)
        notes = _RoutingNotes(self._buffer("expert inputs", index, batch))
        outputs = None if self.adds_experts else self._buffer("expert outputs", index, batch)

        def answering(micro: DeviceMicroBatch) -> AbstractContextManager[None]:
            return self._stub.answering(None if outputs is None else micro.tokens_of(outputs))

        with self._stubbed(index):
            # The very calls of the last phase. Another graph might round otherwise, and so choose other experts.
            with self._bound(total.unit, "routing", total):
                for micro in sweep():
                    with answering(micro):
                        self.runner.recompute(index, micro, micro.of(hidden).requires_grad_(), kept(micro))
                        notes.add(micro, self._stub.take_routing())
                if outputs is not None:
                    self._outputs(index, batch, notes.routing)
            grad_experts = grad_output
            if outputs is not None:
                grad_experts = self._gradient_of_outputs(index, batch, sweep, hidden, kept, outputs, grad_output)
            with self._bound(total.unit, "backward", total) as parameters:
                routing = notes.routing
                grad_hidden = self._buffer("expert sums", index, batch)
                most_pairs = self._most_pairs(routing)
                grad_weights = self._groups.backward(
                    index, routing, grad_experts, grad_hidden, most_pairs, parameters, total, self.reduce_gradient
                )
                self.reduce_gradient.expect(total.unit)
                gradients = Routing(grad_hidden, routing.choices, grad_weights)
                for micro in sweep():
                    of_experts = partial(self._grad_outputs_of_routing, gradients, micro.span)
                    with answering(micro):
                        self.runner.layer_backward(
                            index, micro, hidden, kept(micro), grad_output, parameters, total, aux_loss, of_experts
                        )

    def _gradient_of_outputs(
        self,
        index: int,
        batch: DeviceBatch,
        sweep: Sweep,
        hidden: Tensor,
        kept: KeptOf,
        outputs: Tensor,
        grad_output: Tensor,
    ) -> Tensor:
        """Carries `grad_output` back only as far as the experts' outputs."""
        grad_experts = self._buffer("expert output gradients", index, batch)
        with self._bound(self.weights.layers[index], "backward to the experts") as parameters:
            for parameter in parameters:  # they get their gradients in the last phase
                parameter.requires_grad_(False)
            for micro in sweep():
                given = micro.tokens_of(outputs).requires_grad_()
                with self._stub.answering(given):
                    output = self.runner.recompute(index, micro, micro.of(hidden), kept(micro))
                written = micro.calls.grad_outputs_of_written(index, output.written)
                (gradient,) = gradients_of([(output.hidden, micro.of(grad_output)), *written], [given])
                assert gradient is not None
                grad_experts[micro.span] = gradient
                del output, written, gradient
        return grad_experts

    def _grad_outputs_of_routing(self, gradients: Routing, span: slice) -> Sequence[tuple[Tensor, Tensor]]:
        """Pairs what the last recompute gave the experts with the gradients that the groups found."""
        routing = self._stub.take_routing()
        grad_hidden = gradients.hidden[span].to(routing.hidden.dtype, copy=True)
        grad_weights = by_expert(gradients.weights[span], gradients.choices[span], routing.choices)
        return (routing.hidden, grad_hidden), (routing.weights, grad_weights)

    def _outputs(self, index: int, batch: DeviceBatch, routing: Routing) -> Tensor:
        total = self._buffer("expert sums", index, batch).zero_()
        self._add_outputs(index, routing, total)
        return self._buffer("expert outputs", index, batch).copy_(total)

    def _add_outputs(self, index: int, routing: Routing, total: Tensor) -> None:
        self._groups.add_outputs(index, routing, total, self._most_pairs(routing))

    def _most_pairs(self, routing: Routing) -> int:
        return pairs_at_once(self.micro_batch_tokens, routing.choices.shape[1])

    def _kept_by_attention(self, index: int, micro: DeviceMicroBatch, kept: Kept) -> Kept:
        """The buffers that the forward fills for its second run. With o_proj's, the compiler drops attention."""
        layer = self.streamed_model.layers[index]
        width = self.weights.layout.hidden_size
        projections = {module for name, module in plain_linears(layer).items() if re.search("att(entio)?n", name)}
        known = {key: buffer for key, buffer in kept.items() if key in projections or not isinstance(key, nn.Linear)}
        last = o_proj(layer, width)
        if last is not None and last in projections and last not in known:
            idle = self.tensors["expert output gradients"][0]
            known[last] = micro.tokens_of(idle[: micro.span.stop * width].view(-1, width))
        return known

    def _buffer(self, name: str, index: int, batch: DeviceBatch) -> Tensor:
        layout = self.weights.layout
        width = layout.expert_blocks[layout.layers[index]].width
        return self.tensors[name][0][: batch.tokens * width].view(-1, width)

    def _stubbed(self, index: int) -> AbstractContextManager[None]:
        return hf_patches.forward_replaced(self._groups.blocks[index], self._stub.forward)


class _RoutingNotes:
    """Gathers the routings of a pass's micro-batches into one."""

    routing: Routing

    def __init__(self, hidden: Tensor) -> None:
        self._hidden = hidden

    @torch.no_grad()
    def add(self, micro: DeviceMicroBatch, routing: Routing) -> None:
        if not hasattr(self, "routing"):
            shape = len(self._hidden), routing.choices.shape[1]
            self.routing = Routing(self._hidden, routing.choices.new_empty(shape), routing.weights.new_empty(shape))
        for whole, part in zip(self.routing, routing, strict=True):
            whole[micro.span] = part


def by_expert(values: Tensor, their_choices: Tensor, choices: Tensor) -> Tensor:
    """Gives each of `choices` the value of the token's same expert in `their_choices`, or zero if it has none.

    They differ only if a layer was compiled again between two phases, and a router stood at a near tie.
    """
    same = choices[:, :, None] == their_choices[:, None, :]
    return values.gather(1, same.byte().argmax(-1)).where(same.any(-1), 0)
