"""Reads metrics.jsonl as columns, while a run may still be writing it."""

import json
import math
import os
from array import array
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.checkpoint.reader import MANIFEST
from megatrain_cli.errors import InputError
from megatrain_cli.run_folder.files import METRICS, RECORD
from megatrain_cli.ui.results import EACH_REWARD

Column = NDArray[np.float64]

_FIELDS = (
    *("step", "loss", "grad_norm", "lr", "tokens", "seconds", "tokens_per_second", "tflops"),
    *("h2d_gb_per_s", "d2h_gb_per_s", "link_utilization", "eval_loss"),
)
# These have a column only in a run that logs them, as does each of several rewards.
_RESULTS = {
    *("accuracy", "margin", "eval_accuracy", "eval_margin"),
    *("reward", "eval_reward", "reward_std", "equal_groups", "cut_off", "completion_tokens", "kl"),
    *("sampling_seconds", "scoring_seconds", "update_seconds"),
}


@dataclass(frozen=True)
class Curves:
    """A value for each step. It is NaN where the line has none, or none that can be drawn."""

    columns: dict[str, Column]
    wait_seconds: dict[str, Column]

    def has(self, field: str) -> bool:
        return field in self.columns and not np.isnan(self.columns[field]).all()


def read_curves(run: Path) -> Curves:
    path = run / METRICS
    if os.path.lexists(run / MANIFEST):
        raise InputError(f"{run} is a checkpoint or a store, not a run folder. Give the output.dir of a run.")
    try:
        with path.open("rb") as file:
            curves = _parse(file, path)
    except (FileNotFoundError, NotADirectoryError):
        if not os.path.lexists(run / RECORD):
            cause = f"it has no {METRICS}" if run.is_dir() else "it is a file" if run.exists() else "it does not exist"
            raise InputError(
                f"{run} is not a run folder: {cause}. Give the output.dir of a run that has started to train."
            ) from None
        curves = _parse([], path)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path and its permissions.") from error
    if not curves.has("step"):
        raise InputError(f"The run in {run} has not finished a step yet. Try again once it has.")
    return curves


def _parse(lines: Iterable[bytes], path: Path) -> Curves:
    # Flat arrays, since a million lines would take gigabytes as Python objects.
    table = array("d")
    waits: dict[str, array[float]] = defaultdict(lambda: array("d"))
    results: dict[str, array[float]] = defaultdict(lambda: array("d"))
    for index, line in enumerate(lines):
        if not (line.endswith(b"\n") or _is_json(line)):
            break  # still being written, or cut off by a kill
        try:
            values = json.loads(line)
            if not (isinstance(values["step"], int) and "loss" in values):
                raise ValueError
            table.extend([math.nan if value is None else value for value in map(values.get, _FIELDS)])
            for cause, seconds in (values.get("wait_seconds") or {}).items():
                _pad(waits[cause], index).append(seconds or 0.0)
            for field, value in values.items():
                if value is not None and (field in _RESULTS or field.startswith(EACH_REWARD)):
                    _pad(results[field], index, math.nan).append(value)
        except (ValueError, TypeError, KeyError, AttributeError, OverflowError, RecursionError):
            raise InputError(
                f"{path}:{index + 1} is damaged: it is not the metrics of a step. Repair or remove that line."
            ) from None
    rows = _finite(table).reshape(-1, len(_FIELDS))
    columns = dict(zip(_FIELDS, rows.T, strict=True))
    columns |= {field: _finite(_pad(column, len(rows), math.nan)) for field, column in results.items()}
    return Curves(columns, {cause: _finite(_pad(seconds, len(rows))) for cause, seconds in waits.items()})


def _is_json(line: bytes) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _pad(values: "array[float]", length: int, filler: float = 0.0) -> "array[float]":
    if len(values) < length:
        values.extend([filler] * (length - len(values)))
    return values


def _finite(values: "array[float]") -> Column:
    column = np.frombuffer(values)
    column[np.isinf(column)] = np.nan
    return column
