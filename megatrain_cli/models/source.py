"""Where a model comes from, and its configuration. Nothing here reads a weight."""

import difflib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub.utils.tqdm import disable_progress_bars
from transformers import CONFIG_MAPPING, PreTrainedConfig

from megatrain_cli.errors import InputError
from megatrain_cli.models import hub
from megatrain_cli.recipe.schema import ModelSettings

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "tokenizer.model*"]


@dataclass(frozen=True)
class ModelSource:
    folder: Path
    hub_id: str | None
    config_json: dict[str, Any]  # config.json as written, with model.overrides laid over it
    config: PreTrainedConfig

    def fetch_weights(self, file_names: list[str]) -> None:
        if self.hub_id is not None and not all((self.folder / name).exists() for name in file_names):
            hub.download(self.hub_id, self.folder.name, file_names)


def locate_model(settings: ModelSettings) -> ModelSource:
    folder, hub_id = Path(settings.path), None
    if not folder.is_absolute():
        hub_id = settings.path
        with disable_progress_bars():
            folder = hub.download(hub_id, settings.revision, _SMALL_FILES)
    elif settings.revision is not None:
        raise InputError(f"model.revision applies to hub ids, and model.path is the folder {folder}. Remove it.")
    written = _read_config(folder)
    _check_override_names(settings.overrides, written, _parse_config(written, folder))
    config_json = _apply_overrides(written, settings.overrides)
    return ModelSource(folder, hub_id, config_json, _parse_config(config_json, folder))


def _read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    if not path.is_file():
        raise InputError(f"model.path: {folder} holds no config.json. Give a Hugging Face model's folder or hub id.")
    try:
        written = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read: {error}. Repair it, or copy the model again.") from error
    if not isinstance(written, dict) or not isinstance(written.get("model_type"), str):
        raise InputError(f"{path} names no model_type, so it is not the configuration of a transformers model.")
    return written


def _parse_config(config_json: dict[str, Any], folder: Path) -> PreTrainedConfig:
    model_type = config_json["model_type"]
    if model_type not in CONFIG_MAPPING:
        raise InputError(f"{folder / 'config.json'}: transformers knows no architecture named {model_type}.")
    try:
        # Through JSON, because a config changes the nested mappings that it is given.
        return CONFIG_MAPPING[model_type].from_dict(json.loads(json.dumps(config_json)))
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
    merged = {**written, **overrides}
    for name, change in overrides.items():
        if isinstance(change, dict) and isinstance(written.get(name), dict):
            merged[name] = _apply_overrides(written[name], change)
    if "rope_theta" in overrides and isinstance(merged.get("rope_parameters"), dict):
        # Where a config has the newer key, the older one alone would be ignored.
        merged["rope_parameters"] = {**merged["rope_parameters"], "rope_theta": overrides["rope_theta"]}
    depth = overrides.get("num_hidden_layers")
    if isinstance(depth, int) and written.get("layer_types") and "layer_types" not in overrides:
        kinds = written["layer_types"]
        merged["layer_types"] = [kinds[index % len(kinds)] for index in range(depth)]
    return merged
