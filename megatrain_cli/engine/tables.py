"""The tables of an embedding and a head that travel in shards."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from megatrain_cli.core.layout import ModelLayout, Table
from megatrain_cli.core.vocabulary_shards import TableShard
from megatrain_cli.engine.lookups import RowLookups
from megatrain_cli.engine.weights import Weights
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.state.unit_state import ModelState, ShardedState


class Tables:
    """The sharded tables, if any. `embedding` and `head` are the units, less those tables."""

    def __init__(
        self, streamed_model: StreamedModel, layout: ModelLayout, model_state: ModelState, weights: Weights
    ) -> None:
        self._weights = weights
        self._dtype = model_state[layout.head].dtype
        sharded = {end: state.shards for end in layout.ends if isinstance(state := model_state[end], ShardedState)}
        self.embedding = sharded[layout.embedding].rest if layout.embedding in sharded else layout.embedding
        self.head = sharded[layout.head].rest if layout.head in sharded else layout.head
        self.shards = {table: shards for end in sharded.values() for table, shards in end.by_table.items()}
        self.of_head = next((table for table in self.shards if table.is_head), None)
        # While a table is not bound, the model holds a stand-in for it.
        self.looked_up: dict[Tensor, Table] = {
            streamed_model.model.get_parameter(table.names[0]): table for table in self.shards if table.looked_up
        }

    def in_turn(self, table: Table) -> Iterator[TableShard]:
        shards = self.shards[table]
        for index, shard in enumerate(shards):
            for soon in shards[index : index + 2]:
                self._weights.prefetch(soon.unit)
            yield shard

    def lookups(self, prologues: Sequence[Callable[[RowLookups], object]]) -> Iterator[RowLookups]:
        """Lookups for each prologue, with the rows that it will ask for. Needs the embedding bound."""
        wanted = []
        for prologue in prologues:
            noted = RowLookups(self.looked_up, None, self._dtype)
            if self.looked_up:  # a dry run, since the model may change the ids first
                prologue(noted)
            wanted.append(noted.wanted)
        for stand_in, table in self.looked_up.items():
            for shard in self.in_turn(table):
                with self._weights.acquired(shard.unit, "lookup") as weights:
                    matrix = next(weight for weight in weights if weight.ndim == 2)
                    for lookup in (each for noted in wanted for each in noted if each.table is stand_in):
                        places, inside = within(shard, lookup.ids)
                        torch.where(inside[:, None], matrix[places], lookup.rows, out=lookup.rows)
        while wanted:
            yield RowLookups(self.looked_up, [lookup.rows for lookup in wanted.pop(0)])


def within(shard: TableShard, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Each id's row of the shard, and whether it has one. The rest are spread out: adding to one row is slow."""
    places = ids - shard.rows.start
    return places % len(shard.rows), (places >= 0) & (places < len(shard.rows))
