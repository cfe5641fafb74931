"""Which items each optimizer step takes, by the seed and its number, which rank takes each, and what they add up to."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count, islice

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.data.examples import Examples
from megatrain_cli.data.load import Data
from megatrain_cli.data.packing import MOST_PADDED, most_packed_tokens
from megatrain_cli.errors import InputError
from megatrain_cli.plan.job import Workload
from megatrain_cli.recipe.schema import ObjectiveSettings, Recipe, TrainSettings

_MOST_STEPS = 10**15
# Where each epoch's steps must be counted: epochs are allowed up to this many items in all, within these bounds.
_MOST_ITEMS_COUNTED = 10**7
_EPOCHS_ALWAYS_COUNTED = 100
_MOST_EPOCHS_COUNTED = 100_000
# Past these, going through the steps would delay the start, and the worst that could occur is taken instead.
_MOST_STEPS_LISTED = 20_000
_MOST_SEQUENCES_LISTED = 20_000_000
# Listing a few epochs takes less time than loading their data did.
_HALVINGS = 8
_EPOCHS_ALWAYS_LISTED = 10


def step_indices(lengths: NDArray[np.int64], settings: TrainSettings, shuffle: bool) -> Iterator[NDArray[np.int64]]:
    """For each step of the run, the indices of its items. `lengths` are the items' tokens."""
    epochs = range(settings.epochs) if settings.max_steps is None else count()
    orders = (_order(len(lengths), settings.seed, epoch) if shuffle else np.arange(len(lengths)) for epoch in epochs)
    return islice((step for order in orders for step in _cut(order, lengths, settings)), settings.max_steps)


