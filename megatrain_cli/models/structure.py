"""Finds a model's parts by watching one call of it, with its layers stubbed and zeros for its other weights."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from megatrain_cli.errors import UnsupportedError, one_line
from megatrain_cli.models.layer_stub import LayerStub, Replayer, Returned, by_place
from megatrain_cli.models.wiring.layers import depths_of
from megatrain_cli.models.wiring.replay import blank_output
from megatrain_cli.models.wiring.spec import Wiring
from megatrain_cli.models.wiring.trace import trace_wiring

_ROWS = 1
_COLUMNS = 7
_TAKES_ONLY_A_SHAPE = re.compile(r"new_.*|.*_like|.*_as")


@dataclass(frozen=True)
class HiddenShape:
    """What the model has before and after its axes of rows and columns. The engine has [rows, columns, width]."""

    before: tuple[int, ...]
    after: tuple[int, ...]

    def to_model(self, hidden: Tensor) -> Tensor:
        if not self.before and len(self.after) == 1:
            return hidden
        axis = len(self.before)
        return hidden.view(*hidden.shape[:2], *self.before, *self.after).movedim((0, 1), (axis, axis + 1)).contiguous()

    def to_engine(self, hidden: Tensor) -> Tensor:
        if not self.before and len(self.after) == 1:
            return hidden
        axis = len(self.before)
        return hidden.movedim((axis, axis + 1), (0, 1)).flatten(2)


@dataclass(frozen=True)
class ModelStructure:
    """What a call of the model shows of its parts outside the layers."""

    layers: list[nn.Module]  # one for each call, so a module may come several times
    depths: list[int | None]  # the place of each in the model's own list, which the config's settings by layer go by
    wiring: Wiring | None
    hidden: HiddenShape
    # The weights that are read before the layers, those of them that are not only looked up, and those read after.
    prologue: set[Tensor]
    dense: set[Tensor]
    epilogue: set[Tensor]
    token_tables: dict[Tensor, int]  # those that the prologue looks up by the tokens, with the rows for one token
    argument_width: int  # for one token, of the layers' other arguments that need a gradient
    shares_state: bool  # the layers get a mapping in which to leave tensors for later ones
    passed_on: tuple[Returned, ...]  # what a layer returns, beside the hidden state, that a later one is given
    vocab_size: int
    edits_logits: bool
    reshapes_to_input: bool  # after the layers, so that it takes only as many tokens as it was given ids

    @property
    def state_width(self) -> int:
        """For one token, of the engine's hidden state."""
        return self.wiring.width if self.wiring else math.prod(self.hidden.before + self.hidden.after)


def trace_structure(
    model: Any, layers: Sequence[nn.Module], layer_stub: LayerStub, weights: set[Tensor]
) -> ModelStructure:
    """Finds the model's structure, and tells the stub what to return. `weights` are those outside the layers."""
    failures: list[Exception] = []
    # A model that computes with a layer's further outputs fails on stand-ins for them, but may accept None.
    for output_length, stand_ins in ((0, 0), (2, 1), (2, 0), (1, 0), (3, 2), (3, 0), (4, 3), (4, 0)):
        layer_stub.output_length = output_length
        layer_stub.passed_on = tuple(Returned(1 + index) for index in range(stand_ins))
        try:
            called, wiring = trace_wiring(model, layers, layer_stub)
            structure = _watch(model, called, wiring, layer_stub, weights)
        except Exception as error:  # the model's own code, given the wrong kind of output by its layers
            failures.append(error)
        else:
            layer_stub.passed_on = structure.passed_on
            return structure
        finally:
            layer_stub.mode = None
    if isinstance(failures[0], UnsupportedError):
        raise failures[0]
    raise UnsupportedError(f"it does not run without its layers ({one_line(failures[0])})") from failures[0]


def reads_one_row(func: Callable[..., Any], args: Sequence[Any]) -> bool:
    """Whether the call is like `table[7, :]`, which is how Gemma 4 gets its padding's embedding."""
    if func is not Tensor.__getitem__ or not isinstance(args[0], nn.Parameter) or args[0].ndim != 2:
        return False
    index = args[1]
    return type(index) is tuple and list(map(type, index)) == [int, slice] and index[0] >= 0 and index[1] == slice(None)


