"""What is kept for each parameter, as named planes. The planner, the allocator, the optimizer and checkpoints all ask.

A new format is an entry in `FORMATS` and a module in optim/rules/.
"""

from dataclasses import dataclass

from megatrain_cli.core.layout import Unit

# Dtypes go by their safetensors names.
DTYPE_BYTES = {"F32": 4, "BF16": 2, "I16": 2, "I8": 1, "U8": 1}


@dataclass(frozen=True)
class Plane:
    """A flat array that runs along a unit's parameters. It starts as zeros."""

    name: str
    dtype: str
    group: int = 1  # parameters that share one value, such as a scale. It must divide layout.ALIGNMENT

    def length(self, parameters: int) -> int:
        return -(-parameters // self.group)

    def byte_count(self, parameters: int) -> int:
        return self.length(parameters) * DTYPE_BYTES[self.dtype]


def span_in_groups(parameters: slice, group: int) -> slice:
    """Where these parameters' values lie in a plane with groups of this size."""
    assert parameters.start % group == 0, "a plane cannot be cut within a group"
    return slice(parameters.start // group, -(-parameters.stop // group))


# The weights' planes, by the bytes of a value in the arithmetic. `UnitState` joins and splits them.
_WEIGHT_PLANES = {4: (Plane("working", "F32"),), 2: (Plane("working", "BF16"), Plane("remainder", "I16"))}


@dataclass(frozen=True)
class StateFormat:
    """The planes have two roles, which may lie in different memory: the weights, and the optimizer's moments."""

    name: str
    rule: str  # the module of optim/rules/ that updates such state
    moments: tuple[Plane, ...]  # of the trained parameters alone

    def weight_bytes(self, size: int, element_bytes: int) -> int:
        return sum(plane.byte_count(size) for plane in _WEIGHT_PLANES[element_bytes])

    def moment_bytes(self, trained_size: int) -> int:
        return sum(plane.byte_count(trained_size) for plane in self.moments)

    def state_bytes(self, size: int, trained_size: int, element_bytes: int) -> int:
        return self.weight_bytes(size, element_bytes) + self.moment_bytes(trained_size)

    def uploaded_size(self, unit: Unit, element_bytes: int) -> int:
        """The values that the device gets: `working`, and in bf16 the vectors' remainders."""
        remainders = unit.vectors_end - unit.decayed_size if element_bytes == 2 else 0
        return remainders + unit.size


FORMATS = {
    "full": StateFormat("full", rule="adamw", moments=(Plane("first_moment", "F32"), Plane("second_moment", "F32"))),
}
DEFAULT_FORMAT = FORMATS["full"]
