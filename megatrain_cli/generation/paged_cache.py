"""The fast loop's cache, which is allocated once: keys and values in pages, and recurrent states by place."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatrain_cli.core.capabilities import Kernel
from megatrain_cli.generation.scheduler import Group
from megatrain_cli.hardware.compiler import vary
from megatrain_cli.hardware.streams import upload_small
from megatrain_cli.models.ops.attention.cached import CachedCall, Pages
from megatrain_cli.models.ops.attention.dispatch import CURRENT_CALL
from megatrain_cli.models.ops.documents import Documents
from megatrain_cli.models.ops.recurrent.call import announcing
from megatrain_cli.models.ops.recurrent.held import HeldCall
from megatrain_cli.plan.generation.paged import PagedBatch
from megatrain_cli.plan.job import CachedKeys, Decoder

_SHARED = 0  # in place of a ring's size, for the pages that the scheduler hands out


class Addresses(NamedTuple):
    """Where the tokens of a call lie in the cache. The dictionaries are by the size of the ring."""

    places: Tensor  # for each sequence
    rows: dict[int, Tensor]  # for each token
    # These two are only for the latest tokens, which read the cache.
    tables: dict[int, Tensor]
    lengths: Tensor | None


class Copies(NamedTuple):
    """What the later sequences of groups get from the first. Each is [2, copies]: the sources, then the targets."""

    places: Tensor
    pages: Tensor


class PagedCache:
    """The cache of every layer. The last place and the last page are for padding."""

    def __init__(
        self, job: Decoder, batch: PagedBatch, dtype: torch.dtype, device: torch.device, kernels: frozenset[Kernel]
    ) -> None:
        assert job.decode_config.pages is not None
        self._by_layer = job.decode_config.pages
        self._batch = batch
        self._device = device
        self._kernels = kernels
        self.spare_place = batch.sequences
        places = batch.sequences + 1

        def pages(keys: CachedKeys, size: int) -> Tensor:
            # Attention reads only what was written. Unfilled, the pages that no answer reaches take no RAM.
            shape = batch.pages_of(keys), batch.page_size, keys.heads, size
            return vary(torch.empty(shape, dtype=dtype, device=device), 0)

        self._pages = {
            keys: [pages(keys, keys.key_size), pages(keys, keys.value_size)]
            for keys in dict.fromkeys(keys for layer in self._by_layer for keys in layer)
        }
        self.states = [
            vary(torch.zeros(places, size, dtype=torch.float32, device=device), 0) if size else None
            for size in job.layout.carried_sizes
        ]
        width = batch.pages_for(batch.longest) + 1  # never 1, which would be compiled apart
        self._tables = {_SHARED: torch.full((places, width), batch.pages, dtype=torch.int32, device=device)}
        columns = torch.arange(width, dtype=torch.int32, device=device)
        for ring in sorted(set(map(batch.ring_of, self._pages)) - {_SHARED}):
            firsts = ring * torch.arange(places, dtype=torch.int32, device=device)
            self._tables[ring] = firsts[:, None] + columns % ring

    def assign(self, groups: Sequence[Group]) -> Copies:
        """Gives the groups' places their pages. Each prompt is to be read into the place of its group's first."""
        sequences = [sequence for group in groups for sequence in group.members]
        table = np.full((len(sequences), self._tables[_SHARED].shape[1]), self._batch.pages, np.int32)
        for row, sequence in zip(table, sequences, strict=True):
            pages = sequence.group.shared_pages + sequence.own_pages
            row[: len(pages)] = pages
        places = upload_small(np.array([sequence.place for sequence in sequences]), self._device)
        self._tables[_SHARED].index_copy_(0, places, upload_small(table, self._device))
        pairs = [(group.members[0], later) for group in groups for later in group.members[1:]]
        copies = [[(first.place, later.place), (first.own_pages[0], later.own_pages[0])] for first, later in pairs]
        by_kind = np.array(copies, np.int64).reshape(-1, 2, 2).transpose(1, 2, 0)
        return Copies(*upload_small(by_kind.copy(), self._device))

    def copy(self, layer: int, copies: Copies) -> None:
        """Copies what groups cannot share of a layer's cache: the prompt's last page, a ring, and recurrent states."""
        if not copies.places.shape[1]:
            return
        for keys in self._by_layer[layer]:
            is_ring = self._batch.ring_of(keys) != _SHARED
            for pages in self._pages[keys]:
                _copy_rows(
                    *((pages.view(self.spare_place + 1, -1), copies.places) if is_ring else (pages, copies.pages))
                )
        if (states := self.states[layer]) is not None:
            _copy_rows(states, copies.places)

    def of_prompts(self, places: Tensor, place_of_token: Tensor, positions: Tensor, lengths: Tensor) -> Addresses:
        """The addresses of prompts that lie end to end. The last three are by token, and `lengths` its prompt's."""
        size = self._batch.page_size
        pages_behind = (lengths - 1) // size - positions // size
        rows = {}
        for ring in self._tables:
            # What a ring would overwrite is left out, since writes to one row come in any order.
            kept_in = place_of_token.where(pages_behind < ring, self.spare_place) if ring else place_of_token
            rows[ring] = self._rows(ring, kept_in, positions)
        return Addresses(places, rows, {}, None)

    def of_latest(self, places: Tensor, positions: Tensor) -> Addresses:
        """The addresses of one token for each place."""
        rows = {ring: self._rows(ring, places, positions) for ring in self._tables}
        tables = {ring: table[places] for ring, table in self._tables.items()}
        return Addresses(places, rows, tables, (positions + 1).where(places != self.spare_place, 0).int())

    def _rows(self, ring: int, places: Tensor, positions: Tensor) -> Tensor:
        size = self._batch.page_size
        return self._tables[ring][places, positions // size].long() * size + positions % size

    @contextmanager
    def serving(self, layer: int, addresses: Addresses, prompts: Documents | None) -> Iterator[None]:
        """Has one call of a layer write to the cache, and unless its tokens are `prompts`, go on from it."""
        pages = []
        for keys in self._by_layer[layer]:
            ring = self._batch.ring_of(keys)
            key_pages, value_pages = self._pages[keys]
            pages.append(Pages(key_pages, value_pages, addresses.rows[ring], addresses.tables.get(ring), keys.chunk))
        states = self.states[layer]
        CURRENT_CALL.cached = CachedCall(pages, addresses.lengths)
        try:
            with announcing(None if states is None else HeldCall(states, addresses.places, self._kernels, prompts)):
                yield
        finally:
            CURRENT_CALL.cached = None


def _copy_rows(tensor: Tensor, copies: Tensor) -> None:
    tensor.index_copy_(0, copies[1], tensor.index_select(0, copies[0]))
