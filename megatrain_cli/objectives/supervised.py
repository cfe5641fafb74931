"""SFT: the examples as they are."""

from collections.abc import Callable

from megatrain_cli.data.packing import count_trained
from megatrain_cli.objectives.base import Indices, Objective, StepBatch
from megatrain_cli.objectives.sft import SupervisedLoss


class SftObjective(Objective):
    def prepare(self, indices: Indices) -> Callable[[int], StepBatch]:
        examples = self._setup.examples
        own = indices[self._own_places(indices)]
        packed = self._pack([examples[index] for index in own])
        trained = count_trained(packed)
        filler = self._shortest(indices)

        def lesson(_: int) -> StepBatch:
            batches, passes = self._in_even_passes(packed, filler)
            loss = SupervisedLoss(sum(self._ranks.main.gather(trained)))
            return StepBatch(batches, loss, examples.lengths[own].tolist(), passes)

        return lesson

    def evaluate(self, indices: Indices) -> dict[str, float]:
        examples = self._setup.held_out
        assert examples is not None
        batches = self._pack([examples[index] for index in indices], held_out=True)
        return {"loss": self._engine.evaluate(batches, SupervisedLoss(examples.summary.trained_tokens))}
