"""The built-in rewards that compare a completion with the row's answer."""

import math
import re
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass

from megatrain_cli.data.row_errors import BadRowError, describe, is_filled, list_keys
from megatrain_cli.errors import InputError
from megatrain_cli.objectives.rewards.completions import Completion, Groups, Prompt, after_reasoning
from megatrain_cli.objectives.rewards.final_number import expected_number, final_number

REWARDS_KEY = "objective.rewards"
ANSWER = "answer"

Reader = Callable[[str], Hashable | None]


@dataclass(frozen=True)
class _AnswerReader:
    """Pays for a finished completion that reads as one of the row's answers does."""

    read_answer: Reader
    read_completion: Reader
    if_unreadable: str  # completes a sentence that begins with the answer

    def accepted(self, answer: object) -> set[Hashable]:
        readings = set()
        for each in answer if isinstance(answer, list) and answer else [answer]:
            for text in _as_text(each):
                if (reading := self.read_answer(after_reasoning(text))) is None:
                    raise BadRowError(f"{describe(each)} {self.if_unreadable}")
                readings.add(reading)
        return readings

    def pays(self, completion: Completion, accepted: Collection[object]) -> bool:
        return not completion.is_cut_off and self.read_completion(completion.answer) in accepted


def _as_text(answer: object) -> list[str]:
    if isinstance(answer, str) and is_filled(answer):
        return [answer]
    if isinstance(answer, float) and math.isfinite(answer):
        # A table turns every number of a column into a float once one of them is.
        return [str(answer), str(int(answer))] if answer.is_integer() else [str(answer)]
    if isinstance(answer, int) and not isinstance(answer, bool):
        return [str(answer)]
    found = "nothing" if answer is None else describe(answer)
    raise BadRowError(f"expected text, a number or a list of them, found {found}.")


def _stripped(text: str) -> str | None:
    return text.strip() or None


ANSWER_REWARDS = {
    "exact_match": _AnswerReader(_stripped, _stripped, "has nothing after its reasoning."),
    "final_number": _AnswerReader(
        expected_number,
        final_number,
        "has no final number that stands alone. An expression, a range or a list needs a reward function of your own.",
    ),
}


def describe_columns(column_names: list[str]) -> str:
    others = list_keys(dict.fromkeys(column_names, "")) if column_names else "no column"
    return f"Beside the prompt, the data has {others}"


class AnswerReward:
    def __init__(self, spec: str, column_names: list[str]) -> None:
        if ANSWER not in column_names:
            raise InputError(
                f"The reward {spec} needs an `{ANSWER}` column. {describe_columns(column_names)}. "
                f"Name the one that holds the answers in data.columns, as in data.columns.{ANSWER}=solution."
            )
        self.name = spec
        self._builtin = ANSWER_REWARDS[spec]

    def accepted(self, row: Prompt) -> Collection[object]:
        try:
            return self._builtin.accepted(row.columns.get(ANSWER))
        except BadRowError as error:
            raise InputError(
                f"{row.place}: the reward {self.name} cannot use this row's `{ANSWER}`: {error.problem} "
                f"Repair or remove the row, or change {REWARDS_KEY}."
            ) from None

    def score(self, rows: Sequence[Prompt], groups: Groups) -> Sequence[float]:
        return [
            self._builtin.pays(completion, accepted)
            for accepted, group in zip(map(self.accepted, rows), groups, strict=True)
            for completion in group
        ]


class PatternReward:
    def __init__(self, spec: str) -> None:
        self.name = "pattern"
        if not (regex := spec.partition(":")[2]):
            raise InputError(f"{REWARDS_KEY}: `{spec}` has no regular expression. Write it as pattern:REGEX.")
        try:
            self._regex = re.compile(regex)
        except (re.error, OverflowError, RecursionError) as error:
            raise InputError(
                f"{REWARDS_KEY}: `{spec}` is not a regular expression: {error}. "
                "Write it for Python's `re`, in single quotes in YAML."
            ) from None

    def score(self, rows: Sequence[Prompt], groups: Groups) -> Sequence[float]:
        return [bool(self._regex.search(completion.whole_turn)) for group in groups for completion in group]
