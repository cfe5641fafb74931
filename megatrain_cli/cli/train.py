"""`megatrain train`."""

from contextlib import ExitStack
from typing import Annotated

import typer

from megatrain_cli.cli.common import OverridesArgument, RecipeArgument, importing_quickly, show_failure_over_the_display
from megatrain_cli.errors import InputError
from megatrain_cli.events import Report, timed
from megatrain_cli.ui.text import printable

_AMEND_HELP = "Go on with a changed rate, schedule, clipping or data, keeping the step and AdamW's state."


def train(
    recipe: RecipeArgument,
    overrides: OverridesArgument = None,
    restart: Annotated[bool, typer.Option("--restart", help="Discard the run that output.dir holds.")] = False,
    amend: Annotated[bool, typer.Option("--amend", help=_AMEND_HELP)] = False,
) -> None:
    """Fine-tune a model as a recipe says. For several GPUs: torchrun -m megatrain_cli train RECIPE."""
    from megatrain_cli.distributed.launch import read_launch
    from megatrain_cli.hardware.forks import guard_forks
    from megatrain_cli.recipe.load import load_recipe
    from megatrain_cli.train.signals import after_a_stop, watch_signals
    from megatrain_cli.ui.display import open_display
    from megatrain_cli.ui.trackers import open_trackers

    if restart and amend:
        raise InputError("--amend goes on with a run, and --restart discards it. Give one of them.")
    with ExitStack() as launched, ExitStack() as displaying:
        ranks = None
        if (launch := read_launch()) is not None:
            with importing_quickly():
                from megatrain_cli.distributed.launched import launched_ranks
            # Before the recipe is read, so that a mistake on one machine stops the others too.
            ranks = launched.enter_context(launched_ranks(launch, show_failure_over_the_display))
        is_rank_zero = ranks is None or ranks.is_rank_zero
        may_discard = ranks is None or ranks.may_discard()  # every rank asks, whatever its arguments
        settings = load_recipe(recipe, overrides or [], restart=restart and may_discard)
        report: Report = lambda _: None  # noqa: E731
        if is_rank_zero:
            display = displaying.enter_context(open_display())
            report = displaying.enter_context(open_trackers(settings, display))
        stop = watch_signals(report, after_a_stop(settings.output, restart), launched=ranks is not None)
        guard_forks()
        # After the recipe is read, so that its mistakes are reported without waiting for torch.
        with timed(report, "Loading PyTorch"), importing_quickly():
            from megatrain_cli.train.run import run_training
        outcome = run_training(settings, report, restart=restart, amend=amend, stop=stop, ranks=ranks)
        displaying.close()
        if is_rank_zero:
            print(printable(outcome))
