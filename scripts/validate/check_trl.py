"""Trains a few DPO steps here and in TRL, on the same tokens and in fp32, and compares the losses.

    pip install trl && python -m scripts.validate.check_trl

Exits 1 if a step's losses differ by more than 1e-4.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import yaml
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer

STEPS = 4
PAIRS = 4
BETA = 0.1
LR = 1e-5
OVERRIDES = [
    *(f"train.max_steps={STEPS}", f"train.batch_size={PAIRS}", f"objective.beta={BETA}", f"optimizer.lr={LR}"),
    *("data.shuffle=false", "data.eval_fraction=0", "train.precision=fp32", "optimizer.schedule=constant"),
    *("resources.device=cpu", "output.export=false", "output.checkpoint_every=null"),
]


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


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        megatrain("train", "demo-dpo", *OVERRIDES, f"output.dir={folder}/run")
        ours = [json.loads(line)["loss"] for line in Path(folder, "run/metrics.jsonl").read_text().splitlines()]
        name = yaml.safe_load(Path(folder, "run/recipe.yaml").read_text())["model"]["path"]
        pairs = map(json.loads, megatrain("data", "demo-dpo", *OVERRIDES, "--json").splitlines())
        settings = DPOConfig(
            output_dir=f"{folder}/trl",
            max_steps=STEPS,
            per_device_train_batch_size=PAIRS,
            beta=BETA,
            learning_rate=LR,
            lr_scheduler_type="constant",
            train_sampling_strategy="sequential",
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            use_cpu=True,
            bf16=False,
        )
        model, reference = (
            AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_kernels=False) for _ in range(2)
        )
        dataset = Dataset.from_list(list(map(as_trl_has_it, pairs)))
        tokenizer = AutoTokenizer.from_pretrained(name)
        trainer = OnGivenTokens(model, reference, settings, train_dataset=dataset, processing_class=tokenizer)
        trainer.train()
    theirs = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    for step, (loss, trl_loss) in enumerate(zip(ours, theirs, strict=True), 1):
        print(f"step {step}: {loss:.6f} here, {trl_loss:.6f} in TRL")
    sys.exit(any(abs(loss - trl_loss) > 1e-4 for loss, trl_loss in zip(ours, theirs, strict=True)))


if __name__ == "__main__":
    main()
