"""`profile --trace`: a few real steps, on random weights, with the timeline recording."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

from megatrain_cli.core.rates import Rates
from megatrain_cli.errors import DoesNotFitError
from megatrain_cli.events import Notice, Progress, Report
from megatrain_cli.hardware.compiler import Compiler
from megatrain_cli.objectives.base import Abandoned
from megatrain_cli.plan.report.findings import Outlook
from megatrain_cli.quantities import format_bytes
from megatrain_cli.setup.planning import Planned
from megatrain_cli.setup.run_setup import Setup
from megatrain_cli.setup.weight_loader import draw_weights
from megatrain_cli.system import host
from megatrain_cli.train.trainer import Trainer

_WARM_UP_STEPS = 2
_TRACED_STEPS = 3


def trace_steps(setup: Setup, compiler: Compiler, outlook: Outlook, rates: Rates, path: Path, report: Report) -> None:
    device = setup.device
    count = _WARM_UP_STEPS + _TRACED_STEPS
    _check_this_machine(setup, outlook)
    setup = replace(setup, held_out=None, total_steps=max(setup.total_steps, count))
    seconds = []
    with _failing_plainly(), ExitStack() as cleanup:
        planned = Planned(outlook.budgets, outlook.plan, outlook.disk, rates, outlook.pace)
        trainer = Trainer(setup, planned, compiler, report, cleanup)
        draw_weights(setup.source.config, setup.streamed_model.layout, setup.recipe.train.seed, trainer.store, report)
        report(Progress("Tracing", 0, count, unit="steps"))
        # A shorter run's steps are repeated: a further epoch might hold a larger one than was planned for.
        for metrics in trainer.steps(islice(cycle(setup.step_order()), count), first=1):
            if metrics.step == _WARM_UP_STEPS:
                device.timeline.start()
            seconds.append(metrics.seconds)
            report(Progress("Tracing", metrics.step, count, unit="steps"))
        trainer.optimizer.wait()
    path.write_text(json.dumps(device.timeline.trace()))
    mean = sum(seconds[_WARM_UP_STEPS:]) / _TRACED_STEPS
    report(Notice(f"Wrote {_TRACED_STEPS} steps, of {mean:.3g} s on average, to {path}. Open it at ui.perfetto.dev."))


@contextmanager
def _failing_plainly() -> Iterator[None]:
    try:
        yield
    except Abandoned as abandoned:
        assert abandoned.failure is not None
        raise abandoned.failure from None


def _check_this_machine(setup: Setup, outlook: Outlook) -> None:
    """The plan takes the recipe's limits at their word."""
    needs = [("RAM", "host_memory", outlook.plan.host_bytes, host.bytes_possible())]
    if setup.device.memory is not None:
        needs.append(("GPU memory", "device_memory", outlook.plan.device_bytes, setup.device.memory.bytes_possible()))
    for name, key, need, possible in needs:
        if need > possible:
            raise DoesNotFitError(
                f"--trace runs the plan, which takes {format_bytes(need)} of {name}, and this machine has "
                f"{format_bytes(possible)} free. Lower resources.{key}, or leave out --trace."
            )
