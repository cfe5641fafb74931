"""Takes over attention that adds a learned bias to each key's scores and keeps the keys that have most, as in Doge."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import pad

from megatrain_cli.models.ops.attention.sparse.selection import Selection, VisibleKeys, causal_mask
from megatrain_cli.models.ops.documents import Documents


class DynamicMaskAttention(nn.Module):
    """Mixed into such an attention's class."""

    config: Any
    keep_window_size: int

    def prepare_dynamic_mask(self, *, dt_states: Tensor, **_kwargs: Any) -> Tensor:
        """The keys' biases, as [rows, heads, 1, columns]. The model gives them to attention in place of the square."""
        return dt_states[:, :, None]

    def mask_of_block(self, biases: Tensor, allowed: Tensor) -> Tensor:
        """The model's own mask. `biases` is [1, heads, keys], and `allowed` [queries, keys]."""
        prepare: Callable[..., Tensor] = super().prepare_dynamic_mask  # type: ignore[misc]
        queries = biases.new_empty(1, len(allowed), 0)  # it reads only their number and dtype
        return prepare(queries, biases, self.keep_window_size, allowed[None, None])[0]


@dataclass(eq=False)
class BiasedKeys(Selection):
    """The keys that a dynamic mask keeps, with their biases."""

    attention: DynamicMaskAttention
    biases: Tensor
    documents: Documents
    differs_by_head = True

    def visible(self, document: int, queries: slice, key: Tensor, value: Tensor) -> VisibleKeys:
        length = key.shape[2]
        keys = queries.stop
        row, column = divmod(int(self.documents.boundaries_on_host[document]), self.biases.shape[3])
        allowed = causal_mask(queries, 0, self.attention.config.sliding_window, key.device)
        # Over all the document's keys: equal tokens tie, and which of them `topk` takes depends on the row's length.
        biases = self.biases[row : row + 1, :, 0, column : column + length]
        mask = self.attention.mask_of_block(biases, pad(allowed, (0, length - keys)))
        return VisibleKeys(key[:, :, :keys], value[:, :, :keys], mask[..., :keys])
