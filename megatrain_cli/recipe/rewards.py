"""The entries of `objective.rewards`. No reward's code is run here."""

import re
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal

from pydantic import FiniteFloat, PlainSerializer, PlainValidator, TypeAdapter, ValidationError

from megatrain_cli.recipe.paths import find_file
from megatrain_cli.recipe.values import ONE_OR_MANY, Accepts, BadValueError, read_text

ANSWER_REWARDS = ("exact_match", "final_number", "math")
PATTERN = "pattern:"
_FUNCTION = f"{', '.join(ANSWER_REWARDS)}, pattern:REGEX or path/to/file.py:function"
_WEIGHT = TypeAdapter(FiniteFloat)
_HEAVIEST = 1e9  # so that a sum of weighted scores, and its square, stay finite


@dataclass(frozen=True)
class RewardEntry:
    function: str  # a built-in's name, pattern:REGEX, or /absolute/file.py:function
    style: Literal["text", "trl"] = "text"  # how a user's function is called
    weight: float = 1.0

    @property
    def is_built_in(self) -> bool:
        return self.function in ANSWER_REWARDS or self.function.startswith(PATTERN)

    def written(self) -> str | dict[str, Any]:
        """As a recipe has it. An entry with no options is just its function."""
        defaults = asdict(RewardEntry(""))
        given = {key: value for key, value in asdict(self).items() if value != defaults[key]}
        return given if len(given) > 1 else self.function


def _read_function(typed: Any, info: Any) -> str:
    if isinstance(typed, dict):
        raise BadValueError(f"{_FUNCTION} (in quotes, with no space after the colon)", typed)
    text = read_text(typed)
    if pattern := re.fullmatch(f"{PATTERN}(.+)", text, re.DOTALL):
        try:
            re.compile(pattern[1])
        except (re.error, OverflowError, RecursionError) as error:
            raise BadValueError(f"a regular expression that compiles ({error})", typed) from error
        return text
    if text.strip() in ANSWER_REWARDS:
        return text.strip()
    file, _, function = text.strip().rpartition(":")
    if not (file.endswith(".py") and function.isidentifier()):
        raise BadValueError(_FUNCTION, typed)
    return f"{find_file(file, info.context.recipe_folder)}:{function}"


def _read_weight(typed: Any) -> float:
    try:
        if abs(weight := _WEIGHT.validate_python(typed)) <= _HEAVIEST:
            return weight
    except ValidationError:
        pass
    raise BadValueError("a number from -1e9 to 1e9, such as 0.5", typed, ("weight",))


def _read_entry(typed: Any, info: Any) -> RewardEntry:
    keys = asdict(RewardEntry("")).keys()
    if not isinstance(typed, dict) or keys.isdisjoint(typed):  # YAML makes a mapping of `pattern: x` too
        return RewardEntry(_read_function(typed, info))
    for key in typed:
        if key not in keys:
            raise BadValueError(f"a mapping whose keys are among {', '.join(keys)}", key)
    if not isinstance(typed.get("function"), str) or not typed["function"].strip():
        raise BadValueError(_FUNCTION, typed.get("function"), ("function",))
    style = typed.get("style", "text")
    if style not in ("text", "trl"):
        raise BadValueError("text or trl", style, ("style",))
    entry = RewardEntry(_read_function(typed["function"], info), "text", _read_weight(typed.get("weight", 1)))
    if style == "text":
        return entry
    if entry.is_built_in:
        raise BadValueError("left out for a built-in reward", style, ("style",))
    return RewardEntry(entry.function, "trl", entry.weight)


RewardEntries = Annotated[
    tuple[Annotated[RewardEntry, PlainValidator(_read_entry), PlainSerializer(RewardEntry.written)], ...],
    ONE_OR_MANY,
    Accepts(f"{_FUNCTION}, or a list of them"),
]
