"""Rewrite the key tables at the end of docs/reference/recipe.md from the schema."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from megatrain_cli.recipe.defaults import todays_defaults
from megatrain_cli.recipe.keys import KEYS, SECTIONS, Key

PAGE = Path(__file__).resolve().parent.parent / "docs" / "reference" / "recipe.md"
MARKER = "<!-- The rest of this page is written by scripts/recipe_reference.py. -->"


def _code(value: Any) -> str:
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _default(name: str, key: Key) -> str:
    if name == "output.dir":
        return "`runs/<recipe name>`"
    if name == "optimizer.lr":
        return f"{_code(key.default)}, or {_code(todays_defaults('dpo')[name])} for `dpo` and `grpo`"
    return "required" if key.default is dataclasses.MISSING else _code(key.write(key.default))


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _section(section: str) -> str:
    rows = [
        [_code(key.name), _default(name, key), key.expected, key.help]
        for name, key in KEYS.items()
        if key.section == section
    ]
    return f"### {section}\n\n{_table(['Key', 'Default', 'Accepts', 'Meaning'], rows)}"


def current_page() -> str:
    prose, _ = PAGE.read_text(encoding="utf-8").split(MARKER)
    return "\n\n".join([prose + MARKER, "## Keys", *map(_section, SECTIONS)]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
