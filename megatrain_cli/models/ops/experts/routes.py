"""Sorts a micro-batch's pairs of token and expert by expert, without asking the device how many each one got.

Each pair gets a row. An expert's rows are padded to whole tiles, so that no tile of a matmul has two experts. A row of
padding reads the first token and has a routing weight of zero, so it adds nothing to any result or gradient.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class Routes(NamedTuple):
    """Where each pair's row is, and whose each row is."""

    rows: Tensor  # [tokens, choices]: each pair's row
    tokens: Tensor  # each row's token
    experts: Tensor  # each row's expert. Past the last one's rows, the number of experts
    starts: Tensor  # each expert's first row, and last the end of all their rows
    counts: Tensor  # each expert's rows, less the padding

    @property
    def tile(self) -> int:
        """The rows of a tile. There is room for one tile of padding for each expert."""
        return (len(self.tokens) - self.rows.numel()) // len(self.counts)

    def to_rows(self, by_pair: Tensor) -> Tensor:
        """Puts a value for each pair in its row, and zero in the others."""
        return by_pair.new_zeros(len(self.tokens)).scatter(0, self.rows.flatten(), by_pair.flatten())

    def to_tokens(self, by_row: Tensor) -> Tensor:
        """Sums each token's rows in fp32, one choice at a time, so that they are never all copied."""
        first, *others = (by_row[rows].float() for rows in self.rows.unbind(1))
        return sum(others, first)


def rows_by_expert(routes: Routes) -> Iterator[tuple[int, slice]]:
    """The experts that have rows, each with its rows less the padding. The host waits for their number."""
    for expert, (start, count) in enumerate(zip(routes.starts.tolist(), routes.counts.tolist(), strict=False)):
        if count:
            yield expert, slice(start, start + count)


def route(choices: Tensor, expert_count: int, tile: int) -> Routes:
    """The routes for [tokens, choices] of experts. `tile` is a number of rows."""
    return Routes(*_route(choices, expert_count, tile))


@torch.library.custom_op("megatrain::route", mutates_args=())
def _route(choices: Tensor, expert_count: int, tile: int) -> list[Tensor]:
    def count_to(stop: int) -> Tensor:
        return torch.arange(stop, dtype=torch.int32, device=choices.device)

    experts_in_order, pairs = choices.flatten().int().sort(stable=True)
    firsts = torch.searchsorted(experts_in_order, count_to(expert_count + 1), out_int32=True)
    counts = firsts.diff()
    starts = pad(((counts + tile - 1) // tile * tile).cumsum(0, dtype=torch.int32), (1, 0))
    rows_in_order = (count_to(len(pairs)) + (starts - firsts)[experts_in_order]).long()
    rows = torch.empty_like(pairs).scatter_(0, pairs, rows_in_order)
    row_count = len(pairs) + expert_count * tile
    tokens = counts.new_zeros(row_count).scatter_(0, rows_in_order, (pairs // choices.shape[1]).int())
    experts = torch.searchsorted(starts[1:], count_to(row_count), right=True, out_int32=True)
    return [rows.view(choices.shape), tokens, experts, starts, counts]


@_route.register_fake
def _shapes_of_routes(choices: Tensor, expert_count: int, tile: int) -> list[Tensor]:
    row_count = choices.numel() + expert_count * tile
    sizes = row_count, row_count, expert_count + 1, expert_count
    rows = choices.new_empty(choices.shape, dtype=torch.int64)
    return [rows, *(choices.new_empty(size, dtype=torch.int32) for size in sizes)]
