"""What attention is told of the paged cache, for one call of a layer in generation."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from megatrain_cli.core.capabilities import Kernel
from megatrain_cli.models.ops.attention.paged import attend_pages, write_pages


class Pages(NamedTuple):
    """The cache of one call of attention, and where the tokens of this call lie in it."""

    keys: Tensor
    values: Tensor
    rows: Tensor  # for each token
    table: Tensor | None  # for each sequence, its pages. None where the tokens are prompts
    chunk: int | None


@dataclass
class CachedCall:
    """A call on one row, which has either whole prompts end to end, or the latest token of each sequence."""

    pages: list[Pages]  # for each call of attention that is still to come
    lengths: Tensor | None  # of the sequences, with their latest tokens. None where the tokens are prompts

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, kernels: frozenset[Kernel], **scoring: Any
    ) -> Tensor | None:
        """Stores the keys and values, and gives the latest tokens' attention. Prompts get None: they need no cache.

        Takes [1, heads, tokens, size], and returns [1, tokens, heads, size].
        """
        pages = self.pages.pop(0)
        query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
        write_pages(pages.keys, pages.values, key, value, pages.rows)
        if pages.table is None or self.lengths is None:
            return None
        cache = pages.keys, pages.values, pages.table, self.lengths
        return attend_pages(query, *cache, kernels, chunk=pages.chunk, **scoring)[None]
