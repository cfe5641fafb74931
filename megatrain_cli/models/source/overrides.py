"""Lays model.overrides over a config.json, so that each one takes effect or is refused."""

import copy
import difflib
import re
from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedConfig, RopeParameters

from megatrain_cli.errors import InputError
from megatrain_cli.recipe.hints import respelt

Settings = dict[str, Any]

_PER_LAYER = "per_layer_config"
# RoPE has several spellings. In a config that mixes them, one silently undoes another.
_LOOSE = ("rope_theta", "partial_rotary_factor")  # older configs have these at the top
_GROUPS = ("rope_scaling", "rope_parameters")


def apply_overrides(
    written: Settings, overrides: Settings, config: PreTrainedConfig, key: str = "model.overrides"
) -> Settings:
    """The config.json with the overrides. `config` is `written`, parsed."""
    if not overrides:
        return written
    parts = {name: part for name, part in vars(config).items() if isinstance(part, PreTrainedConfig)}
    top_level, nested = _sort_out(written, overrides, config, parts, key)
    merged = _merge(written, _in_spelling_of(written, top_level, key))
    for name, changes in nested.items():
        before = written[name] if isinstance(written.get(name), dict) else parts[name].to_dict()
        merged[name] = apply_overrides(before, changes, parts[name], f"{key}.{name}")
    return _with_fitting_lists(written, merged, top_level, config)


def depth_of(config: PreTrainedConfig) -> int:
    depth = getattr(config.get_text_config(decoder=True), "num_hidden_layers", 0)
    return depth if isinstance(depth, int) else 0


def _sort_out(
    written: Settings, overrides: Settings, config: PreTrainedConfig, parts: dict[str, PreTrainedConfig], key: str
) -> tuple[Settings, dict[str, Settings]]:
    """The overrides of this config, and those of each inside it. The text model gets every setting that it has."""
    nested = {name: dict(value) for name, value in overrides.items() if name in parts and isinstance(value, dict)}
    text = config.get_text_config(decoder=True)
    text_key = next((name for name, part in parts.items() if part is text), None)
    known = _settings_of(config, written)
    known_in_text = _settings_of(text, written.get(text_key) or {}) if text_key else set()
    top_level: Settings = {}
    for name, value in overrides.items():
        if name in parts and isinstance(value, dict):
            continue
        if name not in known | known_in_text:  # transformers would keep it, and never read it
            elsewhere = [f"{place}.{name}" for place, part in parts.items() if name in part.to_dict()]
            nearest = elsewhere[0] if elsewhere else respelt(name, known | known_in_text)
            hint = f" Did you mean {nearest}?" if nearest else ""
            raise InputError(f"{key}.{name} is not a setting of {config.model_type} models.{hint}")
        if text_key and name in known_in_text and name not in ("model_type", "architectures"):
            _set_once(nested.setdefault(text_key, {}), name, value, f"{key}.{text_key}")
            if name not in {*written, *config.to_dict()}:
                continue
        for spelling in _spellings(name, written, config):
            _set_once(top_level, spelling, value, key)
    return top_level, nested


def _settings_of(config: PreTrainedConfig, written: Settings) -> set[str]:
    names = {*written, *config.to_dict(), *config.attribute_map}
    if hasattr(config, "rope_parameters"):  # older spellings, which transformers still reads
        names |= {"rope_theta", "rope_scaling"} | {"partial_rotary_factor"}.intersection(config.rope_parameters or ())
    return names


def _spellings(name: str, written: Settings, config: PreTrainedConfig) -> list[str]:
    """The names of a setting that the file uses. Some have several, as GPT-2's n_layer has."""
    true_name = config.attribute_map.get(name, name)
    names = [true_name, *(alias for alias, meant in config.attribute_map.items() if meant == true_name)]
    return [name for name in names if name in written] or [true_name]


def _set_once(settings: Settings, name: str, value: object, key: str) -> None:
    if settings.setdefault(name, value) != value:
        raise InputError(f"{key}.{name} is given twice, under two names, as {settings[name]} and {value}. Keep one.")


def _with_fitting_lists(written: Settings, merged: Settings, top_level: Settings, config: PreTrainedConfig) -> Settings:
    """Fits each list of layers to the new depth, or drops it where it would win over the settings that derive it."""
    before = getattr(config, "num_hidden_layers", written.get("num_hidden_layers"))  # older multimodal ones have it
    if not isinstance(before, int):
        return merged
    depth_keys = _spellings("num_hidden_layers", written, config)
    depth = top_level.get(depth_keys[0], before)
    at_old_depth = merged | {name: before for name in depth_keys if name in top_level}
    fitted = dict(merged)
    for name, values in written.items():
        if name in top_level or not isinstance(values, list) or re.search("token|architectures", name):
            continue
        numbers = _are_layer_numbers(name, values, before)
        if not numbers and len(values) != before:
            continue
        if _derived(name, written, config) != (derived := _derived(name, at_old_depth, config)) and derived is not None:
            del fitted[name]
        elif isinstance(depth, int) and numbers:
            fitted[name] = [layer for layer in range(depth) if layer % before in values]
        elif isinstance(depth, int):
            fitted[name] = [values[layer % before] for layer in range(depth)]
    if written.get(_PER_LAYER) and _PER_LAYER not in top_level and isinstance(depth, int):
        fitted[_PER_LAYER] = _per_layer_settings(fitted, before, depth, config)
    return fitted


def _per_layer_settings(settings: Settings, before: int, depth: int, config: PreTrainedConfig) -> Settings:
    """Each new layer's settings, which follow its kind: Gemma 4 makes its last layer one of full attention."""
    by_layer = {int(layer): values for layer, values in settings[_PER_LAYER].items()}
    old_kinds = getattr(config, "layer_types", None) or [None] * before
    kinds = _derived("layer_types", settings, config, _PER_LAYER) or [None] * depth
    fitted: Settings = {}
    for layer, kind in enumerate(kinds):
        like = old_kinds.index(kind) if kind in old_kinds and kind != old_kinds[layer % before] else layer % before
        if like in by_layer:
            fitted[str(layer)] = by_layer[like]
    return fitted


def _are_layer_numbers(name: str, values: list[Any], depth: int) -> bool:
    """Whether the list is like moe_layers, and unlike no_rope_layers, which has a flag for each layer."""
    if not re.search("layers|layer_i|idx", name) or not all(type(value) is int for value in values):
        return False
    return values == sorted(set(values) & set(range(depth))) and not len(values) == depth <= 2


def _derived(name: str, settings: Settings, config: PreTrainedConfig, left_out: str | None = None) -> Any:
    """What transformers makes of a list when it, or another setting, is left out."""
    try:
        rest = {key: copy.deepcopy(value) for key, value in settings.items() if key != (left_out or name)}
        return getattr(type(config).from_dict(rest), name)
    except Exception:  # it cannot be left out, or the overrides are invalid, which the caller finds and reports
        return None


def _merge(written: Settings, changes: Settings) -> Settings:
    both = {name for name in changes if isinstance(changes[name], dict) and isinstance(written.get(name), dict)}
    return written | {name: _merge(written[name], value) if name in both else value for name, value in changes.items()}


def _in_spelling_of(written: Settings, overrides: Settings, key: str) -> Settings:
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
        return _merge({"rope_parameters": rope}, overrides) if rope else overrides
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
