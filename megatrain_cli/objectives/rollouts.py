"""GRPO: completions sampled from the current weights, and their rewards."""

import json
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from megatrain_cli.core.placement import Placement
from megatrain_cli.data.examples import UNTRAINED, Example, Examples
from megatrain_cli.data.packing import examples_of_trained_tokens
from megatrain_cli.engine.engine import Engine
from megatrain_cli.errors import RunError
from megatrain_cli.events import Progress, Report
from megatrain_cli.generation.generator import Generator, Prompts
from megatrain_cli.generation.sampler import Sampler
from megatrain_cli.generation.standalone import decoding_model
from megatrain_cli.hardware.memory.host import HostMemory
from megatrain_cli.objectives.base import Abandoned, Indices, Objective, StepBatch
from megatrain_cli.objectives.grpo import PolicyLoss, advantages_of, are_equal
from megatrain_cli.objectives.rewards.completions import read_completion
from megatrain_cli.objectives.scores import TokenScores
from megatrain_cli.plan.generation.batches import plan_decode_batches
from megatrain_cli.plan.generation.placement import units_within
from megatrain_cli.run_folder.files import COMPLETIONS
from megatrain_cli.run_folder.folder import RunFolder
from megatrain_cli.setup.run_setup import Setup
from megatrain_cli.setup.weight_loader import Origin
from megatrain_cli.state.unit_state import ModelState
from megatrain_cli.state.weights_only import room_for_a_copy

# The second word of a seed, so that these streams are unrelated to each other and to the data's order.
_TRAINING = 2**32 - 2
_EVALUATING = 2**32 - 3


class _Rollouts(NamedTuple):
    completions: list[list[int]]  # prompt by prompt
    texts: list[list[str]]
    rewards: NDArray[np.float64]  # [rewards, prompts, completions]
    sampling_seconds: float


