"""YAML files and `key=value` overrides become lists and mappings of text.

PyYAML only parses here. Its own reading of scalars, like OmegaConf's, would make `010` eight and `no` false whatever
the key, so every value stays text until its key's type reads it.
"""

import json
import re
from collections import ChainMap
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from megatrain_cli.errors import InputError
from megatrain_cli.quantities import format_bytes

# Far above any real recipe, so that a wrong or runaway file is refused quickly.
MAX_FILE_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 10_000  # with aliases expanded

KeyPath = tuple[str | int, ...]  # the names and indices that lead to a value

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


class Quoted(str):
    """Text that was typed in quotes. It stays text where the spelling decides a value's type."""


class Place(NamedTuple):
    """A line of the recipe, the recipe as a whole, or an override."""

    source: str
    line: int | None = None

    def __str__(self) -> str:
        return self.source if self.line is None else f"{self.source}:{self.line}"


class RawRecipe:
    """A recipe as it was typed, with the place of each value and the mistakes found so far."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.sections: dict[str, Any] = {}
        self.places: dict[KeyPath, Place] = {}
        self.mistakes: list[tuple[Place, str]] = []

    def add_mistake(self, path: KeyPath, text: str) -> None:
        """Blame the value at `path`, or else the key that holds it. A default is blamed on the whole recipe."""
        place = self.places.get(path) or self.places.get(path[:2]) or Place(self.label)
        self.mistakes.append((place, text))

    def raise_mistakes(self, holder: str) -> None:
        """Raise one error that lists them all, if there are any. Those with a line come first."""
        ordered = sorted(self.mistakes, key=lambda mistake: mistake[0].line or float("inf"))
        lines = [f"{place}: {text}" for place, text in ordered]
        if len(lines) > 1:
            lines.insert(0, f"{holder} has {len(lines)} mistakes:")
        if lines:
            raise InputError("\n  ".join(lines))


def read_file(path: Path, label: str) -> RawRecipe:
    raw = RawRecipe(label)
    try:
        sections = _Parser(raw, lambda line: Place(label, line + 1)).parse(_read_text(path, label), ())
    except _UnreadableError as error:
        raise InputError(f"{label}:{error.line + 1}: {error}") from error
    if not isinstance(sections, dict | None):
        place = raw.places[()]
        raise InputError(f"{place}: a recipe holds sections, such as model: and data:, not {describe(sections)}.")
    raw.sections = sections or {}
    return raw


def apply_override(raw: RawRecipe, override: str) -> None:
    place = Place(f"override {shorten(override)}")
    key, equals, text = (part.strip() for part in override.partition("="))
    path = key_path(key)
    try:
        if not equals or not all(path) or len(path) > MAX_DEPTH:
            raise _UnreadableError(0, "write it as section.key=value with no spaces, such as optimizer.lr=2e-5.")
        if not text:  # most often a shell variable that is not set, which must not pass for null
            raise _UnreadableError(0, f"{key} has no value after the =. Give one, or write null.")
        # Only lists, mappings and quoted text go through YAML, which would cut a path at " #" or split it at ": ".
        value = _Parser(raw, lambda _: place).parse(text, path) if text[0] in "[{'\"" else _none_if_null(text)
    except _UnreadableError as error:
        raw.mistakes.append((place, str(error)))
        return
    while path:
        raw.places[path] = place
        value = {path[-1]: value}
        path = path[:-1]
    raw.sections = _merge(raw.sections, value)


def _merge(base: Any, change: Any) -> Any:
    """Merge mappings key by key. Anything else replaces, and so does `{}`.

    `OmegaConf.merge` would not let `{}` empty a mapping, nor a list replace one.
    """
    if not (isinstance(base, dict) and isinstance(change, dict) and change):
        return change
    return base | {name: _merge(base.get(name), item) for name, item in change.items()}


def map_scalars(function: Callable[[Any, KeyPath], Any], value: Any, path: KeyPath = ()) -> Any:
    """The same lists and mappings, with `function(scalar, its path)` in place of each scalar but None."""
    if isinstance(value, dict):
        return {name: map_scalars(function, item, (*path, name)) for name, item in value.items()}
    if isinstance(value, list):
        return [map_scalars(function, item, (*path, index)) for index, item in enumerate(value)]
    return None if value is None else function(value, path)


def as_typed(value: Any) -> Any:
    """What a user would have typed for plain data."""
    return map_scalars(lambda scalar, _: json.dumps(scalar) if isinstance(scalar, bool) else str(scalar), value)


def escape(value: Any) -> Any:
    """The same value, written so that none of its text is taken for a `${...}` reference."""
    opening = re.compile(r"(?<!\\)(\\*)\$\{")
    return map_scalars(lambda text, _: opening.sub(r"\1\1\\${", text) if isinstance(text, str) else text, value)


def key_path(key: str) -> KeyPath:
    return tuple(key.split("."))


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def describe(typed: Any) -> str:
    """A value as a message quotes it."""
    if isinstance(typed, dict):
        return "a mapping"
    if isinstance(typed, list):
        return shorten(f"[{', '.join(map(describe, typed))}]")
    return "null" if typed is None else f"'{shorten(typed)}'"


def shorten(text: str) -> str:
    return text if len(text) <= 120 else f"{text[:117]}..."


class _UnreadableError(Exception):
    """Text that gives no value at all. The line counts from 0, as PyYAML's do."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(reason)
        self.line = line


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
        text = re.sub(r"\r\n?", "\n", content.decode(encoding))
    except UnicodeDecodeError as error:
        line = content[: error.start].decode(encoding, "replace").count("\n")
        raise _UnreadableError(line, "this is not UTF-8 text. Save the recipe as UTF-8.") from error
    for pattern, cause in _PASTE_MARKS.items():
        if found := re.search(pattern, text, re.MULTILINE):
            raise _UnreadableError(text.count("\n", 0, found.start()), f"this line holds {cause}")
    return text


