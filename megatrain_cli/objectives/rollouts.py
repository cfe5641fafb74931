"""Rollouts: completions that are sampled from the weights in training."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.core.placement import Placement
from megatrain_cli.data.examples import UNTRAINED, Example, Examples
from megatrain_cli.errors import StepInterrupted
from megatrain_cli.events import Progress, Report
from megatrain_cli.generation.generator import Generator
from megatrain_cli.generation.sampler import Sampler
from megatrain_cli.generation.scheduler import Prompts
from megatrain_cli.generation.stopping import StopTokens
from megatrain_cli.objectives.batcher import Indices
from megatrain_cli.objectives.rewards.scoring import Rewards
from megatrain_cli.plan.generation.sampling import plan_round
from megatrain_cli.plan.job import DecodeConfig

# The second word of a seed, so that these streams are unrelated to each other and to the data's order.
TRAINING_STREAM = 2**32 - 2
EVALUATING_STREAM = 2**32 - 3


@dataclass(frozen=True)
class Sampling:
    """What is settled about sampling before the run is planned."""

    decode_config: DecodeConfig
    stop_tokens: StopTokens
    rewards: Rewards


@dataclass(frozen=True, kw_only=True)
class RolloutRunner:
    sampling: Sampling
    generator: Generator
    placement: Placement
    lending_memory: Callable[[], AbstractContextManager[None]]  # that of buffers which are idle between steps
    seed: int
    temperature: float
    stop_is_asked: Callable[[], bool]
    report: Report

    def sample(
        self, examples: Examples, rows: Indices, per_prompt: int, stream: Sequence[int], sequence_ids: list[int]
    ) -> list[list[int]]:
        """Completions, prompt by prompt. A sequence's draws depend only on the seed, `stream` and its id."""
        prompts = [examples[row].input_ids for row in rows for _ in range(per_prompt)]
        return self._generate(prompts, per_prompt, Sampler(self.temperature, 1.0, (self.seed, *stream), sequence_ids))

    def _generate(self, prompts: Prompts, per_prompt: int, sampler: Sampler) -> list[list[int]]:
        """The memory is the training pass's, and the weights will change, so no cache or graph is kept afterwards."""
        decoder = replace(self.generator.job, group_size=per_prompt)
        weights = self.generator.weights
        plan = plan_round(decoder, list(map(len, prompts)), self.placement)
        total = len(prompts) * decoder.max_new_tokens

        def progress(_so_far: dict[int, list[int]], left: int) -> None:
            if self.stop_is_asked():  # a step may outlast the time that a scheduler allows
                raise StepInterrupted
            self.report(Progress("Sampling", total - left, total, unit="tokens"))

        stop_ids = self.sampling.stop_tokens.stop_ids
        with self.lending_memory(), weights.holding(*plan.holding), weights.slot_maker.waits.untimed():
            try:
                return list(self.generator.completions(prompts, plan.batches, sampler, stop_ids, progress))
            finally:
                self.generator.release()


def sequences_of(prompts: Indices, per_prompt: int) -> list[int]:
    """The positions of these prompts' completions among all of a step's."""
    return [prompt * per_prompt + number for prompt in prompts.tolist() for number in range(per_prompt)]


def completed_example(prompt: Example, completion: list[int] | NDArray[np.int32]) -> Example:
    """The prompt followed by its completion, of which only the completion is trained."""
    ids = np.concatenate([prompt.input_ids, completion]).astype(np.int32)
    labels = ids.copy()
    labels[: len(prompt.input_ids)] = UNTRAINED
    return Example(ids, labels)
