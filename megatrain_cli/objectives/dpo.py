"""Direct preference optimization. Pair i is examples 2i, the chosen answer, and 2i + 1, the rejected one.

An example's score is the sum of its trained tokens' log-probabilities. The reference model's scores are taken once,
before the first step, so no second model is held. They are kept in the run folder: see docs/reference/formats.md.
"""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import logsigmoid

from megatrain_cli.checkpoint.native import checksum
from megatrain_cli.data.examples import Examples
from megatrain_cli.data.packing import MicroBatch, examples_of_trained_tokens, most_packed_tokens
from megatrain_cli.distributed.ranks import add_up
from megatrain_cli.engine.token_loss import HeadRequest, TokenLoss
from megatrain_cli.errors import RunError
from megatrain_cli.events import Notice, Progress, Report
from megatrain_cli.objectives.base import InitialWeights, Objective, StepBatch
from megatrain_cli.objectives.batcher import Indices, shortest
from megatrain_cli.run_files import REFERENCE_SCORES
from megatrain_cli.run_folder.folder import RunFolder

Scores = NDArray[np.float64]

_SCORES_FORMAT = {"format": "megatrain reference scores", "format_version": 1}
_SAVING_SECONDS = 60


def _margins(scores: Tensor, reference: Tensor, beta: float) -> Tensor:
    gains = scores - reference
    return beta * (gains[0::2] - gains[1::2])


def _summed_metrics(margins: Tensor) -> dict[str, float]:
    return {
        "loss": -float(logsigmoid(margins).sum()),
        "accuracy": float((margins > 0).sum()),
        "margin": float(margins.sum()),
    }


class ExampleScores(TokenLoss):
    """Sums the log-probabilities of each example. It does so in fp64, so that the order of adding is of no account."""

    def __init__(self, token_examples: NDArray[np.int64], device: torch.device) -> None:
        self.token_examples = torch.from_numpy(token_examples).to(device, non_blocking=True)
        self.sums = torch.zeros(int(token_examples.max(initial=-1)) + 1, dtype=torch.float64, device=device)

    def __call__(self, log_probabilities: Tensor, span: slice) -> Tensor:
        self.sums.index_add_(0, self.token_examples[span], log_probabilities.detach().double())
        return self.sums.new_zeros(())


