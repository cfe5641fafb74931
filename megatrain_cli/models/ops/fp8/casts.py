"""Casts to FP8, in plain torch so that the compiler fuses them into the kernels before them.

A value is its code times a scale. Every scale comes from the tensor as it is, so nothing lasts from step to step.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# For gradients too. With a scale for each token, they do not need the range of E5M2, whose rounding is twice as coarse.
FP8 = torch.float8_e4m3fn
LARGEST_CODE = 448.0
# So that a row of zeros has a scale, and the product of two scales is still a normal fp32 number.
_LEAST_MAGNITUDE = 2.0**-50


class CastRows(NamedTuple):
    """A matrix with a scale for each row."""

    codes: Tensor
    scales: Tensor  # fp32, [rows, 1]


class CastWeight(NamedTuple):
    """A matrix with one scale, or a stack with one for each expert. An FP8 matmul reads both operands along rows."""

    codes: Tensor  # [outputs, inputs] or a stack of those, contiguous
    transposed: Tensor | None  # the same codes with the last two axes swapped, contiguous. Only backward needs them
    scales: Tensor  # fp32, one for each index of the first axis. A matrix's are all equal


def scale_for(magnitude: Tensor) -> Tensor:
    """The scale that gives this magnitude the largest code. It is not finite if the magnitude is not."""
    return magnitude.float().clamp(min=_LEAST_MAGNITUDE) / LARGEST_CODE


def row_scales(rows: Tensor) -> Tensor:
    return scale_for(torch.linalg.vector_norm(rows, torch.inf, -1, keepdim=True, dtype=torch.float32))


def to_codes(values: Tensor, factors: Tensor) -> Tensor:
    """Rounds to the nearest code. `factors` are the reciprocals of the scales."""
    return (values * factors).clamp_(-LARGEST_CODE, LARGEST_CODE).to(FP8)


def cast_rows(rows: Tensor) -> CastRows:
    scales = row_scales(rows)
    return CastRows(to_codes(rows, scales.reciprocal()), scales)


def emulated_product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right.T for two matrices of codes, in bf16 and on any device. Exact products are summed in fp32."""
    if left.is_cuda:
        return left.bfloat16() @ right.bfloat16().mT
    with torch.autocast("cpu", enabled=False):  # most CPUs multiply fp32 many times faster than bf16
        return (_decoded(left) @ _decoded(right).mT).bfloat16()


def _decoded(codes: Tensor) -> Tensor:
    """As `float`, which a CPU does a value at a time. A code's bits are those of an fp16 that is 256 times smaller.

    NaN's code gives a number, but it only ever comes with a scale that is not finite.
    """
    bits = codes.view(torch.int8).to(torch.int16).bitwise_left_shift_(7).bitwise_and_(~0x4000)
    return bits.view(torch.float16).float().mul_(256)
