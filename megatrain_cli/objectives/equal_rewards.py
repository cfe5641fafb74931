"""Stops a GRPO run whose rewards have never told one completion of a group from another."""

from pathlib import Path
from statistics import fmean

from megatrain_cli.errors import RunError
from megatrain_cli.quantities import counted
from megatrain_cli.run_folder.files import COMPLETIONS
from megatrain_cli.run_folder.records import MetricsLine

_STEPS_ALLOWED = 10


class EqualRewardsWatch:
    """Goes by the steps' metrics, which are the same on every rank, and which a checkpoint holds for a resume."""

    def __init__(self) -> None:
        self._equal_steps: list[MetricsLine] = []
        self._has_had_unequal = False

    def note(self, metrics: MetricsLine) -> None:
        if self._has_had_unequal or metrics.get("skipped"):
            return
        if metrics["equal_groups"] < 1:
            self._has_had_unequal = True
        else:
            self._equal_steps.append(metrics)

    def check(self, run: Path, *, at_the_end: bool) -> None:
        if self._has_had_unequal or not self._equal_steps:
            return
        if not at_the_end and len(self._equal_steps) < _STEPS_ALLOWED:
            return
        reward = fmean(metrics["reward"] for metrics in self._equal_steps)
        cut_off = fmean(metrics.get("cut_off", 0) for metrics in self._equal_steps)
        lines = [
            f"No group has had unequal rewards in {counted(len(self._equal_steps), 'step')}, so the model has learnt "
            "nothing and the run stops: GRPO learns only where one completion of a prompt scores above another.",
            f"The mean reward was {reward:.3g}. {run / COMPLETIONS} has some of the completions.",
        ]
        if cut_off >= 0.5:
            lines.append(
                f"{cut_off:.0%} of the completions were cut off, and those earn nothing from exact_match or "
                "final_number. Raise objective.max_new_tokens."
            )
        lines.append(
            "Check that objective.rewards suits what the model writes. If the prompts are too hard or too easy, choose "
            "others, or raise objective.group_size or objective.temperature. Then train with --restart."
        )
        raise RunError("\n".join(lines))
