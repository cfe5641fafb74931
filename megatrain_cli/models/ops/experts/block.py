"""Runs a block of stacked experts, in place of transformers' own function for that."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from megatrain_cli.core.buffers import EXPERT_TILE
from megatrain_cli.models import hf_patches
from megatrain_cli.models.ops.experts.matmuls import Projection, project
from megatrain_cli.models.ops.experts.routes import Routes, route

# The loop over experts needs no tiles. It has small ones, so that what the CPU checks includes the padding.
_PLAIN_TILE = 4
# The attributes under which a block is lent the fp32 sums of its stacks' gradients.
SUM_ATTRIBUTES = {"gate_up_proj": "up_sum", "up_proj": "up_sum", "down_proj": "down_sum"}


def expert_blocks(module: nn.Module) -> Iterator[nn.Module]:
    return filter(hf_patches.is_experts_block, module.modules())


def prepare_blocks(module: nn.Module, *, fast: bool) -> None:
    """Gives each block in `module` the attributes that `run_experts` reads. With `fast`, it runs the Triton kernels."""
    for block in expert_blocks(module):
        vars(block).update(dict.fromkeys(SUM_ATTRIBUTES.values()), fast=fast)


def run_experts(block: Any, hidden: Tensor, choices: Tensor, routing_weights: Tensor) -> Tensor:
    """For each token, the weighted sum of its chosen experts' outputs. The last two are [tokens, choices].

    The routing weight is applied before the down projection. Backward then needs none of that projection's output, so
    the recompute leaves it out.
    """
    up_name = "gate_up_proj" if block.has_gate else "up_proj"
    routes = route(choices, len(block.down_proj), EXPERT_TILE if block.fast else _PLAIN_TILE)
    row_weights = routes.to_rows(routing_weights)[:, None]
    up = Projection(block.is_transposed, block.fast, from_tokens=True)
    rows = project(hidden, getattr(block, up_name), block.up_sum, routes, up)
    if block.has_bias:
        rows = _AddBias.apply(rows, getattr(block, f"{up_name}_bias"), routes.experts)
    weighs_inputs = getattr(block, "weighs_inputs", False)  # as Llama 4's do, in place of their outputs
    if weighs_inputs:
        rows = rows * row_weights
    rows = hf_patches.activate_experts(block, rows)
    if block.has_post_expert_norm:
        return _down_with_norm(block, rows, row_weights, routes).to(hidden.dtype)
    down = Projection(block.is_transposed, block.fast, to_tokens=True)
    weighted = rows if weighs_inputs else rows * row_weights
    output = project(weighted, block.down_proj, block.down_sum, routes, down)
    if block.has_bias:
        by_expert = routing_weights.new_zeros(len(hidden), len(block.down_proj)).scatter_add(
            1, choices, routing_weights
        )
        output = output + by_expert @ block.down_proj_bias
    return output.to(hidden.dtype)


def _down_with_norm(block: Any, rows: Tensor, row_weights: Tensor, routes: Routes) -> Tensor:
    """The rest of a block whose experts each normalize their output, before it is weighted."""
    rows = project(rows, block.down_proj, block.down_sum, routes, Projection(block.is_transposed, block.fast))
    if block.has_bias:
        rows = _AddBias.apply(rows, block.down_proj_bias, routes.experts)
    experts = routes.experts.clamp(max=len(block.down_proj) - 1).long()
    return routes.to_tokens(hf_patches.normalize_experts(block, rows, experts) * row_weights)


class _AddBias(torch.autograd.Function):
    """Adds its expert's bias to each row. Backward sums by a matmul, where autograd would take a slow scatter."""

    @staticmethod
    def forward(context: Any, rows: Tensor, bias: Tensor, experts: Tensor) -> Tensor:
        context.save_for_backward(experts)
        context.count = len(bias)
        return rows + bias[experts.clamp(max=len(bias) - 1)]

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, None]:
        (experts,) = context.saved_tensors
        is_its_row = experts[:, None] == torch.arange(context.count, device=experts.device)
        return grad_output, is_its_row.to(grad_output.dtype).t() @ grad_output, None
