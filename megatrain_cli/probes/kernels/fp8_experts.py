"""Trials of the experts' kernels in FP8.

Each takes one projection. In a whole block, a last bit's difference would round some values of the next to other codes.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatrain_cli.core.buffers import EXPERT_TILE
from megatrain_cli.core.capabilities import Capabilities
from megatrain_cli.hardware.device import Device
from megatrain_cli.models.ops.experts.block import STACKS
from megatrain_cli.models.ops.experts.fp8 import cast_stack
from megatrain_cli.models.ops.experts.matmuls import Projection, project
from megatrain_cli.models.ops.experts.routes import route
from megatrain_cli.models.ops.fp8.casts import FP8, CastWeight
from megatrain_cli.models.ops.fp8.weights import has_fp8_widths
from megatrain_cli.probes.kernels.calls import ExpertsCall
from megatrain_cli.probes.kernels.matmuls import TRIAL_EXPERTS, sketch, uneven_choices
from megatrain_cli.probes.kernels.trial import RAGGED, Draws, Results, Trial, Use, with_gradients

_TOKENS = sum(RAGGED)


def fp8_experts_trials(call: ExpertsCall, use: Use) -> Iterator[Trial]:
    block: Any = call.block
    (choices,) = call.routing_weights.shape
    for name, (shape, _), trained in call.weights:
        if name in STACKS and has_fp8_widths(shape):
            for is_view in (False, True) if use.quantized and not trained else (False,):
                yield _Fp8ExpertsTrial(shape[1:], block.is_transposed, is_view, name != "down_proj", trained, choices)


@dataclass(frozen=True)
class _Fp8ExpertsTrial(Trial):
    shape: tuple[int, ...]  # of an expert's matrix
    transposed: bool  # it is [inputs, outputs]
    is_view: bool  # the stack lies the other way round
    is_up: bool
    trained: bool
    choices: int  # for each token

    def by_kernel(self, device: Device, capabilities: Capabilities) -> Results:
        return self._run(device, fast=True)

    def by_twin(self, device: Device) -> Results:
        return self._run(device, fast=False)

    def _run(self, device: Device, *, fast: bool) -> Results:
        draws = Draws(device)
        routes = route(uneven_choices(draws, _TOKENS, self.choices), TRIAL_EXPERTS, EXPERT_TILE)
        stack = _unequal(draws, TRIAL_EXPERTS, *self.shape)
        if self.is_view:
            stack = stack.mT.contiguous().mT
        oriented = stack.mT if self.transposed else stack
        codes, transposed = (stack.new_empty(each.shape, dtype=FP8) for each in (oriented, oriented.mT))
        scales = stack.new_empty(TRIAL_EXPERTS, dtype=torch.float32)
        total = stack.new_zeros(stack.shape, dtype=torch.float32) if self.trained else None
        rows = routes.rows.flatten()
        inputs = _unequal(draws, _TOKENS if self.is_up else len(rows), oriented.shape[2]).requires_grad_()

        def forward(cast: CastWeight) -> Tensor:
            """Takes and gives no rows of padding, which the kernels fill otherwise than their twins."""
            cast_stack(oriented, cast, fast)
            how = Projection(total, self.transposed, fast, self.is_up, not self.is_up, cast)
            if self.is_up:
                return project(inputs, stack, None, routes, how)[rows]
            padded = inputs.new_zeros(len(routes.tokens), inputs.shape[1]).index_copy(0, rows, inputs)
            return project(padded, stack, None, routes, how)

        with torch.no_grad():
            results = {"output in FP8": forward(CastWeight(codes, None, scales))}
        for _ in range(2):  # the second time must add to the sum
            output = forward(CastWeight(codes, transposed, scales))
            results |= with_gradients({"recomputed output in FP8": output}, {"input in FP8": inputs}, draws)
        if total is not None:
            results["gradient of the weights in FP8"] = sketch(total, draws)
        return results


def _unequal(draws: Draws, *shape: int) -> Tensor:
    """Random values whose size differs along the first axis and the last, so that a scale in the wrong place shows."""
    values = draws.normal(*shape, dtype=torch.bfloat16).mul_(0.5 + draws.uniform(shape[-1]))
    values.flatten(1).mul_(0.5 + draws.uniform(shape[0], 1))
    return values
