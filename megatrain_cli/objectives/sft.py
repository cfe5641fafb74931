"""Supervised fine-tuning: the mean negative log-probability of a step's trained tokens."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from megatrain_cli.data.packing import count_trained
from megatrain_cli.engine.token_loss import TokenLoss
from megatrain_cli.objectives.base import Objective, StepBatch
from megatrain_cli.objectives.batcher import Indices, shortest


@dataclass(frozen=True)
class SupervisedLoss(TokenLoss):
    trained_tokens: int  # in the whole step, so that no micro-batch or chunk weighs more than its tokens

    def __call__(self, log_probabilities: Tensor, span: slice) -> Tensor:
        return -log_probabilities.sum() / self.trained_tokens


class SftObjective(Objective):
    def loss_over(self, trained_tokens: int) -> TokenLoss:
        """The loss, as a mean over so many tokens."""
        return SupervisedLoss(trained_tokens)

    def prepare(self, rows: Indices) -> Callable[[int], StepBatch]:
        examples = self.data.train
        local_rows = rows[self.batcher.share_of(rows)]
        packed = self.batcher.pack([examples[row] for row in local_rows])
        trained_tokens = count_trained(packed)
        filler = shortest(examples, rows)

        def make_batch(step: int) -> StepBatch:
            micro_batches, passes = self.batcher.in_equal_passes(packed, filler)
            loss = self.loss_over(sum(self.ranks.main.gather(trained_tokens)))
            return StepBatch(micro_batches, passes, loss, examples.lengths[local_rows].tolist())

        return make_batch

    def evaluate(self, rows: Indices) -> dict[str, float]:
        examples = self.data.held_out
        assert examples is not None
        micro_batches = self.batcher.pack([examples[row] for row in rows], held_out=True)
        return {"loss": self.engine.evaluate(micro_batches, self.loss_over(examples.summary.trained_tokens))}


OBJECTIVE = SftObjective
