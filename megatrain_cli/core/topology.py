"""How the state is shared out: each unit to a machine, and a slice of it to each of that machine's ranks."""

from dataclasses import dataclass
from functools import lru_cache

from megatrain_cli.core.buffers import LAYER_SLOTS
from megatrain_cli.core.capabilities import FP32_BYTES
from megatrain_cli.core.layout import ALIGNMENT, ModelLayout, Unit
from megatrain_cli.core.state_format import StateFormat
from megatrain_cli.quantities import counted


@dataclass(frozen=True)
class Topology:
    """The ranks of a run, and the machines that they are on."""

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
        """One more with ranks, which sum a gradient first: it leaves a layer later, and would hold up an upload."""
        return LAYER_SLOTS + 1 if self.size > 1 else LAYER_SLOTS

    @property
    def broadcast_rounds(self) -> int:
        """Between the machines. Gloo's broadcast goes down a binomial tree."""
        return (self.machines - 1).bit_length()

    def slice_size(self, size: int) -> int:
        return size // (ALIGNMENT * self.per_machine) * ALIGNMENT

    def slice_of(self, size: int, local_rank: int) -> slice:
        """A rank's part of a unit. The parts are equal, for a reduce-scatter, but the last takes what is left over."""
        each = self.slice_size(size)
        return slice(local_rank * each, size if local_rank == self.per_machine - 1 else (local_rank + 1) * each)


@lru_cache(16)
def owners_of(layout: ModelLayout, machines: int, state_format: StateFormat) -> dict[Unit, int]:
    """The machine that has each unit's exact weights and moments. Layers alternate, so that all update at once."""
    loads = [0] * machines
    owners = {}
    for unit in (*layout.host_units, *layout.ends, *layout.calls_of):
        owners[unit] = loads.index(min(loads))
        loads[owners[unit]] += state_format.state_bytes(unit, FP32_BYTES)
    return owners
