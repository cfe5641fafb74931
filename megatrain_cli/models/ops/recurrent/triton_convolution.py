"""Triton kernels for the convolution of convolution.py, with its bias and SiLU. Import this only where Triton is.

The compiler writes the sums before the SiLU out in fp32, and their gradients too. These move only bf16.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs
# Triton reads a kernel's annotations itself, and knows no Python type for a pointer.

import torch
import triton
import triton.language as tl
from torch import Tensor

_TOKENS = 32
_CHANNELS = 128
_WARPS = 4


@triton.jit
def _rows(matrix, stride, tokens, wanted, channels, WIDTH: tl.constexpr):
    """Some channels of some tokens, in fp32, with zeros for the tokens that are not wanted."""
    places = matrix + tokens[:, None].to(tl.int64) * stride + channels[None, :]
    return tl.load(places, wanted[:, None] & (channels[None, :] < WIDTH), 0.0).to(tl.float32)


@triton.jit
def _store_rows(matrix, tokens, token_count, channels, tile, WIDTH: tl.constexpr):
    places = matrix + tokens[:, None].to(tl.int64) * WIDTH + channels[None, :]
    tl.store(places, tile.to(matrix.dtype.element_ty), (tokens[:, None] < token_count) & (channels[None, :] < WIDTH))


@triton.jit
def _tap(taps, tap, channels, WIDTH: tl.constexpr):
    return tl.load(taps + tap * WIDTH + channels, channels < WIDTH, 0.0)[None, :]


@triton.jit
def _sums(
    inputs, stride, taps, tokens, positions, channels, WIDTH: tl.constexpr, TAPS: tl.constexpr, DILATION: tl.constexpr
):
    total = tl.zeros((tokens.shape[0], channels.shape[0]), tl.float32) + _tap(taps, TAPS, channels, WIDTH)
    for tap in tl.static_range(TAPS):
        back = (TAPS - 1 - tap) * DILATION
        shifted = _rows(inputs, stride, tokens - back, positions >= back, channels, WIDTH)
        total += shifted * _tap(taps, tap, channels, WIDTH)
    return total


@triton.jit
def _positions(starts, tokens, token_count):
    """Each token's place in its document, or -1 past the last."""
    return tl.where(tokens < token_count, tokens - tl.load(starts + tokens, tokens < token_count, 0), -1)


@triton.jit(do_not_specialize=["token_count"])
def _forward(
    inputs, stride, taps, starts, output, token_count,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, DILATION: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    positions = _positions(starts, tokens, token_count)
    sums = _sums(inputs, stride, taps, tokens, positions, channels, WIDTH, TAPS, DILATION)
    _store_rows(output, tokens, token_count, channels, sums * tl.sigmoid(sums), WIDTH)


@triton.jit(do_not_specialize=["token_count"])
def _back_to_sums_and_taps(
    inputs, stride, taps, starts, grad_output, grad_sums, grad_taps, token_count,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, DILATION: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    positions = _positions(starts, tokens, token_count)
    sums = _sums(inputs, stride, taps, tokens, positions, channels, WIDTH, TAPS, DILATION)
    gate = tl.sigmoid(sums)
    gradient = _rows(grad_output, WIDTH, tokens, positions >= 0, channels, WIDTH) * gate * (1 + sums * (1 - gate))
    _store_rows(grad_sums, tokens, token_count, channels, gradient, WIDTH)
    share = grad_taps + tl.program_id(0).to(tl.int64) * (TAPS + 1) * WIDTH + channels
    tl.store(share + TAPS * WIDTH, tl.sum(gradient, 0), channels < WIDTH)
    for tap in tl.static_range(TAPS):
        back = (TAPS - 1 - tap) * DILATION
        shifted = _rows(inputs, stride, tokens - back, positions >= back, channels, WIDTH)
        tl.store(share + tap * WIDTH, tl.sum(gradient * shifted, 0), channels < WIDTH)


@triton.jit(do_not_specialize=["token_count"])
def _back_to_inputs(
    grad_sums, taps, starts, grad_inputs, token_count,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, DILATION: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    total = tl.zeros((TOKENS, CHANNELS), tl.float32)
    for tap in tl.static_range(TAPS):
        ahead = (TAPS - 1 - tap) * DILATION
        reaches_back = _positions(starts, tokens + ahead, token_count) >= ahead
        shifted = _rows(grad_sums, WIDTH, tokens + ahead, reaches_back, channels, WIDTH)
        total += shifted * _tap(taps, tap, channels, WIDTH)
    _store_rows(grad_inputs, tokens, token_count, channels, total, WIDTH)


def _launch_settings(inputs: Tensor, taps: Tensor, dilation: int) -> tuple[tuple[int, int], dict[str, int]]:
    """The grid, and the sizes. Nothing is tuned, and no size depends on the tokens."""
    tokens, width = inputs.shape
    grid = triton.cdiv(tokens, _TOKENS), triton.cdiv(width, _CHANNELS)
    sizes = {"WIDTH": width, "TAPS": len(taps) - 1, "DILATION": dilation, "TOKENS": _TOKENS, "CHANNELS": _CHANNELS}
    return grid, sizes | {"num_warps": _WARPS}


def forward(inputs: Tensor, taps: Tensor, starts: Tensor, dilation: int) -> Tensor:
    """The output. `taps` is fp32, with a row for each and then the bias. A token's channels must be contiguous."""
    grid, sizes = _launch_settings(inputs, taps, dilation)
    output = inputs.new_empty(inputs.shape)
    _forward[grid](inputs, inputs.stride(0), taps, starts, output, len(inputs), **sizes)
    return output


def gradients(inputs: Tensor, taps: Tensor, starts: Tensor, dilation: int, grad_output: Tensor) -> list[Tensor]:
    """Those of the inputs and the taps."""
    grid, sizes = _launch_settings(inputs, taps, dilation)
    tokens = len(inputs)
    grad_sums = torch.empty_like(grad_output)
    grad_taps = taps.new_empty(grid[0], *taps.shape)  # atomic additions would come in no fixed order
    _back_to_sums_and_taps[grid](
        inputs, inputs.stride(0), taps, starts, grad_output, grad_sums, grad_taps, tokens, **sizes
    )
    grad_inputs = inputs.new_empty(inputs.shape)
    _back_to_inputs[grid](grad_sums, taps, starts, grad_inputs, tokens, **sizes)
    return [grad_inputs, grad_taps.sum(0)]
