"""A short causal convolution of each channel alone, with a bias and an activation."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from megatrain_cli.core.capabilities import Kernel
from megatrain_cli.models import hf_patches
from megatrain_cli.models.ops.documents import Documents

_KERNEL_TAPS = 4  # a shorter convolution gets taps of zero


def convolve(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    dilation: int,
    documents: Documents,
    earlier: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Convolves [tokens, channels] with [channels, taps], summing in fp32. No token sees another document's.

    A chunk of a long row also gets `earlier`, the inputs that it reaches back to, in fp32. With the output, it then
    returns those for the next chunk.
    """
    tokens = len(inputs)
    reach = (weight.shape[1] - 1) * dilation
    starts = documents.starts
    if earlier is not None:
        inputs = torch.cat([earlier.to(inputs.dtype), inputs])
        starts = pad(starts, (reach, 0))
    if Kernel.CONVOLUTION in documents.kernels and activation in ("silu", "swish") and weight.shape[1] <= _KERNEL_TAPS:
        last_row = weight.new_zeros(len(weight)) if bias is None else bias
        taps = pad(weight.float(), (_KERNEL_TAPS - weight.shape[1], 0)).t()
        output = _by_kernel(inputs, torch.cat([taps, last_row.float()[None]]), starts, dilation)
    else:
        output = _plainly(inputs, weight, bias, activation, starts, dilation)
    if earlier is None:
        return output, None
    return output[reach:], inputs[tokens:].to(torch.float32, copy=True)


def _plainly(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, starts: Tensor, dilation: int
) -> Tensor:
    """A sum of shifted inputs, which the compiler fuses."""
    tokens = len(inputs)
    taps = weight.float().unbind(-1)
    reach = (len(taps) - 1) * dilation
    padded = pad(inputs, (0, 0, reach, 0))
    positions = torch.arange(tokens, dtype=torch.int32, device=inputs.device) - starts
    output = inputs * taps[-1]
    for first, tap in zip(range(0, reach, dilation), taps[:-1], strict=True):
        output = output + padded[first : first + tokens].where(positions[:, None] >= reach - first, 0) * tap
    if bias is not None:
        output = output + bias
    if activation is not None:
        output = hf_patches.activation_named(activation)(output)
    return output.to(inputs.dtype)


@torch.library.custom_op("megatrain::convolution", mutates_args=())
def _by_kernel(inputs: Tensor, taps: Tensor, starts: Tensor, dilation: int) -> Tensor:
    from megatrain_cli.models.ops.recurrent import triton_convolution  # a CPU's torch comes without Triton

    return triton_convolution.forward(_by_token(inputs), taps.contiguous(), starts, dilation)


@_by_kernel.register_fake
def _shape_of_output(inputs: Tensor, *_: Any) -> Tensor:
    return inputs.new_empty(inputs.shape)


@torch.library.custom_op("megatrain::convolution_gradients", mutates_args=())
def _gradients(inputs: Tensor, taps: Tensor, starts: Tensor, dilation: int, grad_output: Tensor) -> list[Tensor]:
    from megatrain_cli.models.ops.recurrent import triton_convolution

    return triton_convolution.gradients(
        _by_token(inputs), taps.contiguous(), starts, dilation, grad_output.contiguous()
    )


@_gradients.register_fake
def _shapes_of_gradients(inputs: Tensor, taps: Tensor, *_: Any) -> list[Tensor]:
    return [inputs.new_empty(inputs.shape), taps.new_empty(taps.shape)]


def _by_token(inputs: Tensor) -> Tensor:
    """Each token's channels side by side. Some columns of a wider projection need no copy."""
    return inputs if inputs.stride(1) == 1 else inputs.contiguous()


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.dilation = inputs
    ctx.save_for_backward(*tensors)


def _backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(*context.saved_tensors, context.dilation, grad_output.contiguous()), None, None


_by_kernel.register_autograd(_backward, setup_context=_save_inputs)
