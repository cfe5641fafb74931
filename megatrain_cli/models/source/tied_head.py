"""Tells whether a model has a head of its own, where its config.json is silent and transformers' default is to tie it.

Mistral Small 3.1 and 3.2 are so. `from_pretrained` unties their head once it has read its values, but the layout is
needed before any is downloaded.
"""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers import PreTrainedConfig

TIED = "tie_word_embeddings"


def is_tied_in_error(config_json: dict[str, Any], config: PreTrainedConfig, folder: Path) -> bool:
    """Whether only a multimodal config's default ties the head, against both its text config and the files."""
    by_default = TIED not in config_json and getattr(config, TIED, False)
    if not by_default or getattr(config.get_text_config(), TIED, True):
        return False
    return any(name.endswith("lm_head.weight") for name in _stored_names(folder))


def _stored_names(folder: Path) -> list[str]:
    manifest = folder / "megatrain.json"  # a store keeps its source's config
    single = folder / "model.safetensors"
    try:
        if manifest.exists():
            return list(json.loads(manifest.read_bytes())["tensors"])
        if single.exists():
            with safe_open(single, "numpy") as file:
                return list(file.keys())
        return list(json.loads((folder / "model.safetensors.index.json").read_bytes())["weight_map"])
    except (OSError, ValueError, KeyError, TypeError, SafetensorError):  # loading the weights says what is wrong
        return []
