"""Measures an alignment or distillation run's starting model and export on its held-out rows, in plain transformers.

    megatrain train demo-dpo && python -m scripts.validate.check_alignment runs/demo-dpo
    megatrain train demo-distill && python -m scripts.validate.check_alignment runs/demo-distill

Exits 1 unless the export does better.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
from torch.distributions import Categorical, kl_divergence
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from megatrain_cli.data.examples import UNTRAINED, Examples
from megatrain_cli.data.load import load_data
from megatrain_cli.data.row_kind import with_row_kind
from megatrain_cli.generation.stopping import StopTokens
from megatrain_cli.models.source.config import locate_model
from megatrain_cli.objectives.rewards.builtin import read_completion
from megatrain_cli.objectives.rewards.scoring import Rewards
from megatrain_cli.recipe.load import load_recipe
from megatrain_cli.recipe.schema import ObjectiveSettings


def answer_scores(model: Any, examples: Examples) -> torch.Tensor:
    scores = []
    for index in range(len(examples)):
        ids, labels = (torch.tensor(array).long() for array in (examples[index].input_ids, examples[index].labels))
        scores.append(-model(input_ids=ids[None], labels=labels[None]).loss * (labels[1:] != UNTRAINED).sum())
    return torch.stack(scores)


def without_padding(tokens: list[int], ending: StopTokens) -> list[int]:
    stops = (index + 1 for index, token in enumerate(tokens) if token in ending.stop_ids)
    return tokens[: next(stops, len(tokens))]


def mean_reward(model: Any, ending: StopTokens, examples: Examples, settings: ObjectiveSettings) -> float:
    torch.manual_seed(0)
    options = {"do_sample": True, "temperature": settings.temperature, "top_k": 0, "top_p": 1.0}
    groups = []
    for index in range(len(examples)):
        ids = torch.tensor(examples[index].input_ids).long().expand(settings.group_size, -1)
        tokens = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=settings.max_new_tokens, **options
        )
        completions = [without_padding(row, ending) for row in tokens[:, ids.shape[1] :].tolist()]
        groups.append([read_completion(examples[index].input_ids, row, ending) for row in completions])
    rows = [examples.prompt_row(index) for index in range(len(examples))]
    rewards = Rewards(settings.rewards, examples.summary.column_names, ending)
    return float(rewards.total(rewards.score(rows, groups)).mean())


def mean_divergence(teacher: Any, model: Any, examples: Examples) -> float:
    """KL(teacher || model), over the trained tokens."""
    divergences = []
    for index in range(len(examples)):
        ids, labels = (torch.tensor(array).long() for array in (examples[index].input_ids, examples[index].labels))
        logits = [each(input_ids=ids[None, :-1]).logits[0, labels[1:] != UNTRAINED] for each in (teacher, model)]
        width = min(each.shape[1] for each in logits)
        divergences.append(kl_divergence(*(Categorical(logits=each[:, :width]) for each in logits)))
    return float(torch.cat(divergences).mean())


def load_plainly(path: str | Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, use_kernels=False)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, help="a finished run's folder")
    run = parser.parse_args().run
    disable_progress_bar()
    recipe = load_recipe(str(run / "recipe.yaml"), [])
    recipe = with_row_kind(recipe, lambda _: None)
    source = locate_model(recipe.model)
    examples = load_data(recipe, source.folder, source.config.get_text_config().vocab_size, lambda _: None).held_out
    if examples is None or recipe.objective.name == "sft" or recipe.objective.rows == "prompts":
        parser.error("that is no run of DPO, of GRPO or of distillation on examples, with held-out rows")
    models = [load_plainly(path) for path in (recipe.model.path, run / "model")]
    if recipe.objective.teacher is not None:
        teacher = load_plainly(recipe.objective.teacher)
        before, after = (mean_divergence(teacher, model, examples) for model in models)
        count = examples.summary.trained_tokens
        print(f"Over {count:,} tokens, the divergence from the teacher is {before:.4f} before and {after:.4f} after.")
        sys.exit(not after < before)
    if recipe.objective.name == "dpo":
        gaps = [scores[0::2] - scores[1::2] for scores in (answer_scores(model, examples) for model in models)]
        before, after = (float((gap > 0).float().mean()) for gap in gaps)
        print(
            f"Of {len(gaps[0])} pairs, the chosen answer is the likelier in {before:.0%} before and {after:.0%} after."
        )
        print(f"It has gained on the rejected one in {float((gaps[1] > gaps[0]).float().mean()):.0%}.")
    else:
        files = {path.name: path.read_bytes() for path in (run / "model").glob("generation_config.json")}
        ending = StopTokens(source, files)
        before, after = (mean_reward(model, ending, examples, recipe.objective) for model in models)
        count = len(examples) * recipe.objective.group_size
        print(f"Over {count} completions, the mean reward is {before:.3f} before and {after:.3f} after.")
    sys.exit(after <= before)


if __name__ == "__main__":
    main()
