"""Tells from its values whether a stored head is more than a copy of the embedding, as `from_pretrained` does."""

import math

import numpy as np

from megatrain_cli.checkpoint.source_weights import open_tensors
from megatrain_cli.checkpoint.tensors import FLOAT_BYTES, Tensor, spans
from megatrain_cli.models.source.location import Location
from megatrain_cli.models.source.tied_head import HEAD


def head_differs_from_embedding(location: Location) -> bool:
    """False if no head is stored. Only the files that hold the two are downloaded."""
    heads = _tensors_named(location, HEAD)
    return bool(heads) and not any(_are_equal(heads[0], table) for table in _tensors_named(location, "embed"))


def _tensors_named(location: Location, part: str) -> list[Tensor]:
    tensors = open_tensors(location.folder, location.fetch_weights, part)
    return [tensor for tensor in tensors if part in tensor.name and tensor.dtype in FLOAT_BYTES]


def _are_equal(first: Tensor, second: Tensor) -> bool:
    return first.array.shape == second.array.shape and all(
        np.array_equal(first.array.read_floats(*span), second.array.read_floats(*span))
        for span in spans(math.prod(first.array.shape))
    )
