"""The built-in rewards: those that compare a completion with the row's answer, and `pattern`."""

import math
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from megatrain_cli.data.examples import PromptRow
from megatrain_cli.data.records import BadRowError, describe, is_filled, list_keys
from megatrain_cli.errors import InputError
from megatrain_cli.objectives.rewards.completions import Groups, after_reasoning
from megatrain_cli.objectives.rewards.final_number import expected_number, final_number

REWARDS_KEY = "objective.rewards"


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
        "has no final number that stands alone. An expression, a range or a list needs a reward function of your own.",
    ),
}


class AnswerReward:
    """Pays for a finished completion that reads as one of the row's answers does."""

    def __init__(self, name: str, column_names: list[str]) -> None:
        if "answer" not in column_names:
            raise InputError(
                f"The reward {name} needs an `answer` column. {describe_columns(column_names)}. "
                "Name the one that holds the answers in data.columns, as in data.columns.answer=solution."
            )
        self.name = name
        self._comparison = COMPARISONS[name]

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

    def score(self, rows: Sequence[PromptRow], groups: Groups) -> Sequence[float]:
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

    def score(self, rows: Sequence[PromptRow], groups: Groups) -> Sequence[float]:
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
