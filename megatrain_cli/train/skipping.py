"""Which steps a run passes over, by `train.skip_steps`."""

from megatrain_cli.errors import InputError
from megatrain_cli.events import Notice, Report
from megatrain_cli.recipe.schema import TrainSettings
from megatrain_cli.run_folder.records import MetricsLine


def check_a_step_is_left(settings: TrainSettings, total_steps: int) -> None:
    if sum(step <= total_steps for step in settings.skip_steps) == total_steps:
        raise InputError(
            "train.skip_steps lists every step of the run, so nothing would be trained. Remove some of them, or "
            "remove the rows at fault from the data."
        )


def skipped_steps(
    settings: TrainSettings, steps_done: int, metrics: list[MetricsLine], report: Report
) -> frozenset[int]:
    """The steps that the run has skipped so far, whatever the recipe says now, and those that it is still to skip."""
    earlier = {line["step"] for line in metrics if line.get("skipped")}
    if too_late := [step for step in settings.skip_steps if step <= steps_done and step not in earlier]:
        text = (
            f"train.skip_steps cannot undo step {too_late[0]:,}, which the checkpoint of step {steps_done:,} has "
            "trained. To go back, move the checkpoints from that step on out of the run folder."
        )
        report(Notice(text, warning=True))
    return frozenset(earlier | {step for step in settings.skip_steps if step > steps_done})
