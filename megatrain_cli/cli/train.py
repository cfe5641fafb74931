"""`megatrain train`."""

from contextlib import ExitStack
from typing import TYPE_CHECKING, Annotated

import typer

from megatrain_cli.cli.common import OverridesArgument, RecipeArgument, importing_quickly, show_failure_over_the_display
from megatrain_cli.events import Report
from megatrain_cli.ui.text import printable

if TYPE_CHECKING:
    from megatrain_cli.distributed.ranks import Ranks


def train(
    recipe: RecipeArgument,
    overrides: OverridesArgument = None,
    restart: Annotated[bool, typer.Option("--restart", help="Discard the run that output.dir holds.")] = False,
) -> None:
    """Fine-tune a model as a recipe says. For several GPUs: torchrun -m megatrain_cli train RECIPE."""
    from megatrain_cli.distributed.launch import read_launch

    if (launch := read_launch()) is None:
        _train(recipe, overrides or [], restart, None)
        return
    with importing_quickly():
        from megatrain_cli.distributed.launched import launched_ranks
    # Before the recipe is read, so that a mistake on one machine stops the others too.
    with launched_ranks(launch, show_failure_over_the_display) as ranks:
        _train(recipe, overrides or [], restart, ranks)


def _train(recipe: str, overrides: list[str], restart: bool, ranks: "Ranks | None") -> None:
    from megatrain_cli.hardware.forks import guard_forks
    from megatrain_cli.recipe.load import load_recipe
    from megatrain_cli.train.signals import after_a_stop, watch_signals
    from megatrain_cli.ui.display import open_display
    from megatrain_cli.ui.trackers import open_trackers

    is_rank_zero = ranks is None or ranks.is_rank_zero
    may_discard = ranks is None or ranks.may_discard()  # every rank asks, whatever its arguments
    settings = load_recipe(recipe, overrides, restart=restart and may_discard)
    with ExitStack() as stack:
        report: Report = lambda _: None  # noqa: E731
        if is_rank_zero:
            display = stack.enter_context(open_display())
            report = stack.enter_context(open_trackers(settings, display))
        stop = watch_signals(report, after_a_stop(settings.output, restart), launched=ranks is not None)
        guard_forks()
        # After the recipe is read, so that its mistakes are reported without waiting for torch.
        with importing_quickly():
            from megatrain_cli.train.run import run_training
        outcome = run_training(settings, report, restart=restart, stop=stop, ranks=ranks)
    if is_rank_zero:
        print(printable(outcome))
