"""The limits on an example's length, and what is left of a row within them."""

import sys
from itertools import pairwise

import numpy as np

from megatrain_cli.core.capabilities import Reach
from megatrain_cli.data.examples import UNTRAINED, Example, blocks
from megatrain_cli.data.records import BadRowError, RefusedRowError
from megatrain_cli.errors import InputError
from megatrain_cli.recipe.schema import DataSettings

_DOCUMENT_PIECE = 2048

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


class LengthLimits:
    """The lengths at which examples are split, truncated, dropped or refused."""

    def __init__(self, settings: DataSettings, reach: Reach, new_tokens: int) -> None:
        self.reach = reach
        self.new_tokens = new_tokens  # those that are sampled after a prompt
        self.drops = settings.too_long == "drop"
        self.example = sys.maxsize  # a longer one is cut or dropped
        self.piece = min(_DOCUMENT_PIECE, reach.positions or _DOCUMENT_PIECE)  # a longer document is split
        self.name = "data.max_length"  # what sets `example`, for messages
        self.is_reach = False  # whether `example` is what the model can take, so that nothing need be refused
        if settings.max_length != "auto":
            self.example = settings.max_length
            self.piece = settings.max_length
        # Where no prompt could fit, the refusal says more than dropping them all would.
        elif settings.too_long != "auto" and reach.positions is not None and reach.positions > new_tokens:
            self.example = reach.positions - new_tokens
            self.is_reach = True
            self.name = "the model's positions less objective.max_new_tokens" if new_tokens else "the model's positions"

    def crosses_switch(self, prompt_length: int) -> bool:
        switch = self.reach.rope_switch
        return switch is not None and prompt_length <= switch < prompt_length + self.new_tokens

    def refuse_past_reach(self, length: int) -> None:
        """Refuses an example as it would be trained, or a prompt with its completion, that the model cannot take."""
        positions = self.reach.positions
        switch = self.reach.rope_switch
        if positions is not None and length + self.new_tokens > positions:
            bound = positions
            why = f"the model has {positions:,} positions"
            extend = self.reach.or_extend()
        elif switch is not None and self.crosses_switch(length):
            bound = switch
            why = f"`longrope` changes the probabilities of a whole sequence past {switch:,} tokens"
            extend = ""
        else:
            return
        if self.new_tokens:
            ways = "Shorten either"
            if length < bound:
                ways += f", or set objective.max_new_tokens={bound - length}"
            if bound - self.new_tokens >= 2:
                ways += f", or set data.max_length={bound - self.new_tokens} to leave out such prompts"
            raise RefusedRowError(
                f"this prompt and objective.max_new_tokens make {length:,} + {self.new_tokens:,} tokens, and {why}. "
                f"{ways}.{extend}"
            )
        raise RefusedRowError(
            f"this makes an example of {length:,} tokens, and {why}. Shorten it, or set data.max_length={positions} "
            f"to split documents and cut other examples short. Add data.too_long=drop to leave those out.{extend}"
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
        return (PARTLY_DROPPED, kept) if kept else (TOO_LONG, [])
    kept = list(filter(_trains_something, (_part(example, 0, limit) for example in examples)))
    return (TRUNCATED, kept) if kept else (CUT_TO_NOTHING, [])


def fit_pair(pair: list[Example], limits: LengthLimits) -> Fitted:
    """Keeps both halves or neither. Two that are alike have no gradient, and would count as wrong in the accuracy."""
    if not all(map(_trains_something, pair)):
        return NOTHING_TO_TRAIN, []
    if _are_alike(*pair):
        return SAME_ANSWERS, []
    status, kept = fit_examples(_with_one_prompt(pair), limits, is_document=False)
    if len(kept) < len(pair):
        return (TOO_LONG, []) if limits.drops else (CUT_TO_NOTHING, [])
    return (CUT_TO_SAME, []) if status == TRUNCATED and _are_alike(*kept) else (status, kept)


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
    scored = []
    for half, start in zip(pair, starts, strict=True):
        labels = np.concatenate([half.labels[:shared], half.input_ids[shared:start], half.labels[start:]])
        scored.append(Example(half.input_ids, labels))
    return scored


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
