"""Finds the order in which a model calls its layers, and the wiring between them.

The model runs on rows of one token. Each stubbed call answers with NaN in a row of its own and zeros in the others, so
the rows in which a later argument has NaN say which outputs it was computed from.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from megatrain_cli.errors import UnsupportedError
from megatrain_cli.models import hf_patches
from megatrain_cli.models.config_settings import refuse_layerdrop
from megatrain_cli.models.layer_stub import LayerStub, PrologueOver, by_place
from megatrain_cli.models.wiring.spec import EMBEDDED, FIRST_INPUT, Junction, Place, Wiring


@dataclass(frozen=True)
class _Call:
    layer: nn.Module
    arguments: dict[Place, Any]
    output: Tensor
    detached: bool


def trace_wiring(model: Any, layers: Sequence[nn.Module], stub: LayerStub) -> tuple[list[nn.Module], Wiring | None]:
    """The layer of each call, and the wiring, which is None where each call simply takes the output of the last.

    A module with weights that works on the layers' outputs between two calls counts as a layer, and is stubbed too.
    """
    first = _Probe(model, layers, stub, rows=1)
    first.run()
    if first.calls[0].output.ndim != 3:  # a hidden state of several streams must pass straight on
        return [call.layer for call in first.calls], None
    between = first.modules_between()
    count = len(first.calls) + sum(module in between for module, _ in first.fed)
    probe = _Probe(model, layers, stub, rows=count - EMBEDDED, between=between)
    probe.run()
    wiring = probe.wiring()
    hf_patches.replace_forward(between, stub.forward_bare)
    return [call.layer for call in probe.calls], wiring


class _CheapLinear(TorchFunctionMode):
    """Passes NaN through a linear function with no matmul, which would spread a stand-in out to its full size."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.linear:
            return args[0].sum(-1, keepdim=True) * args[0].new_zeros(len(args[1]))
        return func(*args, **(kwargs or {}))


