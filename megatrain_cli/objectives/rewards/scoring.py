"""Scores GRPO's completions with the rewards that the recipe lists."""

import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from types import ModuleType

import numpy as np
import xxhash
from numpy.typing import NDArray

from megatrain_cli.data.examples import PromptRow
from megatrain_cli.objectives.rewards.builtin import COMPARISONS, AnswerReward, Groups, PatternReward
from megatrain_cli.objectives.rewards.user_functions import FunctionReward, import_file
from megatrain_cli.recipe.rewards import RewardEntry


class Rewards:
    """A recipe's rewards. Each has a `name`, and a `score` that gives a number for each completion, row after row."""

    def __init__(self, entries: Sequence[RewardEntry], column_names: Collection[str]) -> None:
        """`specs` are those of a loaded recipe, which has checked their form."""
        self._modules: dict[Path, ModuleType] = {}
        self._rewards = [self._build(entry.function, sorted(column_names)) for entry in entries]
        self.names = _distinct([reward.name for reward in self._rewards])
        for reward, name in zip(self._rewards, self.names, strict=True):
            reward.name = name
        self.file_hashes = [xxhash.xxh3_128_hexdigest(path.read_bytes()) for path in self._modules]

    def check(self, rows: Iterable[PromptRow]) -> None:
        """Finds a row that a built-in reward cannot use now, and not hours into the run."""
        if rewards := [reward for reward in self._rewards if isinstance(reward, AnswerReward)]:
            for row in rows:
                for reward in rewards:
                    reward.accepted(row)

    def score(self, rows: Sequence[PromptRow], completions: Groups) -> NDArray[np.float64]:
        """Returns [rewards, rows, completions a row]."""
        scores = [reward.score(rows, completions) for reward in self._rewards]
        return np.array(scores, dtype=np.float64).reshape(len(scores), len(rows), len(completions[0]))

    def _build(self, spec: str, column_names: list[str]) -> AnswerReward | PatternReward | FunctionReward:
        if spec in COMPARISONS:
            return AnswerReward(spec, column_names)
        if spec.startswith("pattern:"):
            return PatternReward(re.compile(spec.removeprefix("pattern:")))
        file, _, function = spec.rpartition(":")
        path = Path(file).absolute()
        if path not in self._modules:  # its functions may share what it loads, such as a model
            self._modules[path] = import_file(path)
        return FunctionReward(self._modules[path], function, column_names)


def _distinct(names: list[str]) -> list[str]:
    """Numbers the names that occur more than once."""
    chosen: list[str] = []
    for name in names:
        numbered = (f"{name}_{number}" for number in range(1, len(names) + 1))
        free = (each for each in numbered if each not in names and each not in chosen)
        chosen.append(name if names.count(name) == 1 else next(free))
    return chosen
