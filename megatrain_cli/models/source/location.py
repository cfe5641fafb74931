"""Where a model's files are. Nothing here reads a weight, or waits for transformers to load."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from megatrain_cli.errors import InputError
from megatrain_cli.models.quantized.config_files import refuse_gguf, take_scheme
from megatrain_cli.models.quantized.schemes import Scheme
from megatrain_cli.models.source.adapter_folder import POINT_TO_IT, AdapterFolder, holds_adapter, open_adapter_folder

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken", "tokenizer.model*"]


@dataclass(frozen=True)
class Location:
    """A model's folder, which may be in the hub's cache. Where an adapter was asked for, it is that of its base."""

    folder: Path
    hub_id: str | None
    config_json: dict[str, Any]
    with_code: bool = field(default=False, kw_only=True)  # whether its .py files count as part of the model
    quantization: Scheme | None = field(default=None, kw_only=True)  # `config_json` is that of the decoded model
    adapter: AdapterFolder | None = field(default=None, kw_only=True)
    # A copy of the small files, with a recipe's template and added tokens.
    changed_files: Path | None = field(default=None, kw_only=True)

    @property
    def tokenizer_folder(self) -> Path:
        """An adapter's own tokenizer and chat template come before its base's."""
        if self.changed_files is not None:
            return self.changed_files
        return self.adapter.folder if self.adapter and self.adapter.has_tokenizer else self.folder

    @property
    def template_lender(self) -> str:
        """The value of data.chat_template that borrows its template."""
        holder = self.adapter if self.adapter and self.adapter.has_tokenizer else self
        return holder.hub_id or str(holder.folder)

    def overrides_under(self, given: dict[str, Any]) -> dict[str, Any]:
        """model.overrides, on top of those that the adapter was trained with."""
        return (self.adapter.base.overrides if self.adapter and self.adapter.base else {}) | given

    @property
    def name(self) -> str:
        return self.hub_id or self.folder.name

    def fetch_weights(self, file_names: list[str]) -> None:
        if self.hub_id is not None and not all((self.folder / name).exists() for name in file_names):
            from megatrain_cli.models.source import hub

            hub.download(self.hub_id, self.folder.name, file_names)

    def stamp(self) -> str:
        """A stamp of the weights, made without reading them. Equal ones mean equal weights, and others nothing."""
        if self.hub_id is not None:
            return f"{self.hub_id}@{self.folder.name}"
        stats = [(path.name, path.stat()) for path in self._weight_files()]
        return " ".join(f"{name}:{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}" for name, stat in stats)

    def weight_bytes(self) -> int:
        """The size of the weight files that are here already."""
        return sum(path.stat().st_size for path in self._weight_files())

    def _weight_files(self) -> list[Path]:
        return sorted(
            path for path in self.folder.iterdir() if path.suffix in (".safetensors", ".bin") and path.exists()
        )


def locate(path: str, revision: str | None = None, *, with_code: bool = False, base: str | None = None) -> Location:
    """Finds the model, and fetches its small files. `path` is an absolute folder, or else a hub id, and so is `base`.

    If `path` holds an adapter, `base` replaces the base that it names.
    """
    folder, hub_id = find_folder(path, revision, with_code)
    if not holds_adapter(folder):
        if base is not None:
            raise InputError(f"A base is given, but {path} holds no adapter. Give the base as the model itself.")
        return _open(folder, hub_id, with_code)
    adapter = open_adapter_folder(folder, hub_id)
    base_path, base_revision = adapter.find_base(base)
    try:
        base_folder, base_id = find_folder(base_path, base_revision, with_code)
        if holds_adapter(base_folder):
            raise InputError(f"{base_path} is an adapter too. Merge it with `megatrain convert`.")
        return replace(_open(base_folder, base_id, with_code), adapter=adapter)
    except InputError as error:
        raise InputError(f"The base of the adapter in {folder} cannot be used: {error} {POINT_TO_IT}") from error


def find_folder(path: str, revision: str | None, with_code: bool) -> tuple[Path, str | None]:
    """The folder that has a model's small files, and its hub id if it has one."""
    folder = Path(path)
    hub_id = None
    if not folder.is_absolute():
        from megatrain_cli.models.source import hub

        patterns = [*_SMALL_FILES, "*.py"] if with_code else _SMALL_FILES
        folder = hub.download(path, revision, patterns, first_contact=True)
        hub_id = path
    elif revision is not None:
        raise InputError(f"model.revision applies to hub ids, and model.path is the folder {folder}. Remove it.")
    return folder, hub_id


def _open(folder: Path, hub_id: str | None, with_code: bool) -> Location:
    config = _read_config(folder)
    scheme = take_scheme(config, folder)
    return Location(folder, hub_id, config, with_code=with_code, quantization=scheme)


def _read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    if (folder / "run.json").exists() and not path.is_file():
        raise InputError(f"{folder} is a run folder. Give its model/ folder, or one of those in its checkpoints/.")
    if not path.is_file():
        refuse_gguf(folder)
        raise InputError(f"{folder} holds no config.json. Give a Hugging Face model's folder or hub id.")
    try:
        written = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path} cannot be read: {error}. Repair it, or copy the model again.") from error
    if not isinstance(written, dict) or not isinstance(written.get("model_type"), str):
        raise InputError(f"{path} names no model_type, so it is not the configuration of a transformers model.")
    if not isinstance(written.get("auto_map") or {}, dict):
        raise InputError(f"{path}: auto_map must be an object that names the model's classes. Correct it.")
    return written
