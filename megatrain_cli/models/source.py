"""A model's configuration, with the recipe's overrides."""

import difflib
import json
import tempfile
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from megatrain_cli.errors import InputError
from megatrain_cli.models.location import Location, locate
from megatrain_cli.recipe.schema import ModelSettings


@dataclass(frozen=True)
class ModelSource(Location):
    """Here `config_json` has model.overrides laid over it."""

    config: PreTrainedConfig


def locate_model(settings: ModelSettings) -> ModelSource:
    found = locate(settings.path, settings.revision)
    _check_override_names(settings.overrides, found.config_json, _parse_config(found.config_json, found.folder))
    config_json = _apply_overrides(found.config_json, settings.overrides)
    return ModelSource(found.folder, found.hub_id, config_json, _parse_config(config_json, found.folder))


def _parse_config(config_json: dict[str, Any], folder: Path) -> PreTrainedConfig:
    model_type = config_json["model_type"]
    if model_type not in CONFIG_MAPPING:
        raise InputError(f"{folder / 'config.json'}: transformers knows no architecture named {model_type}.")
    try:
        # By way of a file, as the export will be read: AutoConfig picks the class by more than model_type.
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "config.json").write_text(json.dumps(config_json))
            config: PreTrainedConfig = AutoConfig.from_pretrained(scratch, trust_remote_code=False)
        return config
    except Exception as error:  # transformers validates with many kinds of exception
        reason = " ".join(str(error).split())
        raise InputError(f"{folder / 'config.json'}, with any model.overrides, is not valid: {reason}") from error


def _check_override_names(overrides: dict[str, Any], written: dict[str, Any], config: PreTrainedConfig) -> None:
    # transformers keeps an unknown key and never reads it. The two RoPE keys are older spellings that it still reads.
    known = {*written, *config.to_dict(), "rope_theta", "rope_scaling"}
    for name in overrides.keys() - known:
        nearest = difflib.get_close_matches(name, known, n=1)
        hint = f" Did you mean {nearest[0]}?" if nearest else ""
        raise InputError(f"model.overrides.{name} is not a setting of {config.model_type} models.{hint}")


def _apply_overrides(written: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    merged = _merge(written, _in_spelling_of(written, overrides))
    if written.get("layer_types") and "layer_types" not in overrides:
        if overrides.keys() & {"use_sliding_window", "max_window_layers"}:
            del merged["layer_types"]  # it is worked out from these, but wins over them where it is written
        elif isinstance(depth := overrides.get("num_hidden_layers"), int):
            merged["layer_types"] = list(islice(cycle(written["layer_types"]), max(depth, 0)))
    return merged


def _merge(written: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    both = {name for name in changes if isinstance(changes[name], dict) and isinstance(written.get(name), dict)}
    return written | {name: _merge(written[name], value) if name in both else value for name, value in changes.items()}


def _in_spelling_of(written: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """RoPE has an older spelling and a newer one. In a config that mixes them, one silently undoes the other."""
    overrides = dict(overrides)
    if isinstance(written.get("rope_parameters"), dict):
        rope = {"rope_theta": overrides.pop("rope_theta")} if "rope_theta" in overrides else {}
        if isinstance(overrides.get("rope_scaling", ""), dict | None):
            scaling = overrides.pop("rope_scaling") or {"rope_type": "default"}
            rope |= {"rope_type" if name == "type" else name: value for name, value in scaling.items()}
        return _merge({"rope_parameters": rope}, overrides) if rope else overrides
    if isinstance(overrides.get("rope_parameters"), dict):
        rope = dict(overrides.pop("rope_parameters"))
        overrides |= {"rope_theta": rope.pop("rope_theta")} if "rope_theta" in rope else {}
        overrides |= {"rope_scaling": rope} if rope else {}
    return overrides
