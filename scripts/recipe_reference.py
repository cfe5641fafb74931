"""Rewrite the table of keys at the end of docs/reference/recipe.md from the schema."""

import json
import re
from pathlib import Path
from typing import Any, get_args

from megatrain_cli.recipe.defaults import todays_defaults
from megatrain_cli.recipe.objective_specs import OBJECTIVES
from megatrain_cli.recipe.schema import KEYS, Key
from megatrain_cli.recipe.validate import objectives_that_read

PAGE = Path(__file__).resolve().parent.parent / "docs" / "reference" / "recipe.md"
MARKER = "<!-- The rest of this page is written by scripts/recipe_reference.py. -->"
# The manual has a limit on its words, so the table abbreviates what the messages spell out.
_ABBREVIATIONS = {
    r",? such as (\{.*?\}|\[.*?\]|[\w.-]+( or \d\w+)?)": "",
    r",? or a list of them": " (list)",
    r"^a |^the path of a | with its unit| of our names to the data's": "",
    "whole number from ": "",
    "whole number": "integer",
    r"(?:,| of) (\w+) or more": r" ≥\1",
    "above 0": ">0",
    "(each )?from 0 to below 1": "≥0, <1",
    "true or false": "flag",
    ",? or (a )?": ", ",
}


def _brief(phrase: str) -> str:
    for pattern, replacement in _ABBREVIATIONS.items():
        phrase = re.sub(pattern, replacement, phrase)
    return phrase


def _code(value: Any) -> str:
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _default(name: str) -> str:
    if name == "output.dir":
        return "`runs/<recipe name>`"
    if name not in todays_defaults():
        return "required"
    if name == "objective.beta":
        by_objective = {objective: OBJECTIVES[objective].default_beta for objective in objectives_that_read(name)}
    else:
        by_objective = {objective: todays_defaults(objective)[name] for objective in OBJECTIVES}
    usual = todays_defaults()[name]
    others = [f"{objective}: {_code(value)}" for objective, value in by_objective.items() if value != usual]
    return "; ".join([_code(usual), *others])


def _row(name: str, key: Key) -> str:
    meaning = get_args(key.annotation)[-1]
    if readers := objectives_that_read(name):
        meaning = f"{', '.join(readers)}: {meaning}"
    return " | ".join([_code(name), _default(name), _brief(key.expected), meaning])


def current_page() -> str:
    prose, _ = PAGE.read_text(encoding="utf-8").split(MARKER)
    table = ["Key | Default | Accepts | Meaning", "---|---|---|---", *(_row(name, key) for name, key in KEYS.items())]
    return "\n\n".join([prose + MARKER, "## Keys", "\n".join(table)]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
