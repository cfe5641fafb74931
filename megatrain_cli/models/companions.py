"""The small files that go with a model's weights: config, tokenizer, chat template and generation settings."""

import json
from pathlib import Path
from typing import Any

import torch

from megatrain_cli.models.source import ModelSource

_PATTERNS = (
    "generation_config.json",
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "tekken.json",
    "*.tiktoken",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
)


def read_companions(source: ModelSource, dtype: torch.dtype | None, chat_template: str | None) -> dict[str, bytes]:
    """The source's files by name. They are copied, since saving them anew would rename keys that older readers need."""
    paths = [path for pattern in _PATTERNS for path in source.folder.glob(pattern) if path.is_file()]
    files = {str(path.relative_to(source.folder)): path.read_bytes() for path in paths}
    files["config.json"] = _config(source.folder / "config.json", source.config_json, dtype)
    if chat_template is not None:
        files = {name: content for name, content in files.items() if "chat_template" not in name}
        files["chat_template.jinja"] = chat_template.encode()
        settings = json.loads(files.get("tokenizer_config.json", "{}"))
        if "chat_template" in settings:
            files["tokenizer_config.json"] = _encode({**settings, "chat_template": chat_template})
    return files


def _config(path: Path, config_json: dict[str, Any], dtype: torch.dtype | None) -> bytes:
    if dtype is not None:
        keys = [key for key in ("dtype", "torch_dtype") if key in config_json] or ["dtype"]
        config_json = config_json | dict.fromkeys(keys, str(dtype).removeprefix("torch."))
    original = path.read_bytes()
    return original if json.loads(original) == config_json else _encode(config_json)


def _encode(settings: dict[str, Any]) -> bytes:
    return (json.dumps(settings, indent=2) + "\n").encode()
