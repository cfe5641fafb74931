"""Runs a block of stacked experts, in place of transformers' own function for that."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from megatrain_cli.core.buffers import EXPERT_TILE, FEW_TOKENS_TILE
from megatrain_cli.models import hf_patches
from megatrain_cli.models.ops.experts.gates import Gate, recognize_gate
from megatrain_cli.models.ops.experts.matmuls import Projection, project, project_through_gate
from megatrain_cli.models.ops.experts.routes import Routes, route

# The loop over experts needs no tiles. It has small ones, so that what the CPU checks includes the padding.
_PLAIN_TILE = 4
STACKS = ("gate_up_proj", "up_proj", "down_proj")
# The attributes under which a block is lent the fp32 sums of its stacks' gradients.
SUM_ATTRIBUTES = {f"{stack}{part}": f"{stack}{part}_sum" for stack in STACKS for part in ("", "_lora_A", "_lora_B")}
# And their casts, while it computes in FP8.
CAST_ATTRIBUTES = {stack: f"{stack}_fp8" for stack in STACKS}


def expert_blocks(module: nn.Module) -> Iterator[nn.Module]:
    return filter(hf_patches.is_experts_block, module.modules())


def prepare_blocks(module: nn.Module, *, fast: bool, generates: bool = False) -> None:
    """Gives each block in `module` the attributes that `run_experts` reads. With `fast`, it runs the Triton kernels.

    A block that `generates` has small tiles for few tokens, and these have no backward.
    """
    for block in expert_blocks(module):
        vars(block).update(dict.fromkeys([*SUM_ATTRIBUTES.values(), *CAST_ATTRIBUTES.values()]))
        vars(block).update(fast=fast, generates=generates, fused_gate=_fused_gate(block, fast))


def _fused_gate(block: Any, fast: bool) -> Gate | None:
    """The block's gate, if the up projection can apply it. The kernel takes halves only in whole tiles of rows."""
    if block.has_post_expert_norm or getattr(block, "weighs_inputs", False) or _is_adapted(block, "gate_up_proj"):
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
    routes = route(choices, count, _tile(block, choices))
    row_weights = routes.to_rows(routing_weights)
    rows = _up(block, hidden, row_weights, routes)
    if block.has_post_expert_norm:
        rows = _project(block, "down_proj", rows, block.down_proj_bias if block.has_bias else None, routes)
        rows = hf_patches.normalize_experts(block, rows, routes.experts.clamp(max=count - 1).long())
        return routes.to_tokens(rows * row_weights[:, None]).to(hidden.dtype)
    output = _project(block, "down_proj", rows, None, routes, to_tokens=True).to(hidden.dtype)
    if block.has_bias:
        by_expert = routing_weights.new_zeros(hidden.shape[0], count).scatter_add(1, choices, routing_weights)
        output = output + by_expert @ block.down_proj_bias
    return output


def _tile(block: Any, choices: Tensor) -> int:
    if not block.fast:
        return _PLAIN_TILE
    if block.generates and choices.numel() <= FEW_TOKENS_TILE * len(block.down_proj):
        return FEW_TOKENS_TILE
    return EXPERT_TILE


def _up(block: Any, hidden: Tensor, row_weights: Tensor, routes: Routes) -> Tensor:
    """The down projection's input. It is weighted, unless a norm is still to come."""
    name = "gate_up_proj" if block.has_gate else "up_proj"
    bias = getattr(block, f"{name}_bias") if block.has_bias else None
    if block.fused_gate is not None:
        up = _projection(block, name, from_tokens=True, to_tokens=False)
        return project_through_gate(hidden, getattr(block, name), bias, row_weights, block.fused_gate, routes, up)
    rows = _project(block, name, hidden, bias, routes, from_tokens=True)
    if getattr(block, "weighs_inputs", False):  # as Llama 4's experts do
        return hf_patches.activate_experts(block, rows * row_weights[:, None])
    rows = hf_patches.activate_experts(block, rows)
    return rows if block.has_post_expert_norm else rows * row_weights[:, None]


def _project(
    block: Any,
    name: str,
    inputs: Tensor,
    bias: Tensor | None,
    routes: Routes,
    *,
    from_tokens: bool = False,
    to_tokens: bool = False,
) -> Tensor:
    """Applies one of the block's stacks, with its adapter if it has one.

    The adapter's two matmuls run beside the stack's. Merged into bf16 weights, a small update would be rounded away.
    They are too thin to gain from FP8, and never use it.
    """
    stack = getattr(block, name)
    inputs = inputs.to(stack.dtype)
    output = project(inputs, stack, bias, routes, _projection(block, name, from_tokens, to_tokens))
    if not _is_adapted(block, name):
        return output
    narrowing = Projection(_sum_of(block, f"{name}_lora_A"), False, block.fast, from_tokens=from_tokens)
    widening = Projection(_sum_of(block, f"{name}_lora_B"), False, block.fast, to_tokens=to_tokens)
    narrow = project(inputs, getattr(block, f"{name}_lora_A").to(stack.dtype), None, routes, narrowing)
    lora_b = getattr(block, f"{name}_lora_B").to(stack.dtype)
    return output + project(narrow * block.lora_scale, lora_b, None, routes, widening)


def _projection(block: Any, stack: str, from_tokens: bool, to_tokens: bool) -> Projection:
    cast = getattr(block, CAST_ATTRIBUTES[stack])
    return Projection(_sum_of(block, stack), block.is_transposed, block.fast, from_tokens, to_tokens, cast)


def _is_adapted(block: nn.Module, stack: str) -> bool:
    return hasattr(block, f"{stack}_lora_A")


def _sum_of(block: nn.Module, stack: str) -> Tensor | None:
    total: Tensor | None = getattr(block, SUM_ATTRIBUTES[stack])
    return total
