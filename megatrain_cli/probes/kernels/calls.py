"""Finds what a model asks of the kernels, by passing a few tokens through its layers with weights of zero.

The operations that have kernels only note their arguments, and answer with zeros.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from megatrain_cli.core.capabilities import Kernel
from megatrain_cli.core.layout import TensorLayout
from megatrain_cli.engine.layer_runner import mixed_precision
from megatrain_cli.models import hf_patches
from megatrain_cli.models.ops.attention.dispatch import CURRENT_CALL, attend
from megatrain_cli.models.ops.attention.sparse.take_over import selection_of
from megatrain_cli.models.ops.documents import describe_documents
from megatrain_cli.models.ops.experts.block import run_experts
from megatrain_cli.models.ops.experts.gates import Gate
from megatrain_cli.models.ops.recurrent.call import RecurrentCall, announcing
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.state.unit_state import shaped_as

_TOKENS = 8
_LARGEST_WRITABLE = 2**16  # values of a weight. A model may change a small one in place


class Operand(NamedTuple):
    """A tensor's shape, less any axis of tokens, and its dtype."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def by_token(cls, tensor: Tensor) -> "Operand":
        return cls(tuple(tensor.shape[1:]), tensor.dtype)


@dataclass(frozen=True)
class AttentionCall:
    """The heads of softmax attention, and how it scores."""

    heads: int
    key_heads: int
    head_size: int
    value_size: int
    window: int | None
    softcap: float | None
    has_sinks: bool
    keys_and_values: tuple[Tensor, ...] = field(default=(), compare=False, repr=False)  # later layers may reuse them


@dataclass(frozen=True)
class ConvolutionCall:
    """A short convolution with SiLU. Its inputs may be some columns of a wider matrix."""

    channels: int
    taps: int
    dilation: int
    dtype: torch.dtype
    first_column: int
    matrix_width: int


@dataclass(frozen=True)
class RecurrenceCall:
    """A call of a function in rules.py."""

    kernel: Kernel
    operands: tuple[Operand, ...]  # those with an axis of tokens, in the function's order
    state_shape: tuple[int, ...]


@dataclass(frozen=True)
class ExpertsCall:
    """A call of a block of stacked experts."""

    block: nn.Module = field(compare=False, repr=False)
    weights: tuple[tuple[str, Operand, bool], ...]  # each one's name, and last whether it is trained
    gate: Gate | None
    hidden: Operand
    routing_weights: Operand


Call = AttentionCall | ConvolutionCall | RecurrenceCall | ExpertsCall


