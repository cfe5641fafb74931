"""Trials of the experts' kernels, and of the matmul that adds a projection's gradient to its fp32 sum."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from megatrain_cli.core.buffers import FEW_TOKENS_TILE
from megatrain_cli.core.capabilities import Capabilities
from megatrain_cli.engine.layer_runner import mixed_precision
from megatrain_cli.hardware.device import Device
from megatrain_cli.models.ops.experts.block import STACKS, SUM_ATTRIBUTES, prepare_blocks, run_experts
from megatrain_cli.models.ops.linear import MatmulBackend, plain_linears
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.probes.kernels.calls import ExpertsCall
from megatrain_cli.probes.kernels.trial import RAGGED, Draws, Results, Trial, Use, with_gradients

_TOKENS = sum(RAGGED)
# The first gets most of the choices, the second none, and the third the rest. A token may choose one several times.
TRIAL_EXPERTS = 3
_LAST_EXPERTS_SHARE = 0.15
_SKETCH_COLUMNS = 32
# A wider projection is cut down by a multiple of the alignment, by which cuBLAS chooses among its kernels.
_WIDEST_PROJECTION = 2048
_ALIGNMENT = 128


def experts_trials(call: ExpertsCall, use: Use) -> Iterator[Trial]:
    (choices,) = call.routing_weights.shape
    frozen = (name for name, _, trained in call.weights if name in STACKS and (use.decoding or not trained))
    for views in dict.fromkeys([(), tuple(frozen) if use.quantized else ()]):
        yield _ExpertsTrial(call, choices, not use.decoding, views)
        if use.expert_groups:  # a group gets each choice as a token of its own
            yield _ExpertsTrial(call, 1, not use.decoding, views)
        if use.decodes:
            few = max(1, TRIAL_EXPERTS * FEW_TOKENS_TILE // choices)
            yield _ExpertsTrial(call, choices, False, views, few, generates=True)


def uneven_choices(draws: Draws, tokens: int, choices: int) -> Tensor:
    return torch.where(draws.uniform(tokens, choices) < _LAST_EXPERTS_SHARE, TRIAL_EXPERTS - 1, 0)


def sketch(total: Tensor, draws: Draws) -> Tensor:
    """A few random mixes of the columns of a stack's gradient, so that two of those are never held."""
    return total @ draws.normal(total.shape[2], _SKETCH_COLUMNS)


def mixed_matmul_trials(model: StreamedModel) -> Iterator[Trial]:
    trained = {name for unit in model.layout.units for tensor in unit.trained_tensors for name in tensor.names}
    for name, linear in plain_linears(model.model).items():
        for parameter, weight in linear.named_parameters(name):
            if parameter in trained and parameter.endswith(("weight", "lora_A", "lora_B")):
                yield _MixedMatmulTrial(*(min(size, _WIDEST_PROJECTION + size % _ALIGNMENT) for size in weight.shape))


@dataclass(frozen=True)
class _ExpertsTrial(Trial):
    call: ExpertsCall
    choices: int  # for each token
    backward: bool
    views: tuple[str, ...]  # the stacks that the kernels get as transposed views, which they read the other way
    tokens: int = _TOKENS
    generates: bool = False

    def by_kernel(self, device: Device, capabilities: Capabilities) -> Results:
        return self._run(device, fast=True)

    def by_twin(self, device: Device) -> Results:
        return self._run(device, fast=False)

    def _run(self, device: Device, *, fast: bool) -> Results:
        draws = Draws(device)
        block = self._small_block(draws, self.views if fast else ())
        prepare_blocks(block, fast=fast, generates=self.generates)
        hidden = draws.normal(self.tokens, *self.call.hidden.shape, dtype=self.call.hidden.dtype)
        choices = uneven_choices(draws, self.tokens, self.choices)
        routing_weights = draws.uniform(self.tokens, self.choices).to(self.call.routing_weights.dtype)

        def forward() -> Tensor:
            with mixed_precision(device.torch, block.down_proj.dtype):
                return run_experts(block, hidden, choices, routing_weights)

        with torch.no_grad():  # this has a kernel of its own, which saves nothing for backward
            results = {"output": forward()}
        if not self.backward:
            return results
        inputs = {"hidden state": hidden.requires_grad_(), "routing weights": routing_weights.requires_grad_()}
        inputs |= {name: weight for name, weight in block.named_parameters() if weight.requires_grad}
        stacks = [name for name in inputs if name in SUM_ATTRIBUTES]
        sums = {name: torch.zeros_like(inputs.pop(name), dtype=torch.float32) for name in stacks}
        vars(block).update({SUM_ATTRIBUTES[name]: total for name, total in sums.items()})
        for _ in range(2):  # the second time must add to the sums
            results |= with_gradients({"recomputed output": forward()}, inputs, draws)
        for name, total in sums.items():
            results[f"gradient of the {name}"] = sketch(total, draws)
        return results

    def _small_block(self, draws: Draws, views: tuple[str, ...]) -> Any:
        """The model's block, with random weights for a few experts.

        They keep the gate's inputs far inside any model's clamp, at which one rounding could switch a gradient off.
        """
        block: Any = copy.deepcopy(self.call.block)
        count = len(block.down_proj)
        for name, (shape, dtype), trained in self.call.weights:
            deviation = 0.5
            if len(shape) == 3:
                deviation = shape[1 if block.is_transposed and "lora" not in name else 2] ** -0.5
            if name.endswith("lora_B"):
                deviation /= 4 * max(1, block.lora_scale)
            if len(shape) == 3 or (len(shape) == 2 and shape[0] == count):
                shape = (TRIAL_EXPERTS, *shape[1:])
            owner, _, attribute = name.rpartition(".")
            values = draws.normal(*shape, dtype=dtype, deviation=deviation)
            weight = nn.Parameter(values.mT.contiguous().mT if name in views else values, trained)
            setattr(block.get_submodule(owner), attribute, weight)
        return block


@dataclass(frozen=True)
class _MixedMatmulTrial(Trial):
    outputs: int
    inputs: int

    def by_kernel(self, device: Device, capabilities: Capabilities) -> Results:
        total, grad_output, inputs = self._operands(device)
        MatmulBackend().add_weight_gradient(total, grad_output, inputs)
        return {"sum": total}

    def by_twin(self, device: Device) -> Results:
        total, grad_output, inputs = self._operands(device)
        return {"sum": total + grad_output.float().t() @ inputs.float()}

    def _operands(self, device: Device) -> list[Tensor]:
        draws = Draws(device)
        total = draws.normal(self.outputs, self.inputs, deviation=_TOKENS**0.5)  # as large as what is added
        return [total, *(draws.normal(_TOKENS, width, dtype=torch.bfloat16) for width in total.shape)]
