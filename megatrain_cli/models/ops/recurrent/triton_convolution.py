"""Triton kernels for the convolution of convolution.py, with its bias and SiLU. Import this only where Triton is.

A program goes along a run of tokens for a block of channels, with the last three inputs in registers, so it reads each
value once. With a dilation, a run has every so many tokens. The compiler's code for the same is ten times slower.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs
# Triton reads a kernel's annotations itself, and has no Python type for a pointer.

import triton
import triton.language as tl
from torch import Tensor

_RUN = 64  # tokens
_BLOCK = 256  # channels
_WARPS = 2


def _grid(inputs: Tensor, dilation: int) -> tuple[int, int]:
    tokens, channels = inputs.shape
    return triton.cdiv(tokens, _RUN * dilation) * dilation, triton.cdiv(channels, _BLOCK)


def forward(inputs: Tensor, taps: Tensor, starts: Tensor, dilation: int) -> Tensor:
    """The output. `taps` is fp32: four rows from the oldest on, then the bias. A token's channels are contiguous."""
    output = inputs.new_empty(inputs.shape)
    sizes = *inputs.shape, inputs.stride(0), dilation, _RUN, _BLOCK
    _forward[_grid(inputs, dilation)](inputs, taps, starts, output, *sizes, num_warps=_WARPS)
    return output


def gradients(inputs: Tensor, taps: Tensor, starts: Tensor, dilation: int, grad_output: Tensor) -> list[Tensor]:
    """Those of the inputs and the taps."""
    grid = _grid(inputs, dilation)
    grad_inputs = inputs.new_empty(inputs.shape)
    grad_taps = taps.new_empty(grid[0], *taps.shape)  # atomic additions would come in no fixed order
    sizes = *inputs.shape, inputs.stride(0), dilation, _RUN, _BLOCK
    _backward[grid](inputs, taps, starts, grad_output, grad_inputs, grad_taps, *sizes, num_warps=_WARPS)
    return [grad_inputs, grad_taps.sum(0)]


@triton.jit
def _row(matrix, row, stride, columns, wanted):
    return tl.load(matrix + tl.cast(row, tl.int64) * stride + columns, wanted, 0.0).to(tl.float32)


@triton.jit
def _load_taps(taps, channels, columns):
    """The taps by how far back each reaches, and the bias."""
    inside = columns < channels
    return (
        _row(taps, 3, channels, columns, inside),
        _row(taps, 2, channels, columns, inside),
        _row(taps, 1, channels, columns, inside),
        _row(taps, 0, channels, columns, inside),
        _row(taps, 4, channels, columns, inside),
    )


@triton.jit
def _begin_run(inputs, starts, tokens, channels, stride, columns, dilation: tl.constexpr, run: tl.constexpr):
    """The run's first token, and the three inputs before it, which are zero before its document's start."""
    first = tl.program_id(0) // dilation * (run * dilation) + tl.program_id(0) % dilation
    position = first - tl.load(starts + first, first < tokens, first)
    inside = columns < channels
    return (
        first,
        _row(inputs, first - dilation, stride, columns, inside & (position >= dilation)),
        _row(inputs, first - 2 * dilation, stride, columns, inside & (position >= 2 * dilation)),
        _row(inputs, first - 3 * dilation, stride, columns, inside & (position >= 3 * dilation)),
    )


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    inputs,
    taps,
    starts,
    output,
    tokens,
    channels: tl.constexpr,
    stride: tl.constexpr,
    dilation: tl.constexpr,
    run: tl.constexpr,
    block: tl.constexpr,
):
    columns = tl.program_id(1) * block + tl.arange(0, block)
    tap_0, tap_1, tap_2, tap_3, bias = _load_taps(taps, channels, columns)
    first, back_1, back_2, back_3 = _begin_run(inputs, starts, tokens, channels, stride, columns, dilation, run)
    for step in tl.range(0, run, num_stages=4):
        token = first + step * dilation
        wanted = (columns < channels) & (token < tokens)
        position = token - tl.load(starts + token, token < tokens, 0)
        current = _row(inputs, token, stride, columns, wanted)
        back_1 = tl.where(position >= dilation, back_1, 0.0)
        back_2 = tl.where(position >= dilation, back_2, 0.0)
        back_3 = tl.where(position >= dilation, back_3, 0.0)
        total = bias + tap_0 * current + tap_1 * back_1 + tap_2 * back_2 + tap_3 * back_3
        tl.store(output + tl.cast(token, tl.int64) * channels + columns, total * tl.sigmoid(total), wanted)
        back_3 = back_2
        back_2 = back_1
        back_1 = current


