"""Linear modules whose three matmuls run in FP8, while their weight's cast is lent to them.

Inputs and gradients have a scale for each token, and the weight has one. The weight's gradient sums over tokens, so
its operands can have no such scales. It takes the input's codes as they are, and moves their scales to the gradient:

    grad_weight = (grad_output * input_scales).T @ input_codes

The operators are ours, so the compiler sees one graph on every device, and none of cuBLAS's rules for sizes.
"""

from typing import Any

import torch
from torch import Tensor, nn

from megatrain_cli.models import hf_patches
from megatrain_cli.models.ops.adapted_linear import StreamedAdaptedLinear
from megatrain_cli.models.ops.fp8.casts import CastRows, CastWeight, cast_rows, row_scales
from megatrain_cli.models.ops.fp8.matmuls import empty_transposed, matmuls_of
from megatrain_cli.models.ops.linear import StreamedLinear, project


@torch.library.custom_op("megatrain::fp8_output_into", mutates_args=("output",))
def _output_into(output: Tensor, codes: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor) -> None:
    matmuls_of(codes.device).output_into(output, CastRows(codes.contiguous(), scales), weight, weight_scales)


def _empty_product(codes: Tensor, weight: Tensor) -> Tensor:
    return codes.new_empty(codes.shape[0], weight.shape[0], dtype=torch.bfloat16)


@torch.library.custom_op("megatrain::fp8_output", mutates_args=())
def _output(codes: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor) -> Tensor:
    output = _empty_product(codes, weight)
    matmuls_of(codes.device).output_into(output, CastRows(codes.contiguous(), scales), weight, weight_scales)
    return output


@torch.library.custom_op("megatrain::fp8_transposed", mutates_args=())
def _transposed(codes: Tensor) -> Tensor:
    return matmuls_of(codes.device).transposed(codes.contiguous())


@torch.library.custom_op("megatrain::fp8_input_gradient", mutates_args=())
def _input_gradient(codes: Tensor, weight_transposed: Tensor, weight_scales: Tensor) -> Tensor:
    return matmuls_of(codes.device).input_gradient(codes.contiguous(), weight_transposed, weight_scales)


@torch.library.custom_op("megatrain::fp8_both_gradients", mutates_args=("total",))
def _both_gradients(
    grad_output: Tensor,
    weight_transposed: Tensor,
    weight_scales: Tensor,
    scales: Tensor,
    total: Tensor,
    inputs_transposed: Tensor,
    input_scales: Tensor,
) -> Tensor:
    """As `_input_gradient`, and adds the weight's gradient to `total`."""
    matmuls = matmuls_of(total.device)
    codes = matmuls.add_weight_gradient(total, grad_output.contiguous(), scales, inputs_transposed, input_scales)
    return matmuls.input_gradient(codes, weight_transposed, weight_scales)


_output.register_fake(lambda codes, scales, weight, weight_scales: _empty_product(codes, weight))
_transposed.register_fake(lambda codes: empty_transposed(codes))
_input_gradient.register_fake(lambda codes, weight, weight_scales: _empty_product(codes, weight))
_both_gradients.register_fake(lambda grad_output, weight, *others: _empty_product(grad_output, weight))


class _Fp8Linear(torch.autograd.Function):
    """Gives a linear function's output, which is made already, its gradients.

    `rows` is there only to get its own. Where it needs none, `trained_weight` has autograd still come this way.
    """

    @staticmethod
    def forward(
        context: Any,
        rows: Tensor,
        bias: Tensor | None,
        product: Tensor,
        weight_transposed: Tensor | None,
        weight_scales: Tensor,
        inputs_transposed: Tensor | None,
        input_scales: Tensor | None,
        total: Tensor | None,
        trained_weight: Tensor | None,
    ) -> Tensor:
        context.save_for_backward(weight_transposed, weight_scales, inputs_transposed, input_scales)
        context.total = total  # not saved, or autograd would object when a second call of the module has added to it
        context.dtype = rows.dtype
        # A copy, since the model may change it in place. The compiler leaves that out.
        return product.clone() if bias is None else product + bias.to(product.dtype)

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        weight_transposed, weight_scales, inputs_transposed, input_scales = context.saved_tensors
        weight = weight_transposed, weight_scales
        grad_rows = None
        if context.total is not None:
            scales = row_scales(grad_output)
            unscaled = _both_gradients(grad_output, *weight, scales, context.total, inputs_transposed, input_scales)
            grad_rows = (unscaled * scales).to(context.dtype)
        elif context.needs_input_grad[0]:
            codes, scales = cast_rows(grad_output)
            grad_rows = (_input_gradient(codes, *weight) * scales).to(context.dtype)
        grad_bias = grad_output.sum(0, dtype=torch.float32) if context.needs_input_grad[1] else None
        return grad_rows, grad_bias, None, None, None, None, None, None, None


