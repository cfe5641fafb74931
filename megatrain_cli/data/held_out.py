"""data.eval_fraction: whole rows, set aside by the seed."""

from contextlib import closing
from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.data.cache import TokenCache
from megatrain_cli.data.examples import Examples
from megatrain_cli.data.mapped import BLOCK_ITEMS, take
from megatrain_cli.data.tokenised import ExamplesWriter, Tokenised
from megatrain_cli.errors import InputError

# No epoch has this number, so the choice is unrelated to any epoch's order.
_STREAM = 2**32 - 1


def rows_held_out(rows: int, fraction: float) -> int:
    return min(max(round(rows * fraction), 1), rows - 1) if fraction else 0


def hold_out(data: Tokenised, fraction: float, seed: int, cache: TokenCache) -> Tokenised:
    rows = len(data.examples_a_row)
    if rows < 2:
        raise InputError(
            "data.eval_fraction needs a row to train on and a row to hold out, and the data has only one that can be "
            "used. Add rows, or give data.eval_path instead. For plain text, data.text_rows makes more rows of a file."
        )
    # numpy promises that a bit generator's raw output never changes. It makes no such promise for `choice`.
    order = np.random.PCG64([seed, _STREAM]).random_raw(rows).argsort(kind="stable")
    is_held = np.zeros(rows, dtype=bool)
    is_held[order[: rows_held_out(rows, fraction)]] = True
    by_example = np.repeat(is_held, data.examples_a_row)
    return replace(data, parts=[_select(data.parts[0], chosen, cache) for chosen in (~by_example, by_example)])


def _select(examples: Examples, chosen: NDArray[np.bool_], cache: TokenCache) -> Examples:
    offsets = examples.offsets
    cuts = np.searchsorted(offsets, np.arange(0, offsets[-1], BLOCK_ITEMS))
    with closing(ExamplesWriter(cache)) as writer:
        for low, high in pairwise([*cuts, len(examples)]):
            lengths = examples.lengths[low:high]
            by_token = np.repeat(chosen[low:high], lengths)
            input_ids, labels = (
                take(array, offsets[low], offsets[high])[by_token] for array in (examples.input_ids, examples.labels)
            )
            writer.add(input_ids.tobytes(), labels.tobytes(), lengths[chosen[low:high]].tolist())
        if examples.rows is not None:
            for index in np.flatnonzero(chosen).tolist():
                writer.add_row(*examples.rows[index])
        return writer.finish()
