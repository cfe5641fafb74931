"""Takes over an indexer, which picks the keys that each query attends to.

Given a whole row, its code would score every query against every key. It gets one document at a time instead, and a
block of that at a time, as it does while a model generates. It does not run on a document whose keys it would all pick.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from inspect import signature
from itertools import pairwise
from typing import Any, get_origin

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils._pytree import tree_map_only

from megatrain_cli.models import hf_patches
from megatrain_cli.models.ops.attention.sparse.selection import Selection, VisibleKeys, block_length, causal_mask
from megatrain_cli.models.ops.attention.sparse.spec import indexer_heads, indexer_reach
from megatrain_cli.models.ops.documents import Documents

# The arguments that have heads before their tokens. An indexer that takes attention's own keys has no cache.
_QUERIES = "query_states"
_KEYS = "key_states"
_POOL = "index_pool"  # the candidates that an earlier layer's indexer left for this one


class EveryKey:
    """What an indexer gives where attention is plain causal attention."""


_EVERY_KEY = EveryKey()


@dataclass(eq=False)
class PickedKeys(Selection):
    """An indexer's picks, for each document that is longer than `dense_length`."""

    dense_length: int
    tokens_a_pick: int = 1
    # By document: [heads or 1, tokens, picks], counted from the document's start, and -1 where there is none.
    indices: dict[int, Tensor] = field(default_factory=dict)
    pools: dict[tuple[int, int], Tensor | None] = field(default_factory=dict)  # by document and first query
    differs_by_head: bool = False

    def picked(self, document: int, queries: slice, candidates: int) -> Tensor:
        """Which of the first `candidates` these queries picked, as [heads or 1, queries, candidates]."""
        indices = self.indices[document][:, queries].long()
        mask = indices.new_zeros(*indices.shape[:2], candidates + 1, dtype=torch.bool)
        return mask.scatter_(2, indices.masked_fill_(indices < 0, candidates), True)[..., :candidates]

    def visible(self, document: int, queries: slice, key: Tensor, value: Tensor) -> VisibleKeys:
        keys = queries.stop
        mask = causal_mask(queries, 0, None, key.device)[None]
        if document in self.indices:
            picked = self.picked(document, queries, -(-keys // self.tokens_a_pick))
            mask = mask & picked.repeat_interleave(self.tokens_a_pick, dim=2)[..., :keys]
        return VisibleKeys(key[:, :, :keys], value[:, :, :keys], mask)


class _IndexerCache:
    """An indexer's keys for one document, behind the two methods of transformers' cache that it calls.

    They have their full length from the start. Many scores tie at zero, and which of them `topk` takes depends on the
    length of their row.
    """

    def __init__(self, length: int) -> None:
        self._length = length
        self._fed = 0
        self._keys: Tensor | None = None
        self._tail: Tensor | None = None  # the tokens of a group that is not complete yet

    def get_compression_tail(self, _layer: int) -> Tensor | None:
        return self._tail

    def update_compressed_states(
        self,
        keys: Tensor,
        _layer: int,
        _counts: Tensor,
        tokens: int,
        group_size: int = 1,
        tail: Tensor | None = None,
        **_others: Any,
    ) -> Tensor:
        if self._keys is None:
            self._keys = keys.new_zeros(1, -(-self._length // group_size), keys.shape[2])
        first = self._fed // group_size
        self._keys[:, first : first + keys.shape[1]] = keys
        self._fed += tokens
        self._tail = tail
        return self._keys


class BlockwiseIndexer(nn.Module):
    """Mixed into an indexer's class. Where that gives indices, this gives PickedKeys, or EveryKey."""

    dense_length: int
    scoring_heads: int
    returns_pair: bool
    takes_pool: bool
    always: bool  # gives PickedKeys even for short documents, so that a long one needs no other compiled graph
    holds: bool  # later layers may read the picks, so the recompute must not make others

    @classmethod
    def take_over(cls, indexer: nn.Module, config: Any, *, always: bool, holds: bool) -> None:
        forward = signature(indexer.forward)
        blockwise = hf_patches.mix_in(indexer, cls)
        blockwise.dense_length = indexer_reach(config)
        blockwise.scoring_heads = indexer_heads(config)
        blockwise.returns_pair = get_origin(forward.return_annotation) is tuple
        blockwise.takes_pool = _POOL in forward.parameters
        blockwise.always = always
        blockwise.holds = holds

    def forward(self, *args: Any, documents: Documents, **kwargs: Any) -> Any:
        picks: PickedKeys | EveryKey = _EVERY_KEY
        if self.always or documents.longest.shape[0] > self.dense_length:
            picks = self.pick(documents, args, kwargs)
        if self.returns_pair:
            return picks, (picks if self.takes_pool else None)
        return picks

    # Compiled, these loops would be traced again for every list of lengths.
    @torch.compiler.disable
    @torch.no_grad()
    def pick(self, documents: Documents, args: Sequence[Any], kwargs: dict[str, Any]) -> PickedKeys:
        """Runs the indexer's own code, with these arguments, on the documents that are long enough to need it."""
        if self in documents.picked_keys:
            held: PickedKeys = documents.picked_keys[self]
            return held
        forward = super().forward
        bound = signature(forward).bind(*args, **kwargs).arguments
        arguments = {name: value for name, value in bound.items() if name != "kwargs"}
        picks = PickedKeys(self.dense_length, getattr(self, "block_size", 1))
        for document, (start, stop) in enumerate(pairwise(documents.boundaries_on_host.tolist())):
            if stop - start > self.dense_length:
                self._pick_in(document, slice(start, stop), forward, arguments, picks)
        if self.holds:
            documents.picked_keys[self] = picks
        return picks

    def _pick_in(
        self, document: int, span: slice, forward: Callable[..., Any], arguments: dict[str, Any], picks: PickedKeys
    ) -> None:
        length = span.stop - span.start
        device = arguments["attention_mask"].device
        counts = torch.arange(length + 1, device=device)[None]  # of the tokens so far, which is its form of a mask
        cache = _IndexerCache(length)
        earlier = arguments.get(_POOL)
        # No longer than the dense length, so that the self-check's short probes come in several blocks too.
        size = min(block_length(self.scoring_heads * length), self.dense_length or length)
        blocks = []
        for start in range(0, length, size):
            stop = min(start + size, length)
            block = _cut(arguments, span.start, start, stop) | {"attention_mask": counts[:, : stop + 1]}
            if _KEYS not in arguments:
                block["cache"] = cache
            if isinstance(earlier, PickedKeys):
                block[_POOL] = earlier.pools[document, start]
            indices = forward(**block)
            if self.returns_pair:
                indices, picks.pools[document, start] = indices
            blocks.append(indices.int().reshape(-1, *indices.shape[-2:]))
        most = max(block.shape[2] for block in blocks)
        picks.indices[document] = torch.cat([pad(block, (0, most - block.shape[2]), value=-1) for block in blocks], 1)
        picks.differs_by_head = len(blocks[0]) > 1


def _cut(arguments: dict[str, Any], document_start: int, start: int, stop: int) -> dict[str, Any]:
    """An indexer's arguments for the queries from `start` to `stop` of a document."""

    def tokens(rows: Tensor, first: int = start) -> Tensor:
        row, column = divmod(document_start, rows.shape[1])
        return rows[row : row + 1, column + first : column + stop]

    cut = {}
    for name, value in arguments.items():
        if name in (_QUERIES, _KEYS):
            cut[name] = tokens(value.transpose(1, 2), start if name == _QUERIES else 0).transpose(1, 2)
        elif name != "attention_mask":
            cut[name] = tree_map_only(Tensor, tokens, value)
    return cut
