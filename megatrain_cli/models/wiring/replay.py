"""Does a model's work between its layers, by running its own forward with stubs that answer from the carried values.

That work treats each token alone, so each gets a row of its own, which needs no positions and no square mask.
"""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from megatrain_cli.models.layer_stub import LayerCall, LayerStub, PrologueOver, Recorder, by_place
from megatrain_cli.models.wiring.spec import EMBEDDED, FIRST_INPUT, Place, Wiring


class WiredRecorder(Recorder):
    """The stub's mode for the prologue of a wired model. It leaves out the arguments that are to be remade."""

    def __init__(self, wiring: Wiring) -> None:
        super().__init__(len(wiring.carried) - 1)
        self._wiring = wiring
        self._values: dict[int, Tensor] = {}

    def embedded(self, output: Tensor) -> Tensor:
        self._values[EMBEDDED] = output
        return output.clone()  # the model may change it in place

    def answer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        index = len(self.calls)
        first_input = self._values.setdefault(FIRST_INPUT, by_place(args, kwargs)[0])
        try:
            super().answer(args, kwargs)
        finally:  # the last call ends by raising
            call = self.calls[index].with_arguments(dict.fromkeys(self._wiring.remade(index)))
            junction = self._wiring.junctions.get(index)
            self.calls[index] = replace(call, junction=junction, detached=index in self._wiring.detached)
        return blank_output(self._wiring, index, first_input)

    def first_state(self) -> Tensor:
        """The hidden state before the first layer."""
        first_input = self._values[FIRST_INPUT]
        blank = first_input.new_zeros((), dtype=torch.float32).expand(*first_input.shape[:2], self._wiring.width)
        return _written_over(blank, [self._values[value] for value in self._wiring.carried[0]])


class _WiredReplayer:
    """The stub's mode for the work before one call, or before the head. What is not carried is not needed there."""

    arguments: dict[Place, Any]

    def __init__(self, wiring: Wiring, values: dict[int, Tensor], until: int) -> None:
        self._wiring = wiring
        self._values = values
        self._until = until
        self._calls = 0

    def embedded(self, output: Tensor) -> Tensor:
        return self._values[EMBEDDED].clone() if EMBEDDED in self._values else output

    def answer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        index = self._calls
        self._calls += 1
        if index == self._until:
            self.arguments = by_place(args, kwargs)
            raise PrologueOver
        if index in self._values:
            return self._values[index]
        return blank_output(self._wiring, index, self._values[self._until - 1])


def blank_output(wiring: Wiring, index: int, like: Tensor) -> Tensor:
    """Zeros in the shape of a call's output, for the rows and columns of `like`."""
    return like.new_zeros(()).expand(*like.shape[:2], *wiring.shapes[index])


class WiredState:
    """Takes a layer's inputs out of the hidden state of a wired model, and puts its output in. The latest is first."""

    def __init__(self, model: Any, stub: LayerStub, wiring: Wiring) -> None:
        self.wiring = wiring
        self._model = model
        self._stub = stub
        self._hidden_size = wiring.width_of(FIRST_INPUT)
        model.get_input_embeddings().register_forward_hook(self._leave_embedding)

    def _leave_embedding(self, _module: nn.Module, _args: Any, output: Tensor) -> Tensor:
        mode = self._stub.mode
        assert isinstance(mode, WiredRecorder | _WiredReplayer)
        return mode.embedded(output)

    def inputs(self, state: Tensor, call: LayerCall) -> tuple[Tensor, LayerCall]:
        """The layer's hidden state, and its call with all the arguments."""
        if call.junction is None:
            return state[..., : self._hidden_size].contiguous(), call
        index = call.junction.index
        latest = self._values(state, index)[index - 1].contiguous()
        if not call.junction.remade:
            return latest, call
        replayer = self._replayer(state.flatten(0, 1), index)
        with suppress(PrologueOver):
            self._run_model(replayer, state.flatten(0, 1))
        remade = {place: replayer.arguments[place] for place in call.junction.remade}
        remade = tree_map_only(Tensor, lambda rows: rows.reshape(*state.shape[:2], *rows.shape[2:]), remade)
        return remade.get(0, latest).contiguous(), call.with_arguments(remade)

    def after(self, state: Tensor, call: LayerCall, output: Tensor) -> Tensor:
        """The state after a call."""
        if call.detached:
            output = output.detach()
        if call.junction is None:
            return _written_over(state, [output])
        index = call.junction.index
        values = self._values(state, index) | {index: output}
        return _written_over(state, [values[value] for value in self.wiring.carried[index + 1]])

    def logits(self, states: Tensor) -> Tensor:
        """From the last state of any tokens, as [tokens, width]."""
        logits: Tensor = self._run_model(self._replayer(states, len(self.wiring.carried) - 1), states).logits
        return logits[:, 0]

    def _replayer(self, states: Tensor, until: int) -> _WiredReplayer:
        return _WiredReplayer(self.wiring, self._values(states[:, None], until), until)

    def _run_model(self, replayer: _WiredReplayer, states: Tensor) -> Any:
        self._stub.mode = replayer
        try:
            return self._model(input_ids=states.new_zeros(states.shape[0], 1, dtype=torch.int64), use_cache=False)
        finally:
            self._stub.mode = None

    def _values(self, state: Tensor, index: int) -> dict[int, Tensor]:
        values = {}
        start = 0
        for value in self.wiring.carried[index]:
            stop = start + self.wiring.width_of(value)
            values[value] = state[..., start:stop].unflatten(-1, self.wiring.shapes[value])
            start = stop
        return values


def _written_over(state: Tensor, values: Iterable[Tensor]) -> Tensor:
    """A copy of the state that starts with these values."""
    parts = [value.flatten(2).to(state.dtype) for value in values]
    return torch.cat([*parts, state[..., sum([part.shape[-1] for part in parts]) :]], -1)