class _Watcher(TorchFunctionMode):
    """Notes which of the weights are read, and how."""

    def __init__(self, weights: set[Tensor]) -> None:
        super().__init__()
        self._weights = weights
        self.read: set[Tensor] = set()
        self.dense: set[Tensor] = set()
        self.last_product: Tensor | None = None
        self.from_tokens: set[Tensor] = set()  # what is computed from the ids that are put here first
        self.rows_looked_up: Counter[Tensor] = Counter()  # by such ids, in each table

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.linear:  # a real one would spread the zeros out to the matrix's full size
            result = args[0].new_zeros(*args[0].shape[:-1], len(args[1])).requires_grad_().clone()
            self.last_product = result
        else:
            result = func(*args, **(kwargs or {}))
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):  # asking for a dtype is no use of a weight
            read = {leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)} & self._weights
            self.read |= read
            if func is not nn.functional.embedding and not reads_one_row(func, args):
                self.dense |= read
        self._follow_tokens(func, args, result)
        return result

    def _follow_tokens(self, func: Callable[..., Any], args: Sequence[Any], result: Any) -> None:
        if self.from_tokens.isdisjoint(leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)):
            return
        if func is nn.functional.embedding:
            self.rows_looked_up[args[1]] += args[0].numel()
        elif not _TAKES_ONLY_A_SHAPE.fullmatch(getattr(func, "__name__", "")):
            self.from_tokens.update(leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor))


def _watch(
    model: Any, layers: list[nn.Module], wiring: Wiring | None, layer_stub: LayerStub, weights: set[Tensor]
) -> ModelStructure:
    before = _Watcher(weights)
    after = _Watcher(weights)
    called: list[nn.Module] = []
    inputs: list[Tensor] = []
    arguments: list[Any] = []
    with ExitStack() as hooks, ExitStack() as watching, torch.enable_grad(), torch.random.fork_rng(devices=[]):

        def enter_layer(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            others = by_place(args, kwargs)
            hidden = others.pop(0)
            index = len(called)
            if wiring is None and inputs and not hidden.is_set_to(inputs[0]):  # Gemma 4 takes a slice that is all of it
                raise UnsupportedError("it changes the hidden state between its layers")
            layer_stub.mode = Replayer(blank_output(wiring, index, hidden) if wiring else hidden)
            inputs.append(hidden)
            called.append(layer)
            remade = wiring.remade(index) if wiring else ()
            arguments.extend(value for place, value in others.items() if place not in remade)
            if len(called) == len(layers):
                watching.close()
                watching.enter_context(after)

        for layer in set(layers):
            hooks.enter_context(layer.register_forward_pre_hook(enter_layer, with_kwargs=True))
        ids = torch.zeros(_ROWS, _COLUMNS, dtype=torch.int64)
        before.from_tokens.add(ids)
        watching.enter_context(before)
        logits = model(input_ids=ids, position_ids=torch.arange(_COLUMNS)[None], use_cache=False).logits
    if called != layers:
        raise UnsupportedError("it does not always call the same layers in the same order")
    shape = tuple(inputs[0].shape)
    axis = next((axis for axis in range(len(shape) - 2) if shape[axis : axis + 2] == (_ROWS, _COLUMNS)), None)
    if axis is None:
        raise UnsupportedError(f"its hidden state, of shape {list(shape)}, has no axes for rows and tokens")
    needing = {leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor) and leaf.requires_grad}
    return ModelStructure(
        layers=layers,
        depths=depths_of(model, layers),
        wiring=wiring,
        hidden=HiddenShape(shape[:axis], shape[axis + 2 :]),
        prologue=before.read,
        dense=before.dense,
        epilogue=after.read,
        token_tables={table: math.ceil(rows / ids.numel()) for table, rows in before.rows_looked_up.items()},
        argument_width=math.ceil(sum(leaf.numel() for leaf in needing) / ids.numel()),
        shares_state=any(hasattr(argument, "keys") and not argument for argument in arguments),
        passed_on=tuple(dict.fromkeys(argument for argument in arguments if isinstance(argument, Returned))),
        vocab_size=logits.shape[-1],
        edits_logits=after.last_product is None or logits.data_ptr() != after.last_product.data_ptr(),
        reshapes_to_input=wiring is None and _reshapes_to_input(model, ids[:, :1]),
    )


def _reshapes_to_input(model: Any, fewer_ids: Tensor) -> bool:
    try:
        with _Watcher(set()), torch.random.fork_rng(devices=[]):
            return bool(model(input_ids=fewer_ids, use_cache=False).logits.shape[:-1].numel() != _ROWS * _COLUMNS)
    except RuntimeError:
        return True
