"""Takes over a model's plain linear modules, where nearly all of its arithmetic is.

A projection adds its weight's gradient straight to the fp32 sum. In a layer it can also leave its output in a buffer,
which the recompute then reads in place of doing the matmul again.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from megatrain_cli.core.capabilities import Kernel
from megatrain_cli.hardware.device import features_of
from megatrain_cli.models import hf_patches
from megatrain_cli.models.lora.modules import AdaptedLinear
from megatrain_cli.models.ops.attention.saved import AttentionBuffer
from megatrain_cli.models.ops.experts.spec import is_in_an_expert


@torch.library.custom_op("megatrain::add_weight_gradient", mutates_args=("total",))
def _add_weight_gradient(total: Tensor, grad_output: Tensor, inputs: Tensor) -> None:
    if grad_output.dtype == total.dtype:
        total.addmm_(grad_output.t(), inputs)
    elif Kernel.MIXED_MATMUL in features_of(total.device).kernels:
        torch.addmm(total, grad_output.t(), inputs, out_dtype=total.dtype, out=total)
    else:  # no kernel mixes the two dtypes
        total.add_(grad_output.t() @ inputs)


@torch.library.custom_op("megatrain::linear_into", mutates_args=("output",))
def _linear_into(output: Tensor, rows: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if bias is None:
        torch.mm(rows, weight.t(), out=output)
    else:
        torch.addmm(bias, rows, weight.t(), out=output)


class MatmulBackend:
    """The matmuls of a linear module, in the weights' dtype. Another arithmetic would be a subclass."""

    def forward(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Must be differentiable: autograd calls it directly where there is no gradient sum and no buffer."""
        return linear(inputs, weight, bias)

    def forward_into(self, output: Tensor, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        _linear_into(output, inputs, weight, bias)

    def input_gradient(self, grad_output: Tensor, weight: Tensor) -> Tensor:
        return grad_output @ weight

    def add_weight_gradient(self, total: Tensor, grad_output: Tensor, inputs: Tensor) -> None:
        _add_weight_gradient(total, grad_output, inputs)


_PLAIN_MATMULS = MatmulBackend()


class _Linear(torch.autograd.Function):
    """A linear function that adds its weight's gradient to `total`, if any. `known` is its output, if that was kept.

    It works on matrices: a model may change the output in place, which autograd forbids of a view made in here.
    """

    @staticmethod
    def forward(
        context: Any,
        inputs: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        total: Tensor | None,
        known: Tensor | None,
        backend: MatmulBackend,
    ) -> Tensor:
        context.save_for_backward(None if total is None else inputs, weight)
        context.total = total  # not saved, or autograd would object when a second call of the module has added to it
        context.backend = backend
        if known is not None:
            return known.clone()  # the model may change it in place. The compiler leaves the copy out
        return backend.forward(inputs, weight, None if bias is None else bias.to(weight.dtype))

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        # In this order, or the compiler would write `grad_output` out once for each matmul.
        grad_inputs = context.backend.input_gradient(grad_output, weight) if context.needs_input_grad[0] else None
        if context.total is not None:
            context.backend.add_weight_gradient(context.total, grad_output, inputs)
        grad_bias = grad_output.sum(0, dtype=torch.float32) if context.needs_input_grad[2] else None
        return grad_inputs, None, grad_bias, None, None, None


def project(rows: Tensor, weight: Tensor, total: Tensor | None) -> Tensor:
    """rows @ weight.T, whose backward adds the weight's gradient to `total`, if any."""
    output: Tensor = _Linear.apply(rows, weight, None, total, None, _PLAIN_MATMULS)
    return output


class StreamedLinear(nn.Linear):
    """A linear module that we have taken over. The model calls it, so what else it needs comes as attributes."""

    backend: MatmulBackend
    gradient_sum: Tensor | None  # set by `StreamedModel.bound`
    # Set by `keeping`. The buffer is [tokens, width], for the output of its next call alone.
    buffer: Tensor | None
    filled: bool

    def forward(self, input: Tensor) -> Tensor:
        buffer = self.take_buffer(input)
        if buffer is None and self.gradient_sum is None:
            return self.backend.forward(input, self.weight, self.bias)
        rows = input.to(self.weight.dtype) if torch.is_autocast_enabled(input.device.type) else input
        rows = rows.reshape(-1, self.in_features)
        if buffer is None or self.filled:
            output: Tensor = _Linear.apply(rows, self.weight, self.bias, self.gradient_sum, buffer, self.backend)
        else:
            bias = None if self.bias is None else self.bias.to(buffer.dtype)
            self.backend.forward_into(buffer, rows, self.weight, bias)
            output = buffer.clone()
        return output.view(*input.shape[:-1], len(self.weight))  # of a vocabulary shard, fewer than out_features

    def take_buffer(self, inputs: Tensor) -> Tensor | None:
        """The buffer for this call's output. There is none if the module does not run once for each token."""
        buffer = self.buffer
        self.buffer = None
        return buffer if buffer is not None and buffer.shape[0] == inputs.shape[:-1].numel() else None


_Projection = TypeVar("_Projection", bound=StreamedLinear)
_OUR_LINEARS = StreamedLinear, AdaptedLinear


def plain_linears(module: nn.Module) -> dict[str, nn.Linear]:
    """The linear modules in it, by name, but for subclasses, which may compute something else."""
    linears = ((name, part) for name, part in module.named_modules() if isinstance(part, nn.Linear))
    return {name: part for name, part in linears if type(part) is nn.Linear or isinstance(part, _OUR_LINEARS)}


def worth_keeping(layer: nn.Module, hidden_size: int) -> list[nn.Linear]:
    """The projections whose outputs are worth keeping.

    Not an expert's, which sees only some tokens, nor the feed-forward block's last, which backward seldom reads, nor
    those of sparse attention's parts, which get a document at a time.
    """
    return [
        module
        for name, module in plain_linears(layer).items()
        if not is_in_an_expert(name)
        and not re.search(r"\b(indexer|compressor)\.", name)
        and (re.search("att(entio)?n|mamba", name) or not module.in_features > module.out_features == hidden_size)
    ]


def o_proj(layer: nn.Module, hidden_size: int) -> nn.Linear | None:
    """The projection that ends attention or a recurrence. No other saves more arithmetic for the size of its output."""
    narrow = [module for module in worth_keeping(layer, hidden_size) if module.out_features == hidden_size]
    return max(reversed(narrow), key=lambda module: module.in_features, default=None)


def take_over(module: nn.Module, backend: MatmulBackend = _PLAIN_MATMULS) -> None:
    """Makes projections of the plain linear modules in `module`, but for any that a transform has made so already."""
    for plain in plain_linears(module).values():
        if type(plain) is nn.Linear:
            make_projection(plain, StreamedLinear, backend)


def make_projection(
    module: nn.Module, subclass: type[_Projection], backend: MatmulBackend = _PLAIN_MATMULS
) -> _Projection:
    projection = hf_patches.swap_class(module, subclass)
    projection.backend = backend
    projection.gradient_sum = None
    projection.buffer = None
    projection.filled = False
    return projection


# The buffers of selective activation checkpointing, which the code calls keeping: each for one operation's output.
Kept = dict[nn.Linear | AttentionBuffer, Tensor]


@contextmanager
def keeping(buffers: Kept, *, filled: bool) -> Iterator[None]:
    """For one call of a layer, makes its operations write their outputs to these buffers, or if `filled` read them."""
    operations: dict[Any, Tensor] = buffers
    for operation, buffer in operations.items():
        operation.buffer = buffer
        operation.filled = filled
    try:
        yield
    finally:
        for operation in operations:
            operation.buffer = None
            operation.filled = False
