"""What a run's steps add up to, for the planner."""

from itertools import islice

import numpy as np

from megatrain_cli.data.load import Data
from megatrain_cli.data.packing import MOST_PADDED, most_packed_tokens
from megatrain_cli.data.steps import step_indices
from megatrain_cli.plan.job import Workload
from megatrain_cli.recipe.schema import Recipe

# Past this, going through the steps would delay the start, and the worst that could occur is taken instead.
_MOST_STEPS_LISTED = 20_000


def measure_steps(data: Data, recipe: Recipe, packing: bool) -> tuple[int, Workload]:
    """Also returns how many there are."""
    lengths, settings = data.train.lengths, recipe.train
    longest, most_padded = int(lengths.max()), 1 if packing else MOST_PADDED
    too_many = settings.max_steps is not None and settings.max_steps > _MOST_STEPS_LISTED
    steps = islice(step_indices(lengths, settings, recipe.data.shuffle), _MOST_STEPS_LISTED if too_many else None)
    sizes = np.array([(lengths[step].sum(), most_packed_tokens(lengths[step], packing)) for step in steps])
    if not too_many:
        most_tokens = int(sizes[:, 1].max())
    elif settings.batch_tokens is None:
        most_tokens = most_packed_tokens(np.sort(lengths)[-settings.batch_size :], packing)
    else:
        most_tokens = min(max(settings.batch_tokens, longest), int(lengths.sum())) * most_padded
    tokens = int(lengths.sum())
    total_steps = settings.max_steps or len(sizes)
    evaluations = -(-total_steps // (settings.eval_every or total_steps))
    workload = Workload(
        most_tokens=max(most_tokens, data.longest),
        most_padded=most_padded,
        longest_example=data.longest,
        tokens=float(sizes[:, 0].mean()),
        epoch_tokens=tokens,
        trained_share=data.train.summary.trained_tokens / tokens,
        example_length=float(np.square(lengths, dtype=float).sum()) / tokens,
        whole_rows=bool(lengths[lengths == longest].sum() > 0.9 * tokens),
        evaluated_tokens=0 if data.held_out is None else evaluations * int(data.held_out.lengths.sum()),
    )
    return total_steps, workload
