"""The built-in rewards, and the forms in which every reward reads a completion."""

import math
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.data.examples import PromptRow
from megatrain_cli.data.records import BadRowError, describe, is_filled, list_keys
from megatrain_cli.errors import InputError
from megatrain_cli.generation.stopping import StopTokens
from megatrain_cli.objectives.rewards.context import ScoringContext
from megatrain_cli.objectives.rewards.final_number import expected_number, final_number

_NAME = r"(?:\w+:)?(?:think|thinking|thought|reasoning)"
_OPENS_REASONING = re.compile(
    rf"(?:<{_NAME}>|\[THINK\]|◁think▷|<\|START_THINKING\|>|<\|begin_of_thought\|>|<\|channel>thought)\s*\Z"
)
_CLOSES_REASONING = re.compile(
    rf"</{_NAME}>|\[/THINK\]|◁/think▷|<\|END_THINKING\|>|<\|end_of_thought\|>|<channel\|>|<\|channel\|>final<\|message\|>"
)
_PROMPT_END_TOKENS = 32  # enough for the longest opening tag, at a token a byte
REWARDS_KEY = "objective.rewards"


@dataclass(frozen=True)
class CompletionText:
    """One completion, in each form that a reward reads."""

    text: str  # without special tokens, as a user's function gets it
    whole_turn: str  # with special tokens, after the tag with which the prompt has opened the reasoning, if any
    answer: str  # what follows the reasoning, without special tokens
    is_cut_off: bool
    ids: Sequence[int] = ()  # with the stop id
    prompt_ids: Sequence[int] = ()


Groups = Sequence[Sequence[CompletionText]]  # each row's completions


def read_completion(prompt: NDArray[np.int32], tokens: Sequence[int], vocabulary: StopTokens) -> CompletionText:
    is_cut_off = tokens[-1] not in vocabulary.stop_ids
    written = tokens if is_cut_off else tokens[:-1]
    with_special = vocabulary.decode(written, keep_special=True)
    prompt_end = vocabulary.decode(prompt[-_PROMPT_END_TOKENS:].tolist(), keep_special=True)
    opening = _OPENS_REASONING.search(prompt_end)
    answer = after_reasoning(with_special)
    for token in sorted(vocabulary.special_tokens.keys() & set(written)):
        # A space, or the digits on either side of the token would become one number.
        answer = answer.replace(vocabulary.special_tokens[token], " ")
    return CompletionText(
        text=vocabulary.decode(written, keep_special=False),
        whole_turn=opening[0] + with_special if opening else with_special,
        answer=answer,
        is_cut_off=is_cut_off,
        ids=tokens,
        prompt_ids=prompt.tolist(),
    )


def after_reasoning(text: str) -> str:
    """What follows the last tag that closes reasoning. With no such tag, it is the whole text."""
    return _CLOSES_REASONING.split(text)[-1]


class Comparison(NamedTuple):
    """What is compared of an answer and of a completion. None stands for a text that has nothing to compare."""

    read_answer: Callable[[str], Hashable | None]
    read_completion: Callable[[str], Hashable | None]
    if_unreadable: str  # completes a sentence that begins with the answer


COMPARISONS = {
    "exact_match": Comparison(lambda text: text.strip() or None, str.strip, "has nothing after its reasoning."),
    "final_number": Comparison(
        expected_number,
        final_number,
        "has no final number that stands alone. An expression, a range or a list needs the reward math, or a "
        "function of your own.",
    ),
}


class AnswerReward:
    """Pays for a finished completion that reads as one of the row's answers does."""

    def __init__(self, name: str, column_names: list[str], comparison: Comparison) -> None:
        if "answer" not in column_names:
            raise InputError(
                f"The reward {name} needs an `answer` column. {describe_columns(column_names)}. "
                "Name the one that holds the answers in data.columns, as in data.columns.answer=solution."
            )
        self.name = name
        self._comparison = comparison

    def accepted(self, row: PromptRow) -> set[Hashable]:
        """The readings of the row's answers."""
        answer = row.columns.get("answer")
        answers = answer if isinstance(answer, list) and answer else [answer]
        try:
            return {self._read(each, text) for each in answers for text in _as_text(each)}
        except BadRowError as error:
            raise InputError(
                f"{row.place}: the reward {self.name} cannot use this row's `answer`: {error.problem} "
                f"Repair or remove the row, or change {REWARDS_KEY}."
            ) from None

    def score(self, rows: Sequence[PromptRow], groups: Groups, context: ScoringContext) -> Sequence[float]:
        return [
            not completion.is_cut_off and self._comparison.read_completion(completion.answer) in accepted
            for accepted, group in zip(map(self.accepted, rows), groups, strict=True)
            for completion in group
        ]

    def _read(self, answer: object, text: str) -> Hashable:
        if (reading := self._comparison.read_answer(after_reasoning(text))) is None:
            raise BadRowError(f"{describe(answer)} {self._comparison.if_unreadable}")
        return reading


@dataclass
class PatternReward:
    """Pays for a completion in which a regular expression is found."""

    regex: re.Pattern[str]
    name: str = "pattern"

    def score(self, rows: Sequence[PromptRow], groups: Groups, context: ScoringContext) -> Sequence[float]:
        return [bool(self.regex.search(completion.whole_turn)) for group in groups for completion in group]


def describe_columns(column_names: list[str]) -> str:
    others = list_keys(dict.fromkeys(column_names, "")) if column_names else "no column"
    return f"Beside the prompt, the data has {others}"


def _as_text(answer: object) -> list[str]:
    """The ways in which an answer may be written."""
    if isinstance(answer, str) and is_filled(answer):
        return [answer]
    if isinstance(answer, float) and math.isfinite(answer):
        # A table turns every number of a column into a float once one of them is.
        return [str(answer), str(int(answer))] if answer.is_integer() else [str(answer)]
    if isinstance(answer, int) and not isinstance(answer, bool):
        return [str(answer)]
    found = "nothing" if answer is None else describe(answer)
    raise BadRowError(f"expected text, a number or a list of them, found {found}.")
