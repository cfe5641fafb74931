"""Lends the model its weights while it generates, each at one address for as long as the graphs that read it last."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain

from torch import Tensor

from megatrain_cli.core.layout import Unit
from megatrain_cli.engine.weights import Weights
from megatrain_cli.models.streamed import StreamedModel


class Loans:
    """The weights of one round of generating, during which they do not change. `close` takes them back."""

    def __init__(self, model: StreamedModel, weights: Weights, order: Sequence[Unit]) -> None:
        """`order` has the units that every pass uses, each once."""
        self._model = model
        self._weights = weights
        self._order = order
        self._tensors: dict[Unit, list[Tensor]] = {}
        self._staying: set[Unit] = set()
        self._visiting: list[Unit] = []
        self._stack = ExitStack()

    def close(self) -> None:
        self._stack.close()
        self._tensors.clear()  # training needs their memory, even while some library's traceback still holds this

    @contextmanager
    def present(self, unit: Unit, *, is_shard: bool = False) -> Iterator[None]:
        """Has the unit's weights on the device. If they stay there, they are bound once, and then this is free.

        Shards take turns in one module, so none is bound for good. Their caller prefetches them.
        """
        if unit in self._staying:
            yield
            return
        if not is_shard:
            self._prefetch_from(unit)
        with self._weights.acquired(unit, "sampling") as tensors:
            self._keep(unit, tensors)
            if is_shard or not self._weights.stays(unit):
                self._visiting.append(unit)
            else:
                self._staying.add(unit)
                self._stack.enter_context(self._model.bound(unit, self._tensors[unit]))
            yield
        if unit in self._visiting:
            self._visiting.remove(unit)
        if not is_shard:  # its slot is free for the next that needs it, however many stay in between
            self._prefetch_from(self._order[(self._order.index(unit) + 1) % len(self._order)])

    @contextmanager
    def bound(self) -> Iterator[None]:
        """Binds the units that are present for now. Only the model's code needs that, and a graph's replay does not."""
        with ExitStack() as stack:
            for unit in self._visiting:
                stack.enter_context(self._model.bound(unit, self._tensors[unit]))
            yield

    def _prefetch_from(self, unit: Unit) -> None:
        """Round to the next token's first units, which then cross the link while this one is chosen."""
        place = self._order.index(unit)
        coming = chain(self._order[place:], self._order[:place])
        self._weights.prefetch_ahead(later for later in coming if later not in self._staying)

    def _keep(self, unit: Unit, tensors: list[Tensor]) -> None:
        if unit not in self._tensors:
            self._tensors[unit] = tensors
            return
        # Vectors are widened to fp32 anew each time.
        for layout, kept, tensor in zip(unit.tensors, self._tensors[unit], tensors, strict=True):
            if kept.data_ptr() != tensor.data_ptr():
                assert layout.is_bias or not layout.is_matrix, "a unit keeps its slot while it generates"
                kept.copy_(tensor)