def _explain(error: yaml.MarkedYAMLError, text: str) -> _UnreadableError:
    """Add the likely fix to PyYAML's error."""
    mark = error.problem_mark
    assert mark is not None
    context = error.context or ""
    # An open quote or bracket, or a key with no colon, is noticed only further down.
    begun = error.context_mark if re.search("quoted scalar|flow|simple key", context) else None
    if text[mark.index : mark.index + 1] == "\t":
        return _UnreadableError(mark.line, "YAML allows no tab here. Use spaces.")
    if "escape" in (error.problem or ""):
        fix = "Put text that holds a backslash in single quotes."
    elif begun and "simple key" not in context:
        fix = 'Check that its quotes and brackets are closed. Inside brackets, put a reference in quotes: "${...}".'
    else:
        fix = "Check the indentation, and that each key here and just above is followed by a colon and a space."
    cause = ", ".join(filter(None, (context, error.problem)))
    return _UnreadableError((begun or mark).line, f"not valid YAML ({cause}). {fix}")


def _check_limits(values: int, depth: int, line: int) -> None:
    if depth > MAX_DEPTH:
        raise _UnreadableError(line, f"values are nested more than {MAX_DEPTH} deep, the limit for a recipe.")
    if values > MAX_VALUES:
        raise _UnreadableError(line, f"more than {MAX_VALUES:,} values, counting aliases, the limit for a recipe.")


class _Loader(yaml.BaseLoader):
    """Tags scalars that are neither quoted nor tagged, and stops at the limits before Python's stack does."""

    values = 0
    depth = 0

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        return _UNQUOTED if kind is yaml.ScalarNode and implicit[0] else super().resolve(kind, value, implicit)

    def compose_node(self, parent: Any, index: Any) -> Any:
        if index is not None:  # which it is for a key
            self.values += 1
        _check_limits(self.values, self.depth, self.line)
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


class _Parser:
    """Turns one YAML text into values, and notes their places. It expands aliases, so it checks the limits again."""

    def __init__(self, raw: RawRecipe, place_of: Callable[[int], Place]) -> None:
        self._raw = raw
        self._place_of = place_of
        self._values = 0

    def parse(self, text: str, path: KeyPath) -> Any:
        try:
            documents = [document for document in yaml.compose_all(text, _Loader) if document.value != ""]
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, error.position)
            raise _UnreadableError(line, f"YAML allows no character U+{error.character:04X}. Remove it.") from error
        except yaml.MarkedYAMLError as error:
            raise _explain(error, text) from error
        if len(documents) > 1:
            raise _UnreadableError(documents[1].start_mark.line, "a second YAML document starts here. Remove the ---.")
        return self._build(documents[0], path, documents[0].start_mark.line, depth=0) if documents else None

    def _build(self, node: yaml.Node, path: KeyPath, line: int, depth: int) -> Any:
        self._values += 1
        _check_limits(self._values, depth, line)
        self._raw.places[path] = self._place_of(line)
        if node.tag not in _KNOWN_TAGS:
            tag = node.tag.replace(_YAML_TAG, "!!")
            self._raw.add_mistake(path, f"{dotted(path) or 'the recipe'} has the YAML tag {tag}. Write a plain value.")
        if isinstance(node, yaml.MappingNode):
            return self._build_mapping(node, path, depth)
        if isinstance(node, yaml.SequenceNode):
            items = enumerate(node.value)
            return [self._build(item, (*path, index), item.start_mark.line, depth + 1) for index, item in items]
        return Quoted(node.value) if node.tag == _YAML_TAG + "str" else _none_if_null(node.value)

    def _build_mapping(self, node: yaml.MappingNode, parent: KeyPath, depth: int) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        entries: dict[str, Any] = {}
        for name_node, value_node in node.value:
            name = name_node.value
            line = name_node.start_mark.line
            if not isinstance(name, str):
                raise _UnreadableError(line, "a key must be a name. Put text that starts with { or [ in quotes.")
            path = (*parent, name)
            earlier = self._raw.places.get(path)
            value = self._build(value_node, path, line, depth + 1)
            if name_node.tag == _UNQUOTED and name == "<<":
                sources = value if isinstance(value, list) else [value]
                if not all(isinstance(source, dict) for source in sources):
                    raise _UnreadableError(line, f"<< merges mappings, not {describe(value)}.")
                inherited = dict(ChainMap(inherited, *sources))  # of several mappings, the first wins
            elif name_node.tag == _UNQUOTED and value is None and re.search("[:=]", name):
                # YAML reads {layers:2} as the key "layers:2" with no value.
                self._raw.add_mistake(path, f"{dotted(path)} needs a colon and a space between key and value.")
            else:
                if name in entries:
                    where = f", here and on line {earlier.line}" if earlier and earlier.line else ""
                    self._raw.add_mistake(path, f"{dotted(path)} is set twice{where}. Keep one.")
                entries[name] = _merge(entries.get(name), value)
        for name in inherited.keys() - entries.keys():
            self._raw.places[(*parent, name)] = self._raw.places[(*parent, "<<")]
        return inherited | entries
