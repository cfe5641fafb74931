"""Stands in for a block of experts, so that a layer can run while the experts' weights are elsewhere."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor


class Routing(NamedTuple):
    """What a layer gives its experts."""

    hidden: Tensor  # [tokens, width]
    choices: Tensor  # [tokens, experts for each]
    weights: Tensor  # of each choice


class ExpertsStub:
    """Notes what the experts are given, and answers with an output that was made elsewhere, or else with zeros.

    Both are attributes, so a compiled layer takes the one as an input and gives the other as an output, in one graph.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype  # of the arithmetic
        self._output: Tensor | None = None
        self._routing: Routing | None = None

    def forward(self, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        # Copies, since the model may change its tensors in place.
        self._routing = Routing(hidden.to(self._dtype, copy=True), choices, weights.to(torch.float32, copy=True))
        if self._output is None:
            return torch.zeros_like(hidden)
        return self._output.to(hidden.dtype, copy=True)

    def take_routing(self) -> Routing:
        """That of the last call. It is then forgotten, since it holds on to the layer's activations."""
        routing = self._routing
        assert routing is not None, "the layer has not called its experts"
        self._routing = None
        return routing

    @contextmanager
    def answering(self, output: Tensor | None) -> Iterator[None]:
        self._output = output
        try:
            yield
        finally:
            self._output = None
            self._routing = None
