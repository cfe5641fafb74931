"""Stands in for every layer's `forward`, so that a call of the whole model runs all but its layers."""

from collections.abc import MutableMapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class LayerCall:
    """The arguments that follow the hidden state."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # Some models pass a mapping in which a layer leaves tensors for later ones. Its keyword, and what it holds by now.
    shared_keyword: str | None = None
    shared: dict[Any, Any] = field(default_factory=dict)


class PrologueOver(Exception):
    pass


class LayerStub:
    """While `calls` is a list, it notes the layers' arguments. Otherwise it hands on `hidden`, made elsewhere."""

    def __init__(self, layer_count: int) -> None:
        self.layer_count = layer_count
        self.outputs = 0  # the length of the tuple that the model expects from a layer, or 0 for a bare tensor
        self.hidden: Tensor | None = None
        self.calls: list[LayerCall] | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.calls is not None:
            self.hidden = args[0] if args else kwargs.pop("hidden_states")
            shared = next(
                (key for key, value in kwargs.items() if isinstance(value, MutableMapping) and not value), None
            )
            self.calls.append(LayerCall(args[1:], {key: kwargs[key] for key in kwargs if key != shared}, shared))
            if len(self.calls) == self.layer_count:
                raise PrologueOver
        return (self.hidden, *[None] * (self.outputs - 1)) if self.outputs else self.hidden
