"""Which rank takes each of a step's items, and what the steps of a run add up to."""

import heapq
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.data.examples import Examples
from megatrain_cli.data.load import Data
from megatrain_cli.data.mixture import trained_tokens_by_source
from megatrain_cli.data.order import Mixture, StepOrder, item_hashes
from megatrain_cli.data.packing import MOST_PADDED, most_packed_tokens
from megatrain_cli.plan.job import Workload
from megatrain_cli.quantities import counted
from megatrain_cli.recipe.schema import ObjectiveSettings, Recipe, TrainSettings

# Past these, going through the steps would delay the start, and the worst that could occur is taken instead.
_MOST_STEPS_LISTED = 20_000
_MOST_SEQUENCES_LISTED = 20_000_000
_HALVINGS = 8
# Listing a few epochs takes less time than loading their data did.
_EPOCHS_ALWAYS_LISTED = 10
_FEW_STEPS = 10
_ENOUGH_STEPS = 100
_LEAST_BATCH = 4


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
        return np.broadcast_to(longest, (len(examples), objective.completions_per_prompt))
    return examples.lengths.reshape(-1, objective.spec.examples_per_row)


def longest_sequence(data: Data, objective: ObjectiveSettings) -> int:
    return data.longest + objective.max_new_tokens if objective.spec.samples else data.longest


def measure_steps(data: Data, recipe: Recipe, packing: bool, ranks: int) -> tuple[StepOrder, Workload]:
    """The run's steps, and their sizes."""
    objective = recipe.objective
    items = item_lengths(data.train, objective)
    lengths = items.ravel()
    tokens = int(lengths.sum())
    longest = int(lengths.max())
    start = data.history.position
    hashes = item_hashes(data.train.hashes.reshape(len(items), -1)) if len(start.seen) else None
    order = StepOrder(items.sum(1), recipe.train, recipe.data.shuffle, data.mixture, start, hashes)
    in_epoch = order.pool(0) if data.mixture else slice(None)
    epoch_lengths = items[in_epoch].ravel()
    epoch_tokens = int(epoch_lengths.sum())
    steps = _list_steps(items, order, packing, ranks)
    most_tokens = max(steps.packed_tokens)
    if order.start.steps_done + len(steps.packed_tokens) < order.total_steps:
        most_tokens = _worst_step(_with_repeats(items, data.mixture), recipe.train, packing, ranks)
    least_pass = 0
    if objective.spec.scores_first:  # an item's sequences are scored against each other, so they share a pass
        least_pass = int(items.sum(1).max()) if packing else items.shape[1] * longest
    samples = objective.spec.samples
    trained_tokens: float = data.train.summary.trained_tokens
    if samples:
        trained_tokens = len(epoch_lengths) * objective.max_new_tokens
    elif data.mixture:
        trained_tokens = min(epoch_tokens, sum(trained_tokens_by_source(data.train, data.mixture)))
    shortest = data.train.lengths.reshape(len(items), -1)[in_epoch].ravel()  # a completion may end at once
    round_steps = min(objective.updates, order.total_steps)
    workload = Workload(
        most_tokens=max(most_tokens, longest_sequence(data, objective), least_pass),
        most_padded=1 if packing else MOST_PADDED,
        longest_example=longest_sequence(data, objective),
        tokens=float(np.mean(steps.tokens)),
        epoch_tokens=epoch_tokens,
        trained_share=trained_tokens / epoch_tokens,
        example_length=float(np.square(epoch_lengths, dtype=float).sum()) / epoch_tokens,
        whole_rows=bool(lengths[lengths == longest].sum() > 0.9 * tokens) and not samples,
        evaluated_tokens=_evaluated_tokens(data, recipe, order) // ranks,
        prompts=tuple((steps.heaviest.ravel() - objective.max_new_tokens).tolist()) * round_steps if samples else (),
        round_steps=round_steps,
        least_pass=least_pass,
        others_tokens=float(np.mean(steps.others_tokens)),
        short_lengths=short_lengths(shortest),
    )
    return order, workload


def warn_of_few_steps(recipe: Recipe, order: StepOrder, workload: Workload) -> str | None:
    """A warning of a run that is too short to learn much, unless it was asked for in steps or has begun already."""
    train = recipe.train
    steps = order.total_steps
    if steps > _FEW_STEPS or train.max_steps is not None or recipe.provenance.resumed is not None:
        return None
    text = f"This run has only {counted(steps, 'step')}, which is too few updates to learn much."
    tokens = workload.all_tokens * steps / _ENOUGH_STEPS
    items = int(tokens / order.lengths.mean())
    if items < _LEAST_BATCH:
        key = "train.batch_size" if train.batch_tokens is None else "train.batch_tokens"
        return f"{text} Raise train.epochs, lower {key}, or add data."
    smaller = f"train.batch_size={items}" if train.batch_tokens is None else f"train.batch_tokens={int(tokens)}"
    return f"{text} {smaller} would make about {_ENOUGH_STEPS}."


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


def _list_steps(items: NDArray[np.int64], order: StepOrder, packing: bool, ranks: int) -> _StepSizes:
    """The sizes of the run's steps, or of its first ones if there are very many."""
    item_tokens = order.lengths
    lists_all = order.settings.max_steps is None and order.settings.epochs <= _EPOCHS_ALWAYS_LISTED
    sizes = _StepSizes(heaviest=items[:0])
    sequences = 0
    for step in order.steps():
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


def _with_repeats(items: NDArray[np.int64], mixture: Mixture) -> NDArray[np.int64]:
    """Each item, as many times as any epoch takes it."""
    if not mixture:
        return items
    times = np.repeat([-(-share.taken // share.size) for share in mixture], [share.size for share in mixture])
    return np.repeat(items, times, axis=0)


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


def _evaluated_tokens(data: Data, recipe: Recipe, order: StepOrder) -> int:
    """The tokens that only go forward: in evaluations, and when the starting model scores every row."""
    spec = recipe.objective.spec
    held_out = 0
    if data.held_out is not None:
        lengths = item_lengths(data.held_out, recipe.objective)
        # A held-out prompt gets one completion, and not a group.
        held_out = int(lengths[:, 0].sum() if spec.samples else lengths.sum())
    total_steps = order.total_steps
    evaluations = order.times_due(
        recipe.train.eval_every or total_steps, range(order.start.steps_done + 1, total_steps + 1)
    )
    scored = int(order.lengths.sum()) + held_out if spec.reference == "scores" else 0
    return (evaluations + 1) * held_out + scored  # one comes before the first step
