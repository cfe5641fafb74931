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

    def cast_weight(self, weight: Tensor, into: CastWeight) -> None:
        into.scales.copy_(scale_for(torch.linalg.vector_norm(weight, torch.inf)))
        factors = into.scales.reciprocal()[:, None]
        self._cast(weight.contiguous(), into.codes, factors, into.transposed, factors)

    def transposed(self, codes: Tensor) -> Tensor:
        transposed = empty_transposed(codes)
        self._transpose(codes.view(torch.uint8), transposed.view(torch.uint8))
        return transposed

    def output_into(self, output: Tensor, rows: CastRows, weight_codes: Tensor, weight_scales: Tensor) -> None:
        torch.mul(emulated_product(rows.codes, weight_codes), rows.scales * weight_scales[0], out=output)

    def product(self, left: Tensor, right: Tensor, scale: Tensor) -> Tensor:
        """scale * left @ right.T, in bf16. The scale has one value."""
        return emulated_product(left, right).mul_(scale)

    def cast_gradient(self, grad_output: Tensor, factors: Tensor, transposed_factors: Tensor) -> tuple[Tensor, Tensor]:
        """Its codes, and their transpose, each with a factor of its own for every token."""
        codes = torch.empty_like(grad_output, dtype=FP8)
        transposed = empty_transposed(grad_output)
        self._cast(grad_output, codes, factors, transposed, transposed_factors)
        return codes, transposed

    def add(self, total: Tensor, gradient: Tensor) -> None:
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
    """cuBLAS multiplies, and Triton's kernels do what the compiler would do in several passes."""

    def output_into(self, output: Tensor, rows: CastRows, weight_codes: Tensor, weight_scales: Tensor) -> None:
        # The fast accumulator is narrower than fp32. Only this direction takes it, as in other FP8 trainers.
        scales = rows.scales, weight_scales[None]
        torch._scaled_mm(rows.codes, weight_codes.t(), *scales, out_dtype=output.dtype, use_fast_accum=True, out=output)

    def product(self, left: Tensor, right: Tensor, scale: Tensor) -> Tensor:
        return torch._scaled_mm(left, right.t(), scale, torch.ones_like(scale), out_dtype=torch.bfloat16)

    def add(self, total: Tensor, gradient: Tensor) -> None:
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
