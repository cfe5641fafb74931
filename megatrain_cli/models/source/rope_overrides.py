"""RoPE has several spellings. In a config that mixes them, one silently undoes another."""

import difflib
from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedConfig, RopeParameters

from megatrain_cli.errors import InputError

Settings = dict[str, Any]

_LOOSE = ("rope_theta", "partial_rotary_factor")  # older configs have these at the top
_GROUPS = ("rope_scaling", "rope_parameters")


def merge(written: Settings, changes: Settings) -> Settings:
    both = {name for name in changes if isinstance(changes[name], dict) and isinstance(written.get(name), dict)}
    return written | {name: merge(written[name], value) if name in both else value for name, value in changes.items()}


def in_spelling_of(written: Settings, overrides: Settings, key: str) -> Settings:
    """The overrides, with RoPE's settings spelt as the written config spells them."""
    overrides = {name: _with_rope_type(value) if name in _GROUPS else value for name, value in overrides.items()}
    if isinstance(group := written.get("rope_parameters"), dict):
        rope = {name: overrides[name] for name in _LOOSE if name in overrides}
        overrides.pop("rope_theta", None)
        if isinstance(overrides.get("rope_scaling", ""), dict | None):
            rope |= overrides.pop("rope_scaling") or {"rope_type": "default"}
        if rope and (kinds := _kinds(group)):
            raise InputError(
                f"{key}: this model has a RoPE for each kind of layer ({', '.join(kinds)}). Name the kind, as in "
                f"rope_parameters.{kinds[0]}.{next(iter(rope))}."
            )
        return merge({"rope_parameters": rope}, overrides) if rope else overrides
    if isinstance(overrides.get("rope_parameters"), dict):
        rope = dict(overrides.pop("rope_parameters"))
        overrides |= {name: rope.pop(name) for name in _LOOSE if name in rope}
        overrides |= {"rope_scaling": rope} if rope else {}
    scaling = overrides.get("rope_scaling")
    if isinstance(scaling, dict) and "rope_type" in scaling and "type" in (written.get("rope_scaling") or ()):
        overrides["rope_scaling"] = scaling | {"type": scaling["rope_type"]}
    return overrides


def check_rope(overrides: Settings, written: Settings, config: PreTrainedConfig) -> None:
    """Refuses an override that had no effect on `config`. Each class reads RoPE in its own way, so only that tells."""
    effective = getattr(config.get_text_config(decoder=True), "rope_parameters", None)
    if not isinstance(effective, dict):
        return
    for kind, name, value in _asked(overrides):
        known = RopeParameters.__annotations__
        if name not in known and (nearest := difflib.get_close_matches(name, known, n=1, cutoff=0.85)):
            raise InputError(f"model.overrides: RoPE has no setting {name}. Did you mean {nearest[0]}?")
        groups = [effective.get(kind) or {}] if kind else [effective[each] for each in _kinds(effective)] or [effective]
        if not any(group.get(name) == value for group in groups):
            settings = (*written, *(written.get("text_config") or ()))
            theirs = ", ".join(key for key in settings if "rope" in key or "rotary" in key) or "none"
            raise InputError(
                f"model.overrides: {name} would have no effect on this model's RoPE. Set it under the name that its "
                f"config.json uses (it has {theirs})."
            )


def _asked(overrides: Settings) -> Iterator[tuple[str | None, str, Any]]:
    """Each override of RoPE: the kind of layer, if one is named; the setting; its value."""
    if isinstance(overrides.get("text_config"), dict):
        yield from _asked(overrides["text_config"])
    yield from ((None, name, overrides[name]) for name in _LOOSE if name in overrides)
    for group in (_with_rope_type(overrides[name]) for name in _GROUPS if isinstance(overrides.get(name), dict)):
        for name, value in group.items():
            yield from ((name, *item) for item in value.items()) if isinstance(value, dict) else [(None, name, value)]


def _kinds(group: Settings) -> list[str]:
    return [name for name, value in group.items() if isinstance(value, dict)]


def _with_rope_type(group: Any) -> Any:
    """Renames `type`, which is the older name, and would lose to a written `rope_type`."""
    if not isinstance(group, dict):
        return group
    return {"rope_type" if name == "type" else name: _with_rope_type(value) for name, value in group.items()}
