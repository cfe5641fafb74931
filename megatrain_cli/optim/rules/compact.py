"""AdamW on 24-bit weights and 8-bit moments, with two fp32 scales for each group of values.

    first moment  = code * first_scale / (254 - |code|)
    second moment = (code * second_scale / 255)²

An update decodes the moments, takes the `adamw` rule's step in fp32, and only then rounds. Each of the three results
goes to one of its two neighbours at random, so that on average it decodes to the exact value. Rounded to nearest, small
updates would vanish, and the second moment would stall.

The exception is that a second moment never rounds to zero. Beside a far larger one, its weight would otherwise forget
every gradient, and take steps of several times the learning rate. This way its steps are too small instead.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from megatrain_cli.core.buffers import UPDATE_PIECE_SIZE
from megatrain_cli.core.layout import ALIGNMENT
from megatrain_cli.optim.rules import Hyperparameters, adamw
from megatrain_cli.optim.rules.host_kernels import compile_kernel
from megatrain_cli.optim.rules.intrinsics import fetch_ahead, on_stack
from megatrain_cli.optim.rules.random_bits import group_word, step_key, value_word, value_words

GROUP = ALIGNMENT
_BLOCK = 8 * GROUP  # values that the host's loops hand on to each other, in the nearest cache
COMPILED_PIECE_SIZE = UPDATE_PIECE_SIZE  # the compiler may keep the fp32 moments in memory while it finds the scales
_EAGER_PIECE_SIZE = UPDATE_PIECE_SIZE // 8  # so that its temporaries take no more memory than the `adamw` rule's

# The scales of an idle group stop here, and its codes decay instead. So no decoded moment is a denormal.
LEAST_SCALE = 2.0**-50
# Where the second moment is beyond this, or NaN, both are stored as zeros, or the scale would spoil the whole
# group. A gradient that is not finite has made its weight NaN by then, and that lasts.
LARGEST_SECOND = 2.0**126
NAN_BITS = 0x7FC00000  # rounding would carry the bits of some other NaNs over into a zero

# A value's random word has 8 bits for the weight, then 14 for the second moment, then 10 for the first.
SECOND_DRAWS = 2**14
FIRST_DRAWS = 2**10


class Coefficients(NamedTuple):
    """Those of the `adamw` rule, and the step's key to the random words."""

    gradient_scale: np.float32
    decay: np.float32
    one_less_beta1: np.float32
    beta2: np.float32
    one_less_beta2: np.float32
    second_correction: np.float32
    eps: np.float32
    step_size: np.float32
    key_0: np.float32
    key_1: np.float32
    key_2: np.float32
    key_3: np.float32


def coefficients(hyper: Hyperparameters) -> Coefficients:
    return Coefficients(*adamw.coefficients(hyper), *map(np.float32, step_key(hyper.seed, hyper.step)))


