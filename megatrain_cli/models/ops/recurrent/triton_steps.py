"""Triton kernels for steps.py. Import this only where Triton is.

A program reads a tile of one sequence's state, and writes it back. Each has a barrier between the two, since another
thread may write a value than the one that read it.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs
# Triton reads a kernel's annotations itself, and knows no Python type for a pointer.

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE_VALUES = 4096  # of a state


@triton.jit
def _state_of(states, places, place_size, start):
    return states + tl.load(places + tl.program_id(0)).to(tl.int64) * place_size + start


@triton.jit
def _vector(matrix, row, columns, WIDTH: tl.constexpr):
    """Part of a row of a contiguous matrix, in fp32, with zeros outside it."""
    return tl.load(matrix + row.to(tl.int64) * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32)


@triton.jit
def _convolve(
    inputs, weight, output, states, places, place_size, start,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, DILATION: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    reach: tl.constexpr = (TAPS - 1) * DILATION
    sequence = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    tokens = tl.arange(0, TOKENS)[:, None]
    inside = (tokens <= reach) & (channels[None, :] < WIDTH)
    held = _state_of(states, places, place_size, start) + tokens * WIDTH + channels[None, :]
    earlier = tl.load(held, inside & (tokens < reach), 0.0)
    window = tl.where(tokens == reach, _vector(inputs, sequence, channels, WIDTH)[None, :], earlier)
    taps = tl.load(weight + channels[None, :] * TAPS + tokens // DILATION, inside & (tokens % DILATION == 0), 0.0)
    tl.store(output + sequence * WIDTH + channels, tl.sum(window * taps.to(tl.float32), 0), channels < WIDTH)
    tl.debug_barrier()
    tl.store(held - WIDTH, window, inside & (tokens > 0))


@triton.jit
def _recur(
    query, key, value, log_decay, beta, output, states, places, place_size, start,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    DECAYS_CHANNELS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(1)
    row = tl.program_id(0).to(tl.int64) * HEADS + head
    key_row = row // (HEADS // KEY_HEADS)
    keys = tl.arange(0, KEYS)
    values = tl.program_id(2) * VALUES + tl.arange(0, VALUES)
    inside = (keys[:, None] < KEY_SIZE) & (values[None, :] < VALUE_SIZE)
    held = (
        _state_of(states, places, place_size, start) + (head * KEY_SIZE + keys[:, None]) * VALUE_SIZE + values[None, :]
    )
    state = tl.load(held, inside, 0.0)
    if DECAYS_CHANNELS:
        state *= tl.exp(_vector(log_decay, row, keys, KEY_SIZE))[:, None]
    else:
        state *= tl.exp(tl.load(log_decay + row))
    its_key = _vector(key, key_row, keys, KEY_SIZE)[:, None]
    written = _vector(value, row, values, VALUE_SIZE)
    if beta is not None:
        written = tl.load(beta + row).to(tl.float32) * (written - tl.sum(its_key * state, 0))
    state += its_key * written[None, :]
    read = tl.sum(_vector(query, key_row, keys, KEY_SIZE)[:, None] * state, 0)
    tl.store(output + row * VALUE_SIZE + values, read.to(output.dtype.element_ty), values < VALUE_SIZE)
    tl.debug_barrier()
    tl.store(held, state, inside)


@triton.jit
def _scan(
    query, key, value, time_step, rates, output, states, places, place_size, start,
    WIDTH: tl.constexpr, KEY_SIZE: tl.constexpr, CHANNELS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    sequence = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    keys = tl.arange(0, KEYS)
    inside = (channels[:, None] < WIDTH) & (keys[None, :] < KEY_SIZE)
    offsets = channels[:, None] * KEY_SIZE + keys[None, :]
    held = _state_of(states, places, place_size, start) + offsets
    steps = _vector(time_step, sequence, channels, WIDTH)
    written = steps * _vector(value, sequence, channels, WIDTH)
    state = tl.load(held, inside, 0.0) * tl.exp(steps[:, None] * tl.load(rates + offsets, inside, 0.0).to(tl.float32))
    state += written[:, None] * _vector(key, sequence, keys, KEY_SIZE)[None, :]
    read = tl.sum(state * _vector(query, sequence, keys, KEY_SIZE)[None, :], 1)
    tl.store(output + sequence * WIDTH + channels, read.to(output.dtype.element_ty), channels < WIDTH)
    tl.debug_barrier()
    tl.store(held, state, inside)


def _tile(whole: int, cut: int) -> tuple[int, int]:
    """The sides of a tile that spans all of one axis, and part of another."""
    side = triton.next_power_of_2(whole)
    return side, min(triton.next_power_of_2(cut), max(1, _TILE_VALUES // side))


def convolve(inputs: Tensor, weight: Tensor, dilation: int, states: Tensor, start: int, places: Tensor) -> Tensor:
    width, taps = weight.shape
    tokens, channels = _tile((taps - 1) * dilation + 1, min(width, 512))
    output = inputs.new_empty(inputs.shape, dtype=torch.float32)
    _convolve[len(inputs), triton.cdiv(width, channels)](
        inputs.contiguous(), weight.contiguous(), output, states, places.contiguous(), states.stride(0), start,
        WIDTH=width, TAPS=taps, DILATION=dilation, TOKENS=tokens, CHANNELS=channels,
    )  # fmt: skip
    return output


def recur(operands: list[Tensor], states: Tensor, start: int, places: Tensor) -> Tensor:
    """The delta rule, or with no beta among the contiguous `operands`, decayed attention."""
    query, key, value, log_decay, *beta = operands
    sequences, heads, value_size = value.shape
    _, key_heads, key_size = key.shape
    keys, values = _tile(key_size, value_size)
    output = torch.empty_like(value)
    _recur[sequences, heads, triton.cdiv(value_size, values)](
        query, key, value, log_decay, beta[0] if beta else None, output, states, places.contiguous(), states.stride(0),
        start, HEADS=heads, KEY_HEADS=key_heads, KEY_SIZE=key_size, VALUE_SIZE=value_size,
        DECAYS_CHANNELS=log_decay.ndim == 3, KEYS=keys, VALUES=values,
    )  # fmt: skip
    return output


def scan(operands: list[Tensor], states: Tensor, start: int, places: Tensor) -> Tensor:
    """The selective scan. `operands` are contiguous."""
    width, key_size = operands[4].shape
    keys, channels = _tile(key_size, width)
    output = torch.empty_like(operands[2])
    _scan[len(output), triton.cdiv(width, channels)](
        *operands, output, states, places.contiguous(), states.stride(0), start,
        WIDTH=width, KEY_SIZE=key_size, CHANNELS=channels, KEYS=keys,
    )  # fmt: skip
    return output
