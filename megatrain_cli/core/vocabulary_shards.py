"""An embedding or a head that travels in parts: runs of its tables' rows, and one unit for all the rest."""

from dataclasses import dataclass
from functools import lru_cache

from megatrain_cli.core.layout import ALIGNMENT, ModelLayout, Table, Unit, lay_out


@dataclass(frozen=True)
class Part:
    unit: Unit
    rows: range


@dataclass(frozen=True)
class Place:
    """Where a run of the whole unit's values lies."""

    start: int
    size: int
    unit: Unit
    offset: int


@dataclass(frozen=True)
class VocabularyShards:
    rest: Unit
    parts: dict[Table, list[Part]]
    places: list[Place]

    @property
    def units(self) -> list[Unit]:
        return [self.rest, *(part.unit for own in self.parts.values() for part in own)]

    @property
    def tied_units(self) -> list[Unit]:
        """Their gradients come from both ends of a walk, so the head's share must wait off the device."""
        return [part.unit for table, own in self.parts.items() if table.tied for part in own]


def rows_in_a_part(table: Table, part_size: int) -> int:
    rows = max(1, part_size // table.width)
    return min(table.height, rows // ALIGNMENT * ALIGNMENT or rows)


def divide(layout: ModelLayout, whole: Unit, part_size: int) -> VocabularyShards:
    tables = [table for table in layout.tables if table.tensors[0] in whole.tensors]
    others = [tensor for tensor in whole.tensors if not any(tensor in table.tensors for table in tables)]
    frozen = {name for tensor in whole.tensors if not tensor.trained for name in tensor.names}
    rest = lay_out(whole.name, [(tensor.names, tensor.shape) for tensor in others], frozen)
    rest = rest if others else Unit(whole.name, (), 0, 0, 0, ALIGNMENT)  # there is no copying or mapping nothing
    offsets = {tensor.names: tensor.offset for tensor in rest.tensors}
    places = [Place(tensor.offset, tensor.size, rest, offsets[tensor.names]) for tensor in others]
    parts: dict[Table, list[Part]] = {table: [] for table in tables}
    for table in tables:
        step = rows_in_a_part(table, part_size)
        for rows in (range(table.height)[start : start + step] for start in range(0, table.height, step)):
            shapes = [((name,), (len(rows), *t.shape[1:])) for name, t in zip(table.names, table.tensors, strict=True)]
            unit = lay_out(f"rows {rows.start:,} to {rows.stop:,} of {table.names[0]}", shapes, frozen)
            parts[table].append(Part(unit, rows))
            for tensor in unit.tensors:
                own = table.tensors[table.names.index(tensor.names[0])]
                start = own.offset + rows.start * (own.size // table.height)
                places.append(Place(start, tensor.size, unit, tensor.offset))
    return VocabularyShards(rest, parts, places)


@dataclass(frozen=True)
class EndSizes:
    """What the device holds of the embedding and the head at once, in values."""

    slot: int
    part: int
    # The fp32 sums: of the embedding, of the head, and of what stays between the two.
    embedding_sum: int
    head_sum: int
    tied_sum: int
    logits: int  # for one token
    looked_up: int  # for one token, from tables in parts
    waiting_sum: int  # off the device


@lru_cache(16)  # the planner asks thousands of times
def end_sizes(layout: ModelLayout, streamed: tuple[Unit, ...], part_size: int) -> EndSizes:
    tables = layout.tables if part_size else ()

    def rest(unit: Unit, *, trained: bool) -> int:
        own = (t for table in tables for t in table.tensors if t in unit.tensors and (t.trained or not trained))
        return (unit.trained_size if trained else unit.size) - sum(tensor.size for tensor in own)

    rows = {table: rows_in_a_part(table, part_size) for table in tables}
    part = max((count * (table.width + 2) + 4 * ALIGNMENT for table, count in rows.items()), default=0)
    head = rest(layout.head, trained=True)
    return EndSizes(
        slot=max((rest(unit, trained=False) for unit in streamed), default=0),
        part=part,
        embedding_sum=rest(layout.embedding, trained=True) + part,
        head_sum=head + part,
        tied_sum=head * layout.tied,
        logits=next((count for table, count in rows.items() if table.is_head), layout.vocab_size),
        looked_up=sum(table.width for table in tables if table.looked_up),
        waiting_sum=sum(t.size for table in tables if table.tied for t in table.tensors if t.trained),
    )
