"""The built-in rewards that compare a completion with the row's answer."""

import math
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass

from megatrain_cli.data.row_errors import BadRowError, describe, is_filled
from megatrain_cli.objectives.rewards.completions import Completion, after_reasoning
from megatrain_cli.objectives.rewards.final_number import expected_number, final_number

ANSWER = "answer"

Reader = Callable[[str], Hashable | None]


@dataclass(frozen=True)
class AnswerReward:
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
    "exact_match": AnswerReward(_stripped, _stripped, "has nothing after its reasoning."),
    "final_number": AnswerReward(
        expected_number,
        final_number,
        "has no final number that stands alone. An expression, a range or a list needs a reward function of your own.",
    ),
}
