"""Moves a layer's lookup of hashed n-grams, such as Qwen4's, into the prologue.

Such a lookup depends on the tokens alone. Made before the layers, it tells the host which rows of its table a pass
needs, and the layer gets the result as one more argument.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from megatrain_cli.models import hf_patches
from megatrain_cli.models.layer_stub import LayerCall
from megatrain_cli.models.structure import ModelStructure

# The most tokens that are kept from before a chunk or a decoding step. The self-check would show a longer reach.
LOOK_BACK = 16
_KEYWORD = "ngram_embeddings"


def _table_of(module: nn.Module) -> Tensor | None:
    """The module's table, if it takes the tokens and has no other parameter."""
    tables = [child.weight for child in module.children() if isinstance(child, nn.Embedding)]
    if len(tables) != 1 or len(list(module.parameters())) != 1:
        return None
    arguments = list(signature(type(module).forward).parameters)
    return tables[0] if arguments == ["self", "input_ids", "cache", "kwargs"] else None


def _given_by_the_prologue(*_args: Any, **kwargs: Any) -> Tensor:
    embeddings: Tensor = kwargs[_KEYWORD]
    return embeddings


class NGramLookups:
    """The layers' modules that look up n-grams, if any. Within its layer, each only hands on the prologue's result."""

    def __init__(self, layers: Sequence[nn.Module]) -> None:
        self._modules: dict[int, nn.Module] = {}  # by their layer's index
        for index, layer in enumerate(layers):
            found = [module for module in layer.modules() if _table_of(module) is not None]
            if len(found) == 1:
                self._modules[index] = found[0]
        hf_patches.replace_forward(self._modules.values(), _given_by_the_prologue)

    def weights(self) -> set[Tensor]:
        """Their tables, and the integers that they hash with."""
        return {weight for module in self._modules.values() for weight in module.state_dict(keep_vars=True).values()}

    def in_structure(self, structure: ModelStructure) -> ModelStructure:
        """The structure, with these lookups in its prologue. Their weights must be stand-ins."""
        token = torch.zeros(1, 1, dtype=torch.int64)
        token_tables = dict(structure.token_tables)
        argument_width = structure.argument_width
        for module in self._modules.values():
            table = _table_of(module)
            assert table is not None
            width = _look_up(module, token, token, None).shape[-1]
            token_tables[table] = math.ceil(width / table.shape[1])
            argument_width += width
        prologue = structure.prologue | self.weights()
        return replace(structure, prologue=prologue, token_tables=token_tables, argument_width=argument_width)

    def add_to(self, calls: list[LayerCall], input_ids: Tensor, positions: Tensor, earlier_ids: Tensor | None) -> None:
        """Gives each of those layers its result. `earlier_ids` are the tokens just before each row, on the host."""
        for index, module in self._modules.items():
            embeddings = _look_up(module, input_ids, positions, earlier_ids)
            calls[index] = replace(calls[index], kwargs=calls[index].kwargs | {_KEYWORD: embeddings})


def _look_up(module: nn.Module, input_ids: Tensor, positions: Tensor, earlier_ids: Tensor | None) -> Tensor:
    """Runs the module's own code, so that each n-gram reaches back to its document's start and no further."""
    columns = input_ids.shape[1]
    if earlier_ids is not None:
        context = earlier_ids[:, -getattr(module, "context_len", LOOK_BACK) :].contiguous()
        input_ids = torch.cat([context.to(input_ids.device, non_blocking=True), input_ids], 1)
        steps_back = torch.arange(-context.shape[1], 0, device=positions.device)
        positions = torch.cat([positions[:, :1] + steps_back, positions], 1)
    document_numbers = (positions <= 0).cumsum(1)
    embeddings: Tensor = hf_patches.call_real_forward(module, input_ids, None, seq_idx=document_numbers)
    if earlier_ids is None:
        return embeddings
    # A view would have other strides than a first chunk's result, and so a compiled graph of its own.
    return embeddings[:, -columns:].clone(memory_format=torch.contiguous_format)
