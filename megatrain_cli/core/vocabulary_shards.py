"""An embedding or a head that travels in shards: runs of its tables' rows, and one unit for all the rest."""

from dataclasses import dataclass
from functools import lru_cache

from megatrain_cli.core.layout import ALIGNMENT, ModelLayout, Table, Unit, arrange, lay_out


@dataclass(frozen=True)
class TableShard:
    """Some rows of a table, as a unit."""

    unit: Unit
    rows: range


@dataclass(frozen=True)
class ShardPlace:
    """Where a run of the whole unit's values lies."""

    start: int
    size: int
    unit: Unit
    offset: int


@dataclass(frozen=True)
class VocabularyShards:
    """The units that take the place of an embedding or a head."""

    rest: Unit
    by_table: dict[Table, list[TableShard]]
    places: list[ShardPlace]
    # Those whose gradients come from both ends of a pass, so that the head's share must wait off the device.
    tied_units: set[Unit]

    @property
    def units(self) -> tuple[Unit, ...]:
        return (self.rest, *(shard.unit for shards in self.by_table.values() for shard in shards))


def _rows_in_a_shard(table: Table, shard_size: int) -> int:
    rows = max(1, shard_size // table.width)
    return min(table.height, rows // ALIGNMENT * ALIGNMENT or rows)


@lru_cache(16)  # units are told apart by identity, so all callers must get the same
def shard_vocabulary(layout: ModelLayout, whole: Unit, shard_size: int) -> VocabularyShards:
    tables = [table for table in layout.tables if table.tensors[0] in whole.tensors]
    others = [tensor for tensor in whole.tensors if not any(tensor in table.tensors for table in tables)]
    frozen = {name for tensor in whole.tensors if not tensor.trained for name in tensor.names}
    rest = arrange(whole.name, others)
    if not others:  # there is no copying or mapping nothing
        rest = Unit(whole.name, (), 0, 0, 0, ALIGNMENT)
    offsets = {tensor.names: tensor.offset for tensor in rest.tensors}
    places = [ShardPlace(tensor.offset, tensor.size, rest, offsets[tensor.names]) for tensor in others]
    by_table: dict[Table, list[TableShard]] = {table: [] for table in tables}
    for table in tables:
        step = _rows_in_a_shard(table, shard_size)
        by_name = dict(zip(table.names, table.tensors, strict=True))
        for rows in (range(table.height)[start : start + step] for start in range(0, table.height, step)):
            shapes = [((name,), (len(rows), *tensor.shape[1:])) for name, tensor in by_name.items()]
            unit = lay_out(f"rows {rows.start:,} to {rows.stop:,} of {table.names[0]}", shapes, frozen)
            by_table[table].append(TableShard(unit, rows))
            for tensor in unit.tensors:
                source = by_name[tensor.names[0]]
                start = source.offset + rows.start * (source.size // table.height)
                places.append(ShardPlace(start, tensor.size, unit, tensor.offset))
    tied_units = {shard.unit for table in tables if table.tied for shard in by_table[table]}
    return VocabularyShards(rest, by_table, places, tied_units)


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
