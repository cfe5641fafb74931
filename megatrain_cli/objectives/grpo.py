"""Group relative policy optimization, with one update on each batch of completions."""

import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatrain_cli.data.examples import UNTRAINED, Example
from megatrain_cli.data.packing import MicroBatch, examples_of_trained_tokens
from megatrain_cli.engine.token_loss import HeadRequest, TokenLoss
from megatrain_cli.errors import RunError, StepInterrupted
from megatrain_cli.objectives.base import InitialWeights, Objective, StepBatch
from megatrain_cli.objectives.batcher import Indices
from megatrain_cli.objectives.rollouts import RolloutRunner, Rollouts, join_rollouts, sequences_of
from megatrain_cli.quantities import counted
from megatrain_cli.recipe.schema import ObjectiveSettings
from megatrain_cli.run_files import COMPLETIONS
from megatrain_cli.run_folder.folder import RunFolder
from megatrain_cli.run_folder.records import MetricsLine

_LEAST_SPREAD = 1e-4
_EQUAL_STEPS_ALLOWED = 10
# The second word of a seed, so that these streams are unrelated to each other and to the data's order.
_TRAINING = 2**32 - 2
_EVALUATING = 2**32 - 3


def advantages_of(rewards: NDArray[np.float64]) -> NDArray[np.float64]:
    """Normalizes rewards of [prompts, completions]. Equal ones give exact zeros, whatever their mean rounds to."""
    centred = np.where(_are_equal(rewards)[:, None], 0, rewards - rewards.mean(1, keepdims=True))
    return np.asarray(centred / (rewards.std(1, ddof=1, keepdims=True) + _LEAST_SPREAD))


def _are_equal(rewards: NDArray[np.float64]) -> NDArray[np.bool_]:
    return np.asarray((rewards == rewards[:, :1]).all(1))


class TokenScores(TokenLoss):
    """Notes each trained token's log-probability."""

    def __init__(self, count: int, temperature: float, device: torch.device) -> None:
        self.head = HeadRequest(temperature)
        self.values = torch.zeros(count, device=device)

    def __call__(self, log_probabilities: Tensor, span: slice) -> Tensor:
        self.values[span] = log_probabilities.detach()
        return self.values.new_zeros(())


class PolicyLoss(TokenLoss):
    """GRPO's loss, with a KL term where there is a reference."""

    def __init__(self, advantages: Tensor, reference: Tensor | None, tokens: int, settings: ObjectiveSettings) -> None:
        """`advantages` and `reference` have a value for each trained token on this rank. `tokens` counts all ranks'."""
        self.head = HeadRequest(settings.temperature)
        self._advantages = advantages
        self._reference = reference
        self._beta = settings.effective_beta
        self._tokens = tokens
        self.divergence = torch.zeros((), dtype=torch.float64, device=advantages.device)

    def __call__(self, log_probabilities: Tensor, span: slice) -> Tensor:
        # The weights that sampled are the ones being trained, so the ratio is 1, and only its gradient counts.
        ratios = (log_probabilities - log_probabilities.detach()).exp()
        loss = -(self._advantages[span] * ratios).sum() / self._tokens
        if self._reference is None:
            return loss
        gaps = self._reference[span] - log_probabilities
        divergence = (gaps.expm1() - gaps).sum() / self._tokens
        self.divergence += divergence.detach()
        return loss + self._beta * divergence


@dataclass
class EqualRewardsWatch:
    """Stops a run whose rewards have never told one completion of a group from another.

    It goes by the steps' metrics, which are the same on every rank, and which a checkpoint holds for a resume.
    """

    _steps: int = 0
    _has_had_unequal: bool = False
    _latest: MetricsLine = field(default_factory=dict)

    def note(self, metrics: MetricsLine) -> None:
        if not metrics.get("skipped"):
            self._steps += 1
            self._has_had_unequal |= metrics["equal_groups"] < 1
            self._latest = metrics

    def check(self, *, at_the_end: bool) -> None:
        if self._has_had_unequal or self._steps < (1 if at_the_end else _EQUAL_STEPS_ALLOWED):
            return
        raise RunError(
            f"No group has had unequal rewards in {counted(self._steps, 'step')}, so the model has learnt nothing and "
            "the run stops: GRPO learns only where one completion of a prompt scores above another.\n"
            f"In the last step the mean reward was {self._latest['reward']:.3g}, and {self._latest['cut_off']:.0%} of "
            f"the completions were cut off by objective.max_new_tokens. The run's {COMPLETIONS} has some of them.\n"
            "Check that objective.rewards suits what the model writes. If the prompts are too hard or too easy, choose "
            "others, or raise objective.group_size or objective.temperature. Then train with --restart."
        )


