"""Distillation: the mean, over a step's trained tokens, of the KL divergence between the student and its teacher.

On rows with answers it is KL(teacher || student). On prompts it is KL(student || teacher), over completions that the
student samples. No gradient flows through that sampling.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from megatrain_cli.data.examples import UNTRAINED, Example, Examples
from megatrain_cli.data.packing import count_trained
from megatrain_cli.engine.token_loss import HeadRequest, TokenLoss
from megatrain_cli.errors import StepInterrupted
from megatrain_cli.objectives.base import StepBatch
from megatrain_cli.objectives.batcher import Indices, shortest
from megatrain_cli.objectives.rollouts import EVALUATING_STREAM, TRAINING_STREAM, completed_example
from megatrain_cli.objectives.sft import SftObjective


class DivergenceLoss(TokenLoss):
    def __init__(self, trained_tokens: int, *, reverse: bool) -> None:
        self.head = HeadRequest(divergence="reverse" if reverse else "forward")
        self._trained_tokens = trained_tokens

    def __call__(self, divergences: Tensor, span: slice) -> Tensor:
        return divergences.sum() / self._trained_tokens


class DistillObjective(SftObjective):
    def loss_over(self, trained_tokens: int) -> TokenLoss:
        return DivergenceLoss(trained_tokens, reverse=self.settings.spec.samples)

    def prepare(self, rows: Indices) -> Callable[[int], StepBatch]:
        return partial(self._sample_batch, rows) if self.settings.spec.samples else super().prepare(rows)

    def _sample_batch(self, rows: Indices, step: int) -> StepBatch:
        assert self.rollout_runner is not None
        stop_ids = self.rollout_runner.sampling.stop_tokens.stop_ids
        started = time.perf_counter()
        positions = self.batcher.share_of(rows)
        examples: list[Example] = []

        def sample_share() -> tuple[int, int]:
            if len(positions):
                examples.extend(self._completed(self.data.train, rows[positions], (TRAINING_STREAM, step), positions))
            tokens = sum(int((example.labels != UNTRAINED).sum()) for example in examples)
            return tokens, sum(int(example.input_ids[-1]) not in stop_ids for example in examples)

        tokens, cut_off = map(sum, zip(*self.ranks.main.together(sample_share, StepInterrupted), strict=True))
        sampled = time.perf_counter()
        filler = shortest(self.data.train, rows)
        micro_batches, passes = self.batcher.in_equal_passes(self.batcher.pack(examples), filler)

        def results() -> dict[str, float]:
            return {
                "cut_off": cut_off / len(rows),
                "completion_tokens": tokens / len(rows),
                "sampling_seconds": sampled - started,
                "update_seconds": time.perf_counter() - sampled,
            }

        lengths = [len(example.input_ids) for example in examples]
        return StepBatch(micro_batches, passes, self.loss_over(tokens), lengths, results, sampled - started)

    def _completed(self, prompts: Examples, rows: Indices, stream: Sequence[int], places: Indices) -> list[Example]:
        """Each prompt with a completion, of which the draws depend only on the seed, `stream` and its place."""
        assert self.rollout_runner is not None and self.engine.teacher is not None
        completions = self.rollout_runner.sample(prompts, rows, 1, stream, places.tolist())
        vocab_size = self.engine.teacher.weights.layout.vocab_size
        return [
            _example_of(prompts[row], completion, vocab_size) for row, completion in zip(rows, completions, strict=True)
        ]

    def evaluate(self, rows: Indices) -> dict[str, float]:
        if not self.settings.spec.samples:
            return super().evaluate(rows)
        assert self.data.held_out is not None
        examples = self._completed(self.data.held_out, rows, (EVALUATING_STREAM,), rows)
        micro_batches = self.batcher.pack(examples, held_out=True)
        return {"loss": self.engine.evaluate(micro_batches, self.loss_over(1)), "tokens": count_trained(micro_batches)}

    def finish_evaluation(self, sums: dict[str, float]) -> dict[str, float]:
        """How many tokens there are is known only once all the completions are."""
        return {"loss": sums["loss"] / sums["tokens"]} if self.settings.spec.samples else sums


def _example_of(prompt: Example, completion: list[int], vocab_size: int) -> Example:
    """A completion ends where it has an id of the student's padding, which the teacher cannot read.

    Any id can stand in for that one: the loss at a token does not depend on which it is.
    """
    unknown = next((index for index, token in enumerate(completion) if token >= vocab_size), None)
    if unknown is not None:
        completion = [*completion[:unknown], 0]
    return completed_example(prompt, completion)


OBJECTIVE = DistillObjective
