"""What is left of a row's examples within the limits on their length."""

from itertools import pairwise

import numpy as np

from megatrain_cli.data.examples import UNTRAINED, Example
from megatrain_cli.data.limits import Limits
from megatrain_cli.data.mapped import blocks
from megatrain_cli.data.pipeline.report import (
    ACROSS_SWITCH,
    CUT_TO_NOTHING,
    CUT_TO_SAME,
    EMPTY_PROMPT,
    NOTHING_TO_TRAIN,
    SAME_ANSWERS,
    SPLIT,
    THINNED,
    TOO_LONG,
    TRUNCATED,
)
from megatrain_cli.data.row_errors import BadRowError
from megatrain_cli.errors import InputError

# Why the row was dropped or how it was cut, and the examples that are kept.
Fitted = tuple[str | None, list[Example]]


def fit_examples(examples_of_row: list[Example], limits: Limits, *, is_document: bool) -> Fitted:
    limit = limits.piece if is_document else limits.example
    examples = list(filter(_trains_something, examples_of_row))
    if not examples:
        return NOTHING_TO_TRAIN, []
    if all(len(example.input_ids) <= limit for example in examples):
        return None, examples
    if is_document:
        return SPLIT, [piece for example in examples for piece in _split(example, limit)]
    if limits.drops:
        kept = [example for example in examples if len(example.input_ids) <= limit]
        return THINNED if kept else TOO_LONG, kept
    kept = list(filter(_trains_something, (_part(example, 0, limit) for example in examples)))
    return TRUNCATED if kept else CUT_TO_NOTHING, kept


def fit_pair(pair: list[Example], limits: Limits) -> Fitted:
    """Both halves or neither. Two that are alike have no gradient, and would count as wrong in the accuracy."""
    if not all(map(_trains_something, pair)):
        return NOTHING_TO_TRAIN, []
    if _are_alike(*pair):
        return SAME_ANSWERS, []
    pair = _with_one_prompt(pair)
    if all(len(half.input_ids) <= limits.example for half in pair):
        return None, pair
    if limits.drops:
        return TOO_LONG, []
    pair = [_part(half, 0, limits.example) for half in pair]
    if not all(map(_trains_something, pair)):
        return CUT_TO_NOTHING, []
    return (CUT_TO_SAME, []) if _are_alike(*pair) else (TRUNCATED, pair)


def fit_prompt(prompt: Example, limits: Limits) -> Fitted:
    """Cut at either end, it would ask something else."""
    if not len(prompt.input_ids):
        return EMPTY_PROMPT, []
    if limits.is_reach and limits.crosses_switch(len(prompt.input_ids)):
        return ACROSS_SWITCH, []
    return (None, [prompt]) if len(prompt.input_ids) <= limits.example else (TOO_LONG, [])


def _with_one_prompt(pair: list[Example]) -> list[Example]:
    """One answer's first token may take in the prompt's last space. Both are then scored from that place on."""
    starts = [int((half.labels != UNTRAINED).argmax()) for half in pair]
    differing = np.flatnonzero(pair[0].input_ids[: min(starts)] != pair[1].input_ids[: min(starts)])
    shared = int(differing[0]) if len(differing) else min(starts)
    if not shared:
        raise BadRowError("no token of a prompt comes before the answers, so their first cannot be scored. Add one.")
    labels = [
        np.concatenate([half.labels[:shared], half.input_ids[shared:start], half.labels[start:]])
        for half, start in zip(pair, starts, strict=True)
    ]
    return [Example(half.input_ids, scored) for half, scored in zip(pair, labels, strict=True)]


def _are_alike(one: Example, other: Example) -> bool:
    return np.array_equal(one.input_ids, other.input_ids) and np.array_equal(one.labels, other.labels)


def _trains_something(example: Example) -> bool:
    return any((block != UNTRAINED).any() for block in blocks(example.labels[1:]))


def _part(example: Example, start: int, end: int) -> Example:
    return Example(example.input_ids[start:end], example.labels[start:end])


def _split(document: Example, limit: int) -> list[Example]:
    length = len(document.input_ids)
    cuts = [*range(0, length, limit), length]
    if cuts[-1] - cuts[-2] == 1:
        # Alone in its piece, the EOS would have nothing to be predicted from.
        if limit < 3:
            raise InputError(f"data.max_length: {limit} is too short to split a document. Set it to 3 or more.")
        cuts[-2] -= 1
    return [_part(document, start, end) for start, end in pairwise(cuts)]
