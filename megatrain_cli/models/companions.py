"""The small files that go with a model's weights: config, tokenizer, chat template and generation settings."""

import json
from fnmatch import fnmatch
from typing import Any

from megatrain_cli.errors import InputError
from megatrain_cli.models.location import Location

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


def is_companion(name: str) -> bool:
    """For a name at the top of a model's folder."""
    return any(fnmatch(name, pattern.partition("/")[0]) for pattern in ("config.json", *_PATTERNS))


def read_companions(source: Location, chat_template: str | None = None) -> dict[str, bytes]:
    """The source's files by name. They are copied, since saving them anew would rename keys that older readers need."""
    paths = [path for pattern in _PATTERNS for path in sorted(source.folder.glob(pattern)) if path.is_file()]
    files = {str(path.relative_to(source.folder)): path.read_bytes() for path in paths}
    for name, content in files.items():
        if content.startswith(b"version https://git-lfs"):
            raise InputError(f"{source.folder / name} is a git-lfs pointer. Run `git lfs pull` in its folder.")
    files["config.json"] = _changed((source.folder / "config.json").read_bytes(), source.config_json)
    if chat_template is not None:
        files = {name: content for name, content in files.items() if "chat_template" not in name}
        files["chat_template.jinja"] = chat_template.encode()
        original = files.get("tokenizer_config.json", b"{}")
        if "chat_template" in (settings := json.loads(original)):
            files["tokenizer_config.json"] = _changed(original, settings | {"chat_template": chat_template})
    return files


def with_dtype(files: dict[str, bytes], torch_name: str | None) -> dict[str, bytes]:
    """The config says what the weights were rounded to, under the key that it already uses."""
    if torch_name is None:
        return files
    config = json.loads(files["config.json"])
    keys = [key for key in ("dtype", "torch_dtype") if key in config] or ["dtype"]
    return files | {"config.json": _changed(files["config.json"], config | dict.fromkeys(keys, torch_name))}


def _changed(original: bytes, settings: dict[str, Any]) -> bytes:
    return original if json.loads(original) == settings else (json.dumps(settings, indent=2) + "\n").encode()
