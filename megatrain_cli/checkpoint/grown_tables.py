"""A model's stored tensors, with a row for each added token in every table that tokens index."""

import math
import re
from dataclasses import replace
from functools import cache

import numpy as np

from megatrain_cli.checkpoint.tensors import FLOAT_BYTES, VALUE_BYTES, Array, Bytes, Tensor, rows_at
from megatrain_cli.models.hf_patches import Renamer
from megatrain_cli.models.streamed import StreamedModel

# The fingerprint covers the new rows, so this is part of the format (docs/reference/formats.md).
_SAMPLE = 1024
_TABLE = re.compile("embed|head")


def with_grown_tables(tensors: list[Tensor], model: StreamedModel, stored_height: int) -> list[Tensor]:
    """The tensors, in which each table of `stored_height` rows has as many as the model's. No values are read."""
    shapes = {name: tensor.shape for tensor in model.layout.base_tensors for name in tensor.names}
    targets = Renamer(model.model, [tensor.name for tensor in tensors]).targets
    height = len(model.model.get_input_embeddings().weight)
    table_shapes = {shape for shape in shapes.values() if shape[:1] == (height,)}

    def must_grow(tensor: Tensor) -> bool:
        if tensor.array.shape[:1] != (stored_height,) or tensor.array.dtype not in VALUE_BYTES:
            return False
        grown_shape = (height, *tensor.array.shape[1:])
        if targets[tensor.name] in shapes:
            return shapes[targets[tensor.name]] == grown_shape
        # The layers that predict further tokens have tables too, which other engines load by the same config.
        return grown_shape in table_shapes and _TABLE.search(tensor.name) is not None

    return [
        replace(tensor, array=_grown(tensor.array, height), packed=None) if must_grow(tensor) else tensor
        for tensor in tensors
    ]


def _grown(array: Array, height: int) -> Array:
    row_bytes = array.byte_count // array.shape[0]
    count = height - array.shape[0]

    @cache
    def new_rows() -> Bytes:
        if array.dtype in FLOAT_BYTES:
            return np.tile(_mean_row(array), count)
        # Integers, such as each token's experts, have no mean. The first rows are as good as any.
        return np.resize(array.read(0, min(count * row_bytes, array.byte_count)), count * row_bytes)

    def read(start: int, stop: int) -> Bytes:
        end = array.byte_count
        if stop <= end:
            return array.read(start, stop)
        stored = [array.read(start, end)] if start < end else []
        return np.concatenate([*stored, new_rows()[max(start - end, 0) : stop - end]])

    return replace(array, shape=(height, *array.shape[1:]), byte_count=height * row_bytes, read=read)


def _mean_row(array: Array) -> Bytes:
    """The mean of evenly spaced rows, in the array's dtype. In a head, it gives a token an average logit."""
    height = array.shape[0]
    width = math.prod(array.shape[1:])
    ids = np.linspace(0, height - 1, min(height, _SAMPLE)).round().astype(int).tolist()
    mean = rows_at(array.read_floats, width, ids, array.block_bytes).mean(axis=0).astype(np.float32).view(np.uint8)
    exact = Array("F32", (width,), len(mean), array.origin, lambda start, stop: mean[start:stop])
    row = Tensor("", array.dtype, exact).rounded()
    return row.read(0, row.byte_count)
