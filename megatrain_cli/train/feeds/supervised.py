"""SFT: the examples as they are."""

from collections.abc import Callable

from megatrain_cli.data.packing import count_trained
from megatrain_cli.objectives.sft import SupervisedLoss
from megatrain_cli.train.feeds.base import Feed, Indices, Lesson


class SupervisedFeed(Feed):
    def prepare(self, indices: Indices) -> Callable[[int], Lesson]:
        examples = self._setup.examples
        batches = self._pack([examples[index] for index in indices])
        lesson = Lesson(batches, SupervisedLoss(count_trained(batches)), examples.lengths[indices].tolist())
        return lambda _: lesson

    def evaluate(self, indices: Indices) -> dict[str, float]:
        examples = self._setup.held_out
        assert examples is not None
        batches = self._pack([examples[index] for index in indices], held_out=True)
        return {"loss": self._engine.evaluate(batches, SupervisedLoss(examples.summary.trained_tokens))}
