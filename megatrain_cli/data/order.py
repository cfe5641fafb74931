"""Which items each optimizer step takes, by the seed and its number. An item is an example, a pair or a prompt."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count, islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.errors import InputError
from megatrain_cli.quantities import counted
from megatrain_cli.recipe.schema import TrainSettings
from megatrain_cli.recipe.values import Interval

Indices = NDArray[np.int64]
Hashes = NDArray[np.uint64]

_MOST_STEPS = 10**15
# Where each epoch's steps must be counted: epochs are allowed up to this many items in all, within these bounds.
_MOST_ITEMS_COUNTED = 10**7
_EPOCHS_ALWAYS_COUNTED = 100
_MOST_EPOCHS_COUNTED = 100_000
# No epoch has this number, so the turns that a source's items take are unrelated to any epoch's order.
_TURNS = 2**32 - 4


class SourceShare(NamedTuple):
    """How many items a source has, and how many an epoch takes of it, repeats included."""

    size: int
    taken: int


Mixture = tuple[SourceShare, ...]  # empty where an epoch takes every item once


@dataclass(frozen=True)
class Position:
    """How far a run had come when its data was last changed. The defaults are the start of a run."""

    steps_done: int = 0
    epoch: int = 0  # the one under way, counted from 0
    epoch_began: int = 0  # after this step
    seen: Hashes = field(default_factory=lambda: np.empty(0, np.uint64))  # of the items that it has taken


@dataclass(frozen=True)
class StepOrder:
    """The steps of a run from `start` on. The epoch under way there takes only the items that it has not seen."""

    lengths: Indices  # the items' tokens
    settings: TrainSettings
    shuffle: bool
    mixture: Mixture = ()
    start: Position = field(default_factory=Position)
    hashes: Hashes | None = None  # of the items. `position_after` needs them, as does a `start` within an epoch
    _ends: list[int] = field(default_factory=list, init=False)  # the last step of each epoch that has been counted

    def steps(self, after: int | None = None) -> Iterator[Indices]:
        """The items of each step, from the one that follows the step `after` to the run's last."""
        done = self.start.steps_done
        steps = (step for epoch in count(self.start.epoch) for step in self._steps_of(epoch))
        return islice(steps, 0 if after is None else after - done, self.total_steps - done)

    @cached_property
    def total_steps(self) -> int:
        """Refuses a number that is too large to count."""
        settings = self.settings
        total = self._steps_of_epochs() if settings.max_steps is None else settings.max_steps
        if total > _MOST_STEPS:
            key = "train.epochs" if settings.max_steps is None else "train.max_steps"
            raise InputError(f"{key} makes {total:,} steps, and a run may have {_MOST_STEPS:,}. Lower it.")
        if total <= self.start.steps_done:
            raise no_step_left(self.start.steps_done, settings)
        return total

    def is_due(self, every: Interval, step: int) -> bool:
        """Whether an interval ends with this step."""
        if isinstance(every, int):
            return step % every == 0
        return self._end_of(self._epoch_of(step)) == step

    def times_due(self, every: Interval, steps: range) -> int:
        """How many of these steps end an interval or are the last. Past very many unequal epochs, an estimate."""
        if not steps:
            return 0
        if isinstance(every, int):
            return 1 + (steps[-1] - 1) // every - (steps[0] - 1) // every
        first = self._epoch_of(steps[0])
        epoch_steps = self._end_of(first + 1) - self._end_of(first)
        if len(steps) > _EPOCHS_ALWAYS_COUNTED * epoch_steps and not self._has_equal_epochs:
            return 1 + len(steps) // epoch_steps
        return 1 + self._epoch_of(steps[-1]) - first

    def epochs_after(self, step: int) -> float:
        """How many epochs are done, with the share of the steps of the one under way."""
        epoch = self._epoch_of(step + 1)
        began = self._end_of(epoch - 1)
        return epoch + (step - began) / (self._end_of(epoch) - began)

    def position_after(self, step: int) -> Position:
        assert self.hashes is not None
        epoch = self._epoch_of(step + 1)
        is_first = epoch == self.start.epoch
        began = self._end_of(epoch - 1)
        taken = islice(self._steps_of(epoch), step - max(began, self.start.steps_done))
        seen = [self.start.seen if is_first else self.hashes[:0], *(self.hashes[items] for items in taken)]
        return Position(step, epoch, began, np.concatenate(seen))

    def _steps_of_epochs(self) -> int:
        epochs = self.settings.epochs
        limit = max(_EPOCHS_ALWAYS_COUNTED, min(_MOST_EPOCHS_COUNTED, _MOST_ITEMS_COUNTED // self._epoch_items))
        if epochs > limit and not self._has_equal_epochs:
            raise InputError(
                f"train.epochs is {epochs:,}. With train.batch_tokens each epoch's steps must be counted "
                f"first, which is done for up to {limit:,} epochs of this data. Set train.max_steps instead."
            )
        whole = int(epochs)
        if whole < self.start.epoch:
            return 0
        before = self._end_of(whole - 1)
        if whole == epochs:
            return before
        last = self._end_of(whole) - before
        # As transformers rounds it, which matters where the product is within an error of a whole number.
        return before + math.ceil(epochs * last) - whole * last

    @cached_property
    def _epoch_items(self) -> int:
        return sum(share.taken for share in self.mixture) or len(self.lengths)

    @cached_property
    def _has_equal_epochs(self) -> bool:
        """Whether all epochs but the one under way at `start` have the same number of steps."""
        if self.settings.batch_tokens is None:
            return True
        if any(share.taken % share.size for share in self.mixture):
            return False
        return not self.shuffle or self.settings.batch_tokens >= int(self.lengths[self.pool(0)].sum())

    def _end_of(self, epoch: int) -> int:
        """The number of an epoch's last step. The epoch before that of `start` is the earliest that is known."""
        index = epoch - self.start.epoch
        if index < 0:
            return self.start.epoch_began
        if index > 1 and self._has_equal_epochs:
            first = self._end_of(self.start.epoch)
            return first + index * (self._end_of(self.start.epoch + 1) - first)
        while len(self._ends) <= index:
            steps = self._count_steps(self.start.epoch + len(self._ends))
            self._ends.append(steps + (self._ends[-1] if self._ends else self.start.steps_done))
        return self._ends[index]

    def _count_steps(self, epoch: int) -> int:
        if self.settings.batch_tokens is None and not self._is_begun(epoch):  # which needs no shuffling
            return -(-self._epoch_items // self.settings.batch_size)
        return sum(1 for _ in self._steps_of(epoch))

    def _is_begun(self, epoch: int) -> bool:
        return epoch == self.start.epoch and len(self.start.seen) > 0

    def _epoch_of(self, step: int) -> int:
        first = self.start.epoch
        first_end = self._end_of(first)
        if step > first_end and self._has_equal_epochs:
            return first + 1 + (step - first_end - 1) // (self._end_of(first + 1) - first_end)
        while self._ends[-1] < step:
            self._end_of(first + len(self._ends))
        return first + bisect_left(self._ends, step)

    def _steps_of(self, epoch: int) -> Iterator[Indices]:
        return cut_into_steps(self.items_of(epoch), self.lengths, self.settings)

    def items_of(self, epoch: int) -> Indices:
        """The items that an epoch takes from `start` on, in order."""
        items = self.pool(epoch)
        if self.shuffle:
            items = items[_permutation(len(items), self.settings.seed, epoch)]
        if self._is_begun(epoch):
            assert self.hashes is not None
            items = items[_are_beyond(self.hashes[items], self.start.seen)]
        return items

    def pool(self, epoch: int) -> Indices:
        """An epoch's items, source by source. For a weight's fraction, a source's items take turns over the epochs."""
        if not self.mixture:
            return np.arange(len(self.lengths))
        parts = []
        first = 0
        for size, taken in self.mixture:
            times, extra = divmod(taken, size)
            turns = (epoch * extra % size + np.arange(extra)) % size
            if self.shuffle and extra:
                turns = _permutation(size, self.settings.seed, _TURNS, first)[turns]
            parts += [first + np.tile(np.arange(size), times), first + turns]
            first += size
        return np.concatenate(parts)


def no_step_left(steps_done: int, settings: TrainSettings) -> InputError:
    key = "train.epochs" if settings.max_steps is None else "train.max_steps"
    return InputError(
        f"The run has trained {counted(steps_done, 'step')}, and {key} asks for no more, so the amendment would do "
        f"nothing. Raise {key}, which counts from the run's beginning."
    )


def item_hashes(examples: Hashes) -> Hashes:
    """A hash of each item, from its examples' as [items, examples an item]. A pair's halves may not be swapped."""
    factors = 2 * np.arange(examples.shape[1], dtype=np.uint64) + 1
    hashes: Hashes = (examples * factors).sum(1, dtype=np.uint64)
    return hashes


def _permutation(size: int, *seed: int) -> Indices:
    # numpy promises that a bit generator's raw output never changes. It makes no such promise for `permutation`.
    return np.random.PCG64(seed).random_raw(size).argsort(kind="stable")


def _are_beyond(hashes: Hashes, seen: Hashes) -> NDArray[np.bool_]:
    """Flags all of `hashes` but the first occurrences of each, as many as `seen` has of it."""
    by_hash = hashes.argsort(kind="stable")
    ordered = hashes[by_hash]
    earlier = np.arange(len(ordered)) - np.searchsorted(ordered, ordered)
    seen = np.sort(seen)
    flags = np.empty(len(hashes), dtype=bool)
    flags[by_hash] = earlier >= np.searchsorted(seen, ordered, side="right") - np.searchsorted(seen, ordered)
    return flags


def cut_into_steps(order: Indices, lengths: Indices, settings: TrainSettings) -> Iterator[Indices]:
    """The items in this order, a step at a time."""
    tokens_before = np.concatenate([[0], np.cumsum(lengths[order])])
    start = 0
    while start < len(order):
        if settings.batch_tokens is None:
            stop = start + settings.batch_size
        else:
            fitting = np.searchsorted(tokens_before, tokens_before[start] + settings.batch_tokens, side="right") - 1
            stop = max(int(fitting), start + 1)
        yield order[start:stop]
        start = stop
