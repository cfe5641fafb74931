"""The values that untrained tokens' rows start from. They follow from the source's weights and the run's record.

A row starts at the table's mean, where the model is neither drawn to the token nor misled by it. A stop token starts
between the end of a document and a line break, which the model already predicts where an answer is over. Each row then
moves a little in a direction of its own, so that the tokens can be told apart.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.checkpoint.source_weights import SourceWeights
from megatrain_cli.core.layout import TensorLayout
from megatrain_cli.run_folder.records import NewRows
from megatrain_cli.state.unit_state import ModelState

Rows = NDArray[np.float64]

# A resumed run makes its reference policy with these again, so they are part of the format (docs/reference/formats.md).
SAMPLE = 1024  # leaves the sample's mean about 0.03 of the spread from the table's
_STEP = 0.3  # of a typical row's distance from the mean
_ROWS_MIXED = 32


def spaced(ids: Sequence[int]) -> list[int]:
    return [ids[int(index)] for index in np.linspace(0, len(ids) - 1, min(len(ids), SAMPLE)).round()]


def read_rows(weights: SourceWeights, tensor: TensorLayout, ids: Sequence[int]) -> Rows:
    """Reads rows from the files, since the state may hold them rounded. A bias has rows of one value."""
    values = weights.values(tensor)
    width = math.prod(tensor.shape[1:])
    return np.array([values(id_ * width, (id_ + 1) * width) for id_ in ids], np.float64).reshape(len(ids), width)


def write_new_rows(model_state: ModelState, weights: SourceWeights, new_rows: dict[str, NewRows]) -> None:
    """Gives the rows their new values. `new_rows` is by tensor name. Units that the state lacks are passed over."""
    for unit, state in model_state.items():
        for tensor in unit.tensors:
            if (rows := new_rows.get(tensor.names[0])) is not None:
                for id_, row in zip(rows["ids"], _values(weights, tensor, rows), strict=True):
                    state.write(tensor.offset + id_ * len(row), row.astype(np.float32))


def _values(weights: SourceWeights, tensor: TensorLayout, rows: NewRows) -> list[Rows]:
    """The rows' new values. No matrix product is used, since its rounding would differ between machines."""
    sample = read_rows(weights, tensor, spaced(range(tensor.shape[0])))
    mean = sample.mean(axis=0)
    deviations = sample - mean
    ending = mean + (read_rows(weights, tensor, rows["endings"]) - mean).sum(axis=0) / 2
    values = []
    for id_ in rows["ids"]:
        picks = np.random.PCG64(id_).random_raw(_ROWS_MIXED) % len(sample)
        direction = (deviations[picks[::2]] - deviations[picks[1::2]]).sum(axis=0) / math.sqrt(_ROWS_MIXED)
        values.append((ending if id_ in rows["stop_ids"] else mean) + _STEP * direction)
    return values
