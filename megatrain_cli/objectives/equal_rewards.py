"""Stops a GRPO run whose rewards have never told one completion of a group from another."""

from collections.abc import Iterable
from pathlib import Path
from statistics import fmean
from typing import Any

from megatrain_cli.errors import RunError
from megatrain_cli.quantities import counted
from megatrain_cli.run_folder.files import COMPLETIONS

_STEPS_ALLOWED = 10


class EqualRewardsWatch:
    """Goes by the steps' metrics, which are the same on every rank, and which a checkpoint holds for a resume."""

    def __init__(self, earlier_steps: Iterable[dict[str, Any]], run: Path) -> None:
        self._run = run
        self._equal_steps: list[dict[str, Any]] = []
        self._has_had_unequal = False
        for metrics in earlier_steps:
            self.note(metrics)

    def note(self, metrics: dict[str, Any]) -> None:
        if self._has_had_unequal or "equal_groups" not in metrics:  # another objective's step, or a skipped one
            return
        if metrics["equal_groups"] < 1:
            self._has_had_unequal = True
        else:
            self._equal_steps.append(metrics)

    def must_stop(self, *, at_the_end: bool) -> bool:
        if self._has_had_unequal or not self._equal_steps:
            return False
        return at_the_end or len(self._equal_steps) >= _STEPS_ALLOWED

    def check(self, *, at_the_end: bool) -> None:
        if self.must_stop(at_the_end=at_the_end):
            raise RunError(self._explain())

    def _explain(self) -> str:
        def mean(field: str) -> float:
            return fmean(metrics.get(field, 0) for metrics in self._equal_steps)

        lines = [
            f"No group has had unequal rewards in {counted(len(self._equal_steps), 'step')}, so the model has learnt "
            "nothing and the run stops: GRPO learns only where one completion of a prompt scores above another.",
            f"The mean reward was {mean('reward'):.3g}. {self._run / COMPLETIONS} has some of the completions.",
        ]
        if mean("cut_off") >= 0.5:
            lines.append(
                f"{mean('cut_off'):.0%} of the completions were cut off, and those earn nothing from exact_match or "
                "final_number. Raise objective.max_new_tokens."
            )
        lines.append(
            "Check that objective.rewards suits what the model writes. If the prompts are too hard or too easy, choose "
            "others, or raise objective.group_size or objective.temperature. Then train with --restart."
        )
        return "\n".join(lines)
