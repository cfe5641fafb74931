"""What a run's steps add up to, for the planner."""

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.data.examples import Examples
from megatrain_cli.data.load import Data
from megatrain_cli.data.packing import MOST_PADDED, most_packed_tokens
from megatrain_cli.data.shares import share_out
from megatrain_cli.data.steps import count_steps, step_indices
from megatrain_cli.plan.job import Workload
from megatrain_cli.recipe.schema import ObjectiveSettings, Recipe

# Past these, going through the steps would delay the start, and the worst that could occur is taken instead.
_MOST_STEPS_LISTED = 20_000
_MOST_SEQUENCES_LISTED = 20_000_000
# Listing a few epochs takes less time than loading their data did.
_EPOCHS_ALWAYS_LISTED = 10


def item_lengths(examples: Examples, objective: ObjectiveSettings) -> NDArray[np.int64]:
    """A row for each example, pair or prompt, with the length of each sequence that it trains, at the most."""
    if objective.name == "grpo":
        return np.broadcast_to(
            examples.lengths[:, None] + objective.max_new_tokens, (len(examples), objective.group_size)
        )
    return examples.lengths.reshape(-1, 2 if objective.name == "dpo" else 1)


def longest_sequence(data: Data, objective: ObjectiveSettings) -> int:
    return data.longest + objective.max_new_tokens * (objective.name == "grpo")


def measure_steps(data: Data, recipe: Recipe, packing: bool, ranks: int) -> tuple[int, Workload]:
    """Also returns how many there are."""
    settings = recipe.train
    objective = recipe.objective
    items = item_lengths(data.train, objective)
    sampled = objective.name == "grpo"
    of_items = items.sum(1)
    lengths = items.ravel()
    longest = int(lengths.max())
    most_padded = 1 if packing else MOST_PADDED
    tokens = int(lengths.sum())
    total_steps = count_steps(of_items, settings, recipe.data.shuffle)
    lists_all = settings.max_steps is None and settings.epochs <= _EPOCHS_ALWAYS_LISTED
    listed: list[tuple[int, int, int]] = []
    heaviest = items[:0]
    sequences = 0
    for step in step_indices(of_items, settings, recipe.data.shuffle):
        if not lists_all and (len(listed) >= _MOST_STEPS_LISTED or sequences >= _MOST_SEQUENCES_LISTED):
            break
        sequences += len(step) * items.shape[1]
        shares = [items[step[own]] for own in share_out(of_items[step], ranks) if len(own)]
        largest = max(shares, key=np.sum)
        packed = max(most_packed_tokens(own.ravel(), packing) for own in shares)
        listed.append((largest.sum(), packed, of_items[step].sum()))
        heaviest = largest if sampled and largest.sum() > heaviest.sum() else heaviest
    sizes = np.array(listed)
    too_many = len(listed) < total_steps
    if not too_many:
        most_tokens = int(sizes[:, 1].max())
    elif settings.batch_tokens is None:
        most_tokens = most_packed_tokens(np.sort(lengths)[-settings.batch_size * items.shape[1] :], packing)
    else:
        most_tokens = min(max(settings.batch_tokens, int(of_items.max())), tokens) * most_padded
    if too_many and ranks > 1:  # a share exceeds the mean by less than an item
        most_tokens = min(most_tokens, (most_tokens // ranks + int(of_items.max())) * most_padded)
    evaluations = -(-total_steps // (settings.eval_every or total_steps))
    held_out = 0
    if data.held_out is not None:
        held_out = int(item_lengths(data.held_out, objective)[:, : 1 if sampled else None].sum())
    is_dpo = objective.name == "dpo"
    least_pass = (int(of_items.max()) if packing else 2 * longest) * is_dpo
    workload = Workload(
        most_tokens=max(most_tokens, longest_sequence(data, objective), least_pass),
        most_padded=most_padded,
        longest_example=longest_sequence(data, objective),
        tokens=float(sizes[:, 0].mean()),
        epoch_tokens=tokens,
        trained_share=(len(lengths) * objective.max_new_tokens if sampled else data.train.summary.trained_tokens)
        / tokens,
        example_length=float(np.square(lengths, dtype=float).sum()) / tokens,
        whole_rows=bool(lengths[lengths == longest].sum() > 0.9 * tokens) and not sampled,
        evaluated_tokens=(evaluations * held_out + (tokens + held_out) * is_dpo) // ranks,
        prompts=tuple((heaviest.ravel() - objective.max_new_tokens).tolist()),
        least_pass=least_pass,
        others_tokens=float((sizes[:, 2] - sizes[:, 0]).mean()),
    )
    return total_steps, workload