class PreferenceLoss(TokenLoss):
    """DPO's loss. A pair must lie within one pass, so that all of it is scored before any token's gradient is due."""

    compares_scores = True

    def __init__(
        self, token_examples: NDArray[np.int64], reference: Scores, beta: float, pairs: int, device: torch.device
    ) -> None:
        """`token_examples` has each trained token's example. `pairs` counts those of all ranks."""
        self._scores = ExampleScores(token_examples, device)
        self.head = HeadRequest(scoring_pass=self._scores)
        self._beta = beta
        self._pairs = pairs
        self._reference = torch.from_numpy(reference).to(device, non_blocking=True)
        self._pair_tokens = torch.from_numpy(np.bincount(token_examples // 2)).to(device, non_blocking=True)

    def margins(self) -> Tensor:
        return _margins(self._scores.sums, self._reference, self._beta)

    def __call__(self, log_probabilities: Tensor, span: slice) -> Tensor:
        """Each token carries an equal share of its pair's loss, and the slope of that loss."""
        examples = self._scores.token_examples[span]
        margins = self.margins()
        pairs = examples // 2
        signs = 2 * (examples % 2) - 1
        shares = -logsigmoid(margins) / self._pair_tokens
        slopes = signs * self._beta * torch.sigmoid(-margins)[pairs]
        return (shares[pairs] + slopes * (log_probabilities - log_probabilities.detach())).sum() / self._pairs


class DpoObjective(Objective):
    # Of the training pairs, then of any that are held out. Only `profile --trace` goes without.
    _reference_scores: tuple[Scores, ...] = ()

    def prepare(self, rows: Indices) -> Callable[[int], StepBatch]:
        examples = self.data.train
        local = _examples_of(rows[self.batcher.share_of(rows)])
        packed, local_passes = self._pack_whole_pairs(examples, local)
        token_examples = examples_of_trained_tokens(packed)
        reference = self._reference_scores[0][local] if self._reference_scores else np.zeros(len(local))

        def make_batch(step: int) -> StepBatch:
            def results() -> dict[str, float]:
                totals = add_up(self.ranks.main.gather(_summed_metrics(loss.margins())))
                return {name: total / len(rows) for name, total in totals.items() if name != "loss"}

            filler = shortest(examples, _examples_of(rows))
            micro_batches, passes = self.batcher.in_equal_passes(packed, filler, local_passes)
            loss = PreferenceLoss(token_examples, reference, self.settings.effective_beta, len(rows), self.device.torch)
            return StepBatch(micro_batches, passes, loss, examples.lengths[local].tolist(), results)

        return make_batch

    def _pack_whole_pairs(self, examples: Examples, indices: Indices) -> tuple[list[MicroBatch], list[slice]]:
        """The micro-batches, and passes that split no pair."""
        lengths = examples.lengths[indices]
        micro_batches: list[MicroBatch] = []
        passes = []
        start = 0
        for stop in range(2, len(indices) + 1, 2):
            with_next_pair = most_packed_tokens(lengths[start : stop + 2], self.batcher.execution.packing)
            if stop == len(indices) or with_next_pair > self.batcher.placement.pass_tokens:
                packed = self.batcher.pack([examples[index] for index in indices[start:stop]], first=start)
                passes.append(slice(len(micro_batches), len(micro_batches) + len(packed)))
                micro_batches += packed
                start = stop
        return micro_batches, passes

    def evaluate(self, rows: Indices) -> dict[str, float]:
        examples = self.data.held_out
        assert examples is not None
        scores = torch.from_numpy(self._score(examples, rows))
        reference = torch.from_numpy(self._reference_scores[1][_examples_of(rows)])
        totals = _summed_metrics(_margins(scores, reference, self.settings.effective_beta))
        return {name: total / (len(examples) // 2) for name, total in totals.items()}

    def prepare_reference(self, initial: InitialWeights, folder: RunFolder) -> None:
        splits = [(_fingerprint_of(initial.identity, split.summary.fingerprint), split) for split in self.data.splits]
        stored = self.ranks.on_rank_zero(lambda: _read_scores(folder, self.report))
        known = {key: stored.get(key, np.empty(0)) for key, _ in splits}
        lacking = {key: split for key, split in splits if len(known[key]) < len(split)}
        if not lacking:
            self.report(Notice("Reusing the pairs' scores under the starting weights."))
        elif not initial.are_loaded:
            initial.load(self.model_state, "Some pairs have no score under the starting weights in this run's folder")
        for key, split in lacking.items():
            for so_far in self._score_the_rest(split, known[key]):
                known[key] = so_far
                if self.ranks.is_rank_zero:
                    _write_scores(folder, known)
        self._reference_scores = tuple(known[key] for key, _ in splits)

    def _score_the_rest(self, examples: Examples, known: Scores) -> Iterator[Scores]:
        """Yields the scores so far now and then, since this may outlast a scheduler's time limit, and at last all."""
        task = "Scoring pairs" if examples is self.data.train else "Scoring held-out pairs"
        lengths = examples.lengths.reshape(-1, 2).sum(1)
        scores = np.empty(len(examples))
        scores[: len(known)] = known
        first = len(known) // 2
        saved_at = time.monotonic()
        for done, pairs in self.batcher.in_rounds(lengths[first:]):
            if done and time.monotonic() - saved_at > _SAVING_SECONDS:
                yield scores[: 2 * (first + done)]
                saved_at = time.monotonic()
            self.report(Progress(task, first + done, len(lengths), unit="pairs"))
            found = self._score(examples, first + pairs) if len(pairs) else np.empty(0)
            for indices, values in self.ranks.main.gather((_examples_of(first + pairs), found)):
                if not np.isfinite(values).all():
                    row = examples.place(int(indices[~np.isfinite(values)][0]))
                    raise RunError(
                        f"{row}: this pair has no finite score under the starting weights. Remove the row, check the "
                        "weights, or set train.precision=fp32."
                    )
                scores[indices] = values
        self.report(Progress(task, len(lengths), len(lengths), unit="pairs"))
        yield scores

    def _score(self, examples: Examples, pairs: Indices) -> Scores:
        held_out = examples is not self.data.train
        micro_batches = self.batcher.pack([examples[index] for index in _examples_of(pairs)], held_out=held_out)
        scores = ExampleScores(examples_of_trained_tokens(micro_batches), self.device.torch)
        self.engine.evaluate(micro_batches, scores, as_in_training=not held_out)
        return scores.sums.cpu().numpy()


def _examples_of(pairs: Indices) -> Indices:
    return np.stack([2 * pairs, 2 * pairs + 1], axis=1).ravel()


def _fingerprint_of(model: Mapping[str, object], tokens_fingerprint: str) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps([model, tokens_fingerprint], sort_keys=True).encode())


def _write_scores(folder: RunFolder, scores: dict[str, Scores]) -> None:
    values = np.concatenate(list(scores.values())).astype("<f8").tobytes()
    counts = {fingerprint: len(of_split) for fingerprint, of_split in scores.items()}
    header = _SCORES_FORMAT | {"counts": counts, "checksum": checksum(json.dumps(counts).encode() + values)}
    folder.write(REFERENCE_SCORES, json.dumps(header).encode() + b"\n" + values)


def _read_scores(folder: RunFolder, report: Report) -> dict[str, Scores]:
    """The stored scores, by fingerprint. What cannot be trusted is left out, to be scored again."""
    path = folder.path / REFERENCE_SCORES
    if not path.exists():
        return {}
    line, _, values = path.read_bytes().partition(b"\n")
    with suppress(ValueError, LookupError, TypeError):
        header = json.loads(line)
        counts = header["counts"]
        known = {key: header[key] for key in _SCORES_FORMAT} == _SCORES_FORMAT
        if known and header["checksum"] == checksum(json.dumps(counts).encode() + values):
            parts = np.split(np.frombuffer(values, "<f8"), np.cumsum(list(counts.values()))[:-1])
            return dict(zip(counts, parts, strict=True))
    report(Notice(f"{path} is damaged, or of a newer format, so the pairs are scored again.", warning=True))
    return {}


OBJECTIVE = DpoObjective
