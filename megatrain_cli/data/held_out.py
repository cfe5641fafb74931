"""The rows that are evaluated. No example of theirs equals a trained one."""

from array import array
from dataclasses import replace
from itertools import pairwise

import numpy as np
import xxhash
from numpy.typing import NDArray

from megatrain_cli.data.cache.token_cache import TokenCache
from megatrain_cli.data.examples import BLOCK_ITEMS, Examples, take
from megatrain_cli.data.pipeline.tokenized import ExamplesWriter, Tokenized
from megatrain_cli.errors import InputError
from megatrain_cli.events import Notice
from megatrain_cli.quantities import counted

# No epoch has this number, so the choice is unrelated to any epoch's order.
_STREAM = 2**32 - 1

_Flags = NDArray[np.bool_]


def hold_out(data: Tokenized, fraction: float, seed: int, cache: TokenCache) -> Tokenized:
    """Sets whole rows aside by the seed. Equal rows stay on one side, as do pairs that share a half."""
    (examples,) = data.parts
    hashes = _hashes(examples)
    groups = _linked_pairs(hashes) if data.of_pairs else np.add.reduceat(hashes, _first_examples(data))
    is_held_row = _choose_rows(groups, fraction, seed)
    is_held = np.repeat(is_held_row, data.examples_a_row)
    # Rows that differ may still share an example, such as a chat's first exchange. Keeping those rows together too
    # could chain all of the data into one group.
    is_copy = is_held & np.isin(hashes, hashes[~is_held])
    if np.array_equal(is_copy, is_held):
        raise InputError(
            "data.eval_fraction holds out only examples that other rows train too. Raise it, choose another "
            "train.seed, or give data.eval_path instead."
        )
    parts = [_select(examples, chosen, cache) for chosen in (~is_held, is_held & ~is_copy)]
    return _without_copies(data, parts, is_held_row, is_copy)


def without_trained(data: Tokenized, trained: Examples, cache: TokenCache) -> Tokenized:
    """The rows of data.eval_path, less the examples that are trained too."""
    (examples,) = data.parts
    is_copy = np.isin(_hashes(examples), _hashes(trained))
    if data.of_pairs:
        is_copy = np.repeat(is_copy[::2] | is_copy[1::2], 2)
    if is_copy.all():
        raise InputError(
            "data.eval_path has no row left to evaluate on, since data.path trains them all. Take them out of "
            "data.path, or set data.eval_fraction in place of data.eval_path."
        )
    is_held_row = np.ones(len(data.examples_a_row), dtype=bool)
    return _without_copies(data, [_select(examples, ~is_copy, cache)], is_held_row, is_copy)


def _without_copies(data: Tokenized, parts: list[Examples], is_held_row: _Flags, is_copy: _Flags) -> Tokenized:
    """`data` with its new `parts`, and with the copies counted."""
    left = data.examples_a_row - np.add.reduceat(is_copy, _first_examples(data), dtype=np.int64)
    said = list(data.said_after_sum)
    if is_copy.any():
        copies = np.flatnonzero(is_copy)
        what = counted(copies.size // 2, "held-out pair") if data.of_pairs else counted(copies.size, "held-out example")
        first = data.parts[0].place(int(copies[0]))
        said.append(Notice(f"Dropped {what} that the training data has too. The first is of {first}.", warning=True))
    rows_held_out = int(np.count_nonzero(left[is_held_row]))
    return replace(data, parts=parts, examples_a_row=left[left > 0], rows_held_out=rows_held_out, said_after_sum=said)


def _linked_pairs(hashes: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """A number for each pair, which is the same for those that share a half, directly or through other pairs."""
    _, halves = np.unique(hashes, return_inverse=True)
    parents = array("q", range(len(halves)))

    def root(half: int) -> int:
        while parents[half] != half:
            parents[half] = parents[parents[half]]
            half = parents[half]
        return half

    for chosen, rejected in zip(halves[::2], halves[1::2], strict=True):
        parents[root(rejected)] = root(chosen)
    return np.fromiter(map(root, halves[::2]), dtype=np.uint64)


def _choose_rows(groups: NDArray[np.uint64], fraction: float, seed: int) -> _Flags:
    """Whether each row is held out. Rows with the same number in `groups` stay together."""
    rows = len(groups)
    _, first_rows, group_of_row, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        raise InputError(
            "data.eval_fraction needs a row to train on and a row to hold out, and the data has only "
            f"{counted(rows, 'usable row')}. Equal rows count as one, as do pairs that share a half. Add rows, or "
            "give data.eval_path instead. For plain text, data.text_rows makes more rows of a file."
        )
    # numpy promises that a bit generator's raw output never changes. It makes no such promise for `choice`.
    draws = np.random.PCG64([seed, _STREAM]).random_raw(rows)
    order = draws[first_rows].argsort(kind="stable")
    room = min(max(round(rows * fraction), 1), rows - 1)
    is_held = np.zeros(len(sizes), dtype=bool)
    for group in order:
        if sizes[group] <= room:
            is_held[group] = True
            room -= sizes[group]
        if not room:
            break
    if not is_held.any():  # every row is repeated more often than there is room for
        is_held[order[sizes[order].argmin()]] = True
    return is_held[group_of_row]


def _first_examples(data: Tokenized) -> NDArray[np.int64]:
    """The index of each row's first example."""
    return np.cumsum(data.examples_a_row) - data.examples_a_row


def _hashes(examples: Examples) -> NDArray[np.uint64]:
    """A hash of each example's tokens, whatever its labels."""
    hashes = np.empty(len(examples), dtype=np.uint64)
    for low, high in _blocks(examples):
        offsets = examples.offsets[low : high + 1]
        tokens = take(examples.input_ids, offsets[0], offsets[-1]).data
        spans = pairwise((offsets - offsets[0]).tolist())
        hashes[low:high] = [xxhash.xxh3_64_intdigest(tokens[start:stop]) for start, stop in spans]
    return hashes


def _blocks(examples: Examples) -> list[tuple[int, int]]:
    """Ranges of examples whose tokens take little memory."""
    cuts = np.searchsorted(examples.offsets, np.arange(0, examples.offsets[-1], BLOCK_ITEMS))
    return list(pairwise([*cuts.tolist(), len(examples)]))


def _select(examples: Examples, chosen: _Flags, cache: TokenCache) -> Examples:
    offsets = examples.offsets
    assert examples.origins is not None, "tokenized examples know their rows"
    writer = ExamplesWriter(cache)
    for low, high in _blocks(examples):
        by_example = chosen[low:high]
        lengths = examples.lengths[low:high]
        by_token = np.repeat(by_example, lengths)
        input_ids = take(examples.input_ids, offsets[low], offsets[high])[by_token]
        labels = take(examples.labels, offsets[low], offsets[high])[by_token]
        places = examples.origins.between(low, high)[by_example]
        writer.add(input_ids.tobytes(), labels.tobytes(), lengths[by_example].tolist(), places.tobytes())
    if examples.rows is not None:
        for index in np.flatnonzero(chosen).tolist():
            writer.add_row(examples.rows[index])
    return writer.finish(examples.origins.files)
