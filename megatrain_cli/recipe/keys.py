"""The schema as a table of keys, for reading, writing and documenting recipes."""

import dataclasses
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from megatrain_cli.recipe.hints import key_hint
from megatrain_cli.recipe.rules import BadValueError, Rule
from megatrain_cli.recipe.schema import Recipe
from megatrain_cli.recipe.tree import Node


@dataclass(frozen=True)
class Key:
    section: str
    name: str
    help: str
    default: Any  # dataclasses.MISSING where there is none
    rule: Rule | None
    words: tuple[str, ...]
    nullable: bool

    @property
    def expected(self) -> str:
        others = [*self.words, *["null"] * self.nullable]
        if self.rule is not None:
            return ", or ".join([self.rule.expected, *others])
        return " or ".join(filter(None, [", ".join(others[:-1]), others[-1]]))

    def read(self, node: Node) -> Any:
        if node.value in self.words or (node.value is None and self.nullable):
            return node.value
        value = self.rule.read(node) if self.rule else None
        if value is None:
            raise BadValueError("", node, self.expected)
        return value

    def write(self, value: Any) -> Any:
        return value if self.rule is None or value is None or value in self.words else self.rule.write(value)


def _describe_key(section: str, field: dataclasses.Field[Any]) -> Key:
    value_type, *rules, help_line = get_args(field.type)
    options = get_args(value_type) if get_origin(value_type) in (Union, UnionType) else (value_type,)
    return Key(
        section=section,
        name=field.name,
        help=help_line,
        default=field.default if field.default_factory is dataclasses.MISSING else field.default_factory(),
        rule=rules[0] if rules else None,
        words=tuple(word for option in options if get_origin(option) is Literal for word in get_args(option)),
        nullable=NoneType in options,
    )


SECTIONS: dict[str, Any] = {name: hint for name, hint in get_type_hints(Recipe).items() if name != "provenance"}
KEYS = {
    f"{section}.{field.name}": _describe_key(section, field)
    for section, settings in SECTIONS.items()
    for field in dataclasses.fields(settings)
}


def nearest_key_hint(typed: str) -> str:
    return key_hint(typed, KEYS)
