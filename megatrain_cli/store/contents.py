"""The model in training, seen as named tensors again, for an export or a checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.errors import RunError
from megatrain_cli.plan.layout import ModelLayout, TensorLayout
from megatrain_cli.store.archive_writer import archived_bytes
from megatrain_cli.store.source_weights import SourceWeights
from megatrain_cli.store.state import UnitState
from megatrain_cli.store.tensors import FLOAT_BYTES, Array, Bytes, Tensor

_Floats = Callable[[int, int], NDArray[np.float32]]


@dataclass(frozen=True)
class Contents:
    """What the source's files held, apart from the parameters' values."""

    dtypes: dict[TensorLayout, dict[str, str]]  # under each name that the source had for a parameter
    unused: list[Tensor]

    @staticmethod
    def of(source: SourceWeights) -> "Contents":
        dtypes = {tensor: {copy.name: copy.dtype for copy in copies} for tensor, copies in source.parameters.items()}
        return Contents(dtypes, source.unused)

    @staticmethod
    def of_new_model(layout: ModelLayout, dtype: str) -> "Contents":
        return Contents({tensor: {tensor.names[0]: dtype} for unit in layout.units for tensor in unit.tensors}, [])

    def in_memory(self) -> "Contents":
        """So that the source's files may go during the run."""
        return Contents(self.dtypes, [replace(tensor, array=tensor.array.in_memory()) for tensor in self.unused])

    def export_bytes(self, dtype: str | None) -> int:
        sizes = (
            tensor.size * FLOAT_BYTES[dtype or own] for tensor, names in self.dtypes.items() for own in names.values()
        )
        return sum(sizes) + sum(tensor.byte_count for tensor in self.unused)

    def checkpoint_bytes(self) -> int:
        sizes = [4 * tensor.size for tensor in self.dtypes] * 3 + [tensor.byte_count for tensor in self.unused]
        return sum(map(archived_bytes, sizes))

    def tensors_of(
        self, state: UnitState, dtype: str | None = None, before_reading: Callable[[], None] = lambda: None
    ) -> tuple[list[Tensor], dict[Array, tuple[Array, Array]]]:
        """A unit's tensors, which read from the state as it then is, and each one's moments."""

        def live(tensor: TensorLayout, floats: _Floats) -> Array:
            return Array("F32", tensor.shape, 4 * tensor.size, "", partial(_read, tensor, floats, before_reading))

        tensors, moments = [], {}
        for tensor in state.unit.tensors:
            array = live(tensor, state.read)
            tensors += [Tensor(name, dtype or own, array) for name, own in self.dtypes[tensor].items()]
            moments[array] = (
                live(tensor, lambda start, stop: state.first_moment[start:stop]),
                live(tensor, lambda start, stop: state.second_moment[start:stop]),
            )
        return tensors, moments


def _read(tensor: TensorLayout, floats: _Floats, before_reading: Callable[[], None], start: int, stop: int) -> Bytes:
    before_reading()
    values = floats(tensor.offset + start // 4, tensor.offset + stop // 4)
    if not np.isfinite(values).all():
        raise RunError(f"The state of {tensor.names[0]} is not finite, so it is not saved. Lower optimizer.lr.")
    return values.view(np.uint8)
