"""What a linear module asks of the device in FP8: the GPU's kernels, and their twins, which emulate them."""

import torch
from torch import Tensor

from megatrain_cli.core.capabilities import Kernel
from megatrain_cli.hardware.device import features_of
from megatrain_cli.models.ops.fp8.casts import FP8, CastRows, CastWeight, emulated_product, scale_for, to_codes

# The weight's gradient is a sum over tokens, and an FP8 matmul sums over a multiple of 16. This many also keep each row
# of a transposed matrix on whole lines of the cache.
_PADDED_TOKENS = 128


def empty_transposed(rows: Tensor) -> Tensor:
    """Room for the transpose of these rows' codes, with zeros after the last token."""
    tokens, width = rows.shape
    return rows.new_empty(width, (tokens + _PADDED_TOKENS - 1) // _PADDED_TOKENS * _PADDED_TOKENS, dtype=FP8)


class EmulatedMatmuls:
    """Rounds the operands as the GPU does, and multiplies them in bf16. All matrices are contiguous."""

    def cast_weight(self, weight: Tensor, into: CastWeight, headroom: float = 1.0) -> None:
        into.scales.copy_(headroom * scale_for(torch.linalg.vector_norm(weight, torch.inf)))
        factors = into.scales.reciprocal()[:, None]
        self._cast(weight.contiguous(), into.codes, factors, into.transposed, factors)

    def transposed(self, codes: Tensor) -> Tensor:
        transposed = empty_transposed(codes)
        self._transpose(codes.view(torch.uint8), transposed.view(torch.uint8))
        return transposed

    def output_into(self, output: Tensor, rows: CastRows, weight_codes: Tensor, weight_scales: Tensor) -> None:
        torch.mul(emulated_product(rows.codes, weight_codes), rows.scales * weight_scales[0], out=output)

    def input_gradient(self, codes: Tensor, weight_transposed: Tensor, weight_scales: Tensor) -> Tensor:
        """Without the tokens' scales, which the next kernel applies at no cost."""
        return self._product(codes, weight_transposed, weight_scales[:1], over_tokens=False)

    def add_weight_gradient(
        self, total: Tensor, grad_output: Tensor, scales: Tensor, inputs_transposed: Tensor, input_scales: Tensor
    ) -> Tensor:
        """Returns the codes of `grad_output` under its `scales`, which come from the same read of it."""
        codes = torch.empty_like(grad_output, dtype=FP8)
        transposed = empty_transposed(grad_output)
        sum_scale = (scales * input_scales).amax(0)
        self._cast(grad_output, codes, scales.reciprocal(), transposed, input_scales / sum_scale)
        # torch has no FP8 matmul that adds to its output.
        self._add(total, self._product(transposed, inputs_transposed, sum_scale, over_tokens=True))
        return codes

    def _product(self, left: Tensor, right: Tensor, scale: Tensor, *, over_tokens: bool) -> Tensor:
        """scale * left @ right.T, in bf16. The scale has one value."""
        return emulated_product(left, right).mul_(scale)

    def _add(self, total: Tensor, gradient: Tensor) -> None:
        total.add_(gradient)

    def _cast(
        self, values: Tensor, codes: Tensor, factors: Tensor, transposed: Tensor | None, transposed_factors: Tensor
    ) -> None:
        codes.copy_(to_codes(values, factors))
        if transposed is not None:
            again = codes if transposed_factors is factors else to_codes(values, transposed_factors)
            self._transpose(again.view(torch.uint8), transposed.view(torch.uint8))

    def _transpose(self, codes: Tensor, transposed: Tensor) -> None:
        transposed[:, : len(codes)] = codes.t()
        transposed[:, len(codes) :] = 0


class GpuMatmuls(EmulatedMatmuls):
    """cuBLAS multiplies, and Triton's kernels do what the compiler would do in several passes.

    The fast accumulator has fewer bits than fp32, which over a layer's width costs less than the operands' rounding
    does. A sum over tokens can be far longer, and does without it.
    """

    def output_into(self, output: Tensor, rows: CastRows, weight_codes: Tensor, weight_scales: Tensor) -> None:
        scales = rows.scales, weight_scales[None]
        torch._scaled_mm(rows.codes, weight_codes.t(), *scales, out_dtype=output.dtype, use_fast_accum=True, out=output)

    def _product(self, left: Tensor, right: Tensor, scale: Tensor, *, over_tokens: bool) -> Tensor:
        scales = scale, torch.ones_like(scale)
        return torch._scaled_mm(left, right.t(), *scales, out_dtype=torch.bfloat16, use_fast_accum=not over_tokens)

    def _add(self, total: Tensor, gradient: Tensor) -> None:
        from megatrain_cli.models.ops.fp8 import triton_casts

        triton_casts.add(total, gradient)

    def _cast(
        self, values: Tensor, codes: Tensor, factors: Tensor, transposed: Tensor | None, transposed_factors: Tensor
    ) -> None:
        from megatrain_cli.models.ops.fp8 import triton_casts

        triton_casts.cast(values, codes, factors, transposed, transposed_factors)

    def _transpose(self, codes: Tensor, transposed: Tensor) -> None:
        from megatrain_cli.models.ops.fp8 import triton_casts

        triton_casts.transpose(codes, transposed)


def matmuls_of(device: torch.device) -> EmulatedMatmuls:
    return GpuMatmuls() if Kernel.FP8_MATMUL in features_of(device).kernels else EmulatedMatmuls()
