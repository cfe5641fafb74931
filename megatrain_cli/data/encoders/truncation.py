"""The limits on an example's length, and what is left of a row within them."""

import sys
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from megatrain_cli.core.capabilities import Reach
from megatrain_cli.data.examples import UNTRAINED, Example
from megatrain_cli.data.mapped import blocks
from megatrain_cli.data.records import BadRowError, RefusedRowError
from megatrain_cli.errors import InputError
from megatrain_cli.recipe.schema import DataSettings

_DOCUMENT_PIECE = 2048
_SETTING = "data.max_length"

# A row's status, where it is not trained whole. The first ones finish the sentence "Dropped 3 rows ...".
BAD = "skipped as bad (data.bad_rows)"
NOTHING_TO_TRAIN = "with nothing to train"
TOO_LONG = "longer than {limit}"
CUT_TO_NOTHING = "with nothing to train within {limit}"
SAME_ANSWERS = "with the same answer chosen and rejected"
CUT_TO_SAME = "whose answers differ only past {limit}"
ACROSS_SWITCH = "whose completion could cross the switch of `longrope`"
EMPTY_PROMPT = "with an empty prompt"
SPLIT = "split"
TRUNCATED = "truncated"
PARTLY_DROPPED = "partly dropped"  # it made several examples, and some were too long


@dataclass(frozen=True)
class LengthLimits:
    """The lengths at which examples are split, truncated, dropped or refused."""

    reach: Reach
    new_tokens: int  # those that are sampled after a prompt
    example: int  # a longer one is cut or dropped
    piece: int  # a longer document is split
    drops: bool
    name: str  # what sets `example`, for messages
    is_reach: bool = False  # whether `example` is what the model can take, so that nothing need be refused

    @classmethod
    def of(cls, settings: DataSettings, reach: Reach, new_tokens: int = 0) -> Self:
        drops = settings.too_long == "drop"
        if settings.max_length != "auto":
            return cls(reach, new_tokens, settings.max_length, settings.max_length, drops, _SETTING)
        piece = min(_DOCUMENT_PIECE, reach.positions or _DOCUMENT_PIECE)
        # Where no prompt could fit, the refusal says more than dropping them all would.
        if settings.too_long == "auto" or reach.positions is None or reach.positions <= new_tokens:
            return cls(reach, new_tokens, sys.maxsize, piece, drops, _SETTING)
        name = "the model's positions less objective.max_new_tokens" if new_tokens else "the model's positions"
        return cls(reach, new_tokens, reach.positions - new_tokens, piece, drops, name, is_reach=True)

    def crosses_switch(self, prompt_length: int) -> bool:
        switch = self.reach.rope_switch
        return switch is not None and prompt_length <= switch < prompt_length + self.new_tokens

    def refuse_past_reach(self, length: int, *, is_document: bool = False) -> None:
        """Refuses an example as it would be trained, or a prompt, that is too long for the model."""
        if self.new_tokens:
            self._refuse_prompt(length)
            return
        positions = self.reach.positions
        if positions is None or length <= positions:
            return
        if is_document:
            ways = f"Set data.max_length={positions} to split it into shorter pieces."
        else:
            ways = (
                f"Shorten it, or set data.max_length={positions} to cut such examples short, and data.too_long=drop "
                "to leave them out instead."
            )
        raise RefusedRowError(
            f"this makes an example of {length:,} tokens, and the model has {positions:,} positions. "
            f"{ways}{self.reach.or_extend()}"
        )

    def _refuse_prompt(self, length: int) -> None:
        positions = self.reach.positions
        switch = self.reach.rope_switch
        total = length + self.new_tokens
        if positions is not None and total > positions:
            bound = positions
            extend = self.reach.or_extend()
            why = f"the model has {positions:,} positions"
        elif switch is not None and self.crosses_switch(length):
            bound = switch
            extend = ""
            why = (
                f"the model's `longrope` changes for a whole sequence once that is over {switch:,} tokens, so a "
                "completion would be trained with other probabilities than those that sampled it"
            )
        else:
            return
        ways = ["Shorten it"]
        if length < bound:
            ways.append(f"set objective.max_new_tokens={bound - length}")
        if bound - self.new_tokens >= 2:
            ways.append(f"set data.max_length={bound - self.new_tokens} to leave out such prompts")
        elif length >= bound:
            ways[0] += " and lower objective.max_new_tokens"
        raise RefusedRowError(
            f"this prompt and objective.max_new_tokens make {length:,} + {self.new_tokens:,} tokens, and {why}. "
            f"{', or '.join(ways)}.{extend}"
        )


# The row's status, and the examples that are kept.
Fitted = tuple[str | None, list[Example]]


def fit_examples(examples_of_row: list[Example], limits: LengthLimits, *, is_document: bool) -> Fitted:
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
        return PARTLY_DROPPED if kept else TOO_LONG, kept
    kept = list(filter(_trains_something, (_part(example, 0, limit) for example in examples)))
    return TRUNCATED if kept else CUT_TO_NOTHING, kept


def fit_pair(pair: list[Example], limits: LengthLimits) -> Fitted:
    """Keeps both halves or neither. Two that are alike have no gradient, and would count as wrong in the accuracy."""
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


def fit_prompt(prompt: Example, limits: LengthLimits) -> Fitted:
    """Keeps or drops a prompt. Cut at either end, it would ask something else."""
    if not len(prompt.input_ids):
        return EMPTY_PROMPT, []
    if limits.is_reach and limits.crosses_switch(len(prompt.input_ids)):
        return ACROSS_SWITCH, []
    return (None, [prompt]) if len(prompt.input_ids) <= limits.example else (TOO_LONG, [])


def _with_one_prompt(pair: list[Example]) -> list[Example]:
    """The pair, scored from where its tokens part. One answer's first token may take in the prompt's last space."""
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
