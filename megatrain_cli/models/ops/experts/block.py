"""Runs a block of stacked experts, in place of transformers' own function for that."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from megatrain_cli.core.buffers import EXPERT_TILE
from megatrain_cli.models import hf_patches
from megatrain_cli.models.ops.experts.gates import Gate, recognize_gate
from megatrain_cli.models.ops.experts.matmuls import Projection, project, project_through_gate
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
        vars(block).update(dict.fromkeys(SUM_ATTRIBUTES.values()), fast=fast, fused_gate=_fused_gate(block, fast))


def _fused_gate(block: Any, fast: bool) -> Gate | None:
    """The block's gate, if the up projection can apply it. The kernel takes halves only in whole tiles of rows."""
    if block.has_post_expert_norm or getattr(block, "weighs_inputs", False):
        return None
    gate = recognize_gate(block)
    if gate is None or gate.interleaved or not fast:
        return gate
    return None if block.is_transposed or block.down_proj.shape[2] % EXPERT_TILE else gate


def run_experts(block: Any, hidden: Tensor, choices: Tensor, routing_weights: Tensor) -> Tensor:
    """For each token, the weighted sum of its chosen experts' outputs. The last two are [tokens, choices].

    The routing weight is applied before the down projection. Backward then needs none of that projection's output, so
    the recompute leaves it out.
    """
    count = len(block.down_proj)
    routes = route(choices, count, EXPERT_TILE if block.fast else _PLAIN_TILE)
    row_weights = routes.to_rows(routing_weights)
    rows = _up(block, hidden, row_weights, routes)
    down = Projection(block.down_sum, block.is_transposed, block.fast, to_tokens=not block.has_post_expert_norm)
    if block.has_post_expert_norm:
        rows = project(rows, block.down_proj, block.down_proj_bias if block.has_bias else None, routes, down)
        rows = hf_patches.normalize_experts(block, rows, routes.experts.clamp(max=count - 1).long())
        return routes.to_tokens(rows * row_weights[:, None]).to(hidden.dtype)
    output = project(rows, block.down_proj, None, routes, down).to(hidden.dtype)
    if block.has_bias:
        by_expert = routing_weights.new_zeros(hidden.shape[0], count).scatter_add(1, choices, routing_weights)
        output = output + by_expert @ block.down_proj_bias
    return output


def _up(block: Any, hidden: Tensor, row_weights: Tensor, routes: Routes) -> Tensor:
    """The down projection's input. It is weighted, unless a norm is still to come."""
    name = "gate_up_proj" if block.has_gate else "up_proj"
    stack = getattr(block, name)
    bias = getattr(block, f"{name}_bias") if block.has_bias else None
    up = Projection(block.up_sum, block.is_transposed, block.fast, from_tokens=True)
    if block.fused_gate is not None:
        return project_through_gate(hidden, stack, bias, row_weights, block.fused_gate, routes, up)
    rows = project(hidden, stack, bias, routes, up)
    if getattr(block, "weighs_inputs", False):  # as Llama 4's experts do
        return hf_patches.activate_experts(block, rows * row_weights[:, None])
    rows = hf_patches.activate_experts(block, rows)
    return rows if block.has_post_expert_norm else rows * row_weights[:, None]