def on_host(
    working: Any,
    remainder: Any,
    moments: Any,
    gradient: Any,
    c: Coefficients,
    of_weights: bool,
    of_moments: bool,
    position: int,
) -> None:
    kernel = _kernel(remainder is not None, of_weights, of_moments)
    kernel(working, remainder, gradient, *moments, c, position // GROUP)


@cache
def _kernel(in_planes: bool, of_weights: bool, of_moments: bool) -> Callable[..., None]:
    """One pass over memory, as several loops over each block. LLVM vectorises them only while each is small.

    The flags are constants to the compiler. Indices are unsigned, or numba checks them for Python's negative indexing.
    """

    def run(
        working: Any,
        remainders: Any,
        gradients: Any,
        first_codes: Any,
        second_codes: Any,
        first_scales: Any,
        second_scales: Any,
        c: Coefficients,
        first_group: int,
    ) -> None:
        key_low = int(c.key_0) + (int(c.key_1) << 16)
        key_high = int(c.key_2) + (int(c.key_3) << 16)
        words = on_stack(_BLOCK, np.uint32)
        firsts = on_stack(_BLOCK, np.float32)
        seconds = on_stack(_BLOCK, np.float32)
        for start in range(0, len(gradients), _BLOCK):
            size = min(_BLOCK, len(gradients) - start)
            for at in range(0, size, GROUP):
                fetch_ahead(gradients, start + at, GROUP)
                fetch_ahead(first_codes, start + at, GROUP)
                fetch_ahead(second_codes, start + at, GROUP)
                if of_weights:
                    fetch_ahead(working, start + at, GROUP)
                    if in_planes:
                        fetch_ahead(remainders, start + at, GROUP)
                group = np.uintp((start + at) // GROUP)
                word = group_word(key_low, key_high, first_group + (start + at) // GROUP)
                first_scale = first_scales[group]
                root_step = second_scales[group] * np.float32(1 / 255)
                for offset in range(GROUP):
                    i = np.uintp(start + at + offset)
                    gradient = np.int32(gradients[i] << 16).view(np.float32) if in_planes else gradients[i]
                    scaled = gradient * c.gradient_scale
                    code = np.float32(first_codes[i])
                    first = code * first_scale / (np.float32(254) - abs(code))
                    root = np.float32(second_codes[i]) * root_step
                    firsts[at + offset] = first + (scaled - first) * c.one_less_beta1
                    seconds[at + offset] = root * root * c.beta2 + c.one_less_beta2 * scaled * scaled
                    words[at + offset] = value_word(word, offset)
            if of_weights:
                for j in range(size):
                    i = np.uintp(start + j)
                    change = c.step_size * firsts[j] / (np.sqrt(seconds[j]) * c.second_correction + c.eps)
                    if in_planes:
                        weight = np.int32((working[i] << 16) + (remainders[i] << 8)).view(np.float32)
                        bits = _round_weight(weight * c.decay - change, words[j])
                        working[i] = np.int32(bits + 0x8000) >> 16
                        remainders[i] = bits >> 8
                    else:
                        bits = _round_weight(working[i] * c.decay - change, words[j])
                        working[i] = np.int32(bits & -256).view(np.float32)
            if of_moments:
                for at in range(0, size, GROUP):
                    group = np.uintp((start + at) // GROUP)
                    first_scales[group], second_scales[group] = _scales(firsts, seconds, at)
                for at in range(0, size, GROUP):
                    group = np.uintp((start + at) // GROUP)
                    per_first = np.float32(1) / max(first_scales[group], np.float32(LEAST_SCALE)) * np.float32(1 / 254)
                    per_root = np.float32(1) / max(second_scales[group], np.float32(LEAST_SCALE)) * np.float32(255)
                    for j in range(at, at + GROUP):
                        first_codes[np.uintp(start + j)] = _round_first(firsts[j], per_first, words[j])
                    for j in range(at, at + GROUP):
                        second_codes[np.uintp(start + j)] = _round_second(seconds[j], firsts[j], per_root, words[j])

    return compile_kernel(run)


_inlined = numba.njit(inline="always")


@_inlined
def _round_weight(weight: Any, word: Any) -> Any:
    """The bits of a weight, of which the top 24 are to be kept."""
    bits = np.int32(NAN_BITS) if np.isnan(weight) else np.float32(weight).view(np.int32)
    return np.int32(bits + np.int32(word & 0xFF))


@_inlined
def _scales(firsts: Any, seconds: Any, start: int) -> tuple[Any, Any]:
    """A group's two scales. Zeroes the moments that cannot be stored."""
    first, second = _largest(firsts, seconds, start)
    if not second < np.float32(LARGEST_SECOND):
        for i in range(start, start + GROUP):
            if not seconds[i] < np.float32(LARGEST_SECOND):
                firsts[i] = 0
                seconds[i] = 0
        first, second = _largest(firsts, seconds, start)
    least = np.float32(LEAST_SCALE) if first + second > 0 else np.float32(0)
    return max(first, least), max(np.sqrt(second), least)


@_inlined
def _largest(firsts: Any, seconds: Any, start: int) -> tuple[Any, Any]:
    """A group's largest magnitudes. They are ordered as their bits are, with NaN last, and integers are vectorised."""
    first = np.uint32(0)
    second = np.uint32(0)
    for i in range(start, start + GROUP):
        first = max(first, np.float32(abs(firsts[i])).view(np.uint32))
        second = max(second, np.float32(seconds[i]).view(np.uint32))
    return np.uint32(first).view(np.float32), np.uint32(second).view(np.float32)


@_inlined
def _round_first(first: Any, per_first: Any, word: Any) -> Any:
    """A first moment's code. `per_first` is 1 / (254 * scale).

    Adding a draw d in (0, 1) to the exact code and rounding down would be right on average in the code. Taking away
    d (1 - d) / (254 - exact code) as well makes it right in the decoded value, to 2e-5 of a step.
    """
    draw = (np.float32(np.int32(word >> 22)) + np.float32(0.5)) * np.float32(1 / FIRST_DRAWS)
    inverse = abs(first) * per_first + np.float32(1 / 254)  # of 254 - exact code
    code = np.float32(254) - np.float32(1) / inverse + (draw + (draw * draw - draw) * inverse)
    return np.int32(np.copysign(code, first))


@_inlined
def _round_second(second: Any, first: Any, per_root: Any, word: Any) -> Any:
    """A second moment's code. `per_root` is 255 / scale.

    With x the square of the exact code, and a draw d in (0, 1), sqrt(x - d (1 - d)) + d reaches k + 1 just when x is
    more than 1 - d of the way from k² to (k + 1)². So rounding it down is right on average in the square.
    """
    draw = (np.float32(np.int32((word >> 8) & (SECOND_DRAWS - 1))) + np.float32(0.5)) * np.float32(1 / SECOND_DRAWS)
    least = np.float32(1) if second + abs(first) > np.float32(0) else np.float32(0)
    square = second * (per_root * per_root) + (draw * draw - draw)
    return np.int32(np.sqrt(min(max(square, least), np.float32(255**2))) + draw)


def on_device(
    working: Tensor,
    remainder: Tensor | None,
    moments: tuple[Tensor, ...],
    gradient: Tensor,
    c: Tensor,
    position: Tensor,
) -> None:
    if torch.compiler.is_compiling():
        _update(working, remainder, moments, gradient, c, position)
        return
    for start in range(0, len(gradient), _EAGER_PIECE_SIZE):
        values = slice(start, start + _EAGER_PIECE_SIZE)
        groups = slice(values.start // GROUP, values.stop // GROUP)
        piece = tuple(plane[span] for plane, span in zip(moments, (values, values, groups, groups), strict=True))
        low_bits = None if remainder is None else remainder[values]
        _update(working[values], low_bits, piece, gradient[values], c, position + start)


def decode_moments(moments: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
    """The first and second moments that the four planes hold, in fp32, with a row for each group."""
    first_codes, second_codes, first_scales, second_scales = moments
    codes = first_codes.view(-1, GROUP).float()
    root = second_codes.view(-1, GROUP).float() * (second_scales[:, None] * (1 / 255))
    return codes * first_scales[:, None] / (254 - codes.abs()), root * root


def _update(
    working: Tensor,
    remainder: Tensor | None,
    moments: tuple[Tensor, ...],
    gradient: Tensor,
    c: Tensor,
    position: Tensor,
) -> None:
    """The host's arithmetic, operation for operation, on a row for each group."""
    scale, decay, one_less_beta1, beta2, one_less_beta2, second_correction, eps, step_size = c[:8].unbind()
    first, second = decode_moments(moments)
    gradient = gradient.view(-1, GROUP).float() * scale
    first = first + (gradient - first) * one_less_beta1
    second = second * beta2 + one_less_beta2 * gradient * gradient
    words = _random_words(c[8:].long(), position, first.shape[0])

    weight = working
    if remainder is not None:
        weight = ((working.int() << 16) + (remainder.int() << 8)).view(torch.float32)
    weight = weight.view(-1, GROUP) * decay - step_size * first / (second.sqrt() * second_correction + eps)
    bits = torch.where(weight.isnan(), NAN_BITS, weight.view(torch.int32))
    bits = ((bits + (words & 0xFF).int()) & -256).view(-1)
    if remainder is None:
        working.copy_(bits.view(torch.float32))
    else:
        rounded = (bits + 0x8000) >> 16
        working.copy_(rounded)
        remainder.copy_((bits - (rounded << 16)) >> 8)

    for plane, values in zip(moments, _encode_moments(first, second, words), strict=True):
        plane.copy_(values.view(-1))


def _random_words(key: Tensor, position: Tensor, group_count: int) -> Tensor:
    groups = position // GROUP + torch.arange(group_count, device=key.device)
    of_groups = group_word(key[0] + (key[1] << 16), key[2] + (key[3] << 16), groups)
    return value_words(of_groups[:, None], torch.arange(GROUP, device=key.device))


def _encode_moments(first: Tensor, second: Tensor, words: Tensor) -> tuple[Tensor, ...]:
    """The four planes' values, as `_scales`, `_round_first` and `_round_second` work them out."""
    storable = second < LARGEST_SECOND
    first = torch.where(storable, first, 0)
    second = torch.where(storable, second, 0)
    largest_first = first.abs().amax(1, keepdim=True)
    largest_second = second.amax(1, keepdim=True)
    first_scale = largest_first.clamp(min=LEAST_SCALE)
    second_scale = largest_second.sqrt().clamp(min=LEAST_SCALE)

    draw = ((words >> 22).float() + 0.5) * (1 / FIRST_DRAWS)
    inverse = first.abs() * (first_scale.reciprocal() * (1 / 254)) + 1 / 254
    first_codes = (254 - inverse.reciprocal() + (draw + (draw * draw - draw) * inverse)).copysign(first).int()

    draw = (((words >> 8) & (SECOND_DRAWS - 1)).float() + 0.5) * (1 / SECOND_DRAWS)
    per_root = second_scale.reciprocal() * 255
    square = second * (per_root * per_root) + (draw * draw - draw)
    # The upper limit is on the code too, since a compiled square root may be a little off.
    second_codes = (square.clamp(1, 255**2).sqrt() + draw).int().clamp(1, 255)
    second_codes = torch.where(second + first.abs() > 0, second_codes, 0)

    in_use = largest_first + largest_second > 0
    return first_codes, second_codes, torch.where(in_use, first_scale, 0), torch.where(in_use, second_scale, 0)
