"""Streams a layer's experts through the device a group at a time, and gives each group the tokens that chose it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from megatrain_cli.core.shards import Shard
from megatrain_cli.engine.experts.in_use import ExpertsInUse
from megatrain_cli.engine.gradients.gradient_sum import GradientSum, add_rows, gradients_of
from megatrain_cli.engine.gradients.reducer import GradientReducer
from megatrain_cli.engine.layer_runner import HandBack, mixed_precision
from megatrain_cli.engine.weights import Weights
from megatrain_cli.hardware.compiler import Compiler, vary
from megatrain_cli.models import hf_patches
from megatrain_cli.models.ops.experts.stub import Routing
from megatrain_cli.models.streamed import StreamedModel

# Backward fetches only this group and the next. The other slots are carrying gradients away.
_BACKWARD_UPLOADS = 2


def _run_block(block: nn.Module, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    output: Tensor = hf_patches.call_real_forward(block, hidden, choices, weights)
    return output


def _recompute_block(block: nn.Module, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
    """Runs the block for its backward. The output has no values, so the compiler leaves the down projection out."""
    anchor: Tensor = HandBack.apply(_run_block(block, hidden, choices, weights), hidden.detach())
    return anchor


class ExpertGroups:
    """The groups of each layer that has them. A pair is one token's choice of one expert.

    The layer's other weights must be bound meanwhile: the block may have some that all its experts share.
    """

    def __init__(self, streamed_model: StreamedModel, weights: Weights, compiler: Compiler | None = None) -> None:
        layout = weights.layout
        self._model = streamed_model
        self._weights = weights
        self._compiler = compiler
        self._bound = partial(weights.bound, streamed_model)
        self._mixed_precision = partial(mixed_precision, weights.slot_maker.device.torch, weights.slot_maker.dtype)
        self._groups = weights.expert_groups
        self.blocks = {
            index: streamed_model.model.get_submodule(layout.expert_blocks[layout.layers[index]].path)
            for index in self._groups
        }

    def prefetch(self, index: int, *, backward: bool = False) -> None:
        """Starts the first uploads of `add_outputs`, or of `backward`, before the routing is known."""
        groups = self._groups[index]
        first = groups[::-1][:_BACKWARD_UPLOADS] if backward else groups
        self._weights.prefetch_ahead(group.unit for group in first)

    def add_outputs(self, index: int, routing: Routing, total: Tensor, most_pairs: int) -> None:
        """Adds each token's weighted outputs to the fp32 `total`. A group that no token chose is passed over."""
        pieces = self._pieces(index, routing.choices, most_pairs)
        chosen = [group for group in self._groups[index] if pieces[group]]
        for number, group in enumerate(chosen):
            self._weights.prefetch_ahead(later.unit for later in chosen[number:])
            with self._bound(group.unit, "forward"), torch.no_grad():
                for pairs in pieces[group]:
                    tokens, piece = _gather(routing, pairs, group)
                    add_rows(total, tokens, self._run(_run_block, index, piece).float())

    def backward(
        self,
        index: int,
        routing: Routing,
        grad_output: Tensor,
        grad_hidden: Tensor,
        most_pairs: int,
        layer_parameters: Sequence[Tensor],
        layer_sum: GradientSum,
        reduce_gradient: GradientReducer,
    ) -> Tensor:
        """Sends off each group's gradient, and writes the input's to `grad_hidden`. Returns the routing weights'.

        A group that no token chose comes all the same. Its gradient of zero needs the slot, and it is the upload that
        waits for the group's last update.
        """
        grad_hidden.zero_()
        grad_weights = torch.empty_like(routing.weights)
        pieces = self._pieces(index, routing.choices, most_pairs)
        groups = self._groups[index][::-1]
        for number, group in enumerate(groups):
            self._weights.prefetch_ahead(later.unit for later in groups[number : number + _BACKWARD_UPLOADS])
            reduce_gradient.expect(group.unit)
            group_sum = GradientSum(group.unit, grad_hidden.device)
            with self._bound(group.unit, "backward", group_sum) as parameters:
                for pairs in pieces[group]:
                    tokens, piece = _gather(routing, pairs, group)
                    inputs = [piece.hidden.requires_grad_(), piece.weights.requires_grad_()]
                    outputs = [(self._run(_recompute_block, index, piece), grad_output.index_select(0, tokens))]
                    of_hidden, of_weights, *others = gradients_of(outputs, [*inputs, *parameters, *layer_parameters])
                    del piece, inputs, outputs
                    assert of_hidden is not None and of_weights is not None
                    add_rows(grad_hidden, tokens, of_hidden.float())
                    grad_weights.view(-1).index_copy_(0, pairs, of_weights[:, 0])
                    group_sum.add(others[: len(parameters)])
                    layer_sum.add(others[len(parameters) :])
                    del of_hidden, others
            reduce_gradient.begin(group_sum)
            del group_sum
        return grad_weights

    def streaming(self, index: int) -> AbstractContextManager[None]:
        """Has each call of a layer's experts upload those that it needs. For generation, which has few calls."""

        def stream(hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
            total = torch.zeros_like(hidden, dtype=torch.float32)
            routing = Routing(hidden.to(self._weights.slot_maker.dtype), choices, weights.float())
            travels = all(self._weights.takes_turns(group.unit) for group in self._groups[index])
            add_outputs = self._add_outputs_of_those_in_use if travels else self.add_outputs
            add_outputs(index, routing, total, max(choices.shape))
            return total.to(hidden.dtype)

        return hf_patches.forward_replaced(self.blocks[index], stream) if index in self.blocks else nullcontext()

    def _add_outputs_of_those_in_use(self, index: int, routing: Routing, total: Tensor, most_pairs: int) -> None:
        """As `add_outputs`, with the chosen experts numbered anew, so that they fill the first groups."""
        groups = self._groups[index]
        choices = routing.choices.flatten()
        counts = choices.new_zeros(groups[-1].rows.stop).index_add_(0, choices, torch.ones_like(choices))
        pairs = choices.argsort(stable=True)
        renumbered = routing._replace(choices=((counts > 0).cumsum(0) - 1)[routing.choices])
        count_of = {expert: count for expert, count in enumerate(counts.tolist()) if count}  # the host waits here
        in_use = ExpertsInUse(self._weights, groups, list(count_of))
        bounds = list(accumulate(count_of.values(), initial=0))
        for number, group in enumerate(groups[: len(in_use.packs)]):
            of_pack = pairs[bounds[group.rows.start] : bounds[min(group.rows.stop, len(count_of))]]
            with in_use.acquired(number) as stacks, self._model.bound(groups[0].unit, stacks), torch.no_grad():
                for some in _cut(of_pack, most_pairs):
                    tokens, piece = _gather(renumbered, some, group)
                    add_rows(total, tokens, self._run(_run_block, index, piece).float())

    def _pieces(self, index: int, choices: Tensor, most_pairs: int) -> dict[Shard, list[Tensor]]:
        """Each group's pairs, by their places in `choices`, in pieces. The host waits here for how many they are."""
        groups = self._groups[index]
        experts, pairs = choices.flatten().sort(stable=True)
        step = len(groups[0].rows)
        firsts = torch.arange(0, len(groups) * step, step, dtype=experts.dtype, device=experts.device)
        bounds = [*torch.searchsorted(experts, firsts).tolist(), len(pairs)]
        return {
            group: list(_cut(pairs[start:stop], most_pairs))
            for group, (start, stop) in zip(groups, pairwise(bounds), strict=True)
        }

    def _run(self, function: Callable[..., Tensor], index: int, piece: Routing) -> Tensor:
        def attempt(run_block: Callable[..., Tensor]) -> Tensor:
            with self._mixed_precision():
                return run_block(self.blocks[index], *piece)

        if self._compiler is None or len(piece.hidden) == 1:  # a size of one would be compiled apart
            return attempt(function)
        return self._compiler.run(function, attempt)


def _cut(pairs: Tensor, most: int) -> Iterator[Tensor]:
    if len(pairs):
        yield from pairs.tensor_split(-(-len(pairs) // most))


def _gather(routing: Routing, pairs: Tensor, group: Shard) -> tuple[Tensor, Routing]:
    """The pairs' tokens, and a routing in which each pair is a token with one choice, counted within the group."""
    tokens = pairs // routing.choices.shape[1]
    hidden = routing.hidden.index_select(0, tokens)
    choices = routing.choices.reshape(-1, 1).index_select(0, pairs) - group.rows.start
    weights = routing.weights.reshape(-1, 1).index_select(0, pairs)
    return tokens, Routing(vary(hidden, 0), vary(choices, 0), vary(weights, 0))
