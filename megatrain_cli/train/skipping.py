"""Which steps a run passes over, by `train.skip_steps`."""

import json

from megatrain_cli.errors import InputError
from megatrain_cli.events import Notice, Report
from megatrain_cli.setup.run_setup import Setup
from megatrain_cli.setup.weight_loader import Start


def check_a_step_is_left(setup: Setup) -> None:
    if sum(step <= setup.total_steps for step in setup.recipe.train.skip_steps) == setup.total_steps:
        raise InputError(
            "train.skip_steps lists every step of the run, so nothing would be trained. Remove some of them, or "
            "remove the rows at fault from the data."
        )


def skipped_steps(setup: Setup, start: Start, report: Report) -> frozenset[int]:
    """The steps that the run has skipped so far, whatever the recipe says now, and those that it is still to skip."""
    earlier = {line["step"] for line in map(json.loads, start.metrics.splitlines()) if line.get("skipped")}
    listed = setup.recipe.train.skip_steps
    if too_late := [step for step in listed if step <= start.step and step not in earlier]:
        text = (
            f"train.skip_steps cannot undo step {too_late[0]:,}, which the checkpoint of step {start.step:,} has "
            "trained. To go back, move the checkpoints from that step on out of the run folder."
        )
        report(Notice(text, warning=True))
    return frozenset(earlier | {step for step in listed if step > start.step})
