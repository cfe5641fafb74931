"""Attends to selected keys, a block of queries at a time. Backward computes each block again, so no square is kept."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from megatrain_cli.core.buffers import SELECTION_PAIRS, WINDOW_BLOCK
from megatrain_cli.hardware.compiler import vary
from megatrain_cli.models import hf_patches
from megatrain_cli.models.ops.attention import kernels
from megatrain_cli.models.ops.documents import Documents


class VisibleKeys(NamedTuple):
    """What a block of queries attends to. Keys and values are [1, heads, keys, head size]."""

    key: Tensor
    value: Tensor
    mask: Tensor  # [heads or 1, queries, keys]: whether a query sees a key, or what to add to their score


class Selection(ABC):
    """Says which keys the queries of a micro-batch see. It is no tensor, so no compiled graph depends on its sizes."""

    dense_length = 0  # a document's first queries, up to this many, see every earlier key
    differs_by_head = False

    @abstractmethod
    def visible(self, document: int, queries: slice, key: Tensor, value: Tensor) -> VisibleKeys:
        """What some queries of a document attend to, given all its keys and values."""


def block_length(pairs_a_query: int) -> int:
    """The number of queries in a block, where each has so many scores or entries in a mask."""
    return min(max(SELECTION_PAIRS // pairs_a_query, 1), WINDOW_BLOCK)


def causal_mask(queries: slice, first_key: int, window: int | None, device: torch.device) -> Tensor:
    """Which of the keys from `first_key` to the last query's own each query may see, as [queries, keys]."""
    lead = queries.start - first_key
    mask = torch.ones(queries.stop - queries.start, queries.stop - first_key, dtype=torch.bool, device=device)
    mask.tril_(lead)
    return mask if window is None else mask.triu_(lead + 1 - window)


# Compiled, these loops would be traced again for every list of lengths.
@torch.compiler.disable
def attend_selected(
    module: nn.Module,
    inputs: tuple[Tensor, Tensor, Tensor],
    selection: Selection,
    documents: Documents,
    scaling: float,
    dropout: float,
    sinks: Tensor | None,
) -> Tensor:
    """Takes queries, keys and values as [rows, heads, columns, head size], and returns [rows, columns, heads, size]."""
    assert documents.chunk is None, "a chunk of a row cannot select among the keys of the others"
    rows, heads, columns, _ = inputs[0].shape
    backends = kernels.sdpa_backends(documents.kernels, inputs[0].device)
    attention = _DocumentAttention(module, selection, scaling, dropout, sinks, documents.reference, backends)
    lengths = documents.boundaries_on_host.diff().tolist()
    outputs: list[Tensor] = []
    for document, parts in enumerate(zip(*(kernels.packed(part).split(lengths) for part in inputs), strict=True)):
        outputs += map(kernels.packed, attention.in_blocks(document, *(part.transpose(0, 1)[None] for part in parts)))
    output = torch.cat(outputs).view(rows, columns, heads, -1)
    return vary(output, 0) if documents.whole_rows else vary(output, 0, 1)


@dataclass(frozen=True)
class _DocumentAttention:
    """One layer's attention within a document. Tensors are [1, heads, tokens, head size]."""

    module: nn.Module
    selection: Selection
    scaling: float
    dropout: float
    sinks: Tensor | None
    reference: bool  # use the model's own eager arithmetic
    backends: list[SDPBackend]

    def in_blocks(self, document: int, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """The output of each block of queries, in order."""
        _, heads, length, _ = query.shape
        plain = self.sinks is None and not self.reference
        dense = min(length, self.selection.dense_length) if plain else 0
        if dense == length:
            return [self._fused(query, key, value, None)]
        outputs = [self._fused(query[:, :, :dense], key[:, :, :dense], value[:, :, :dense], None)] if dense else []
        if torch.is_grad_enabled():  # so that the blocks' gradients add up in fp32
            key = key.float()
            value = value.float()
        size = block_length(length if plain and not self.selection.differs_by_head else heads * length)
        for start, block in zip(range(dense, length, size), query[:, :, dense:].split(size, dim=2), strict=True):
            arguments = document, slice(start, start + block.shape[2]), block, key, value
            if torch.is_grad_enabled():
                outputs.append(checkpoint(self._block, *arguments, use_reentrant=False))
            else:
                outputs.append(self._block(*arguments))
        return outputs

    def _block(self, document: int, queries: slice, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key, value, mask = self.selection.visible(document, queries, key, value)
        key = key.to(query.dtype)
        value = value.to(query.dtype)
        heads = query.shape[1]
        if mask.dtype == torch.bool:
            mask = query.new_full(mask.shape, -torch.inf).masked_fill_(mask, 0)
        mask = mask.to(query.dtype)[None]
        if mask.shape[1] > 1:
            mask = _for_each_head(mask, heads)
        if self.reference:
            eager = hf_patches.eager_attention_of(self.module)
            output: Tensor = eager(self.module, query, key, value, mask, scaling=self.scaling, dropout=self.dropout)[0]
            return output.transpose(1, 2)
        if self.sinks is not None:  # a sink is one more key, whose score is given and whose value is zero
            key, value = (pad(part, (0, 0, 0, 1)) for part in (key, value))
            scores = self.sinks.to(query.dtype).view(1, heads, 1, 1).expand(-1, -1, query.shape[2], -1)
            mask = torch.cat([mask.expand(-1, heads, -1, -1), scores], dim=-1)
        return self._fused(query, key, value, mask)

    def _fused(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        value_size = value.shape[-1]
        if value_size < query.shape[-1]:  # flash attention takes only one size
            value = pad(value, (0, query.shape[-1] - value_size))
        # The kernel that takes a mask takes no grouped queries.
        key, value = (_for_each_head(part, query.shape[1]) for part in (key, value))
        with sdpa_kernel(self.backends):
            output = scaled_dot_product_attention(
                query, key, value, mask, self.dropout, is_causal=mask is None, scale=self.scaling
            )
        return output[..., :value_size]


def _for_each_head(by_group: Tensor, heads: int) -> Tensor:
    groups = by_group.shape[1]
    return by_group if groups == heads else by_group.repeat_interleave(heads // groups, dim=1)
