"""Finds the tensors of each layer that have a row for each expert."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from megatrain_cli.core.layout import ExpertBlock, Unit
from megatrain_cli.models.ops.experts.block import expert_blocks
from megatrain_cli.models.ops.experts.spec import ExpertSpec


def find_expert_blocks(model: Any, layers: Sequence[nn.Module], units: Sequence[Unit]) -> dict[Unit, ExpertBlock]:
    """The first block of each layer that has any. Not of a layer that runs twice, whose gradient must wait whole."""
    paths = {module: path for path, module in model.named_modules()}
    per_token = ExpertSpec.of(model.config.get_text_config(), layers).per_token
    found = {}
    for layer, unit in zip(layers, units, strict=True):
        block: Any = next(expert_blocks(layer), None)
        if block is None or units.count(unit) > 1:
            continue
        count, rows, columns = block.down_proj.shape
        inside = (tensor for tensor in unit.tensors if tensor.names[0].startswith(f"{paths[block]}."))
        stacks = tuple(tensor for tensor in inside if tensor.is_matrix and tensor.shape[0] == count)
        found[unit] = ExpertBlock(paths[block], stacks, columns if block.is_transposed else rows, per_token)
    return found
