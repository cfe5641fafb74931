"""A recipe as it was typed: every value still text, and knowing where it came from."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Place:
    """A line of the recipe, the recipe as a whole, or an override."""

    source: str
    line: int | None = None

    def __str__(self) -> str:
        return self.source if self.line is None else f"{self.source}:{self.line}"


@dataclass(frozen=True)
class Mistake:
    place: Place
    text: str


@dataclass
class Node:
    value: "str | list[Node] | dict[str, Node] | None"
    place: Place
    quoted: bool = False

    @classmethod
    def of(cls, value: Any, place: Place) -> "Node":
        """The node that a user would have typed for a Python value."""
        if isinstance(value, dict):
            return cls({str(name): cls.of(item, place) for name, item in value.items()}, place)
        if isinstance(value, list | tuple):
            return cls([cls.of(item, place) for item in value], place)
        if isinstance(value, bool):
            return cls(str(value).lower(), place)
        return cls(None if value is None else str(value), place)

    def describe(self) -> str:
        if isinstance(self.value, dict):
            return "a mapping"
        if isinstance(self.value, list):
            return shorten(f"[{', '.join(item.describe() for item in self.value)}]")
        if self.value is None:
            return "null"
        return f"'{shorten(self.value)}'"


def merge(base: Node, change: Node) -> Node:
    """Mappings merge key by key. Anything else replaces, and so does an empty mapping, which is how one is cleared."""
    if not (isinstance(base.value, dict) and isinstance(change.value, dict) and change.value):
        return change
    merged = dict(base.value)
    for name, node in change.value.items():
        merged[name] = merge(merged[name], node) if name in merged else node
    return Node(merged, base.place)


def shorten(text: str) -> str:
    return text if len(text) <= 120 else f"{text[:117]}..."
