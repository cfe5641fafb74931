"""Takes over attention to a window of keys and to summaries of the tokens before, as in DeepSeek-V4.

The model would join the summaries to the keys, and their masks to a square one. Here it joins empty tensors, while the
summaries of each document reach attention in a Selection.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from megatrain_cli.models import hf_patches
from megatrain_cli.models.ops.attention.sparse.indexer import BlockwiseIndexer, PickedKeys
from megatrain_cli.models.ops.attention.sparse.selection import Selection, VisibleKeys, causal_mask
from megatrain_cli.models.ops.attention.sparse.spec import has_indexer
from megatrain_cli.models.ops.documents import Documents


@dataclass(eq=False)
class WindowAndSummaries(Selection):
    """A query sees a window, and the summaries that are complete by then, or those of them that an indexer picked."""

    window: int
    tokens_a_summary: int = 0
    summaries: dict[int, Tensor] = field(default_factory=dict)  # by document. Each is both a key and a value
    picks: PickedKeys | None = None

    def visible(self, document: int, queries: slice, key: Tensor, value: Tensor) -> VisibleKeys:
        keys = slice(max(0, queries.start - self.window + 1), queries.stop)
        mask = causal_mask(queries, keys.start, self.window, key.device)[None]
        if document not in self.summaries:
            return VisibleKeys(key[:, :, keys], value[:, :, keys], mask)
        count = queries.stop // self.tokens_a_summary
        if self.picks is not None and document in self.picks.indices:
            seen = self.picks.picked(document, queries, count)
        else:
            complete = torch.arange(queries.start + 1, queries.stop + 1, device=key.device) // self.tokens_a_summary
            seen = torch.arange(count, device=key.device) < complete[None, :, None]
        summaries = self.summaries[document][:, :, :count]
        key, value = (torch.cat([part[:, :, keys], summaries.to(part.dtype)], dim=2) for part in (key, value))
        return VisibleKeys(key, value, torch.cat([mask, seen], dim=2))


class CompressedAttention(nn.Module):
    """Mixed into such an attention's class."""

    sliding_window: int

    @classmethod
    def take_over(cls, attention: Any, config: Any) -> None:
        hf_patches.mix_in(attention, cls)
        if attention.compressor is None:
            return
        hf_patches.mix_in(attention.compressor, _Compressor)
        if has_indexer(attention.compressor):
            _SummaryIndexer.take_over(attention.compressor.indexer, config, always=False, holds=False)
        else:
            attention.compressor.indexer = _no_picks

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        rows, columns, _ = hidden_states.shape
        no_mask = hidden_states.new_empty(rows, 1, columns, 0)
        kwargs["attention_mask"] = {"sliding_attention": no_mask, "compression": None}
        return super().forward(hidden_states, *args, selection=WindowAndSummaries(self.sliding_window), **kwargs)


def _no_picks(hidden_states: Tensor, *_args: Any, **_kwargs: Any) -> Tensor:
    """Picks for no query, so that the compressor's mask of queries by summaries is empty."""
    return hidden_states.new_empty(1, 0, 0, dtype=torch.int64)


class _SummaryIndexer(BlockwiseIndexer):
    """An indexer that picks only when `pick` is called."""

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return _no_picks(*args, **kwargs)


class _Compressor(nn.Module):
    """Mixed into the class that makes the summaries. Its code takes one document at a time."""

    compress_rate: int
    head_dim: int
    indexer: Callable[..., Tensor]

    def forward(
        self,
        hidden_states: Tensor,
        q_residual: Tensor,
        position_ids: Tensor,
        *_mask_and_cache: None,
        documents: Documents,
        selection: WindowAndSummaries,
        **_kwargs: Any,
    ) -> tuple[Tensor, Tensor]:
        self._summarise((hidden_states, q_residual, position_ids), documents, selection)
        rows, columns, _ = hidden_states.shape
        no_keys = hidden_states.new_empty(rows, 1, 0, self.head_dim)
        return no_keys, hidden_states.new_empty(rows, columns, 0, dtype=torch.bool)

    # Compiled, this loop would be traced again for every list of lengths.
    @torch.compiler.disable
    def _summarise(self, inputs: tuple[Tensor, ...], documents: Documents, selection: WindowAndSummaries) -> None:
        lengths = documents.boundaries_on_host.diff().tolist()
        counts = torch.arange(max(lengths) + 1, device=inputs[0].device)[None]
        selection.tokens_a_summary = self.compress_rate
        for document, parts in enumerate(zip(*(part.flatten(0, 1).split(lengths) for part in inputs), strict=True)):
            if lengths[document] >= self.compress_rate:
                summaries, _ = super().forward(*(part[None] for part in parts), counts[:, : lengths[document] + 1])
                selection.summaries[document] = summaries.float()  # so that the blocks' gradients add up in fp32
        if isinstance(self.indexer, BlockwiseIndexer):
            selection.picks = self.indexer.pick(documents, (*inputs, counts), {})
