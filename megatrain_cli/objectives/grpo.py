"""Group relative policy optimization. A round samples for `objective.updates` steps, and each trains on its share."""

import json
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, chain, islice, pairwise, repeat
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from megatrain_cli.data.examples import Example, Examples
from megatrain_cli.data.packing import MicroBatch, examples_of_trained_tokens, silenced
from megatrain_cli.errors import RunError, StepInterrupted
from megatrain_cli.objectives.base import InitialWeights, Objective, StepBatch
from megatrain_cli.objectives.batcher import Indices
from megatrain_cli.objectives.policy_loss import PolicyLoss, TokenScores
from megatrain_cli.objectives.rewards.builtin import read_completion
from megatrain_cli.objectives.rewards.context import ScoringContext
from megatrain_cli.objectives.rollouts import (
    EVALUATING_STREAM,
    TRAINING_STREAM,
    RolloutRunner,
    completed_example,
    sequences_of,
)
from megatrain_cli.objectives.rounds import Share, advantages_of, decode_shares, deviations, encode_shares
from megatrain_cli.quantities import counted
from megatrain_cli.recipe.schema import ObjectiveSettings
from megatrain_cli.run_files import COMPLETIONS, ROUND
from megatrain_cli.run_folder.folder import RunFolder
from megatrain_cli.run_folder.records import MetricsLine

_EQUAL_STEPS_ALLOWED = 10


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

    def check(self, settings: ObjectiveSettings, *, at_the_end: bool) -> None:
        if self._has_had_unequal or self._steps < (1 if at_the_end else _EQUAL_STEPS_ALLOWED):
            return
        hints = ""
        if settings.mask_cut_off:
            hints += " objective.mask_cut_off leaves those out."
        if self._latest.get("unscored"):
            hints += f" Every reward abstained on {self._latest['unscored']:.0%}."
        advice = "Check that objective.rewards suits what the model writes"
        if any(entry.style == "text" and not entry.is_built_in for entry in settings.rewards):
            advice += ": a function gets text, and not messages, unless its entry has `style: trl`"
        raise RunError(
            f"No group has had unequal rewards in {counted(self._steps, 'step')}, so the model has learnt nothing and "
            "the run stops: GRPO learns only where one completion of a prompt scores above another.\n"
            f"In the last step the mean reward was {self._latest['reward']:.3g}, and {self._latest['cut_off']:.0%} of "
            f"the completions were cut off by objective.max_new_tokens.{hints} The run's {COMPLETIONS} has some of "
            f"them.\n{advice}. If the prompts are too hard or too easy, choose others, or raise objective.group_size "
            "or objective.temperature. Then train with --restart."
        )


class _Rollouts(NamedTuple):
    """What one rank has sampled and scored."""

    positions: Indices  # of its prompts in the round
    completions: list[list[int]]
    scores: NDArray[np.float64]  # [rewards, prompts, completions]
    metrics: dict[str, list[float]]  # these two as the rewards have logged them
    columns: dict[str, list[object]]
    sampling_seconds: float


class _Packed(NamedTuple):
    """This rank's part of a step. The arrays have an entry for each trained token."""

    lengths: list[int]
    micro_batches: list[MicroBatch]
    sequences: Indices  # in the step
    places: Indices  # in `Share.tokens`


