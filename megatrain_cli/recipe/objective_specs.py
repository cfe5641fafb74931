"""The table of objectives: all that the recipe, the data, the planner and the display need to know of each.

The objective NAME is implemented by `objectives/NAME.py`, which needs torch and is imported only to train.
"""

from dataclasses import dataclass
from typing import Literal

# What a row holds: something to imitate, a prompt with a chosen and a rejected answer, or a prompt alone.
RowKind = Literal["examples", "pairs", "prompts"]


@dataclass(frozen=True)
class ObjectiveSpec:
    rows: RowKind = "examples"  # one that has the key `rows` also takes prompts. `ObjectiveSettings.spec` says which
    # The keys under `objective` that it reads. It is a mistake to set any other.
    keys: tuple[str, ...] = ()
    default_lr: float | None = None  # None: the schema's
    default_beta: float = 0.0
    needs_beta: bool = False  # with a beta of 0 it would learn nothing
    # What it keeps of the starting model: each row's score, or a copy of the weights if beta is above 0.
    reference: Literal["scores", "weights"] | None = None
    # A token's gradient depends on other tokens' scores, so the head runs twice. See `HeadRequest.scoring_pass`.
    scores_first: bool = False
    # The loss is the model's own, with its dropout and its experts' balancing term. A loss that compares a
    # sequence's scores from several calls must do without both.
    is_language_modeling: bool = False
    final_metrics: tuple[str, ...] = ()  # those that summary.json repeats from the last step, beside the loss
    headline: Literal["loss", "reward"] = "loss"  # the metric that sums a run up

    @property
    def samples(self) -> bool:
        """Whether each step begins by generating the sequences that it trains on."""
        return self.rows == "prompts"

    @property
    def examples_per_row(self) -> int:
        return 2 if self.rows == "pairs" else 1


OBJECTIVES = {
    "sft": ObjectiveSpec(is_language_modeling=True),
    "dpo": ObjectiveSpec(
        rows="pairs",
        keys=("beta",),
        default_lr=1e-6,
        default_beta=0.1,
        needs_beta=True,
        reference="scores",
        scores_first=True,
        final_metrics=("accuracy", "margin"),
    ),
    "grpo": ObjectiveSpec(
        rows="prompts",
        keys=(
            *("beta", "rewards", "group_size", "max_new_tokens", "temperature"),
            *("scale_rewards", "mask_cut_off", "updates", "clip_ratio", "clip_ratio_high"),
        ),
        default_lr=1e-6,
        reference="weights",
        final_metrics=("reward",),
        headline="reward",
    ),
    "distill": ObjectiveSpec(
        keys=(
            *("teacher", "teacher_base", "teacher_revision", "teacher_init", "teacher_overrides"),
            *("rows", "max_new_tokens", "temperature"),
        ),
    ),
}


def objectives_for(rows: RowKind) -> str:
    """The names of the objectives that train on this kind of row alone, for a message."""
    return " or ".join(name for name, spec in OBJECTIVES.items() if spec.rows == rows and "rows" not in spec.keys)


def setting_for(rows: RowKind) -> str:
    """What a recipe needs to train on this kind of row, for a message that does not know the recipe's objective."""
    to_distil = "" if rows == "pairs" else f" (to distil, objective.rows={rows})"
    return f"objective.name={objectives_for(rows)}{to_distil}"
