"""Scores GRPO's completions with the rewards that the recipe lists."""

import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from types import ModuleType

import numpy as np
import xxhash
from numpy.typing import NDArray

from megatrain_cli.data.examples import PromptRow
from megatrain_cli.generation.stopping import StopTokens
from megatrain_cli.objectives.rewards.builtin import COMPARISONS, AnswerReward, Groups, PatternReward
from megatrain_cli.objectives.rewards.context import ScoringContext
from megatrain_cli.objectives.rewards.math_reward import MathReward
from megatrain_cli.objectives.rewards.trl_style import TrlReward
from megatrain_cli.objectives.rewards.user_functions import FunctionReward, await_together, import_file
from megatrain_cli.recipe.rewards import PATTERN, RewardEntry


class Rewards:
    """A recipe's rewards. Each has a `name`, and a `score` that gives a number for each completion, row after row."""

    def __init__(self, entries: Sequence[RewardEntry], column_names: Collection[str], vocabulary: StopTokens) -> None:
        """`entries` are those of a loaded recipe, which has checked their form."""
        self._modules: dict[Path, ModuleType] = {}
        self._rewards = [self._build(entry, sorted(column_names), vocabulary) for entry in entries]
        self._weights = np.array([entry.weight for entry in entries])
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

    def score(
        self, rows: Sequence[PromptRow], groups: Groups, context: ScoringContext | None = None
    ) -> NDArray[np.float64]:
        """Returns [rewards, rows, completions a row], unweighted, with NaN where a function abstains."""
        call = (rows, groups, context or ScoringContext())
        awaited = [reward for reward in self._rewards if isinstance(reward, FunctionReward) and reward.is_async]
        scores = {reward.name: reward.score(*call) for reward in self._rewards if reward not in awaited}
        outcomes = await_together([reward.call_async(*call) for reward in awaited])
        for reward, outcome in zip(awaited, outcomes, strict=True):
            scores[reward.name] = reward.scores_of(outcome, *call)
        in_order = np.array([scores[name] for name in self.names], dtype=np.float64)
        return in_order.reshape(len(scores), len(rows), len(groups[0]))

    def total(self, scores: NDArray[np.float64]) -> NDArray[np.float64]:
        """The weighted sum of each completion's scores. It is NaN where every reward abstains."""
        sums = np.nansum(scores * self._weights[:, None, None], axis=0)
        return np.where(np.isnan(scores).all(0), np.nan, sums)

    def _build(
        self, entry: RewardEntry, column_names: list[str], vocabulary: StopTokens
    ) -> AnswerReward | PatternReward | FunctionReward:
        if entry.function == "math":
            return MathReward(column_names)
        if entry.function in COMPARISONS:
            return AnswerReward(entry.function, column_names, COMPARISONS[entry.function])
        if entry.function.startswith(PATTERN):
            return PatternReward(re.compile(entry.function.removeprefix(PATTERN)))
        file, _, function = entry.function.rpartition(":")
        path = Path(file).absolute()
        if path not in self._modules:  # its functions may share what it loads, such as a model
            self._modules[path] = import_file(path)
        if entry.style == "trl":
            return TrlReward(self._modules[path], function, column_names, vocabulary)
        return FunctionReward(self._modules[path], function, column_names)


def _distinct(names: list[str]) -> list[str]:
    """Numbers the names that occur more than once."""
    chosen: list[str] = []
    for name in names:
        numbered = (f"{name}_{number}" for number in range(1, len(names) + 1))
        free = (each for each in numbered if each not in names and each not in chosen)
        chosen.append(name if names.count(name) == 1 else next(free))
    return chosen
