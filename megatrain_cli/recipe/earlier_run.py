"""What a run folder says of how its run began: see docs/reference/formats.md.

This is read before the folder is locked, and only to fill in a recipe. `setup.resume` decides whether the run may go
on, and reports what is damaged.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from megatrain_cli.errors import InputError
from megatrain_cli.recipe.syntax import read_file
from megatrain_cli.run_files import MODEL, RECIPE, RECORD, has_results, list_checkpoints, read_json_object

_FIELD_TYPES: dict[str, Any] = {"defaults": dict, "commits": dict, "folders": list, "source": dict | None}


def hub_reference(repository: str, revision: str | None) -> str:
    """The name under which a run records the commit that a branch or tag led to."""
    return f"{repository}@{revision or 'main'}"


@dataclass(frozen=True)
class EarlierRun:
    """The run that a folder holds, as its last start left it."""

    folder: Path
    record: dict[str, Any]
    settings: dict[str, Any]  # those of its recipe.yaml, by key and as text. Empty if that is gone
    has_trained: bool  # a run that never got through a step binds the next start to nothing

    @property
    def precision(self) -> Any:
        return self.record["identity"].get("train.precision")

    @property
    def records_commits(self) -> bool:
        return "commits" in self.record

    @property
    def commits(self) -> dict[str, str]:
        """The hub's commits, by `hub_reference`. An older record has only the model's, in its weights' stamp."""
        if self.records_commits:
            return dict(self.record["commits"])
        stamp = (self.record.get("source") or {}).get("stamp")
        if found := re.fullmatch(r"(.+)@([0-9a-f]{40})", str(stamp)):
            return {hub_reference(found[1], self.settings.get("model.revision")): found[2]}
        return {}

    @property
    def folders(self) -> list[str]:
        """Each output.dir that the run has written into its recipe.yaml, as it is spelt there."""
        folders = self.record.get("folders", self.paths("output.dir"))
        return [folder for folder in map(str, folders) if Path(folder).is_absolute()]

    def paths(self, key: str) -> list[str]:
        """Where a key's paths led at the last start, as recipe.yaml spells them."""
        value = self.settings.get(key)
        entries = value if isinstance(value, list) else [value]
        paths = [entry.get("path") if isinstance(entry, dict) else entry for entry in entries]
        return [path for path in paths if isinstance(path, str)]

    def copies_of_the_model(self) -> list[Path]:
        """The folders that hold the model's config, tokenizer and template. The newest checkpoint comes first."""
        return [folder for folder in (*list_checkpoints(self.folder), self.folder / MODEL) if folder.is_dir()]


def read_earlier_run(folder: Path) -> EarlierRun | None:
    """The run in a folder, or None if it holds no record that can be read."""
    with suppress(OSError):
        record = read_json_object(folder / RECORD)
        checkpoints = list_checkpoints(folder)
        # Checkpoints may have been copied without the rest of their run.
        copies = (read_json_object(path / "megatrain.json", "training") for path in checkpoints)
        for found in filter(_is_record, chain([record], copies)):
            return EarlierRun(folder, found, _settings(folder / RECIPE), has_results(folder) or bool(checkpoints))
    return None


def _is_record(record: dict[str, Any]) -> bool:
    if not isinstance(record.get("identity"), dict):
        return False
    return all(isinstance(record[name], kind) for name, kind in _FIELD_TYPES.items() if name in record)


def _settings(path: Path) -> dict[str, Any]:
    try:
        sections = read_file(path, str(path)).sections
    except InputError:
        return {}
    bodies = {section: body for section, body in sections.items() if isinstance(body, dict)}
    return {f"{section}.{name}": value for section, body in bodies.items() for name, value in body.items()}