@dataclass(kw_only=True, eq=False)
class GrpoObjective(Objective):
    rollout_runner: RolloutRunner
    _equal_rewards: EqualRewardsWatch = field(default_factory=EqualRewardsWatch)
    _folder: RunFolder | None = None  # `profile --trace` has none
    _round: dict[int, Share] = field(default_factory=dict)  # by step
    _sampled_after: int = 0  # the step whose weights sampled the round, or a later one that has been saved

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

    def checkpoint_files(self) -> dict[str, bytes]:
        """The rest of a round that is under way, since the weights that sampled it are gone."""
        rest = {step: share for step, share in self._round.items() if step > self.steps_done > self._sampled_after}
        return {ROUND: encode_shares(rest)} if rest and self.ranks.is_rank_zero else {}

    def restore(self, files: Mapping[str, bytes]) -> None:
        self._round = decode_shares(files[ROUND]) if ROUND in files else {}

    def check_progress(self, *, at_the_end: bool) -> None:
        self._equal_rewards.check(self.settings, at_the_end=at_the_end)

    def prepare_each(self, step_rows: Iterable[Indices]) -> Iterator[tuple[Indices, Callable[[int], StepBatch]]]:
        step_rows = iter(step_rows)
        ahead = list(islice(step_rows, self.settings.updates))
        while ahead:
            yield ahead[0], self.prepare(*ahead)
            ahead = [*ahead[1:], *islice(step_rows, 1)]

    def prepare(self, rows: Indices, *later: Indices) -> Callable[[int], StepBatch]:
        """`later` has the next steps' rows. Nothing is done ahead, since sampling needs the new weights."""
        return partial(self._make_batch, (rows, *later))

    def _make_batch(self, ahead: Sequence[Indices], step: int) -> StepBatch:
        started = time.perf_counter()
        share = self._round.get(step)
        sampling_seconds = 0.0
        logged: dict[str, float] = {}
        # `--amend` may have given the step other prompts than were sampled for.
        if share is None or share.fingerprint != self._fingerprint or not np.array_equal(share.rows, ahead[0]):
            updates = self.settings.updates
            sampling_seconds, logged = self._begin_round(ahead[: updates - (step - 1) % updates], step)
            share = self._round[step]
        self._log_first_group(step, share)
        packed = self._pack(share)
        loss = self._loss(share, packed)
        filler = self._example(share.rows[0], share.completions()[0])
        # With every completion masked, the gradient is zero, and AdamW still takes its step.
        micro_batches = packed.micro_batches or list(map(silenced, self.batcher.pack([filler])))
        micro_batches, passes = self.batcher.in_equal_passes(micro_batches, filler)
        ready = time.perf_counter()

        def results() -> dict[str, float]:
            metrics = self._describe(share) | logged
            self._equal_rewards.note(metrics)
            update_seconds = time.perf_counter() - ready
            if self.settings.updates > 1:
                metrics["clipped"] = sum(self.ranks.main.gather(float(loss.clipped)))
            if self.reference_state is not None:
                metrics["kl"] = sum(self.ranks.main.gather(float(loss.divergence)))
            return metrics | {
                "sampling_seconds": sampling_seconds,
                "update_seconds": update_seconds,
                "scoring_seconds": ready - started - sampling_seconds,
            }

        return StepBatch(micro_batches, passes, loss, packed.lengths, results, ready - started)

    @property
    def _fingerprint(self) -> str:
        return self.data.train.summary.fingerprint

    def _begin_round(self, step_rows: Sequence[Indices], step: int) -> tuple[float, dict[str, float]]:
        """Samples and scores for these steps. Returns the seconds of sampling, and the metrics that rewards logged."""
        group_size = self.settings.group_size
        rows = np.concatenate(step_rows)
        positions = self.batcher.share_of(rows)

        def roll_out_share() -> _Rollouts | None:
            if not len(positions):
                return None
            return self._roll_out(self.data.train, rows[positions], positions, group_size, (TRAINING_STREAM, step))

        parts = list(filter(None, self.ranks.main.together(roll_out_share, StepInterrupted)))
        order = np.concatenate([part.positions for part in parts]).argsort()
        completions = [completion for part in parts for completion in part.completions]
        names = sorted({name for part in parts for name in part.columns})
        columns = {name: [value for part in parts for value in _column(part, name)] for name in names}
        scores = np.concatenate([part.scores for part in parts], axis=1)[:, order]
        advantages = advantages_of(self.rollout_runner.sampling.rewards.total(scores), self.settings.scale_rewards)
        shares = {}
        for number, (start, stop) in enumerate(pairwise(accumulate(map(len, step_rows), initial=0))):
            sequences = sequences_of(order[start:stop], group_size)
            share = Share(
                fingerprint=self._fingerprint,
                rows=rows[start:stop],
                lengths=np.array([len(completions[sequence]) for sequence in sequences]),
                tokens=np.concatenate([completions[sequence] for sequence in sequences], dtype=np.int32),
                scores=scores[:, start:stop],
                advantages=advantages[start:stop],
                log_probabilities=np.empty(0, np.float32),
                logged={name: [values[each] for each in sequences[:group_size]] for name, values in columns.items()},
            )
            shares[step + number] = self._with_log_probabilities(share) if number else share
        self._round = shares
        self._sampled_after = step - 1
        return max(part.sampling_seconds for part in parts), _logged_metrics(parts)

    def _roll_out(
        self, examples: Examples, rows: Indices, positions: Indices, per_prompt: int, stream: Sequence[int]
    ) -> _Rollouts:
        runner = self.rollout_runner
        started = time.perf_counter()
        completions = runner.sample(examples, rows, per_prompt, stream, sequences_of(positions, per_prompt))
        seconds = time.perf_counter() - started
        read = partial(read_completion, vocabulary=runner.sampling.stop_tokens)
        groups = [
            [read(examples[row].input_ids, tokens) for tokens in completions[start : start + per_prompt]]
            for row, start in zip(rows, range(0, len(completions), per_prompt), strict=True)
        ]
        context = ScoringContext(self._trainer_state(), runner.stop_is_asked)
        try:
            scores = runner.sampling.rewards.score([examples.prompt_row(row) for row in rows], groups, context)
        except RunError as error:
            raise StepInterrupted(None if runner.stop_is_asked() else error) from error
        if runner.stop_is_asked():  # the signal may have killed a reward's subprocesses too, and so changed its values
            raise StepInterrupted
        return _Rollouts(positions, completions, scores, dict(context.metrics), dict(context.columns), seconds)

    def _trainer_state(self) -> dict[str, object]:
        total_steps = self.order.total_steps
        return {
            "global_step": self.steps_done,
            "max_steps": total_steps,
            "epoch": self.order.epochs_after(self.steps_done),
            "is_world_process_zero": self.ranks.is_rank_zero,
            "is_local_process_zero": self.ranks.is_local_rank_zero,
        }

    def _with_log_probabilities(self, share: Share) -> Share:
        """Scores a later step's completions while the weights that sampled them last. All ranks call it together.

        The sampler's own probabilities would round differently in bf16, and the ratio would count that as a change.
        """

        def score_share() -> tuple[Indices, NDArray[np.float32]]:
            if self.rollout_runner.stop_is_asked():
                raise StepInterrupted
            packed = self._pack(share)
            return packed.places, self._log_probabilities(packed).cpu().numpy()

        values = np.zeros(len(share.tokens), np.float32)
        for places, of_rank in self.ranks.main.together(score_share, StepInterrupted):
            values[places] = of_rank
        return replace(share, log_probabilities=values)

    def _log_probabilities(self, packed: _Packed) -> Tensor:
        scores = TokenScores(len(packed.places), self.settings.temperature, self.device.torch)
        if packed.micro_batches:
            self.engine.evaluate(packed.micro_batches, scores, as_in_training=True)
        return scores.values

    def _are_cut_off(self, share: Share) -> NDArray[np.bool_]:
        last_tokens = share.tokens[share.starts + share.lengths - 1]
        return ~np.isin(last_tokens, list(self.rollout_runner.sampling.stop_tokens.stop_ids))

    def _are_trained(self, share: Share) -> NDArray[np.bool_]:
        return ~self._are_cut_off(share) if self.settings.mask_cut_off else np.ones(len(share.lengths), bool)

    def _example(self, row: int, completion: NDArray[np.int32]) -> Example:
        return completed_example(self.data.train[int(row)], completion)

    def _pack(self, share: Share) -> _Packed:
        group_size = self.settings.group_size
        sequences = np.array(sequences_of(self.batcher.share_of(share.rows), group_size), np.int64)
        sequences = sequences[self._are_trained(share)[sequences]]
        completions = share.completions()
        examples = [self._example(share.rows[sequence // group_size], completions[sequence]) for sequence in sequences]
        micro_batches = self.batcher.pack(examples)
        owners = examples_of_trained_tokens(micro_batches)
        is_here = np.isin(np.arange(len(completions)), sequences).repeat(share.lengths)
        places = np.empty_like(owners)
        places[owners.argsort(kind="stable")] = np.flatnonzero(is_here)  # packing reorders only whole examples
        return _Packed([len(example.input_ids) for example in examples], micro_batches, sequences[owners], places)

    def _loss(self, share: Share, packed: _Packed) -> PolicyLoss:
        reference = None
        if self.reference_state is not None and packed.micro_batches:
            with self.engine.weights.reading(self.reference_state):
                reference = self._log_probabilities(packed)
        sampled = None
        if len(share.log_probabilities):
            sampled = torch.from_numpy(share.log_probabilities[packed.places]).to(self.device.torch)
        advantages = torch.from_numpy(share.advantages.ravel()[packed.sequences]).float().to(self.device.torch)
        tokens = int(share.lengths[self._are_trained(share)].sum())
        return PolicyLoss(advantages, sampled, reference, tokens, self.settings)

    def _describe(self, share: Share) -> dict[str, float]:
        rewards = self.rollout_runner.sampling.rewards
        totals = rewards.total(share.scores)
        teaches = (share.advantages != 0) & self._are_trained(share).reshape(totals.shape)
        metrics = {
            "reward": 0 if np.isnan(totals).all() else np.nanmean(totals),
            "reward_std": deviations(totals).mean(),
            "equal_groups": (~teaches.any(1)).mean(),
            "cut_off": self._are_cut_off(share).mean(),
            "completion_tokens": share.lengths.mean(),
        }
        if all(entry.style == "trl" for entry in self.settings.rewards):
            metrics["unscored"] = np.isnan(totals).mean()
        if len(rewards.names) > 1:
            for name, values in zip(rewards.names, share.scores, strict=True):
                if not np.isnan(values).all():
                    metrics[f"reward/{name}"] = np.nanmean(values)
        return {name: float(value) for name, value in metrics.items()}

    def _log_first_group(self, step: int, share: Share) -> None:
        if self._folder is None or not self.ranks.is_rank_zero:
            return
        sampling = self.rollout_runner.sampling
        row = self.data.train.prompt_row(int(share.rows[0]))
        group = share.completions()[: self.settings.group_size]
        line = {
            "step": step,
            "row": row.place,
            "prompt": row.prompt,
            "completions": [sampling.stop_tokens.text_of(tokens.tolist()) for tokens in group],
            "rewards": [None if math.isnan(total) else total for total in sampling.rewards.total(share.scores)[0]],
        }
        self._folder.append(COMPLETIONS, json.dumps(line | {"extra": share.logged} if share.logged else line))

    def evaluate(self, rows: Indices) -> dict[str, float]:
        assert self.data.held_out is not None
        scores = self._roll_out(self.data.held_out, rows, rows, 1, (EVALUATING_STREAM,)).scores
        totals = self.rollout_runner.sampling.rewards.total(scores)
        return {"reward": float(np.nansum(totals)), "scored": float((~np.isnan(totals)).sum())}

    def finish_evaluation(self, sums: dict[str, float]) -> dict[str, float]:
        reward = sums["reward"] / max(sums["scored"], 1)
        return {"loss": -reward, "reward": reward}


def _column(rollouts: _Rollouts, name: str) -> list[object]:
    """A logged value for each completion. A reward may have logged too few or too many."""
    return list(islice(chain(rollouts.columns.get(name, ()), repeat(None)), len(rollouts.completions)))


def _logged_metrics(parts: Sequence[_Rollouts]) -> dict[str, float]:
    names = sorted({name for part in parts for name in part.metrics})
    means = {name: float(np.mean([value for part in parts for value in part.metrics.get(name, ())])) for name in names}
    return {f"reward_metric/{name}": mean for name, mean in means.items() if math.isfinite(mean)}


OBJECTIVE = GrpoObjective
