"""Trains a few steps here and in TRL, on the same tokens and in fp32, and compares them.

    pip install trl && python -m scripts.validate.check_trl [dpo | grpo]

DPO compares the losses. GRPO gives TRL the completions that were sampled here, and both get the functions of
trl_rewards.py. It compares their arguments, the rewards, the losses and the gradients' norms.
Exits 1 if anything differs by more than 1e-4, or by that share if it is above 1.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import yaml
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer

from scripts.validate import trl_rewards

STEPS = 4
PAIRS = 4
BETA = 0.1
LR = 1e-5
GROUP = 4
NEW_TOKENS = 16
# In the order in which each trainer gets them.
WEIGHTS = {"ends_with_the_sum": 2.0, "brevity": 1.0, "repeats_the_question": 0.5, "overlong": 1.0, "note": 1.0}
OVERRIDES = [
    *(f"train.max_steps={STEPS}", f"optimizer.lr={LR}"),
    *("data.shuffle=false", "data.eval_fraction=0", "train.precision=fp32", "optimizer.schedule=constant"),
    *("resources.device=cpu", "output.export=false", "output.checkpoint_every=null"),
]
OF_TRL = {
    "max_steps": STEPS,
    "learning_rate": LR,
    "lr_scheduler_type": "constant",
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": [],
    "use_cpu": True,
    "bf16": False,
}

Figures = Iterator[tuple[str, float, float]]  # a name, its value here, and its value in TRL


def megatrain(*arguments: str) -> str:
    command = [sys.executable, "-m", "megatrain_cli", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def as_trl_has_it(pair: dict[str, Any]) -> dict[str, list[int]]:
    """Up to the last token that is scored: TRL would also score the line break that follows a terminator."""
    answers = {name: [label for label in row["labels"] if label != -100] for name, row in pair.items()}
    start = next(index for index, label in enumerate(pair["chosen"]["labels"]) if label != -100)
    return {"prompt_ids": pair["chosen"]["input_ids"][:start]} | {f"{name}_ids": ids for name, ids in answers.items()}


class OnGivenTokens(DPOTrainer):  # type: ignore[misc]
    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset


class OnGivenCompletions(GRPOTrainer):  # type: ignore[misc]
    completions: list[list[list[int]]]  # of each step

    def _generate_single_turn(self, *_: Any) -> Any:
        return self.completions[self.state.global_step], None, None

    def training_step(self, model: Any, *arguments: Any) -> Any:
        """Also takes the gradient's norm in fp64, since torch's own sum in fp32 is off in the fourth digit."""
        loss = super().training_step(model, *arguments)
        self.norm = math.hypot(*(float(weight.grad.double().norm()) for weight in model.parameters()))
        return loss

    def log(self, logs: dict[str, float], *arguments: Any) -> None:
        super().log(logs | {"grad_norm": self.norm}, *arguments)


def read_lines(path: Path) -> list[Any]:
    return list(map(json.loads, path.read_text().splitlines()))


def model_name(run: Path) -> str:
    return str(yaml.safe_load((run / "recipe.yaml").read_text())["model"]["path"])


def load(name: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_kernels=False)


def logged(run: Path, trainer: Any, names: dict[str, str]) -> Figures:
    """`names` has TRL's name for each of our metrics."""
    theirs = [line for line in trainer.state.log_history if "loss" in line]
    for line, trl_line in zip(read_lines(run / "metrics.jsonl"), theirs, strict=True):
        for name, trl_name in names.items():
            yield f"step {line['step']}, {name}", line[name], trl_line[trl_name]


def compare_dpo(folder: Path) -> Figures:
    overrides = [*OVERRIDES, f"train.batch_size={PAIRS}", f"objective.beta={BETA}"]
    megatrain("train", "demo-dpo", *overrides, f"output.dir={folder}/run")
    name = model_name(folder / "run")
    pairs = map(json.loads, megatrain("data", "demo-dpo", *overrides, "--json").splitlines())
    settings = DPOConfig(
        f"{folder}/trl", per_device_train_batch_size=PAIRS, beta=BETA, train_sampling_strategy="sequential", **OF_TRL
    )
    dataset = Dataset.from_list(list(map(as_trl_has_it, pairs)))
    tokenizer = AutoTokenizer.from_pretrained(name)
    trainer = OnGivenTokens(load(name), load(name), settings, train_dataset=dataset, processing_class=tokenizer)
    trainer.train()
    yield from logged(folder / "run", trainer, {"loss": "loss"})


def compare_grpo(folder: Path) -> Figures:
    system = {"role": "system", "content": "Answer briefly."}
    rows = [
        {
            "prompt": [system, {"role": "user", "content": f"What is {number} + 2?"}],
            "solution": str(number + 2),
            "task": "sum" if number % 2 else "other",
        }
        for number in range(6)
    ]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    entries = [
        {"function": f"{trl_rewards.__file__}:{name}", "style": "trl", "weight": WEIGHTS[name]} for name in WEIGHTS
    ]
    os.environ["NOTES"] = str(folder / "here.jsonl")
    megatrain(
        *("train", "demo-grpo", *OVERRIDES, f"output.dir={folder}/run", f"data.path={folder}/rows.jsonl"),
        *("train.batch_size=2", f"objective.group_size={GROUP}", f"objective.max_new_tokens={NEW_TOKENS}"),
        *("objective.mask_cut_off=true", "objective.scale_rewards=batch", f"objective.rewards={json.dumps(entries)}"),
    )
    arguments = read_lines(folder / "here.jsonl")
    os.environ["NOTES"] = str(folder / "there.jsonl")
    settings = GRPOConfig(
        f"{folder}/trl",
        per_device_train_batch_size=2 * GROUP,
        num_generations=GROUP,
        max_completion_length=NEW_TOKENS,
        mask_truncated_completions=True,
        scale_rewards="batch",
        reward_weights=list(WEIGHTS.values()),
        shuffle_dataset=False,
        **OF_TRL,
    )
    functions = [getattr(trl_rewards, name) for name in WEIGHTS]
    trainer = OnGivenCompletions(load(model_name(folder / "run")), functions, settings, Dataset.from_list(rows))
    trainer.completions = [given["completion_ids"] for given in arguments]
    trainer.train()
    same = sum(ours == theirs for ours, theirs in zip(arguments, read_lines(folder / "there.jsonl"), strict=True))
    yield "steps with the same arguments", same, STEPS
    both_names = zip(WEIGHTS, trainer.reward_func_names, strict=True)
    names = {f"reward/{ours}": f"rewards/{theirs}/mean" for ours, theirs in both_names if ours != "note"}
    names |= {"cut_off": "completions/clipped_ratio"} | {name: name for name in ("reward", "loss", "grad_norm")}
    yield from logged(folder / "run", trainer, names)


def main() -> None:
    comparisons = {"dpo": compare_dpo, "grpo": compare_grpo}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("objective", nargs="?", choices=comparisons, help="Both, unless one is named.")
    chosen = parser.parse_args().objective
    differs = False
    for objective in [chosen] if chosen else comparisons:
        with tempfile.TemporaryDirectory() as folder:
            for name, ours, theirs in comparisons[objective](Path(folder)):
                print(f"{objective}, {name}: {ours:.6f} here, {theirs:.6f} in TRL")
                differs |= not math.isclose(ours, theirs, rel_tol=1e-4, abs_tol=1e-4)
    sys.exit(differs)


if __name__ == "__main__":
    main()
