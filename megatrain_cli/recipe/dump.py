"""A loaded recipe, written out with every value settled."""

import re
import sys
from typing import Any

import yaml

from megatrain_cli.recipe.schema import KEYS, SECTIONS, Recipe
from megatrain_cli.recipe.syntax import escape
from megatrain_cli.recipe.values import looks_like_number, parse_flag


def recipe_to_dict(recipe: Recipe) -> dict[str, dict[str, Any]]:
    """The recipe as data that JSON can hold. Paths and sizes are text, as in a file."""
    sections: dict[str, dict[str, Any]] = {section: {} for section in SECTIONS}
    for dotted_name, key in KEYS.items():
        section, name = dotted_name.split(".")
        sections[section][name] = key.write(getattr(getattr(recipe, section), name))
    return sections


def recipe_to_yaml(recipe: Recipe) -> str:
    """Text that loads as an equal recipe."""
    plain = escape(recipe_to_dict(recipe))
    return yaml.dump(plain, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=sys.maxsize)


class _Dumper(yaml.SafeDumper):
    """Quotes any text that could be misread, and writes each list on one line."""

    def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> yaml.SequenceNode:
        return super().represent_sequence(tag, sequence, flow_style=True)


def _represent_text(dumper: _Dumper, text: str) -> yaml.Node:
    # PyYAML quotes what it would misread itself. The recipe's reader sees more in unquoted text, such as 1e-5.
    is_plain = re.fullmatch(r"[\w./ -]+", text) and not looks_like_number(text) and parse_flag(text) is None
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style=None if is_plain else '"')


_Dumper.add_representer(str, _represent_text)
