"""The loss on the held-out examples, weighted by token."""

import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from megatrain_cli.data.examples import Example, Examples
from megatrain_cli.data.packing import MicroBatch
from megatrain_cli.data.steps import step_indices
from megatrain_cli.engine.engine import Engine
from megatrain_cli.errors import MegatrainError, RunError
from megatrain_cli.events import Notice, Progress, Report
from megatrain_cli.objectives.sft import SupervisedLoss
from megatrain_cli.recipe.schema import TrainSettings
from megatrain_cli.train.faults import explaining_faults


class Evaluation(NamedTuple):
    seconds: float
    loss: float | None = None
    failure: MegatrainError | None = None  # not raised, since the training so far must be saved first


def evaluate(
    engine: Engine,
    examples: Examples,
    walk_tokens: int,
    pack: Callable[[Sequence[Example]], list[MicroBatch]],
    stopping: Callable[[], bool],
    report: Report,
) -> Evaluation:
    start = time.perf_counter()
    objective, loss, done = SupervisedLoss(examples.summary.trained_tokens), 0.0, 0
    try:
        with explaining_faults("The evaluation stopped"):
            for indices in step_indices(examples.lengths, TrainSettings(batch_tokens=walk_tokens), shuffle=False):
                if stopping():
                    report(Notice("The evaluation is left out, so that the run can stop at once.", warning=True))
                    return Evaluation(time.perf_counter() - start)
                report(Progress("Evaluating", done, len(examples), unit="rows"))
                loss += engine.evaluate(pack([examples[index] for index in indices]), objective)
                done += len(indices)
        if not math.isfinite(loss):
            raise RunError(f"The evaluation's loss is {loss}. Check the held-out rows, or lower optimizer.lr.")
    except MegatrainError as error:
        return Evaluation(time.perf_counter() - start, failure=error)
    report(Progress("Evaluating", done, len(examples), unit="rows"))
    return Evaluation(time.perf_counter() - start, loss)