def _written_once(tensor: Tensor) -> Tensor:
    """Has the compiler put it in memory. Otherwise it would write a copy for each operator that reads it."""
    return tensor.as_strided(tensor.shape, tensor.stride())


class LatestInput:
    """The cast of the last input that a layer's modules got, so that those with the same input cast it once.

    No model changes such an input in place between them: autograd would refuse that of plain linear modules.
    """

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._input: Tensor | None = None
        self._cast: CastRows | None = None
        self._transposed: Tensor | None = None

    def cast(self, input: Tensor) -> CastRows:
        if self._cast is None or self._input is not input:
            self._input = input
            self._cast = CastRows(*map(_written_once, cast_rows(input.detach().reshape(-1, input.shape[-1]))))
            self._transposed = None
        return self._cast

    def transposed(self) -> Tensor:
        assert self._cast is not None
        if self._transposed is None:
            self._transposed = _transposed(self._cast.codes)
        return self._transposed


class Fp8Linear(StreamedLinear):
    """A projection that computes in FP8 while it has `weight_fp8`, and otherwise in its weight's dtype."""

    weight_fp8: CastWeight | None
    latest_input: LatestInput

    def forward(self, input: Tensor) -> Tensor:
        if self.weight_fp8 is None or input.numel() == 0:
            return super().forward(input)
        return self._in_fp8(input, self.weight_fp8).view(*input.shape[:-1], self.out_features)

    def _in_fp8(self, input: Tensor, weight: CastWeight) -> Tensor:
        """The output, as a matrix. A buffer keeps it without the bias."""
        codes, scales = self.latest_input.cast(input)
        product = self.take_buffer(input)
        if product is None:
            product = _output(codes, scales, weight.codes, weight.scales)
        elif not self.filled:
            _output_into(product, codes, scales, weight.codes, weight.scales)
        rows = input.reshape(-1, self.in_features)
        total = self.gradient_sum if torch.is_grad_enabled() else None
        saved = (None, None) if total is None else (self.latest_input.transposed(), scales)
        trained_weight = None if total is None or rows.requires_grad else self.weight
        operands = weight.transposed, weight.scales, *saved
        output: Tensor = _Fp8Linear.apply(rows, self.bias, product, *operands, total, trained_weight)
        return output


class Fp8AdaptedLinear(Fp8Linear, StreamedAdaptedLinear):
    """The same with an adapter, whose own thin matmuls stay in the weights' dtype."""

    def _in_fp8(self, input: Tensor, weight: CastWeight) -> Tensor:
        rows = input.to(self.weight.dtype).reshape(-1, self.in_features)
        dropped = self.after_dropout(rows)
        narrow = project(rows if dropped is None else dropped, self.lora_A, self.lora_A_sum)
        return super()._in_fp8(input, weight) + project(narrow * self.lora_scale, self.lora_B, self.lora_B_sum)


def take_over_in_fp8(projection: nn.Module, latest_input: LatestInput) -> None:
    subclass = Fp8AdaptedLinear if isinstance(projection, StreamedAdaptedLinear) else Fp8Linear
    module = hf_patches.swap_class(projection, subclass)
    module.weight_fp8 = None
    module.latest_input = latest_input
