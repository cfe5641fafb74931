"""Triton kernels for Mamba-1's scan, as `selective_scan` in rules.py defines it. Import this only where Triton is.

A program takes a few channels through all the tokens, a tile of them at a time, and holds the state in registers. A
document's first token decays the state to nothing. Backward makes each tile's states again from the one before it.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs
# Triton reads a kernel's annotations itself, and knows no Python type for a pointer.

import torch
import triton
import triton.language as tl
from torch import Tensor

_TOKENS = 16
_STATE_VALUES = 256  # that a program holds: its channels times the key's size
_WARPS = 4


@triton.jit
def _compose(first_decay, first_added, second_decay, second_added):
    return first_decay * second_decay, second_decay * first_added + second_added


@triton.jit
def _tile(matrix, rows, height, columns, width):
    """Part of a contiguous matrix, in fp32, with zeros outside it."""
    inside = (rows[:, None] < height) & (columns[None, :] < width)
    return tl.load(matrix + rows[:, None].to(tl.int64) * width + columns[None, :], inside, 0.0).to(tl.float32)


@triton.jit
def _store(matrix, rows, height, columns, width, tile):
    inside = (rows[:, None] < height) & (columns[None, :] < width)
    tl.store(matrix + rows[:, None].to(tl.int64) * width + columns[None, :], tile.to(matrix.dtype.element_ty), inside)


@triton.jit
def _decays(steps, rate, starts, tokens, token_count):
    """[tokens, channels, key size]. The first document starts from the state that is given."""
    resets = (tl.load(starts + tokens, tokens < token_count, 0) == tokens) & (tokens > 0)
    return tl.where(resets[:, None, None], 0.0, tl.exp(steps[:, :, None] * rate[None, :, :]))


@triton.jit
def _at(by_token, place, TOKENS: tl.constexpr):
    return tl.sum(tl.where(tl.arange(0, TOKENS)[:, None, None] == place, by_token, 0.0), 0)


@triton.jit(do_not_specialize=["token_count"])
def _forward(
    query, key, value, time_step, rates, starts, first_state, output, last_state, tile_states, token_count,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr, KEYS: tl.constexpr,
    FOR_BACKWARD: tl.constexpr,
):  # fmt: skip
    channels = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    keys = tl.arange(0, KEYS)
    rate = _tile(rates, channels, WIDTH, keys, SIZE)
    state = _tile(first_state, channels, WIDTH, keys, SIZE)
    for tile in range(tl.cdiv(token_count, TOKENS)):
        tokens = tile * TOKENS + tl.arange(0, TOKENS)
        if FOR_BACKWARD:
            _store(tile_states + tl.cast(tile, tl.int64) * (WIDTH * SIZE), channels, WIDTH, keys, SIZE, state)
        steps = _tile(time_step, tokens, token_count, channels, WIDTH)
        written = steps * _tile(value, tokens, token_count, channels, WIDTH)
        added = written[:, :, None] * _tile(key, tokens, token_count, keys, SIZE)[:, None, :]
        decay, summed = tl.associative_scan((_decays(steps, rate, starts, tokens, token_count), added), 0, _compose)
        states = decay * state[None, :, :] + summed
        state = _at(states, TOKENS - 1, TOKENS)
        if not FOR_BACKWARD:
            read = tl.sum(states * _tile(query, tokens, token_count, keys, SIZE)[:, None, :], 2)
            _store(output, tokens, token_count, channels, WIDTH, read)
    if not FOR_BACKWARD:
        _store(last_state, channels, WIDTH, keys, SIZE, state)


@triton.jit(do_not_specialize=["token_count"])
def _backward(
    query, key, value, time_step, rates, starts, tile_states, grad_output, grad_last_state,
    grad_queries, grad_keys, grad_value, grad_time_step, grad_rates, grad_first_state, token_count,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    channels = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    keys = tl.arange(0, KEYS)
    share = tl.program_id(0).to(tl.int64) * token_count * SIZE  # where its part of the sums over channels goes
    is_last = tl.arange(0, TOKENS)[:, None, None] == TOKENS - 1
    rate = _tile(rates, channels, WIDTH, keys, SIZE)
    grad_state = _tile(grad_last_state, channels, WIDTH, keys, SIZE)
    grad_rate = tl.zeros((CHANNELS, KEYS), tl.float32)
    tiles = tl.cdiv(token_count, TOKENS)
    for done in range(tiles):
        tile = tiles - 1 - done
        tokens = tile * TOKENS + tl.arange(0, TOKENS)
        steps = _tile(time_step, tokens, token_count, channels, WIDTH)
        values = _tile(value, tokens, token_count, channels, WIDTH)
        tile_keys = _tile(key, tokens, token_count, keys, SIZE)[:, None, :]
        written = (steps * values)[:, :, None]
        added = written * tile_keys
        decay = _decays(steps, rate, starts, tokens, token_count)
        since_start, summed = tl.associative_scan((decay, added), 0, _compose)
        state = _tile(tile_states + tl.cast(tile, tl.int64) * (WIDTH * SIZE), channels, WIDTH, keys, SIZE)
        states = since_start * state[None, :, :] + summed

        grad_read = _tile(grad_output, tokens, token_count, channels, WIDTH)[:, :, None]
        direct = grad_read * _tile(query, tokens, token_count, keys, SIZE)[:, None, :]
        direct += tl.where(is_last, grad_state[None, :, :], 0.0)
        next_steps = _tile(time_step, tokens + 1, token_count, channels, WIDTH)
        next_decay = _decays(next_steps, rate, starts, tokens + 1, token_count)
        _, grad_states = tl.associative_scan((next_decay, direct), 0, _compose, reverse=True)
        grad_state = _at(decay * grad_states, 0, TOKENS)

        grad_log_decay = grad_states * (states - added)
        grad_written = tl.sum(grad_states * tile_keys, 2)
        grad_steps = tl.sum(grad_log_decay * rate[None, :, :], 2) + grad_written * values
        grad_rate += tl.sum(grad_log_decay * steps[:, :, None], 0)
        _store(grad_time_step, tokens, token_count, channels, WIDTH, grad_steps)
        _store(grad_value, tokens, token_count, channels, WIDTH, grad_written * steps)
        _store(grad_queries + share, tokens, token_count, keys, SIZE, tl.sum(grad_read * states, 1))
        _store(grad_keys + share, tokens, token_count, keys, SIZE, tl.sum(grad_states * written, 1))
    _store(grad_rates, channels, WIDTH, keys, SIZE, grad_rate)
    _store(grad_first_state, channels, WIDTH, keys, SIZE, grad_state)


def _launch_settings(rates: Tensor) -> tuple[int, dict[str, int]]:
    """The number of programs, and their sizes. Nothing is tuned, and nothing depends on the tokens."""
    width, size = rates.shape
    keys = triton.next_power_of_2(size)
    channels = max(1, _STATE_VALUES // keys)
    sizes = {"WIDTH": width, "SIZE": size, "TOKENS": _TOKENS, "CHANNELS": channels, "KEYS": keys, "num_warps": _WARPS}
    return triton.cdiv(width, channels), sizes


def scan(inputs: list[Tensor], starts: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """The output and the last state. `inputs` are the query, key, value, time step and rates, all contiguous."""
    value = inputs[2]
    programs, sizes = _launch_settings(inputs[4])
    output = torch.empty_like(value)
    last_state = torch.empty_like(state)
    _forward[programs,](*inputs, starts, state, output, last_state, None, len(value), **sizes, FOR_BACKWARD=False)
    return output, last_state


def gradients(
    inputs: list[Tensor], starts: Tensor, state: Tensor, grad_output: Tensor, grad_state: Tensor
) -> list[Tensor]:
    """Those of the inputs, and then of the first state."""
    query, key, value, time_step, rates = inputs
    tokens = len(value)
    programs, sizes = _launch_settings(rates)
    tile_states = state.new_empty(triton.cdiv(tokens, _TOKENS), *state.shape)
    _forward[programs,](*inputs, starts, state, None, None, tile_states, tokens, **sizes, FOR_BACKWARD=True)
    # Each program has a part of these two to itself: atomic additions would come in no fixed order.
    grad_queries, grad_keys = (state.new_empty(programs, *key.shape) for _ in range(2))
    others = [torch.empty_like(part) for part in (value, time_step, rates, state)]
    _backward[programs,](
        *inputs, starts, tile_states, grad_output, grad_state, grad_queries, grad_keys, *others, tokens, **sizes
    )
    return [grad_queries.sum(0).to(query.dtype), grad_keys.sum(0).to(key.dtype), *others]
