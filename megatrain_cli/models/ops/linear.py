"""Takes over a model's plain linear modules, where nearly all of its arithmetic is.

A projection adds its weight's gradient straight to the fp32 sum. In a layer it can also leave its output in a buffer,
which the recompute then reads in place of doing the matmul again.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from megatrain_cli.hardware.device import features_of
from megatrain_cli.models import hf_patches
from megatrain_cli.models.ops.attention.saved import AttentionBuffer


@torch.library.custom_op("megatrain::add_weight_gradient", mutates_args=("total",))
def _add_weight_gradient(total: Tensor, grad_output: Tensor, inputs: Tensor) -> None:
    left = grad_output.t()
    right = inputs
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif features_of(total.device).has_mixed_matmul:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:  # no kernel mixes the two dtypes
        total.add_(left @ right)


@torch.library.custom_op("megatrain::linear_into", mutates_args=("output",))
def _linear_into(output: Tensor, rows: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if bias is None:
        torch.mm(rows, weight.t(), out=output)
    else:
        torch.addmm(bias, rows, weight.t(), out=output)


class _Linear(torch.autograd.Function):
    """`total` takes the weight's gradient, and is None if the weight is frozen. `known` is the output, if kept.

    It works on matrices: a model may change the output in place, which autograd forbids of a view made in here.
    """

    @staticmethod
    def forward(
        context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, total: Tensor | None, known: Tensor | None
    ) -> Tensor:
        context.save_for_backward(None if total is None else inputs, weight)
        context.total = total  # not saved, or autograd would object when a second call of the module has added to it
        if known is not None:
            return known.clone()  # the model may change it in place. The compiler leaves the copy out
        return linear(inputs, weight, None if bias is None else bias.to(weight.dtype))

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight) = context.saved_tensors
        total = context.total
        # In this order, or the compiler would write `upstream` out once for each matmul.
        of_inputs = grad_output @ weight if context.needs_input_grad[0] else None
        if total is not None:
            _add_weight_gradient(total, grad_output, inputs)
        of_bias = grad_output.sum(0, dtype=torch.float32) if context.needs_input_grad[2] else None
        return of_inputs, None, of_bias, None, None


class Projection(nn.Linear):
    gradient_sum: Tensor | None
    buffer: Tensor | None  # [tokens, width], for the output of its next call alone
    filled: bool

    def forward(self, input: Tensor) -> Tensor:
        buffer = self.buffer
        self.buffer = None
        if buffer is not None and buffer.shape[0] != input.shape[:-1].numel():
            buffer = None  # it does not run once for each token
        if buffer is None and self.gradient_sum is None:
            return linear(input, self.weight, self.bias)
        rows = input.to(self.weight.dtype) if torch.is_autocast_enabled(input.device.type) else input
        rows = rows.reshape(-1, self.in_features)
        if buffer is None or self.filled:
            output: Tensor = _Linear.apply(rows, self.weight, self.bias, self.gradient_sum, buffer)
        else:
            _linear_into(buffer, rows, self.weight, None if self.bias is None else self.bias.to(buffer.dtype))
            output = buffer.clone()
        return output.view(*input.shape[:-1], len(self.weight))  # of a head in parts, fewer than out_features


def plain_linears(module: nn.Module) -> dict[str, nn.Linear]:
    """A subclass may compute something else."""
    named = module.named_modules()
    return {name: own for name, own in named if isinstance(own, nn.Linear) and type(own) in (nn.Linear, Projection)}


def worth_keeping(layer: nn.Module, hidden_size: int) -> list[nn.Linear]:
    """Not an expert, which sees only some tokens, nor the feed-forward block's output, which backward seldom reads."""
    return [
        own
        for name, own in plain_linears(layer).items()
        if "expert" not in name
        and (re.search("att(entio)?n", name) or not own.in_features > own.out_features == hidden_size)
    ]


def o_proj(layer: nn.Module, hidden_size: int) -> nn.Linear | None:
    """The one that ends attention. No other saves more arithmetic for the size of its output."""
    narrow = [own for own in worth_keeping(layer, hidden_size) if own.out_features == hidden_size]
    return max(reversed(narrow), key=lambda own: own.in_features, default=None)


def take_over(model: nn.Module) -> None:
    for own in plain_linears(model).values():
        hf_patches.swap_class(own, Projection)
        vars(own).update(gradient_sum=None, buffer=None, filled=False)


Kept = dict[nn.Linear | AttentionBuffer, Tensor]


@contextmanager
def keeping(buffers: Kept, *, filled: bool) -> Iterator[None]:
    """For one call of a layer. Its parts write their outputs to these buffers, or if `filled` read them."""
    for part, buffer in buffers.items():
        vars(part).update(buffer=buffer, filled=filled)
    try:
        yield
    finally:
        for part in buffers:
            vars(part).update(buffer=None, filled=False)
