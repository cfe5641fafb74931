"""The loss on the held-out examples, weighted by token."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from megatrain_cli.data.examples import Example, Examples
from megatrain_cli.data.packing import MicroBatch
from megatrain_cli.data.steps import step_indices
from megatrain_cli.engine.engine import Engine
from megatrain_cli.events import Progress, Report
from megatrain_cli.objectives.sft import SupervisedLoss
from megatrain_cli.recipe.schema import TrainSettings


class Evaluation(NamedTuple):
    loss: float
    seconds: float


def evaluate(
    engine: Engine,
    examples: Examples,
    walk_tokens: int,
    pack: Callable[[Sequence[Example]], list[MicroBatch]],
    report: Report,
) -> Evaluation:
    start = time.perf_counter()
    objective, loss, done = SupervisedLoss(examples.summary.trained_tokens), 0.0, 0
    report(Progress("Evaluating", 0, len(examples), unit="rows"))
    for indices in step_indices(examples.lengths, TrainSettings(batch_tokens=walk_tokens), shuffle=False):
        loss += engine.evaluate(pack([examples[index] for index in indices]), objective)
        done += len(indices)
        report(Progress("Evaluating", done, len(examples), unit="rows"))
    return Evaluation(loss, time.perf_counter() - start)
