"""The loss on the held-out items, and whatever else their objective measures."""

import math
import time
from collections import defaultdict
from functools import partial
from typing import NamedTuple

from megatrain_cli.distributed.channel import add_up
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.errors import MegatrainError, RunError
from megatrain_cli.events import Notice, Progress, Report
from megatrain_cli.objectives.base import Abandoned, Indices, Objective
from megatrain_cli.train.faults import explaining_faults


class Evaluation(NamedTuple):
    seconds: float
    results: dict[str, float]
    failure: MegatrainError | None = None  # not raised, since the training so far must be saved first


def evaluate(feed: Objective, lengths: Indices, ranks: Ranks, report: Report) -> Evaluation:
    """`lengths` has the tokens of each held-out item. Every rank gets the same results."""
    start = time.perf_counter()
    try:
        totals = add_up(ranks.main.together(partial(_own_share, feed, lengths, report), Abandoned))
        if not math.isfinite(loss := totals["eval_loss"]):
            raise RunError(f"The evaluation's loss is {loss}. Check the held-out rows, or lower optimizer.lr.")
    except Abandoned as abandoned:
        if abandoned.failure is None:
            report(Notice("The evaluation is left out, so that the run can stop at once.", warning=True))
        return Evaluation(time.perf_counter() - start, {}, abandoned.failure)
    except MegatrainError as error:
        return Evaluation(time.perf_counter() - start, {}, error)
    report(Progress("Evaluating", len(lengths), len(lengths), unit="rows"))
    return Evaluation(time.perf_counter() - start, totals)


def _own_share(feed: Objective, lengths: Indices, report: Report) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    with explaining_faults("The evaluation stopped"):
        for done, own in feed.in_rounds(lengths):
            if feed.stopping():
                raise Abandoned
            report(Progress("Evaluating", done, len(lengths), unit="rows"))
            for name, share in (feed.evaluate(own) if len(own) else {}).items():
                totals[f"eval_{name}"] += share
    return totals
