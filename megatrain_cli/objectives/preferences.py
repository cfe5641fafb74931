"""DPO: pairs, and their scores under the starting weights."""

import time
from collections.abc import Callable, Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from megatrain_cli.data.examples import Example, Examples
from megatrain_cli.data.packing import MicroBatch, examples_of_trained_tokens, most_packed_tokens
from megatrain_cli.distributed.channel import add_up
from megatrain_cli.errors import RunError
from megatrain_cli.events import Notice, Progress
from megatrain_cli.objectives.base import Indices, Objective, StepBatch
from megatrain_cli.objectives.dpo import PreferenceLoss, margins_of, sums_of
from megatrain_cli.objectives.reference_scores import fingerprint_of, read_scores, write_scores
from megatrain_cli.objectives.scores import ExampleScores
from megatrain_cli.run_folder.folder import RunFolder
from megatrain_cli.setup.weight_loader import Origin

Scores = NDArray[np.float64]

_SAVING_SECONDS = 60


class DpoObjective(Objective):
    # Of the training pairs, then of any that are held out. Only a trace goes without.
    _references: tuple[Scores, ...] = ()

    def meet(self, origin: Origin, folder: RunFolder) -> None:
        parts = [own for own in (self._setup.examples, self._setup.held_out) if own is not None]
        keys = [fingerprint_of(origin.identity, part) for part in parts]
        known = self._ranks.on_rank_zero(lambda: read_scores(folder, self._report))
        known = {key: known.get(key, np.empty(0)) for key in keys}
        lacking = {key: part for key, part in zip(keys, parts, strict=True) if len(known[key]) < len(part)}
        if not lacking:
            self._report(Notice("Reusing the pairs' scores under the starting weights."))
        elif not origin.is_loaded:
            origin.load(self._store, "Some pairs have no score under the starting weights in this run's folder")
        for key, part in lacking.items():
            for so_far in self._score_the_rest(part, known[key], held_out=part is not parts[0]):
                known[key] = so_far
                write_scores(folder, known)
        self._references = tuple(known[key] for key in keys)

    def _score_the_rest(self, examples: Examples, known: Scores, *, held_out: bool) -> Iterator[Scores]:
        """Yields those so far now and then, since this may outlast the time that a scheduler allows, and then all."""
        task = f"Scoring {'held-out ' * held_out}pairs"
        lengths = examples.lengths.reshape(-1, 2).sum(1)
        scores = np.empty(len(examples))
        first = len(known) // 2
        saved_at = time.monotonic()
        scores[: len(known)] = known
        for done, own in self.in_rounds(lengths[first:]):
            if done and time.monotonic() - saved_at > _SAVING_SECONDS:
                yield scores[: 2 * (first + done)]
                saved_at = time.monotonic()
            self._report(Progress(task, first + done, len(lengths), unit="pairs"))
            found = self._score(examples, first + own, held_out=held_out) if len(own) else np.empty(0)
            for places, values in self._ranks.main.gather((_halves(first + own), found)):
                if not np.isfinite(values).all():
                    row = examples.place(int(places[~np.isfinite(values)][0]))
                    raise RunError(
                        f"{row}: this pair has no finite score under the starting weights. Remove the row, check the "
                        "weights, or set train.precision=fp32."
                    )
                scores[places] = values
        self._report(Progress(task, len(lengths), len(lengths), unit="pairs"))
        yield scores

    def _score(self, examples: Examples, pairs: Indices, *, held_out: bool) -> Scores:
        batches = self._pack([examples[index] for index in _halves(pairs)], held_out=held_out)
        scores = ExampleScores(examples_of_trained_tokens(batches), self._setup.device.torch)
        self._engine.evaluate(batches, scores)
        return scores.sums.cpu().numpy()

    def prepare(self, indices: Indices) -> Callable[[int], StepBatch]:
        examples = self._setup.examples
        halves = _halves(indices[self._own_places(indices)])
        packed, own_walks = self._pack_in_passes([examples[index] for index in halves], examples.lengths[halves])
        owners = examples_of_trained_tokens(packed)
        reference = self._references[0][halves] if self._references else np.zeros(len(halves))

        def lesson(_: int) -> StepBatch:
            def results() -> dict[str, float]:
                totals = add_up(self._ranks.main.gather(sums_of(loss.margins())))
                return {name: own / len(indices) for name, own in totals.items() if name != "loss"}

            batches, passes = self._in_even_passes(packed, self._shortest(_halves(indices)), own_walks)
            beta = self._settings.effective_beta
            device = self._setup.device.torch
            loss = PreferenceLoss(owners, reference, beta, len(indices), device)
            return StepBatch(batches, loss, examples.lengths[halves].tolist(), passes, results)

        return lesson

    def _pack_in_passes(self, examples: list[Example], lengths: Indices) -> tuple[list[MicroBatch], list[slice]]:
        """No pair is split between two."""
        batches: list[MicroBatch] = []
        passes = []
        start = 0
        packing = self._setup.streamed_model.execution.packing
        for stop in range(2, len(examples) + 1, 2):
            with_next = lengths[start : stop + 2]
            if stop == len(examples) or most_packed_tokens(with_next, packing) > self._placement.pass_tokens:
                own = self._pack(examples[start:stop], first=start)
                passes.append(slice(len(batches), len(batches) + len(own)))
                batches = batches + own
                start = stop
        return batches, passes

    def evaluate(self, indices: Indices) -> dict[str, float]:
        examples = self._setup.held_out
        assert examples is not None
        scores = self._score(examples, indices, held_out=True)
        reference = self._references[1][_halves(indices)]
        margins = margins_of(torch.from_numpy(scores), torch.from_numpy(reference), self._settings.effective_beta)
        return {name: own / (len(examples) // 2) for name, own in sums_of(margins).items()}


def _halves(pairs: Indices) -> Indices:
    return np.stack([2 * pairs, 2 * pairs + 1], axis=1).ravel()
