"""The rewards that a recipe can name without writing code."""

import math
import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from fractions import Fraction

from megatrain_cli.data.rows import BadRowError, describe, is_filled

ANSWER = "answer"

_DIGITS = r"(?:[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)"
_DECIMAL = rf"(?:{_DIGITS}(?:\.[0-9]+)?|(?<![\w.])\.[0-9]+)(?:[eE][-+]?[0-9]{{1,3}}(?![0-9]))?"
_NUMBER = re.compile(
    # After a word or a bracket, as in 10-5, a dash is no sign.
    r"(?P<minus>(?<![\w)}\]-])-(?:\\?[$€£])?)?"
    rf"(?:\\[dt]?frac\{{(?P<above>-?{_DECIMAL})\}}\{{(?P<below>-?{_DECIMAL})\}}"
    rf"|(?P<value>{_DECIMAL})(?:/(?P<divisor>{_DECIMAL}))?)"
)
_LATEX_SEPARATOR = re.compile(r"(?<=[0-9])(?:\{,\}|,\\!|\\,)(?=[0-9]{3})")
# Chat models also write Markdown headings: "#### Step 2", or "#### 2. Add them" with more below.
_MARKED = re.compile(r"#{4,}+(?![ *]*(?:Step\b|[0-9]+\. +\S.*\n\s*\S))\s*(.*)")
_BOX = "\\boxed{"


def final_number(text: str) -> Fraction | None:
    """What the text gives as its result. None if that is not a number."""
    text = _LATEX_SEPARATOR.sub(",", text).replace("\N{MINUS SIGN}", "-")
    if boxed := _last_box(text).strip():
        text = boxed
    elif marked := [found for line in _MARKED.findall(text) if (found := _NUMBER.search(line))]:
        return _value(marked[-1])
    numbers = list(_NUMBER.finditer(text))
    return _value(numbers[-1]) if numbers else None


def _last_box(text: str) -> str:
    """Empty if there is none, or if it was cut off."""
    _, box, rest = text.rpartition(_BOX)
    depth = 1
    for index, character in enumerate(rest if box else ""):
        depth += (character == "{") - (character == "}")
        if depth == 0:
            return rest[:index]
    return ""


def _value(number: re.Match[str]) -> Fraction | None:
    above, below = number["above"] or number["value"], number["below"] or number["divisor"] or "1"
    try:
        value = Fraction(above.replace(",", "")) / Fraction(below.replace(",", ""))
    except (ZeroDivisionError, ValueError):  # Python refuses to read thousands of digits
        return None
    return -value if number["minus"] else value


@dataclass(frozen=True)
class AnswerReward:
    """Pays for a completion that reads as one of the row's answers does."""

    read: Callable[[str], Hashable | None]

    def accepted(self, answer: object) -> set[Hashable]:
        readings = set()
        for each in answer if isinstance(answer, list) and answer else [answer]:
            for text in _as_text(each):
                if (reading := self.read(text)) is None:
                    raise BadRowError(f"{describe(each)} has no final number.")
                readings.add(reading)
        return readings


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


ANSWER_REWARDS = {"exact_match": AnswerReward(str.strip), "final_number": AnswerReward(final_number)}
