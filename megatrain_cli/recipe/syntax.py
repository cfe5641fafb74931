"""YAML files and `key=value` overrides become trees of text.

PyYAML only composes here. Its own reading of scalars would make `010` eight, `1e-5` text and `no` false, whatever
the key, so each key's rule reads the text later.
"""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from megatrain_cli.errors import InputError
from megatrain_cli.quantities import format_bytes
from megatrain_cli.recipe.limits import MAX_DEPTH, MAX_FILE_BYTES, MAX_VALUES
from megatrain_cli.recipe.tree import Mistake, Node, Place, merge, shorten

_UNQUOTED = "unquoted"
_YAML_TAG = "tag:yaml.org,2002:"
_KNOWN_TAGS = {_UNQUOTED} | {_YAML_TAG + name for name in ("str", "int", "float", "bool", "null", "seq", "map")}
_NULLS = {"", "~", "null", "Null", "NULL"}
# What comes along when a recipe is copied from a web page. YAML would blame another line, or another cause.
_PASTE_MARKS = {
    r"^ *(?:[\w.]+: *)?[\xa0\u2000-\u200b\u202f\u3000]": "a no-break or other special space. Retype the spaces.",
    r"^ *[\w.]+: +[\u2018\u201c]": 'curly quotes, which YAML takes as part of the text. Use straight ones (").',
    "^```": "a Markdown code fence. Remove the lines that start with ```.",
}


class _UnreadableError(Exception):
    """Text that gives no tree at all. The line counts from 0, as PyYAML's do."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(reason)
        self.line = line


def read_file(path: Path, label: str, mistakes: list[Mistake]) -> Node:
    try:
        text = _read_text(path, label)
        _refuse_paste_marks(text)
        root = _parse(text, lambda line: Place(label, line + 1), "", mistakes)
    except _UnreadableError as error:
        raise InputError(f"{label}:{error.line + 1}: {error}") from error
    if root.value is None:
        return Node({}, Place(label))
    if not isinstance(root.value, dict):
        raise InputError(f"{root.place}: a recipe holds sections, such as model: and data:, not {root.describe()}.")
    return root


def apply_override(root: Node, override: str, mistakes: list[Mistake]) -> Node:
    place = Place(f"override {shorten(override)}")
    key, equals, text = (part.strip() for part in override.partition("="))
    names = key.split(".")
    if not equals or not all(names) or len(names) > MAX_DEPTH:
        mistakes.append(Mistake(place, "write it as section.key=value with no spaces, such as optimizer.lr=2e-5."))
        return root
    if not text:
        # Most often a shell variable that is not set, which must not pass for null.
        mistakes.append(Mistake(place, f"{key} has no value after the =. Give one, or write null."))
        return root
    try:
        # Only lists, mappings and quoted text go through YAML, which would cut a path at " #" or split it at ": ".
        is_yaml = text[0] in "[{'\""
        node = _parse(text, lambda _: place, key, mistakes) if is_yaml else Node(_none_if_null(text), place)
    except _UnreadableError as error:
        mistakes.append(Mistake(place, str(error)))
        return root
    for name in reversed(names):
        node = Node({name: node}, place)
    return merge(root, node)


def _none_if_null(text: str) -> str | None:
    return None if text in _NULLS else text


def _read_text(path: Path, label: str) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"{label} cannot be read: {error.strerror}.") from error
    if len(content) > MAX_FILE_BYTES:
        raise InputError(f"{label} is over {format_bytes(MAX_FILE_BYTES)}, the limit for a recipe. Is it a data file?")
    encoding = json.detect_encoding(content)  # YAML and JSON tell UTF-8, -16 and -32 apart by the same rule
    try:
        return re.sub(r"\r\n?", "\n", content.decode(encoding))
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "replace").count("\n")
        raise _UnreadableError(line, "this is not UTF-8 text. Save the recipe as UTF-8.") from error


def _refuse_paste_marks(text: str) -> None:
    for pattern, cause in _PASTE_MARKS.items():
        if found := re.search(pattern, text, re.MULTILINE):
            raise _UnreadableError(text.count("\n", 0, found.start()), f"this line holds {cause}")


def _parse(text: str, place_of: Callable[[int], Place], key: str, mistakes: list[Mistake]) -> Node:
    try:
        documents = list(yaml.compose_all(text, _Composer))
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position)
        raise _UnreadableError(line, f"YAML allows no character U+{error.character:04X}. Remove it.") from error
    except yaml.MarkedYAMLError as error:
        raise _explain(error, text) from error
    documents = [document for document in documents if document.value != ""]
    if len(documents) > 1:
        raise _UnreadableError(documents[1].start_mark.line, "a second YAML document starts here. Remove the ---.")
    if not documents:
        return Node(None, place_of(0))
    return _TreeBuilder(place_of, mistakes).build(documents[0], key, documents[0].start_mark.line, depth=0)


def _explain(error: yaml.MarkedYAMLError, text: str) -> _UnreadableError:
    mark = error.problem_mark
    assert mark is not None
    context = error.context or ""
    # An open quote or bracket, or a key with no colon, is noticed only further down.
    begun = error.context_mark if re.search("quoted scalar|flow|simple key", context) else None
    line = (begun or mark).line
    if text[mark.index : mark.index + 1] == "\t":
        return _UnreadableError(mark.line, "YAML allows no tab here. Use spaces.")
    if "flow" in context and text[mark.index - 1 : mark.index + 1] == "${":
        fix = 'Inside [...] or {...}, put a reference in quotes: "${...}".'
    elif "escape" in (error.problem or ""):
        fix = "Put text that holds a backslash in single quotes."
    elif begun and "simple key" not in context:
        fix = "Check that its quotes and brackets are closed."
    else:
        fix = "Check the indentation, and that each key here and just above is followed by a colon and a space."
    cause = ", ".join(filter(None, (context, error.problem)))
    return _UnreadableError(line, f"not valid YAML ({cause}). {fix}")


def _check_limits(values: int, depth: int, line: int) -> None:
    if depth > MAX_DEPTH:
        raise _UnreadableError(line, f"values are nested more than {MAX_DEPTH} deep, the limit for a recipe.")
    if values > MAX_VALUES:
        raise _UnreadableError(line, f"more than {MAX_VALUES:,} values, counting aliases, the limit for a recipe.")


class _Composer(yaml.BaseLoader):
    """Tags scalars that are neither quoted nor tagged, and stops at the limits before Python's stack does."""

    values = 0
    depth = 0

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        return _UNQUOTED if kind is yaml.ScalarNode and implicit[0] else super().resolve(kind, value, implicit)

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.values += not (isinstance(parent, yaml.MappingNode) and index is None)  # a key is not a value
        _check_limits(self.values, self.depth, self.line)
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


