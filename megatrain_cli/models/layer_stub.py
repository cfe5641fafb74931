"""Stands in for every layer's `forward`, so that a call of the whole model runs all but its layers."""

from collections.abc import MutableMapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from torch import Tensor

from megatrain_cli.models.wiring.spec import Junction, Place


@dataclass(frozen=True)
class Returned:
    """Stands for what a layer returns beside the hidden state, where the model passes that on to a later layer."""

    place: int  # in the layer's output

    @property
    def key(self) -> str:
        """Where `LayerCall.shared` has the latest such value."""
        return f"output {self.place}"


@dataclass(frozen=True)
class LayerCall:
    """The arguments that the model gives a layer, after the hidden state."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    shared_keyword: str | None = None  # of a mapping in which a layer leaves tensors for later ones
    shared: dict[Any, Any] = field(default_factory=dict)  # what earlier layers have left there, or have returned
    # These two are for a model with a `Wiring`.
    junction: Junction | None = None
    detached: bool = False

    def with_arguments(self, others: dict[Place, Any]) -> "LayerCall":
        """The call with some of its arguments replaced."""
        args = tuple(others.get(place, value) for place, value in enumerate(self.args, start=1))
        return replace(self, args=args, kwargs={key: others.get(key, value) for key, value in self.kwargs.items()})

    def arguments(self, shared: dict[Any, Any]) -> tuple[list[Any], dict[str, Any]]:
        """The arguments to call the layer with. `shared` is a copy of that field, which the layer may add to."""

        def filled_in(value: Any) -> Any:
            return shared.get(value.key) if isinstance(value, Returned) else value

        kwargs = {keyword: filled_in(value) for keyword, value in self.kwargs.items()}
        if self.shared_keyword is not None:
            kwargs[self.shared_keyword] = shared
        return [filled_in(value) for value in self.args], kwargs


def by_place(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Place, Any]:
    """A layer's arguments by position or keyword, with the hidden state at 0 however it was given."""
    arguments: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
    if not args:
        arguments[0] = arguments.pop("hidden_states")
    return arguments


class PrologueOver(Exception):
    """Ends a call of the model early, once it has shown what was wanted."""


class StubMode(Protocol):
    """What the stub does when it is called."""

    def answer(self, args: tuple[Any, ...], kwargs: dict[str, Any], /) -> Tensor:
        """The hidden state to return."""


class Recorder:
    """The stub's mode for the prologue: it notes each layer's arguments, and the first one's input."""

    hidden: Tensor

    def __init__(self, layer_count: int) -> None:
        self._layer_count = layer_count
        self.calls: list[LayerCall] = []

    def answer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        hidden: Tensor = args[0] if args else kwargs.pop("hidden_states")
        shared = next((key for key, value in kwargs.items() if isinstance(value, MutableMapping) and not value), None)
        self.calls.append(LayerCall(args[1:], {key: kwargs[key] for key in kwargs if key != shared}, shared))
        if len(self.calls) == self._layer_count:
            self.hidden = hidden
            raise PrologueOver
        return hidden


class Replayer:
    """The stub's mode for the epilogue: it gives the model a hidden state that was made elsewhere."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden

    def answer(self, _args: tuple[Any, ...], _kwargs: dict[str, Any]) -> Tensor:
        return self.hidden


class LayerStub:
    """What the model calls in place of each layer. It has a mode only during a call of the model."""

    def __init__(self) -> None:
        self.mode: StubMode | None = None
        self.output_length = 0  # of the tuple that the model expects from a layer, or 0 for a bare tensor
        self.passed_on: tuple[Returned, ...] = ()  # the parts of that tuple that the model gives to later layers

    def forward_bare(self, *args: Any, **kwargs: Any) -> Tensor:
        """Stands in for a module that returns one tensor, whatever the layers do."""
        assert self.mode is not None
        return self.mode.answer(args, kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        hidden = self.forward_bare(*args, **kwargs)
        if not self.output_length:
            return hidden
        output: list[Any] = [hidden, *[None] * (self.output_length - 1)]
        for returned in self.passed_on:
            output[returned.place] = returned
        return tuple(output)
