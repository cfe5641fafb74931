"""The values of the keys that a recipe leaves out: today's, or those that the run in its output.dir began with."""

import json
from dataclasses import MISSING
from pathlib import Path
from typing import Any, get_args

from megatrain_cli.recipe.earlier_run import EarlierRun, read_earlier_run
from megatrain_cli.recipe.objective_specs import OBJECTIVES
from megatrain_cli.recipe.paths import BadPathError
from megatrain_cli.recipe.references import resolve_references
from megatrain_cli.recipe.schema import KEYS, FirstDefault
from megatrain_cli.recipe.syntax import as_typed, escape

UNSET = "???"  # OmegaConf's mark of a value that is still to be given


def todays_defaults(objective: str | None = None) -> dict[str, Any]:
    """The default of each key that has a fixed one, as plain data."""
    defaults = {name: key.write(key.default) for name, key in KEYS.items() if key.default is not MISSING}
    if objective is not None and OBJECTIVES[objective].default_lr is not None:
        defaults["optimizer.lr"] = OBJECTIVES[objective].default_lr
    return defaults


# How each key acted before runs recorded their defaults, or before it existed. A record that lacks a key had this.
FIRST_DEFAULTS = todays_defaults() | {
    name: mark.value for name in KEYS for mark in get_args(KEYS[name].annotation) if isinstance(mark, FirstDefault)
}


class Defaults:
    """Settles a recipe's defaults, which depend on two of its own values: the objective and the run folder."""

    def __init__(self, written: dict[str, Any], recipe_name: str, *, restart: bool) -> None:
        self._written = written
        self._default_folder = escape(f"runs/{recipe_name}")
        self._todays = todays_defaults(self._peek("objective.name", todays_defaults()))
        self.resumed = None if restart else self._run_to_resume()
        self.values = self._todays if self.resumed is None else self._of_run(self.resumed)
        # Also one that is to be discarded, or that never got through a step.
        self.run_in_folder = self.resumed or self._run_under(self.values)

    def settings_under(self, defaults: dict[str, Any]) -> dict[str, Any]:
        """The text of every key, so that a reference can lead to one that the recipe leaves out."""
        return {**dict.fromkeys(KEYS, UNSET), **as_typed(defaults), "output.dir": self._default_folder, **self._written}

    def notices(self) -> list[str]:
        """What to tell the user of the resumed run's defaults that are not today's."""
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
        for defaults in (self._todays, FIRST_DEFAULTS):
            run = self._run_under(defaults)
            if run is not None and run.has_trained and self._peek("output.dir", self._of_run(run)) == run.folder:
                return run
        return None

    def _of_run(self, run: EarlierRun) -> dict[str, Any]:
        recorded = run.record.get("defaults", {})
        return {name: recorded.get(name, first) for name, first in FIRST_DEFAULTS.items()}

    def _run_under(self, defaults: dict[str, Any]) -> EarlierRun | None:
        folder: Path | None = self._peek("output.dir", defaults)
        return None if folder is None else read_earlier_run(folder)

    def _peek(self, name: str, defaults: dict[str, Any]) -> Any:
        """A key's value, or None if it has a mistake. That is reported when the whole recipe is read."""
        settings = self.settings_under(defaults)
        if "${" in str(settings[name]):
            settings = resolve_references(settings, lambda _path, _text: None)
        try:
            return KEYS[name].adapter.validate_python(settings.get(name))
        except (ValueError, BadPathError, OSError):
            return None