class GrpoObjective(Objective):
    def __init__(
        self, setup: Setup, placement: Placement, engine: Engine, store: ModelState, report: Report, memory: HostMemory
    ) -> None:
        super().__init__(setup, placement, engine, store, report)
        assert setup.sampling is not None
        self._sampling = setup.sampling
        self._job = setup.decoder(setup.device.is_gpu)
        self._reference = room_for_a_copy(store, setup.device) if self._settings.effective_beta else None
        self._sampler = Generator(
            self._job,
            decoding_model(setup.source.config, self._job.decode_config, setup.device),
            store,
            engine.weights,
            engine.slots,
            memory.zeros(placement.sampling_host_bytes, torch.uint8, pin_from=0),
        )
        self._folder: RunFolder | None = None
        self.evaluation_tokens = setup.workload.most_tokens * self._settings.group_size  # it samples one of each

    def meet(self, origin: Origin, folder: RunFolder) -> None:
        if self._reference is not None:
            origin.load(self._reference, "The KL term (objective.beta) needs the starting weights")

    def resume_after(self, step: int, folder: RunFolder) -> None:
        if not self._ranks.is_rank_zero:
            return
        path = folder.path / COMPLETIONS
        self._folder = folder
        lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
        wanted = {f'{{"step": {own},'.encode() for own in range(1, step + 1)}
        folder.write(COMPLETIONS, b"".join(line for line in lines if line[: line.find(b",") + 1] in wanted))

    def prepare(self, indices: Indices) -> Callable[[int], StepBatch]:
        return partial(self._lesson, indices)

    def _lesson(self, indices: Indices, step: int) -> StepBatch:
        started = time.perf_counter()
        settings = self._settings
        examples = self._setup.examples
        places = self._own_places(indices)
        each = settings.group_size
        device = self._setup.device.torch
        sequences = _sequences_of(places, each)
        own = partial(self._roll_out, examples, indices[places], each, self._choice(sequences, _TRAINING, step))
        rollouts = _joined(self._ranks.main.together(lambda: (places, own() if len(places) else None), Abandoned), each)
        self._note(step, examples, int(indices[0]), rollouts)

        def example(sequence: int) -> Example:
            return _example(examples[int(indices[sequence // each])].input_ids, rollouts.completions[sequence])

        trained = list(map(example, sequences))
        batches = self._pack(trained)
        advantages = advantages_of(rollouts.rewards.sum(0))[places].ravel()[examples_of_trained_tokens(batches)]
        reference = None
        if self._reference is not None and batches:
            with self._engine.weights.reading(self._reference):
                self._engine.evaluate(batches, scores := TokenScores(len(advantages), settings.temperature, device))
            reference = scores.values
        tokens = sum(map(len, rollouts.completions))
        beta = settings.effective_beta
        loss = PolicyLoss(
            torch.from_numpy(advantages).float().to(device), reference, tokens, beta, settings.temperature
        )
        batches, passes = self._in_even_passes(batches, example(0))
        ready = time.perf_counter()

        def results() -> dict[str, float]:
            times = {"sampling_seconds": rollouts.sampling_seconds, "update_seconds": time.perf_counter() - ready}
            times["scoring_seconds"] = ready - started - rollouts.sampling_seconds
            divergence = {"kl": sum(self._ranks.main.gather(float(loss.divergence)))} if beta else {}
            return self._describe(rollouts) | divergence | times

        return StepBatch(batches, loss, [len(own.input_ids) for own in trained], passes, results, ready - started)

    def _describe(self, rollouts: _Rollouts) -> dict[str, float]:
        rewards = rollouts.rewards.sum(0)
        names = self._sampling.rewards.names
        stop_ids = self._sampling.ending.stop_ids
        each = {f"reward/{name}": own.mean() for name, own in zip(names, rollouts.rewards, strict=True)}
        results = {
            "reward": rewards.mean(),
            "reward_std": rewards.std(1, ddof=1).mean(),
            "equal_groups": are_equal(rewards).mean(),
            "cut_off": np.mean([own[-1] not in stop_ids for own in rollouts.completions]),
            "completion_tokens": np.mean([len(own) for own in rollouts.completions]),
        }
        return {name: float(value) for name, value in (results | (each if len(each) > 1 else {})).items()}

    def evaluate(self, indices: Indices) -> dict[str, float]:
        examples = self._setup.held_out
        assert examples is not None
        reward = float(self._roll_out(examples, indices, 1, self._choice(indices.tolist(), _EVALUATING)).rewards.sum())
        return {"loss": -reward / len(examples), "reward": reward / len(examples)}

    def _choice(self, sequences: list[int], *stream: int) -> Sampler:
        return Sampler(self._settings.temperature, 1.0, (self._setup.recipe.train.seed, *stream), sequences)

    def _roll_out(self, examples: Examples, indices: Indices, each: int, choice: Sampler) -> _Rollouts:
        started = time.perf_counter()
        prompts = [prompt for index in indices for prompt in [examples[index].input_ids] * each]
        completions = self._sample(prompts, choice)
        seconds = time.perf_counter() - started
        ending = self._sampling.ending
        read = [read_completion(prompt, tokens, ending) for prompt, tokens in zip(prompts, completions, strict=True)]
        groups = [read[start : start + each] for start in range(0, len(read), each)]
        try:
            rewards = self._sampling.rewards.score([examples.prompt_row(index) for index in indices], groups)
        except RunError as error:
            raise Abandoned(None if self.stopping() else error) from error
        if self.stopping():  # the signal may have killed a reward's subprocesses too, and so changed its values
            raise Abandoned
        texts = [[completion.text for completion in group] for group in groups]
        return _Rollouts(completions, texts, rewards, seconds)

    def _sample(self, prompts: Prompts, choice: Sampler) -> list[list[int]]:
        job = self._job
        room = self._placement.sampling_bytes
        weights = self._engine.weights
        decode_batches = plan_decode_batches(job, list(map(len, prompts)), room, self._placement.sampling_host_bytes)
        streamed = [unit for unit in job.layout.units if unit in weights.streamed]
        held = units_within(
            job.layout,
            streamed,
            job.element_bytes,
            room - max(decode_batch.device_bytes for decode_batch in decode_batches),
        )
        total = len(prompts) * job.max_new_tokens
        completions: dict[int, list[int]] = {}

        def progress(so_far: dict[int, list[int]], left: int) -> None:
            if self.stopping():  # a step may outlast the time that a scheduler allows
                raise Abandoned
            done = (len(completions) + len(so_far)) * job.max_new_tokens - left
            self._report(Progress("Sampling", done, total, unit="tokens"))

        with weights.holding(held), self._engine.slots.waits.untimed():
            for decode_batch in decode_batches:
                completions |= self._sampler.complete(
                    prompts, decode_batch, choice, self._sampling.ending.stop_ids, progress
                )
        return list(completions.values())

    def _note(self, step: int, examples: Examples, index: int, rollouts: _Rollouts) -> None:
        if self._folder is not None:
            row = examples.prompt_row(index)
            rewards = rollouts.rewards.sum(0)[0].tolist()
            line = {"step": step, "row": row.place, "prompt": row.prompt, "completions": rollouts.texts[0]}
            self._folder.append(COMPLETIONS, json.dumps(line | {"rewards": rewards}))


def _sequences_of(places: Indices, each: int) -> list[int]:
    return [place * each + number for place in places.tolist() for number in range(each)]


def _joined(shares: list[tuple[Indices, _Rollouts | None]], each: int) -> _Rollouts:
    """In the step's order, from each rank's prompts and what came of them."""
    order = np.concatenate([places for places, _ in shares]).argsort()
    parts = [own for _, own in shares if own]
    completions = [completion for part in parts for completion in part.completions]
    texts = [group for part in parts for group in part.texts]
    return _Rollouts(
        [completions[sequence] for sequence in _sequences_of(order, each)],
        [texts[place] for place in order],
        np.concatenate([part.rewards for part in parts], axis=1)[:, order],
        max(part.sampling_seconds for part in parts),
    )


def _example(prompt: NDArray[np.int32], completion: list[int]) -> Example:
    ids = np.concatenate([prompt, completion]).astype(np.int32)
    labels = ids.copy()
    labels[: len(prompt)] = UNTRAINED
    return Example(ids, labels)
