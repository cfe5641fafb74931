"""The schema as a table of keys, for reading, writing and documenting recipes."""

import dataclasses
import difflib
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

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

# What other trainers call these keys, where spelling alone would not find them.
_OTHER_NAMES = {
    "learning_rate": "optimizer.lr",
    "lr_scheduler_type": "optimizer.schedule",
    "max_completion_length": "objective.max_new_tokens",
    "max_seq_length": "data.max_length",
    "model_name_or_path": "model.path",
    "num_generations": "objective.group_size",
    "num_train_epochs": "train.epochs",
    "output_dir": "output.dir",
    "reward_funcs": "objective.rewards",
}


def nearest_key_hint(typed: str) -> str:
    """A "Did you mean" for a key that is misspelt, in the wrong section or in none. Empty if nothing is near."""
    section, _, name = typed.lower().rpartition(".")
    known = {key: key.partition(".")[2] for key in KEYS}
    if name in _OTHER_NAMES:
        return f"Did you mean {_OTHER_NAMES[name]}?"
    if not section:
        known |= {title: title for title in SECTIONS}

    def likeness(key: str) -> float:
        same_section = difflib.SequenceMatcher(None, section, key.partition(".")[0]).ratio() > 0.7
        return difflib.SequenceMatcher(None, name[:100], known[key]).ratio() + 0.1 * same_section

    best = max(map(likeness, known))
    nearest = [key for key in known if likeness(key) == best]
    return f"Did you mean {' or '.join(nearest)}?" if best >= 0.7 else ""
