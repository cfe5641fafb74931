"""The compact rule as one Triton kernel, for bf16. Import this only where Triton is.

Compiled torch holds the fp32 moments in memory while it finds their scales, so it takes a unit in many small calls.
Here they stay in registers. The arithmetic is the host's, operation for operation.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs
# Triton reads a kernel's annotations itself, and knows no Python type for a pointer.

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatrain_cli.optim.rules import compact, random_bits

# A kernel can read only such globals.
_GROUPS = tl.constexpr(8)  # for each program
_GROUP = tl.constexpr(compact.GROUP)
_LEAST_SCALE = tl.constexpr(compact.LEAST_SCALE)
_LARGEST_SECOND = tl.constexpr(compact.LARGEST_SECOND)
_NAN_BITS = tl.constexpr(compact.NAN_BITS)
_FIRST_DRAWS = tl.constexpr(compact.FIRST_DRAWS)
_SECOND_DRAWS = tl.constexpr(compact.SECOND_DRAWS)
(_SHIFT_1, _FACTOR_1), (_SHIFT_2, _FACTOR_2) = (map(tl.constexpr, each) for each in random_bits.ROUNDS)
_LAST_SHIFT = tl.constexpr(random_bits.LAST_SHIFT)


@triton.jit
def _mix(word):
    word = (word ^ (word >> _SHIFT_1)) * _FACTOR_1
    word = (word ^ (word >> _SHIFT_2)) * _FACTOR_2
    return word ^ (word >> _LAST_SHIFT)


@triton.jit
def _half_of_key(parts):
    return tl.load(parts).to(tl.uint32) + (tl.load(parts + 1).to(tl.uint32) << 16)


@triton.jit
def _random_words(key, groups, offsets):
    """Those of random_bits.py. `groups` are indices in the model."""
    word = _mix(groups.to(tl.uint32) ^ _half_of_key(key))
    word = _mix(word + (groups >> 32).to(tl.uint32) + _half_of_key(key + 2))
    return _mix(word + offsets.to(tl.uint32))


@triton.jit
def _round_first(first, scale, words):
    draw = ((words >> 22).to(tl.float32) + 0.5) * (1 / _FIRST_DRAWS)
    inverse = tl.abs(first) * (tl.div_rn(1.0, scale) * (1 / 254)) + 1 / 254
    code = (254 - tl.div_rn(1.0, inverse) + (draw + (draw * draw - draw) * inverse)).to(tl.int32)
    return tl.where(first < 0, -code, code).to(tl.int8)


@triton.jit
def _round_second(second, first, scale, words):
    draw = (((words >> 8) & (_SECOND_DRAWS - 1)).to(tl.float32) + 0.5) * (1 / _SECOND_DRAWS)
    per_root = tl.div_rn(1.0, scale) * 255
    square = second * (per_root * per_root) + (draw * draw - draw)
    code = (tl.sqrt_rn(tl.minimum(tl.maximum(square, 1.0), 255.0 * 255.0)) + draw).to(tl.int32)
    return tl.where(second + tl.abs(first) > 0, code, 0).to(tl.uint8)


# One compiled kernel serves every unit, wherever it lies.
@triton.jit(
    do_not_specialize=["first_group", "group_count"], do_not_specialize_on_alignment=["first_scales", "second_scales"]
)
def _update(
    working, remainders, first_codes, second_codes, first_scales, second_scales, gradients, c,
    first_group: tl.int64, group_count: tl.int64,
):  # fmt: skip
    groups = tl.program_id(0).to(tl.int64) * _GROUPS + tl.arange(0, _GROUPS)[:, None]
    offsets = tl.arange(0, _GROUP)[None, :]
    values = groups * _GROUP + offsets
    inside = groups < group_count
    words = _random_words(c + 8, first_group + groups, offsets)

    # `c` has the fields of `compact.Coefficients`, in their order.
    gradient = tl.load(gradients + values, inside, 0.0).to(tl.float32) * tl.load(c)
    code = tl.load(first_codes + values, inside, 0).to(tl.float32)
    first = tl.div_rn(code * tl.load(first_scales + groups, inside, 0.0), 254 - tl.abs(code))
    first = first + (gradient - first) * tl.load(c + 2)
    root_step = tl.load(second_scales + groups, inside, 0.0) * (1 / 255)
    root = tl.load(second_codes + values, inside, 0).to(tl.float32) * root_step
    second = root * root * tl.load(c + 3) + tl.load(c + 4) * gradient * gradient

    high = tl.load(working + values, inside, 0).to(tl.int32)
    low = tl.load(remainders + values, inside, 0).to(tl.int32)
    weight = ((high << 16) + (low << 8)).to(tl.float32, bitcast=True)
    change = tl.div_rn(tl.load(c + 7) * first, tl.sqrt_rn(second) * tl.load(c + 5) + tl.load(c + 6))
    weight = weight * tl.load(c + 1) - change
    is_nan = (weight.to(tl.int32, bitcast=True) & 0x7FFFFFFF) > 0x7F800000
    bits = tl.where(is_nan, _NAN_BITS, weight.to(tl.int32, bitcast=True)) + (words & 0xFF).to(tl.int32)

    storable = second < _LARGEST_SECOND
    first = tl.where(storable, first, 0.0)
    second = tl.where(storable, second, 0.0)
    largest_first = tl.max(tl.abs(first), 1, keep_dims=True)
    largest_second = tl.max(second, 1, keep_dims=True)
    first_scale = tl.maximum(largest_first, _LEAST_SCALE)
    second_scale = tl.maximum(tl.sqrt_rn(largest_second), _LEAST_SCALE)
    in_use = largest_first + largest_second > 0

    tl.debug_barrier()  # another thread may write a value than the ones that read it
    tl.store(working + values, ((bits + 0x8000) >> 16).to(tl.int16), inside)
    tl.store(remainders + values, (bits >> 8).to(tl.int8), inside)
    tl.store(first_codes + values, _round_first(first, first_scale, words), inside)
    tl.store(second_codes + values, _round_second(second, first, second_scale, words), inside)
    tl.store(first_scales + groups, tl.where(in_use, first_scale, 0.0), inside)
    tl.store(second_scales + groups, tl.where(in_use, second_scale, 0.0), inside)


def update(
    working: Tensor, remainder: Tensor, moments: tuple[Tensor, ...], gradient: Tensor, c: Tensor, position: int
) -> None:
    group_count = len(gradient) // compact.GROUP
    _update[(triton.cdiv(group_count, _GROUPS.value),)](
        working.view(torch.int16), remainder, *moments, gradient, c, position // compact.GROUP, group_count,
        enable_fp_fusion=False,  # a fused product and sum would round otherwise than on the host
    )  # fmt: skip