class _Probe:
    """One call of the model, and the stub's mode during it. With a single row, that row serves for every output."""

    def __init__(
        self, model: Any, layers: Sequence[nn.Module], stub: LayerStub, rows: int, between: Sequence[nn.Module] = ()
    ) -> None:
        self._model = model
        self._layers = layers
        self._stub = stub
        self._rows = rows
        self._between = between
        self._entered = layers[0]
        self._embedded_shape: tuple[int, ...] = ()
        self._head_input = torch.empty(0)
        self.calls: list[_Call] = []
        # The other modules with weights that were given a layer's output, each with the number of calls before it.
        self.fed: list[tuple[nn.Module, int]] = []

    def run(self) -> None:
        model = self._model
        with ExitStack() as hooks, _CheapLinear(), torch.enable_grad(), torch.random.fork_rng(devices=[]):
            for layer in self._layers:
                hooks.enter_context(layer.register_forward_pre_hook(self._enter_layer))
            for module in _other_weighted_modules(model, set(self._layers)):
                hooks.enter_context(module.register_forward_hook(self._leave_module, with_kwargs=True))
            hooks.enter_context(model.get_input_embeddings().register_forward_hook(self._leave_embedding))
            if (head := model.get_output_embeddings()) is not None:
                hooks.enter_context(head.register_forward_pre_hook(self._enter_head))
            self._stub.mode = self
            with suppress(PrologueOver):
                ids = torch.zeros(self._rows, 1, dtype=torch.int64)
                self._head_input = model(input_ids=ids, use_cache=False).logits
        if not {call.layer for call in self.calls}.issuperset(self._layers):
            refuse_layerdrop(model.config)  # or a layer that was dropped this time would be left out for good
        if not self.calls:
            raise UnsupportedError("it calls none of its layers")

    def answer(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        arguments = by_place(args, kwargs)
        return self._note_call(
            self._entered, arguments, like=self.calls[0].arguments[0] if self.calls else arguments[0]
        )

    def _note_call(self, layer: nn.Module, arguments: dict[Place, Any], like: Tensor) -> Tensor:
        output = self._marked(len(self.calls), like)
        self.calls.append(_Call(layer, arguments, output, detached=not torch.is_grad_enabled()))
        return output

    def _marked(self, value: int, like: Tensor) -> Tensor:
        marked = torch.zeros(like.shape)
        marked[value % self._rows] = torch.nan
        return marked

    def _enter_layer(self, layer: nn.Module, _args: Any) -> None:
        self._entered = layer

    def _leave_module(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        if module in self._between:
            return self._note_call(module, by_place(args, kwargs), like=output)
        if isinstance(output, Tensor) and any(tensor.isnan().any() for tensor in _floats_in((args, kwargs))):
            self.fed.append((module, len(self.calls)))
        return output

    def _leave_embedding(self, _module: nn.Module, _args: Any, output: Tensor) -> Tensor:
        self._embedded_shape = tuple(output.shape[2:])
        return output if self._rows == 1 else self._marked(EMBEDDED, output)

    def _enter_head(self, _module: nn.Module, args: Any) -> None:
        self._head_input = args[0]
        raise PrologueOver

    def modules_between(self) -> list[nn.Module]:
        fed = dict.fromkeys(module for module, calls_before in self.fed if 0 < calls_before < len(self.calls))
        inner = {part for module in fed for part in module.modules() if part is not module}
        return [module for module in fed if module not in inner]

    def wiring(self) -> Wiring | None:
        calls = self.calls
        remade = [self._remade(index) for index in range(len(calls))]
        needs = [
            self._sources([call.arguments[place] for place in places])
            for call, places in zip(calls, remade, strict=True)
        ]
        needs.append(self._sources(self._head_input))
        carried = []
        needed: set[int] = set()
        for index in reversed(range(len(needs))):
            needed |= needs[index]
            carried.append((index - 1, *sorted(value for value in needed if value < index - 1)))
        carried.reverse()
        detached = frozenset(index for index, call in enumerate(calls) if call.detached)
        if not any(remade) and not detached and len(carried[-1]) == 1:
            return None
        shapes = {index: tuple(call.output.shape[2:]) for index, call in enumerate(calls)}
        shapes |= {FIRST_INPUT: tuple(calls[0].arguments[0].shape[2:]), EMBEDDED: self._embedded_shape}
        junctions = {}
        for index, places in enumerate(remade):
            keeps_shape = shapes[index - 1] == shapes[index] == shapes[FIRST_INPUT]
            if places or carried[index][1:] != carried[index + 1][1:] or not keeps_shape:
                junctions[index] = Junction(index, places)
        return Wiring(shapes, tuple(carried), junctions, detached)

    def _remade(self, index: int) -> tuple[Place, ...]:
        """The arguments of a call that neither the prologue nor the last call gives as they are."""
        if index == 0:
            return ()
        places = []
        for place, argument in self.calls[index].arguments.items():
            if place == 0:
                is_remade = not argument.is_set_to(self.calls[index - 1].output)
            else:
                is_remade = bool(self._sources(argument) - {EMBEDDED})
            if is_remade:
                places.append(place)
        return tuple(places)

    def _sources(self, arguments: Any) -> set[int]:
        """The values that these were computed from."""
        sources = set()
        for tensor in _floats_in(arguments):
            if not tensor.isnan().any():
                continue
            if tensor.ndim < 2 or len(tensor) != self._rows:
                raise UnsupportedError("between its layers, it does not keep its tokens apart")
            rows = tensor.isnan().flatten(1).any(1).nonzero()[:, 0].tolist()
            sources |= {row if row < len(self.calls) else row - self._rows for row in rows}
        return sources


def _floats_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.is_floating_point()]


def _other_weighted_modules(module: nn.Module, layers: set[nn.Module]) -> list[nn.Module]:
    """The modules with parameters that are neither in a layer nor around one."""
    if module in layers:
        return []
    if layers.isdisjoint(module.modules()):
        return [part for part in module.modules() if list(part.parameters())]
    return [part for child in module.children() for part in _other_weighted_modules(child, layers)]
