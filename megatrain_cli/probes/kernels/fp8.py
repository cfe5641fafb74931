"""Trials of the GPU's matmuls in FP8 and of the kernels that cast for them, against their emulation."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from megatrain_cli.core.capabilities import Capabilities
from megatrain_cli.core.layout import ModelLayout
from megatrain_cli.hardware.device import Device
from megatrain_cli.models.ops.fp8.casts import FP8, CastWeight, cast_rows, row_scales
from megatrain_cli.models.ops.fp8.matmuls import EmulatedMatmuls, GpuMatmuls
from megatrain_cli.probes.kernels.trial import RAGGED, Draws, Results, Trial

_TOKENS = sum(RAGGED)  # an odd number
# A wider matrix is cut down by a multiple of the kernels' tile, so that its last tile is as full as the real one's.
_WIDEST = 2048
_TILE = 128


def fp8_trials(layout: ModelLayout) -> Iterator[Trial]:
    for layer in layout.calls_of:
        for tensor in layer.tensors:
            if tensor.in_fp8 and len(tensor.shape) == 2:
                yield _Fp8Trial(*(min(size, _WIDEST + size % _TILE) for size in tensor.shape))


@dataclass(frozen=True)
class _Fp8Trial(Trial):
    outputs: int
    inputs: int

    def by_kernel(self, device: Device, capabilities: Capabilities) -> Results:
        return self._run(device, GpuMatmuls())

    def by_twin(self, device: Device) -> Results:
        return self._run(device, EmulatedMatmuls())

    def _run(self, device: Device, matmuls: EmulatedMatmuls) -> Results:
        draws = Draws(device)
        weight = draws.normal(self.outputs, self.inputs, dtype=torch.bfloat16)
        # Tokens of unlike sizes, so that a scale on the wrong one shows.
        rows = cast_rows(draws.normal(_TOKENS, self.inputs) * draws.normal(_TOKENS, 1))
        grad_output = (draws.normal(_TOKENS, self.outputs) * draws.normal(_TOKENS, 1)).bfloat16()
        total = draws.normal(self.outputs, self.inputs, deviation=_TOKENS**0.5)  # as large as what is added

        # A visit without a backward casts by another kernel.
        forward = CastWeight(torch.empty_like(weight, dtype=FP8), None, total.new_empty(self.outputs))
        matmuls.cast_weight(weight, forward)
        output = torch.empty_like(grad_output)
        matmuls.output_into(output, rows, forward.codes, forward.scales)

        transposed = weight.new_empty(self.inputs, self.outputs, dtype=FP8)
        backward = CastWeight(torch.empty_like(forward.codes), transposed, torch.empty_like(forward.scales))
        matmuls.cast_weight(weight, backward)
        inputs = matmuls.transposed(rows.codes), rows.scales
        codes = matmuls.add_weight_gradient(total, grad_output, row_scales(grad_output), *inputs)
        return {
            "output": output,
            "cast of the weight": backward.codes.float(),
            "gradient of the input": matmuls.input_gradient(codes, transposed, backward.scales),
            "gradient of the weight": total,
        }
