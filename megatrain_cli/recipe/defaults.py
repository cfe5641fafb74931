"""The values of the keys that a recipe leaves out: today's, or those that the run in its output.dir began with."""

import copy
import dataclasses
import json
from pathlib import Path
from typing import Any

from megatrain_cli.recipe.earlier_run import EarlierRun, read_earlier_run
from megatrain_cli.recipe.first_defaults import FIRST_DEFAULTS
from megatrain_cli.recipe.keys import KEYS
from megatrain_cli.recipe.paths import BadPathError, place_output
from megatrain_cli.recipe.references import escape, resolve_references
from megatrain_cli.recipe.rules import TEXT
from megatrain_cli.recipe.tree import Node, Place

UNSET = "???"
_BY_OBJECTIVE: dict[str, dict[str, Any]] = {"dpo": {"optimizer.lr": 1e-6}, "grpo": {"optimizer.lr": 1e-6}}


def todays_defaults(objective: str | None = None) -> dict[str, Any]:
    """As plain data, by key. Keys with no fixed default are left out."""
    defaults = {name: key.write(key.default) for name, key in KEYS.items() if key.default is not dataclasses.MISSING}
    return defaults | _BY_OBJECTIVE.get(objective or "sft", {})


def as_if_typed(defaults: dict[str, Any], recipe_name: str, place: Place) -> dict[str, Node]:
    """A node for every key, so that a reference can lead to a key that the recipe leaves out."""
    values = {name: defaults.get(name, UNSET) for name in KEYS} | {"output.dir": escape(f"runs/{recipe_name}")}
    return {name: Node.of(value, place) for name, value in values.items()}


class Defaults:
    """Settles a recipe's defaults, which depend on two of its own values: the objective and the run folder."""

    def __init__(self, written: dict[str, Node], recipe_name: str, place: Place, *, restart: bool) -> None:
        self._written = written
        self._recipe_name = recipe_name
        self._place = place
        self._todays = todays_defaults(self._peek("objective.name", todays_defaults()))
        self.resumed = None if restart else self._run_to_resume()
        self.values = self._todays if self.resumed is None else self._of_run(self.resumed)

    def settings(self) -> dict[str, Node]:
        return self._settings_under(self.values)

    def run_in_folder(self) -> EarlierRun | None:
        """Also one that is to be discarded, or that never got through a step."""
        return self.resumed or self._run_under(self.values)

    def notices(self) -> list[str]:
        kept = [
            f"{name}={value if isinstance(value, str) else json.dumps(value)}"
            for name, value in self.values.items()
            if name not in self._written and value != self._todays[name]
        ]
        if self.resumed is None or not kept:
            return []
        return [f"The run in {self.resumed.folder} keeps the defaults that it began with: {', '.join(kept)}."]

    def _run_to_resume(self) -> EarlierRun | None:
        # A folder such as runs/lr-${optimizer.lr} is named after a default, which may have changed since.
        for defaults in (self._todays, self._todays | FIRST_DEFAULTS):
            run = self._run_under(defaults)
            if run is not None and run.has_trained and self._folder_under(self._of_run(run)) == run.folder:
                return run
        return None

    def _of_run(self, run: EarlierRun) -> dict[str, Any]:
        return {name: run.defaults.get(name, value) for name, value in self._todays.items()}

    def _run_under(self, defaults: dict[str, Any]) -> EarlierRun | None:
        folder = self._folder_under(defaults)
        return None if folder is None else read_earlier_run(folder)

    def _folder_under(self, defaults: dict[str, Any]) -> Path | None:
        text = self._peek("output.dir", defaults)
        try:
            return None if text is None else place_output(text, Path())
        except (BadPathError, OSError):
            return None

    def _settings_under(self, defaults: dict[str, Any]) -> dict[str, Node]:
        return as_if_typed(defaults, self._recipe_name, self._place) | self._written

    def _peek(self, name: str, defaults: dict[str, Any]) -> str | None:
        """A key's text, or None if it has a mistake. That is reported when the recipe is read."""
        settings = self._settings_under(defaults)
        if "${" in (TEXT.read(settings[name]) or ""):
            settings = copy.deepcopy(settings)
            if name in resolve_references(settings, []):
                return None
        text: str | None = TEXT.read(settings[name])
        return text
