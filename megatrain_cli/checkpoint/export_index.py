"""The model in training, seen as the source's tensors again, for an export or a checkpoint."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.checkpoint.gather_blocks import Floats, gather_blocks
from megatrain_cli.checkpoint.source_weights import SourceWeights
from megatrain_cli.checkpoint.tensors import FLOAT_BYTES, Array, Bytes, Tensor, dtype_for
from megatrain_cli.checkpoint.writer import checkpoint_bytes_of
from megatrain_cli.core.layout import ModelLayout, TensorLayout, Unit
from megatrain_cli.core.weight_map import BlockMapping, Shape, WeightMap
from megatrain_cli.errors import InputError, RunError
from megatrain_cli.state.unit_state import UnitState, Values


@dataclass(frozen=True)
class _Stored:
    """A tensor of the source's files that the model holds."""

    dtypes: dict[str, str]  # under each name that the source had for it
    shape: Shape
    block_mappings: list[BlockMapping]
    trained: bool  # in any part
    is_buffer: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def dtypes_for(self, wanted: str | None) -> dict[str, str]:
        return {name: dtype_for(own, wanted, self.is_buffer) for name, own in self.dtypes.items()}


@dataclass(frozen=True)
class ExportIndex:
    """What the source's files held, apart from the values that the model holds."""

    stored: dict[Unit, list[_Stored]]
    unused: list[Tensor]

    @staticmethod
    def of(source: SourceWeights) -> "ExportIndex":
        forms = {name: (tensor.dtype, tensor.array.shape) for name, tensor in source.used.items()}
        return ExportIndex(_by_unit(source.layout, source.weight_map, forms), source.unused)

    @staticmethod
    def of_new_model(layout: ModelLayout, shapes: dict[str, Shape], weight_map: WeightMap, dtype: str) -> "ExportIndex":
        buffers = weight_map.stored_buffers()
        forms = {name: ("F32" if name in buffers else dtype, shape) for name, shape in shapes.items()}
        return ExportIndex(_by_unit(layout, weight_map, forms), [])

    def in_memory(self) -> "ExportIndex":
        """So that the source's files may go during the run."""
        return ExportIndex(self.stored, [replace(tensor, array=tensor.array.in_memory()) for tensor in self.unused])

    def unused_bytes(self) -> int:
        return sum(tensor.byte_count for tensor in self.unused)

    def export_bytes(self, dtype: str | None) -> int:
        sizes = (entry.size * FLOAT_BYTES[own] for entry in self._all() for own in entry.dtypes_for(dtype).values())
        return sum(sizes) + self.unused_bytes()

    def checkpoint_bytes(self) -> int:
        held = sum(checkpoint_bytes_of(4 * entry.size) * (3 if entry.trained else 1) for entry in self._all())
        return held + sum(checkpoint_bytes_of(tensor.byte_count) for tensor in self.unused)

    def tensors_of(
        self, state: UnitState, dtype: str | None = None, before_reading: Callable[[], None] = lambda: None
    ) -> tuple[list[Tensor], dict[Array, tuple[Array, Array]]]:
        """A unit's tensors, which read from the state as it then is, and the moments of those that are trained."""
        held = {tensor.names[0]: tensor for tensor in state.unit.tensors}

        def live(entry: _Stored, floats: Callable[[TensorLayout, int, int], NDArray[np.float32]]) -> Array:
            parts = (
                (block_mapping.shape, block_mapping.stored, block_mapping.held)
                for block_mapping in entry.block_mappings
            )
            values = gather_blocks(parts, lambda name: partial(floats, held[name]))
            return Array("F32", entry.shape, 4 * entry.size, "", partial(_read, values, before_reading))

        tensors = []
        moments = {}
        for entry in self.stored[state.unit]:
            array = live(entry, partial(_weights, state))
            tensors += [Tensor(name, own, array) for name, own in entry.dtypes_for(dtype).items()]
            if entry.trained:
                moments[array] = (
                    live(entry, partial(_moment, state.first_moment)),
                    live(entry, partial(_moment, state.second_moment)),
                )
        return tensors, moments

    def _all(self) -> list[_Stored]:
        return [entry for entries in self.stored.values() for entry in entries]


def _by_unit(
    layout: ModelLayout, weight_map: WeightMap, forms: dict[str, tuple[str, Shape]]
) -> dict[Unit, list[_Stored]]:
    stored: dict[Unit, list[_Stored]] = {}
    for unit in layout.units:
        block_mappings: dict[str, list[BlockMapping]] = defaultdict(list)
        for block_mapping in (
            block_mapping
            for tensor in unit.tensors
            for copy in weight_map.copies[tensor.names[0]]
            for block_mapping in copy
        ):
            block_mappings[block_mapping.stored.name].append(block_mapping)
        trained = {tensor.names[0] for tensor in unit.tensors if tensor.trained}
        entries: dict[object, _Stored] = {}
        for name, own in block_mappings.items():
            dtype, shape = forms[name]
            if sum(math.prod(block_mapping.shape) for block_mapping in own) != math.prod(shape):
                raise InputError(
                    f"The tensor {name} holds weights of {unit.name} and of another part of the model. Load the model "
                    "in transformers, and use what save_pretrained(save_original_format=False) writes."
                )
            held = {block_mapping.held.name for block_mapping in own}
            entry = _Stored({}, shape, own, bool(held & trained), held <= weight_map.buffers)
            # The same for each copy of a tied weight.
            values = (
                shape,
                *(
                    (block_mapping.shape, block_mapping.held, block_mapping.stored.offset, block_mapping.stored.strides)
                    for block_mapping in own
                ),
            )
            entries.setdefault(values, entry).dtypes[name] = dtype
        stored[unit] = list(entries.values())
    return stored


def _weights(state: UnitState, tensor: TensorLayout, start: int, stop: int) -> NDArray[np.float32]:
    return _finite(tensor, state.read(tensor.offset + start, tensor.offset + stop))


def _moment(moment: Values, tensor: TensorLayout, start: int, stop: int) -> NDArray[np.float32]:
    if not tensor.trained:  # it is stored fused with one that is
        return np.zeros(stop - start, np.float32)
    return _finite(tensor, moment[tensor.offset + start : tensor.offset + stop])


def _finite(tensor: TensorLayout, values: NDArray[np.float32]) -> NDArray[np.float32]:
    if tensor.trained and not np.isfinite(values).all():
        raise RunError(f"The state of {tensor.names[0]} is not finite, so it is not saved. Lower optimizer.lr.")
    return values


def _read(values: Floats, before_reading: Callable[[], None], start: int, stop: int) -> Bytes:
    before_reading()
    return values(start // 4, stop // 4).view(np.uint8)
