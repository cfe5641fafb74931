"""`${...}` references, filled in by OmegaConf.

Values are filled in one at a time, each once those that it refers to are done. A broken reference is then blamed
on its own line only, and references that multiply each other stop at a limit instead of filling the memory.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from omegaconf import Container, DictConfig, OmegaConf
from omegaconf.errors import GrammarParseError, InterpolationToMissingValueError, OmegaConfBaseException

from megatrain_cli.errors import InputError
from megatrain_cli.recipe.keys import nearest_key_hint
from megatrain_cli.recipe.limits import MAX_REFERENCE_CHARACTERS, MAX_REFERENCES
from megatrain_cli.recipe.tree import Mistake, Node

# A value that is not done, or never will be, holds a reference to an absent key, so that reading it fails and says why.
_WAITING = "${__waiting__}"
_BROKEN = "${__broken__}"


@dataclass
class _Reference:
    key: str  # section.name of the setting that holds it
    path: tuple[str | int, ...]
    node: Node


def escape(value: Any) -> Any:
    """The same value, written so that none of its text is taken for a reference."""
    if isinstance(value, dict):
        return {name: escape(item) for name, item in value.items()}
    if isinstance(value, list):
        return [escape(item) for item in value]
    return re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def resolve_references(settings: dict[str, Node], mistakes: list[Mistake]) -> set[str]:
    """Fill in the references of `section.name` settings in place. Returns the keys that are left without a value."""
    waiting = [found for key, node in settings.items() for found in _find(key, tuple(key.split(".")), node)]
    if not waiting:
        return set()
    if sum(str(reference.node.value).count("${") for reference in waiting) > MAX_REFERENCES:
        raise InputError(f"{waiting[-1].node.place}: more than {MAX_REFERENCES} references, the limit for a recipe.")
    sections: dict[str, dict[str, Any]] = {}
    for key, node in settings.items():
        section, name = key.split(".")
        sections.setdefault(section, {})[name] = _without_references(node)
    config = OmegaConf.create(sections)

    broken: list[_Reference] = []
    while waiting:
        blocked = []
        for reference in waiting:
            try:
                if not _fill(config, reference):
                    blocked.append(reference)
            except (OmegaConfBaseException, RecursionError, _TooLongError) as error:
                broken.append(reference)
                _store(config, reference, _BROKEN)
                if not _came_upon(_BROKEN, error):
                    mistakes.append(_mistake(reference, _explain(error)))
        if len(blocked) == len(waiting):
            break
        waiting = blocked
    mistakes.extend(_mistake(reference, "the references go round in a circle.") for reference in waiting)
    return {reference.key for reference in broken + waiting}


class _TooLongError(Exception):
    pass


def _find(key: str, path: tuple[str | int, ...], node: Node) -> Iterator[_Reference]:
    if isinstance(node.value, dict):
        for name, item in node.value.items():
            yield from _find(key, (*path, name), item)
    elif isinstance(node.value, list):
        for index, item in enumerate(node.value):
            yield from _find(key, (*path, index), item)
    elif node.value is not None and "${" in node.value:
        yield _Reference(key, path, node)


def _without_references(node: Node) -> Any:
    if isinstance(node.value, dict):
        return {name: _without_references(item) for name, item in node.value.items()}
    if isinstance(node.value, list):
        return [_without_references(item) for item in node.value]
    return _WAITING if node.value is not None and "${" in node.value else node.value


def _fill(config: DictConfig, reference: _Reference) -> bool:
    """Fill in one value, or return False if it has to wait for another."""
    text = str(reference.node.value)
    try:
        value = _store(config, reference, text)[reference.path[-1]]
        if isinstance(value, Container):
            value = OmegaConf.to_container(value, resolve=True)
    except OmegaConfBaseException as error:
        if not _came_upon(_WAITING, error):
            raise
        _store(config, reference, _WAITING)
        return False
    if len(str(value)) > MAX_REFERENCE_CHARACTERS:
        raise _TooLongError(f"it grows past {MAX_REFERENCE_CHARACTERS:,} characters, the limit")
    _store(config, reference, escape(value))
    reference.node.value = Node.of(value, reference.node.place).value
    # Inside [...] and {...} a reference has to be quoted, so those quotes do not make it text.
    reference.node.quoted &= not (text.startswith("${") and text.endswith("}"))
    return True


def _store(config: DictConfig, reference: _Reference, value: Any) -> Any:
    """Returns the mapping or list that now holds the value."""
    parent: Any = config
    for step in reference.path[:-1]:
        parent = parent[step]
    parent[reference.path[-1]] = value
    return parent


def _came_upon(marker: str, error: Exception) -> bool:
    return marker.strip("${}") in str(error)


def _explain(error: Exception) -> str:
    reason = str(error).partition("\n")[0]
    if isinstance(error, GrammarParseError):
        return r"it is not a whole reference. Write ${section.key} or ${oc.env:NAME}, or \${ for the text itself."
    if isinstance(error, InterpolationToMissingValueError):
        return "the key that it refers to has no value."
    if isinstance(error, RecursionError):
        return "it nests too deeply."
    if variable := re.search("Environment variable '(.*)' not found", reason):
        return f"{variable[1]} is not set in the environment. Set it, or write ${{oc.env:{variable[1]},DEFAULT}}."
    if target := re.search("Interpolation key '(.*?)' not found", reason):
        hint = nearest_key_hint(target[1]) or f"For an environment variable, write ${{oc.env:{target[1]}}}."
        return f"the recipe has no key {target[1]}. {hint}"
    return f"{reason.rstrip('.')}."


def _mistake(reference: _Reference, reason: str) -> Mistake:
    key = ".".join(str(step) for step in reference.path)
    return Mistake(reference.node.place, f"{key} cannot be filled in from {reference.node.describe()}: {reason}")