def count_steps(lengths: NDArray[np.int64], settings: TrainSettings, shuffle: bool) -> int:
    """The number of steps that `step_indices` gives. Refuses a number that is too large to count."""
    if settings.max_steps is not None:
        total = settings.max_steps
    elif settings.batch_tokens is None:
        total = settings.epochs * -(-len(lengths) // settings.batch_size)
    elif not shuffle or settings.batch_tokens >= int(lengths.sum()):
        total = settings.epochs * sum(1 for _ in _cut(np.arange(len(lengths)), lengths, settings))
    else:
        limit = max(_EPOCHS_ALWAYS_COUNTED, min(_MOST_EPOCHS_COUNTED, _MOST_ITEMS_COUNTED // len(lengths)))
        if settings.epochs > limit:
            raise InputError(
                f"train.epochs is {settings.epochs:,}. With train.batch_tokens each epoch's steps must be counted "
                f"first, which is done for up to {limit:,} epochs of this data. Set train.max_steps instead."
            )
        total = sum(1 for _ in step_indices(lengths, settings, shuffle))
    if total > _MOST_STEPS:
        key = "train.epochs" if settings.max_steps is None else "train.max_steps"
        raise InputError(f"{key} makes {total:,} steps, and a run may have {_MOST_STEPS:,}. Lower it.")
    return total


def _order(size: int, seed: int, epoch: int) -> NDArray[np.int64]:
    # numpy promises that a bit generator's raw output never changes. It makes no such promise for `permutation`.
    return np.random.PCG64([seed, epoch]).random_raw(size).argsort(kind="stable")


def _cut(order: NDArray[np.int64], lengths: NDArray[np.int64], settings: TrainSettings) -> Iterator[NDArray[np.int64]]:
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


def share_out(tokens: NDArray[np.int64], ranks: int) -> list[NDArray[np.int64]]:
    """For each rank, its indices in `tokens`, in order. The longest item goes first, to the rank with the least."""
    if ranks == 1:
        return [np.arange(len(tokens))]
    loads = [(0, rank) for rank in range(ranks)]
    takers = np.empty(len(tokens), np.int64)
    order = np.argsort(-tokens, kind="stable")
    for index, size in zip(order.tolist(), tokens[order].tolist(), strict=True):
        load, rank = loads[0]
        takers[index] = rank
        heapq.heapreplace(loads, (load + size, rank))
    return [np.flatnonzero(takers == rank) for rank in range(ranks)]


def item_lengths(examples: Examples, objective: ObjectiveSettings) -> NDArray[np.int64]:
    """The greatest length of each sequence that is trained, as [items, sequences an item].

    An item is what a step takes whole: an example, a pair, or a prompt with its group of completions.
    """
    if objective.spec.samples:
        longest = examples.lengths[:, None] + objective.max_new_tokens
        return np.broadcast_to(longest, (len(examples), objective.group_size))
    return examples.lengths.reshape(-1, objective.spec.examples_per_row)


def longest_sequence(data: Data, objective: ObjectiveSettings) -> int:
    return data.longest + objective.max_new_tokens if objective.spec.samples else data.longest


def measure_steps(data: Data, recipe: Recipe, packing: bool, ranks: int) -> tuple[int, Workload]:
    """The number of steps in the run, and their sizes."""
    objective = recipe.objective
    items = item_lengths(data.train, objective)
    lengths = items.ravel()
    tokens = int(lengths.sum())
    longest = int(lengths.max())
    total_steps = count_steps(items.sum(1), recipe.train, recipe.data.shuffle)
    steps = _list_steps(items, recipe, packing, ranks)
    most_tokens = max(steps.packed_tokens)
    if len(steps.packed_tokens) < total_steps:
        most_tokens = _worst_step(items, recipe.train, packing, ranks)
    least_pass = 0
    if objective.spec.scores_first:  # an item's sequences are scored against each other, so they share a pass
        least_pass = int(items.sum(1).max()) if packing else items.shape[1] * longest
    samples = objective.spec.samples
    trained_tokens = len(lengths) * objective.max_new_tokens if samples else data.train.summary.trained_tokens
    workload = Workload(
        most_tokens=max(most_tokens, longest_sequence(data, objective), least_pass),
        most_padded=1 if packing else MOST_PADDED,
        longest_example=longest_sequence(data, objective),
        tokens=float(np.mean(steps.tokens)),
        epoch_tokens=tokens,
        trained_share=trained_tokens / tokens,
        example_length=float(np.square(lengths, dtype=float).sum()) / tokens,
        whole_rows=bool(lengths[lengths == longest].sum() > 0.9 * tokens) and not samples,
        evaluated_tokens=_evaluated_tokens(data, recipe, total_steps, tokens) // ranks,
        prompts=tuple((steps.heaviest.ravel() - objective.max_new_tokens).tolist()) if samples else (),
        least_pass=least_pass,
        others_tokens=float(np.mean(steps.others_tokens)),
        short_lengths=short_lengths(data.train.lengths),  # a completion may end at once
    )
    return total_steps, workload


def short_lengths(lengths: NDArray[np.int64]) -> tuple[float, ...]:
    """The mean length of all examples, then of the shortest that hold half of the tokens, a quarter, and so on."""
    sizes, counts = np.unique(lengths, return_counts=True)
    tokens = np.cumsum(sizes * counts, dtype=np.int64)
    examples = np.cumsum(counts)
    shares = tokens[-1] / 2 ** np.arange(_HALVINGS)
    return tuple((shares / np.interp(shares, [0, *tokens], [0, *examples])).tolist())


@dataclass
class _StepSizes:
    """The lists have an entry a step."""

    heaviest: NDArray[np.int64]  # the lengths in the largest share that a rank gets of any step
    tokens: list[int] = field(default_factory=list)  # of the busiest rank
    others_tokens: list[int] = field(default_factory=list)  # of the other ranks together
    packed_tokens: list[int] = field(default_factory=list)  # the most of any rank, padding included


def _list_steps(items: NDArray[np.int64], recipe: Recipe, packing: bool, ranks: int) -> _StepSizes:
    """The sizes of the run's steps, or of its first ones if there are very many."""
    item_tokens = items.sum(1)
    lists_all = recipe.train.max_steps is None and recipe.train.epochs <= _EPOCHS_ALWAYS_LISTED
    sizes = _StepSizes(heaviest=items[:0])
    sequences = 0
    for step in step_indices(item_tokens, recipe.train, recipe.data.shuffle):
        if not lists_all and (len(sizes.tokens) >= _MOST_STEPS_LISTED or sequences >= _MOST_SEQUENCES_LISTED):
            break
        sequences += len(step) * items.shape[1]
        shares = [items[step[share]] for share in share_out(item_tokens[step], ranks) if len(share)]
        largest = max(shares, key=np.sum)
        sizes.tokens.append(largest.sum())
        sizes.others_tokens.append(item_tokens[step].sum() - largest.sum())
        sizes.packed_tokens.append(int(max(most_packed_tokens(share.ravel(), packing) for share in shares)))
        if largest.sum() > sizes.heaviest.sum():
            sizes.heaviest = largest
    return sizes


def _worst_step(items: NDArray[np.int64], settings: TrainSettings, packing: bool, ranks: int) -> int:
    """The most tokens, padding included, that any order of the items could give a rank in one step."""
    most_padded = 1 if packing else MOST_PADDED
    largest_item = int(items.sum(1).max())
    if settings.batch_tokens is None:
        longest = np.sort(items.ravel())[-settings.batch_size * items.shape[1] :]
        tokens = most_packed_tokens(longest, packing)
    else:
        tokens = min(max(settings.batch_tokens, largest_item), int(items.sum())) * most_padded
    if ranks > 1:  # a share exceeds the mean by less than an item
        tokens = min(tokens, (tokens // ranks + largest_item) * most_padded)
    return tokens


def _evaluated_tokens(data: Data, recipe: Recipe, total_steps: int, epoch_tokens: int) -> int:
    """The tokens that only go forward: in evaluations, and when the starting model scores every row."""
    spec = recipe.objective.spec
    held_out = 0
    if data.held_out is not None:
        lengths = item_lengths(data.held_out, recipe.objective)
        # A held-out prompt gets one completion, and not a group.
        held_out = int(lengths[:, 0].sum() if spec.samples else lengths.sum())
    evaluations = -(-total_steps // (recipe.train.eval_every or total_steps))
    scored = epoch_tokens + held_out if spec.reference == "scores" else 0
    return evaluations * held_out + scored