class _Noting(TorchFunctionMode):
    """Notes the calls. It also skips the linear layers, whose matmuls would copy each weight out in full."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function is torch.nn.functional.linear and len(args) > 1:
            return function(args[0], args[1][:1]).new_zeros(*args[0].shape[:-1], len(args[1]))
        if function is torch.ops.megatrain.two_products.default:  # a linear layer with an adapter
            return args[0].new_zeros(len(args[0]), len(args[1]))
        if function is torch.ops.megatrain.convolution.default:
            return self._convolve(*args)
        if function is torch.ops.megatrain.recurrence.default:
            return self._recur(*args)
        return function(*args, **(kwargs or {}))

    def _convolve(self, inputs: Tensor, taps: Tensor, _starts: Tensor, dilation: int) -> Tensor:
        if inputs.stride(1) != 1:
            inputs = inputs.contiguous()
        width = inputs.stride(0)
        first_column = int(inputs.storage_offset()) % width
        self.calls.append(ConvolutionCall(inputs.shape[1], len(taps) - 1, dilation, inputs.dtype, first_column, width))
        return inputs.new_zeros(inputs.shape)

    def _recur(
        self, inputs: list[Tensor], _weights: list[Tensor], state: Tensor, _boundaries: Tensor, rule: str
    ) -> tuple[Tensor, Tensor]:
        value, query, key, decay, *others = inputs
        kernel = {
            "delta rule": Kernel.DELTA_RULE if decay.ndim == 2 else Kernel.CHANNEL_DELTA_RULE,
            "decayed attention": Kernel.DECAYED_ATTENTION,
            "selective scan": Kernel.SELECTIVE_SCAN,
        }[rule]
        operands = tuple(map(Operand.by_token, (query, key, value, decay, *others)))
        self.calls.append(RecurrenceCall(kernel, operands, tuple(state.shape)))
        return torch.zeros_like(value), state

    def attend(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **others: Any
    ) -> tuple[Tensor, None]:
        rows, heads, columns, head_size = query.shape
        scoring = others.get("sliding_window"), others.get("softcap"), others.get("s_aux") is not None
        call = AttentionCall(heads, key.shape[1], head_size, value.shape[3], *scoring, (key, value))
        documents = others.get("documents") or CURRENT_CALL.documents
        assert documents is not None, "the model hands no keywords down to its layers"
        selection = selection_of(module, attention_mask, documents, others)
        if selection is None:
            self.calls.append(call)
        elif selection.dense_length and not call.has_sinks:  # only queries that see all their keys get a fast kernel
            self.calls.append(replace(call, key_heads=heads))
        device = query.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
        return value.new_zeros(rows, columns, heads, call.value_size, dtype=dtype), None

    def run_experts(self, block: Any, hidden: Tensor, _choices: Tensor, routing_weights: Tensor) -> Tensor:
        weights = tuple(
            (name, Operand(tuple(weight.shape), weight.dtype), weight.requires_grad)
            for name, weight in block.state_dict(keep_vars=True).items()
        )
        operands = map(Operand.by_token, (hidden, routing_weights))
        self.calls.append(ExpertsCall(block, weights, block.fused_gate, *operands))
        return torch.zeros_like(hidden)


@contextmanager
def _noting() -> Iterator[list[Call]]:
    noting = _Noting()
    hf_patches.register_backend(noting.attend, noting.run_experts)
    try:
        with noting:
            yield noting.calls
    finally:
        hf_patches.register_backend(attend, run_experts)


def find_calls(model: StreamedModel, device: torch.device, dtype: torch.dtype, *, decoding: bool) -> list[Call]:
    """The distinct calls that the layers make. In `decoding` they run the model's own recurrences."""
    return list(dict.fromkeys(chain.from_iterable(calls_by_layer(model, device, dtype, decoding=decoding))))


def calls_by_layer(
    model: StreamedModel, device: torch.device, dtype: torch.dtype, *, decoding: bool = False
) -> list[list[Call]]:
    """Each layer's calls, in order."""
    # The convolution is an operator only as a kernel, and the recurrences are one operator only as twins.
    kernels = frozenset([Kernel.CONVOLUTION])
    documents = describe_documents([_TOKENS], False, device, widest_flash_head=0, reference=False, kernels=kernels)
    positions = torch.arange(_TOKENS, device=device)[None]
    with (
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.no_grad(),
        mixed_precision(device, dtype),
        _noting() as calls,
    ):
        hidden, arguments = model.prologue(torch.zeros_like(positions), positions, documents)
        shared: dict[Any, Any] = {}
        by_layer = []
        for index, (layer, unit) in enumerate(zip(model.layers, model.layout.layers, strict=True)):
            recurrent = RecurrentCall(documents) if model.layout.carried_sizes[index] and not decoding else None
            with model.bound(unit, [_zeros(tensor, device, dtype) for tensor in unit.tensors]), announcing(recurrent):
                layer_input = hidden.new_zeros(hidden.shape, dtype=torch.float32)
                shared |= model.run_layer(layer, layer_input, replace(arguments[index], shared=shared)).written
            by_layer.append(calls.copy())
            calls.clear()
    return by_layer


def _zeros(tensor: TensorLayout, device: torch.device, dtype: torch.dtype) -> Tensor:
    """A weight in the dtype that the engine lends it in. A large one takes no memory."""
    if tensor.is_bias or not tensor.is_matrix:
        dtype = torch.float32
    if tensor.size <= _LARGEST_WRITABLE or tensor.integer_dtype:
        return shaped_as(tensor, torch.zeros(tensor.size, dtype=dtype, device=device))
    return torch.zeros((), dtype=dtype, device=device).expand(tensor.shape)