@dataclass(kw_only=True, eq=False)
class GrpoObjective(Objective):
    rollout_runner: RolloutRunner
    _equal_rewards: EqualRewardsWatch = field(default_factory=EqualRewardsWatch)
    _folder: RunFolder | None = None  # `profile --trace` has none

    def prepare_reference(self, initial: InitialWeights, folder: RunFolder) -> None:
        if self.reference_state is not None:
            initial.load(self.reference_state, "The KL term (objective.beta) needs the starting weights")

    def begin(self, folder: RunFolder, steps_done: int, metrics: list[MetricsLine]) -> None:
        self._folder = folder
        for line in metrics:
            self._equal_rewards.note(line)
        if self.ranks.is_rank_zero:
            path = folder.path / COMPLETIONS
            lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
            wanted = {f'{{"step": {step},'.encode() for step in range(1, steps_done + 1)}
            folder.write(COMPLETIONS, b"".join(line for line in lines if line[: line.find(b",") + 1] in wanted))

    def check_progress(self, *, at_the_end: bool) -> None:
        self._equal_rewards.check(at_the_end=at_the_end)

    def prepare(self, rows: Indices) -> Callable[[int], StepBatch]:
        return partial(self._make_batch, rows)  # nothing can be done ahead, since sampling needs the new weights

    def _make_batch(self, rows: Indices, step: int) -> StepBatch:
        started = time.perf_counter()
        group_size = self.settings.group_size
        positions = self.batcher.share_of(rows)
        rollouts = self._roll_out_together(rows, positions, step)
        self._log_first_group(step, int(rows[0]), rollouts)

        def example(sequence: int) -> Example:
            prompt = self.data.train[int(rows[sequence // group_size])].input_ids
            ids = np.concatenate([prompt, rollouts.completions[sequence]]).astype(np.int32)
            labels = ids.copy()
            labels[: len(prompt)] = UNTRAINED
            return Example(ids, labels)

        examples = list(map(example, sequences_of(positions, group_size)))
        packed = self.batcher.pack(examples)
        loss = self._loss(packed, rollouts, positions)
        micro_batches, passes = self.batcher.in_equal_passes(packed, example(0))
        ready = time.perf_counter()

        def results() -> dict[str, float]:
            metrics = self._describe(rollouts)
            self._equal_rewards.note(metrics)
            update_seconds = time.perf_counter() - ready
            if self.reference_state is not None:
                metrics["kl"] = sum(self.ranks.main.gather(float(loss.divergence)))
            return metrics | {
                "sampling_seconds": rollouts.sampling_seconds,
                "update_seconds": update_seconds,
                "scoring_seconds": ready - started - rollouts.sampling_seconds,
            }

        lengths = [len(example.input_ids) for example in examples]
        return StepBatch(micro_batches, passes, loss, lengths, results, ready - started)

    def _roll_out_together(self, rows: Indices, positions: Indices, step: int) -> Rollouts:
        """Each rank samples for its share of the prompts, and all get the whole step's rollouts."""
        group_size = self.settings.group_size
        roll_out = self.rollout_runner.roll_out

        def roll_out_share() -> tuple[Indices, Rollouts | None]:
            if not len(positions):
                return positions, None
            sequences = sequences_of(positions, group_size)
            return positions, roll_out(self.data.train, rows[positions], group_size, (_TRAINING, step), sequences)

        return join_rollouts(self.ranks.main.together(roll_out_share, StepInterrupted), group_size)

    def _loss(self, micro_batches: list[MicroBatch], rollouts: Rollouts, positions: Indices) -> PolicyLoss:
        of_sequences = advantages_of(rollouts.rewards.sum(0))[positions].ravel()
        of_tokens = of_sequences[examples_of_trained_tokens(micro_batches)]
        reference = None
        if self.reference_state is not None and micro_batches:
            scores = TokenScores(len(of_tokens), self.settings.temperature, self.device.torch)
            with self.engine.weights.reading(self.reference_state):
                self.engine.evaluate(micro_batches, scores)
            reference = scores.values
        advantages = torch.from_numpy(of_tokens).float().to(self.device.torch)
        return PolicyLoss(advantages, reference, sum(map(len, rollouts.completions)), self.settings)

    def _describe(self, rollouts: Rollouts) -> dict[str, float]:
        sampling = self.rollout_runner.sampling
        rewards = rollouts.rewards.sum(0)
        metrics = {
            "reward": rewards.mean(),
            "reward_std": rewards.std(1, ddof=1).mean(),
            "equal_groups": _are_equal(rewards).mean(),
            "cut_off": np.mean([tokens[-1] not in sampling.stop_tokens.stop_ids for tokens in rollouts.completions]),
            "completion_tokens": np.mean(list(map(len, rollouts.completions))),
        }
        if len(sampling.rewards.names) > 1:
            for name, values in zip(sampling.rewards.names, rollouts.rewards, strict=True):
                metrics[f"reward/{name}"] = values.mean()
        return {name: float(value) for name, value in metrics.items()}

    def _log_first_group(self, step: int, index: int, rollouts: Rollouts) -> None:
        if self._folder is not None and self.ranks.is_rank_zero:
            row = self.data.train.prompt_row(index)
            line = {"step": step, "row": row.place, "prompt": row.prompt, "completions": rollouts.texts[0]}
            self._folder.append(COMPLETIONS, json.dumps(line | {"rewards": rollouts.rewards.sum(0)[0].tolist()}))

    def evaluate(self, rows: Indices) -> dict[str, float]:
        examples = self.data.held_out
        assert examples is not None
        reward = float(self.rollout_runner.roll_out(examples, rows, 1, (_EVALUATING,), rows.tolist()).rewards.sum())
        return {"loss": -reward / len(examples), "reward": reward / len(examples)}


OBJECTIVE = GrpoObjective
