"""An embedding or a head that travels in shards: runs of its tables' rows, and one unit for all the rest."""

from dataclasses import dataclass, replace
from functools import lru_cache

from megatrain_cli.core.layout import ALIGNMENT, ModelLayout, Table, Unit
from megatrain_cli.core.shards import Shard, Shards, rest_of, runs_of, shard_of


@dataclass(frozen=True, eq=False)
class VocabularyShards(Shards):
    """The units that take the place of an embedding or a head."""

    by_table: dict[Table, list[Shard]]
    # Those whose gradients come from both ends of a pass, so that the head's share must wait off the device.
    tied_units: set[Unit]


def _rows_in_a_shard(table: Table, shard_size: int) -> int:
    """A multiple of ALIGNMENT, so that compact state is cut between its groups. Only the self-check's are fewer."""
    rows = max(1, shard_size // table.width)
    return min(table.height, rows // ALIGNMENT * ALIGNMENT or rows)


@lru_cache(16)  # units are told apart by identity, so all callers must get the same
def shard_vocabulary(layout: ModelLayout, whole: Unit, shard_size: int) -> VocabularyShards:
    tables = [table for table in layout.tables if table.tensors[0] in whole.tensors]
    by_table = {table: _shards_of(table, shard_size) for table in tables}
    rest = rest_of(whole, [tensor for table in tables for tensor in table.tensors])
    shards = [shard for table in tables for shard in by_table[table]]
    tied_units = {shard.unit for table in tables if table.tied for shard in by_table[table]}
    return VocabularyShards(whole, rest, shards, by_table, tied_units)


def _shards_of(table: Table, shard_size: int) -> list[Shard]:
    # Under one name each, so that a tied table's shard is bound to the head alone.
    tensors = [replace(tensor, names=(name,)) for name, tensor in zip(table.names, table.tensors, strict=True)]
    return [
        shard_of(f"rows {rows.start:,} to {rows.stop:,} of {table.names[0]}", tensors, rows)
        for rows in runs_of(table.height, _rows_in_a_shard(table, shard_size))
    ]


@dataclass(frozen=True)
class EndSizes:
    """The values that the embedding and the head work with at once."""

    shard: int  # at the most, with a bias and padding
    # The fp32 sums: of the embedding, of the head, and of what stays between the two.
    embedding_sum: int
    head_sum: int
    tied_sum: int
    logits: int  # for one token
    looked_up: int  # for one token, from sharded tables
    waiting_sum: int  # off the device


@lru_cache(16)  # the planner asks thousands of times
def end_sizes(layout: ModelLayout, shard_size: int) -> EndSizes:
    tables = layout.tables if shard_size else ()

    def trained_rest(unit: Unit) -> int:
        sharded = [tensor for table in tables for tensor in table.tensors if tensor in unit.trained_tensors]
        return unit.trained_size - sum(tensor.size for tensor in sharded)

    rows = {table: _rows_in_a_shard(table, shard_size) for table in tables}
    shard = max((count * (table.width + 2) + 4 * ALIGNMENT for table, count in rows.items()), default=0)
    return EndSizes(
        shard=shard,
        embedding_sum=trained_rest(layout.embedding) + shard,
        head_sum=trained_rest(layout.head) + shard,
        tied_sum=trained_rest(layout.head) if layout.tied else 0,
        logits=next((count for table, count in rows.items() if table.is_head), layout.vocab_size),
        looked_up=sum(table.width for table in tables if table.looked_up),
        waiting_sum=sum(tensor.size for table in tables if table.tied for tensor in table.tensors if tensor.trained),
    )
