"""A micro-batch's arguments to each layer, and the gradients of those that need one.

Such arguments come from the prologue, as Gemma's embeddings for each layer do, or from an earlier layer, as its shared
keys do. Each is kept as a leaf, and the gradients that its readers give it wait here for its maker's backward.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from megatrain_cli.models.layer_stub import LayerCall


class LayerCalls:
    """The arguments of each layer, by its index. `prepare` sees each of their tensors once."""

    def __init__(self, calls: list[LayerCall], prepare: Callable[[Tensor], Tensor]) -> None:
        self._prepare = prepare
        leaves = {}
        for tensor in _tensors_in((call.args, call.kwargs) for call in calls):
            if tensor.requires_grad:
                leaves[tensor] = self._leaf(tensor)
            else:
                prepare(tensor)
        self._from_prologue = list(leaves.values())
        cut = partial(tree_map_only, Tensor, lambda tensor: leaves.get(tensor, tensor))
        self._calls = calls
        if leaves:
            self._calls = [replace(call, args=cut(call.args), kwargs=cut(call.kwargs)) for call in calls]
        self._written: dict[int, dict[Any, Any]] = {}
        self._gradients: dict[Tensor, Tensor] = {}

    def __getitem__(self, index: int) -> LayerCall:
        if not self._written:
            return self._calls[index]
        shared = {key: value for layer, wrote in self._written.items() if layer < index for key, value in wrote.items()}
        return replace(self._calls[index], shared=shared)

    def note_written(self, index: int, written: dict[Any, Any]) -> None:
        if written:
            self._written[index] = tree_map_only(Tensor, self._leaf, written)

    def needing_gradients(self, index: int) -> list[Tensor]:
        if not self._from_prologue and not self._written:
            return []
        call = self[index]
        return [tensor for tensor in _tensors_in([call.args, call.kwargs, call.shared]) if tensor.requires_grad]

    def add_gradients(self, arguments: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> None:
        for argument, gradient in zip(arguments, gradients, strict=True):
            if gradient is not None:
                self._gradients[argument] = gradient.float() + self._gradients.get(argument, 0)

    def grad_outputs_of_written(self, index: int, rewritten: dict[Any, Any]) -> list[tuple[Tensor, Tensor]]:
        """Pairs what a layer's recompute wrote with the gradients of what its forward did."""
        if not rewritten:
            return []
        outputs = [leaf for leaf in tree_leaves(rewritten) if isinstance(leaf, Tensor)]
        return self._pair(outputs, [leaf for leaf in tree_leaves(self._written[index]) if isinstance(leaf, Tensor)])

    def grad_outputs_of_prologue(self, calls: list[LayerCall]) -> list[tuple[Tensor, Tensor]]:
        """Pairs what a second run of the prologue made with the gradients of what the first did."""
        if not self._from_prologue:
            return []
        again = [tensor for tensor in _tensors_in((call.args, call.kwargs) for call in calls) if tensor.requires_grad]
        return self._pair(again, self._from_prologue)

    def _pair(self, outputs: list[Tensor], leaves: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
        pairs = zip(outputs, leaves, strict=True)
        return [(output, self._gradients[leaf].to(output.dtype)) for output, leaf in pairs if leaf in self._gradients]

    def _leaf(self, tensor: Tensor) -> Tensor:
        return self._prepare(tensor.detach().contiguous().requires_grad_(tensor.is_floating_point()))


def _tensors_in(trees: Iterable[Any]) -> list[Tensor]:
    """The tensors in these, each once, in order."""
    return list(dict.fromkeys(leaf for leaf in tree_leaves(list(trees)) if isinstance(leaf, Tensor)))