@triton.jit(do_not_specialize=["tokens"])
def _backward(
    inputs,
    taps,
    starts,
    grad_output,
    grad_inputs,
    grad_taps,
    tokens,
    channels: tl.constexpr,
    stride: tl.constexpr,
    dilation: tl.constexpr,
    run: tl.constexpr,
    block: tl.constexpr,
):
    columns = tl.program_id(1) * block + tl.arange(0, block)
    inside = columns < channels
    tap_0, tap_1, tap_2, tap_3, bias = _load_taps(taps, channels, columns)
    first, back_1, back_2, back_3 = _begin_run(inputs, starts, tokens, channels, stride, columns, dilation, run)
    grad_back_1 = tl.zeros_like(bias)
    grad_back_2 = tl.zeros_like(bias)
    grad_back_3 = tl.zeros_like(bias)
    grad_tap_0 = tl.zeros_like(bias)
    grad_tap_1 = tl.zeros_like(bias)
    grad_tap_2 = tl.zeros_like(bias)
    grad_tap_3 = tl.zeros_like(bias)
    grad_bias = tl.zeros_like(bias)
    # An input's gradient is whole only three steps later, so this goes that far into the next program's run.
    for step in tl.range(0, run + 3, num_stages=4):
        token = first + step * dilation
        position = token - tl.load(starts + token, token < tokens, 0)
        current = _row(inputs, token, stride, columns, inside & (token < tokens))
        back_1 = tl.where(position >= dilation, back_1, 0.0)
        back_2 = tl.where(position >= dilation, back_2, 0.0)
        back_3 = tl.where(position >= dilation, back_3, 0.0)
        total = bias + tap_0 * current + tap_1 * back_1 + tap_2 * back_2 + tap_3 * back_3
        sigmoid = tl.sigmoid(total)
        gradient = _row(grad_output, token, channels, columns, inside & (token < tokens))
        gradient *= sigmoid * (1 + total * (1 - sigmoid))
        done = token - 3 * dilation
        whole = grad_back_3 + tl.where(position >= 3 * dilation, tap_3 * gradient, 0.0)
        tl.store(
            grad_inputs + tl.cast(done, tl.int64) * channels + columns, whole, inside & (step >= 3) & (done < tokens)
        )
        grad_back_3 = grad_back_2 + tl.where(position >= 2 * dilation, tap_2 * gradient, 0.0)
        grad_back_2 = grad_back_1 + tl.where(position >= dilation, tap_1 * gradient, 0.0)
        grad_back_1 = tap_0 * gradient
        counted = tl.where(step < run, gradient, 0.0)
        grad_tap_0 += counted * current
        grad_tap_1 += counted * back_1
        grad_tap_2 += counted * back_2
        grad_tap_3 += counted * back_3
        grad_bias += counted
        back_3 = back_2
        back_2 = back_1
        back_1 = current
    places = grad_taps + tl.program_id(0).to(tl.int64) * (5 * channels) + columns
    tl.store(places, grad_tap_3, inside)
    tl.store(places + channels, grad_tap_2, inside)
    tl.store(places + 2 * channels, grad_tap_1, inside)
    tl.store(places + 3 * channels, grad_tap_0, inside)
    tl.store(places + 4 * channels, grad_bias, inside)
