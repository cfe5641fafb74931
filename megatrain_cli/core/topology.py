"""How the state is shared out: each unit to a machine, and a slice of it to each of that machine's ranks."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

from megatrain_cli.core.buffers import LAYER_SLOTS
from megatrain_cli.core.layout import ALIGNMENT, ModelLayout, Unit
from megatrain_cli.quantities import counted


@dataclass(frozen=True)
class Topology:
    per_machine: int = 1
    machines: int = 1
    over_gloo: bool = False  # which sums in RAM, where NCCL sums on the GPUs

    @property
    def size(self) -> int:
        return self.per_machine * self.machines

    def __str__(self) -> str:
        return f"{counted(self.size, 'rank')} on {counted(self.machines, 'machine')}"

    @property
    def layer_slots(self) -> int:
        """A gradient leaves one layer later where ranks sum it first, and would hold up an upload."""
        return LAYER_SLOTS + (self.size > 1)

    def slice_size(self, size: int) -> int:
        return size // (ALIGNMENT * self.per_machine) * ALIGNMENT

    def slice_of(self, size: int, local_rank: int) -> slice:
        """The slices are equal, as a reduce-scatter needs them, but the last also takes what is left over."""
        each = self.slice_size(size)
        return slice(local_rank * each, size if local_rank == self.per_machine - 1 else (local_rank + 1) * each)


@lru_cache(16)
def owners_of(layout: ModelLayout, machines: int) -> dict[Unit, int]:
    """The machine that has each unit's fp32 weights and moments. Layers alternate, so that all update at once."""
    loads = [0] * machines
    owners = {}
    for unit in (*layout.ends, *layout.layers):
        owners[unit] = machine = loads.index(min(loads))
        loads[machine] += unit.size + 2 * unit.trained_size
    return owners


@dataclass(frozen=True)
class MachineShard:
    """The units that one machine keeps."""

    units: frozenset[Unit]
    # Of its layers from each index on.
    size_from: tuple[int, ...]
    trained_size_from: tuple[int, ...]

    def sizes(self, first_layer: int, ends: list[Unit]) -> tuple[int, int]:
        """Of its units among these: all values, and those that are trained."""
        own = [unit for unit in ends if unit in self.units]
        return (
            self.size_from[first_layer] + sum(unit.size for unit in own),
            self.trained_size_from[first_layer] + sum(unit.trained_size for unit in own),
        )


@lru_cache(16)  # the planner asks thousands of times
def machine_shards(layout: ModelLayout, machines: int) -> list[MachineShard]:
    def shard(machine: int) -> MachineShard:
        units = frozenset(unit for unit, owner in owners_of(layout, machines).items() if owner == machine)
        sizes = ((unit.size, unit.trained_size) if unit in units else (0, 0) for unit in reversed(layout.layers))
        every, trained = (tuple(accumulate(own, initial=0))[::-1] for own in zip(*sizes, strict=True))
        return MachineShard(units, every, trained)

    return [shard(machine) for machine in range(min(machines, len(layout.units)))]
