"""What rewards may know of the run, and what they report beside their scores."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, SupportsFloat


@dataclass(frozen=True)
class ScoringContext:
    """That of one call to `Rewards.score`."""

    trainer_state: dict[str, Any] = field(default_factory=dict)  # fields of transformers' TrainerState
    stop_is_asked: Callable[[], bool] = lambda: False
    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    columns: dict[str, list[object]] = field(default_factory=lambda: defaultdict(list))  # a value for each completion

    # Both have the names and the parameters that TRL gives them.
    def log_metric(self, name: str, value: SupportsFloat) -> None:
        self.metrics[str(name)].append(float(value))

    def log_extra(self, column: str, values: Iterable[object]) -> None:
        self.columns[str(column)].extend(map(_for_json, values))


def plain(value: object) -> object:
    """Arrays, tensors and their scalars as Python's lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def _for_json(value: object) -> object:
    value = plain(value)
    is_plain = isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain else str(value)
