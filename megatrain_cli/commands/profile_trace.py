"""`profile --trace`: a few real steps, on random weights, with the timeline recording."""

import json
from contextlib import ExitStack
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

from megatrain_cli.core.rates import Rates
from megatrain_cli.errors import DoesNotFitError, StepInterrupted
from megatrain_cli.events import Notice, Progress, Report
from megatrain_cli.hardware.compiler import Compiler
from megatrain_cli.plan.report.forecast import Outlook
from megatrain_cli.quantities import format_bytes
from megatrain_cli.setup.planning import Planned
from megatrain_cli.setup.run_setup import Setup
from megatrain_cli.setup.weight_loader import draw_weights
from megatrain_cli.system import host
from megatrain_cli.train.trainer import Trainer

_WARM_UP_STEPS = 2
_TRACED_STEPS = 3


def trace_steps(setup: Setup, compiler: Compiler, outlook: Outlook, rates: Rates, path: Path, report: Report) -> None:
    if not outlook.plan.fits:
        report(Notice("No trace is written, since the run does not fit.", warning=True))
        return
    rates = replace(rates, disk=outlook.state_disk)
    count = _WARM_UP_STEPS + _TRACED_STEPS
    _check_this_machine(setup, outlook)
    setup = replace(setup, total_steps=max(setup.total_steps, count))
    seconds = []
    with ExitStack() as cleanup:
        planned = Planned(outlook.job, outlook.budgets, outlook.plan, outlook.disk, rates, outlook.pace)
        trainer = Trainer(setup, planned, compiler, report, cleanup)
        draw_weights(
            setup.source.config, setup.streamed_model.layout, setup.recipe.train.seed, trainer.model_state, report
        )
        report(Progress("Tracing", 0, count, unit="steps"))
        # A shorter run's steps are repeated: a further epoch might hold a larger one than was planned for.
        trainer.begin(islice(cycle(setup.step_order()), count))
        for step in range(1, count + 1):
            try:
                trainer.train_step(step)
            except StepInterrupted as interruption:
                raise interruption.failure or interruption from None
            seconds.append(trainer.meter.finish().seconds)
            if step == _WARM_UP_STEPS:
                setup.device.timeline.start()
            report(Progress("Tracing", step, count, unit="steps"))
        trainer.optimizer.wait()
    path.write_text(json.dumps(setup.device.timeline.trace()))
    mean = sum(seconds[_WARM_UP_STEPS:]) / _TRACED_STEPS
    report(Notice(f"Wrote {_TRACED_STEPS} steps, of {mean:.3g} s on average, to {path}. Open it at ui.perfetto.dev."))


def _check_this_machine(setup: Setup, outlook: Outlook) -> None:
    """Refuse a plan that this machine cannot run. `profile` takes the recipe's limits at their word."""
    needs = [("RAM", "host_memory", outlook.plan.host_bytes, host.bytes_possible())]
    if setup.device.memory is not None:
        needs.append(("GPU memory", "device_memory", outlook.plan.device_bytes, setup.device.memory.bytes_possible()))
    for name, key, need, possible in needs:
        if need > possible:
            raise DoesNotFitError(
                f"--trace runs the plan, which takes {format_bytes(need)} of {name}, and this machine has "
                f"{format_bytes(possible)} free. Lower resources.{key}, or leave out --trace."
            )
