"""`${...}` references, filled in by OmegaConf.

Values are filled in one at a time, each once those that it refers to are done. A broken reference is then blamed
on its own line only, and references that multiply each other stop at a limit instead of filling the memory.
"""

from collections.abc import Callable
from functools import reduce
from operator import getitem
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from megatrain_cli.recipe.syntax import KeyPath, Quoted, as_typed, describe, dotted, escape, key_path, map_scalars

MAX_REFERENCES = 100
MAX_CHARACTERS = 10_000  # of one value, with its references filled in

# A value that is not done, or never will be, refers to one of these absent keys, so that reading it fails and says why.
_WAITING = "__waiting__"
_BROKEN = "__broken__"
_FORMS = r"Write ${section.key}, ${oc.env:NAME} or ${oc.env:NAME,DEFAULT}, or \${ for the text itself."


def resolve_references(settings: dict[str, Any], blame: Callable[[KeyPath, str], None]) -> dict[str, Any]:
    """The `section.name` settings with their references filled in. One that cannot be is blamed, and left out."""
    references: dict[KeyPath, str] = {}

    def set_aside(text: str, path: KeyPath) -> str:
        if "${" not in text:
            return str(text)
        references[path] = text
        return f"${{{_WAITING}}}"

    sections: dict[str, dict[str, Any]] = {}
    for key, typed in settings.items():
        section, name = key.split(".")
        sections.setdefault(section, {})[name] = map_scalars(set_aside, typed, key_path(key))
    if not references:
        return settings
    filled = _fill_all(OmegaConf.create(sections), references, blame)
    failed = {dotted(path[:2]) for path in references.keys() - filled.keys()}
    return {
        key: map_scalars(lambda text, path: filled.get(path, text), typed, key_path(key))
        for key, typed in settings.items()
        if key not in failed
    }


def _fill_all(
    config: DictConfig, waiting: dict[KeyPath, str], blame: Callable[[KeyPath, str], None]
) -> dict[KeyPath, Any]:
    def refuse(path: KeyPath, reason: str) -> None:
        blame(path, f"{dotted(path)} cannot be filled in from {describe(waiting[path])}: {reason}")

    if sum(text.count("${") for text in waiting.values()) > MAX_REFERENCES:
        blame(list(waiting)[-1], f"more than {MAX_REFERENCES} references, the limit for a recipe.")
        return {}
    filled = {}
    while waiting:
        blocked = {}
        for path, text in waiting.items():
            holder: Any = reduce(getitem, path[:-1], config)
            try:
                filled[path] = _fill(holder, path[-1], text)
            except (OmegaConfBaseException, RecursionError, OverflowError) as error:
                marker = _WAITING if _WAITING in str(error) else _BROKEN
                holder[path[-1]] = f"${{{marker}}}"
                if marker == _WAITING:
                    blocked[path] = text
                elif _BROKEN not in str(error):
                    cause = str(error).partition("\n")[0]  # OmegaConf's further lines are about its own objects
                    refuse(path, f"{cause[:200]}. {_FORMS}")
        if len(blocked) == len(waiting):
            break
        waiting = blocked
    for path in waiting:
        refuse(path, "the references go round in a circle.")
    return filled


def _fill(holder: Any, name: str | int, text: str) -> Any:
    """Fill in one value of OmegaConf's mapping or list, and return it as if it had been typed."""
    holder[name] = str(text)
    value = OmegaConf.to_container(holder[name], resolve=True) if OmegaConf.is_config(holder[name]) else holder[name]
    if len(str(value)) > MAX_CHARACTERS:
        raise OverflowError(f"it grows past {MAX_CHARACTERS:,} characters, the limit")
    holder[name] = escape(value)
    # Inside [...] and {...} a reference has to be quoted, so those quotes do not make it text.
    is_one_reference = text.startswith("${") and text.endswith("}")
    return Quoted(value) if isinstance(text, Quoted) and not is_one_reference else as_typed(value)