class _TreeBuilder:
    """Expands aliases, so it checks the limits again."""

    def __init__(self, place_of: Callable[[int], Place], mistakes: list[Mistake]) -> None:
        self.place_of = place_of
        self.mistakes = mistakes
        self.values = 0

    def build(self, composed: yaml.Node, key: str, line: int, depth: int) -> Node:
        self.values += 1
        _check_limits(self.values, depth, line)
        place = self.place_of(line)
        if composed.tag not in _KNOWN_TAGS:
            tag = composed.tag.replace(_YAML_TAG, "!!")
            self.mistakes.append(Mistake(place, f"{key or 'the recipe'} has the YAML tag {tag}. Write a plain value."))
        if isinstance(composed, yaml.MappingNode):
            return Node(self._build_mapping(composed, key, depth), place)
        if isinstance(composed, yaml.SequenceNode):
            return Node([self.build(item, key, item.start_mark.line, depth + 1) for item in composed.value], place)
        if composed.tag == _YAML_TAG + "str":
            return Node(composed.value, place, quoted=True)
        return Node(_none_if_null(composed.value), place)

    def _build_mapping(self, composed: yaml.MappingNode, parent: str, depth: int) -> dict[str, Node]:
        inherited: dict[str, Node] = {}
        entries: dict[str, Node] = {}
        for name_node, value_node in composed.value:
            name = name_node.value
            line = name_node.start_mark.line
            if not isinstance(name, str):
                raise _UnreadableError(line, "a key must be a name. Put text that starts with { or [ in quotes.")
            key = f"{parent}.{name}" if parent else name
            node = self.build(value_node, key, line, depth + 1)
            if name_node.tag == _UNQUOTED and name == "<<":
                inherited = self._inherit(node) | inherited
            elif name_node.tag == _UNQUOTED and node.value is None and re.search("[:=]", name):
                # YAML reads {layers:2} as the key "layers:2" with no value.
                self.mistakes.append(Mistake(node.place, f"{key} needs a colon and a space between key and value."))
            elif name in entries:
                first = entries[name].place.line
                where = f", here and on line {first}" if first else ""
                self.mistakes.append(Mistake(node.place, f"{key} is set twice{where}. Keep one."))
                entries[name] = merge(entries[name], node)
            else:
                entries[name] = node
        return inherited | entries

    def _inherit(self, node: Node) -> dict[str, Node]:
        inherited: dict[str, Node] = {}
        for source in node.value if isinstance(node.value, list) else [node]:
            if isinstance(source.value, dict):
                inherited = source.value | inherited
            else:
                self.mistakes.append(Mistake(node.place, f"<< merges mappings, not {source.describe()}."))
        return inherited
