"""Kills `megatrain train` at random moments, and checks that the same command ends where an unbroken run does.

    python -m scripts.validate.kill_test --kills 100
    python -m scripts.validate.kill_test --kills 20 --disk    # a larger model, with state in resources.disk_dir
    python -m scripts.validate.kill_test --kills 20 --objective grpo
    python -m scripts.validate.kill_test --kills 20 --state compact
    python -m scripts.validate.kill_test --kills 20 --lora

Runs on the CPU, with shuffling, warm-up and dropout on. After each kill, best/ must also score the best logged loss in
plain transformers. Exits 1 at the first difference.
"""

import argparse
import json
import math
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM

STEPS = 12
VOCABULARY = 4096
USED_TOKENS = 256
KEPT = ("best", "earlier-best", "exports")
WEIGHTS = ("model.safetensors", "adapter_model.safetensors")
OBJECTIVES: dict[str, dict[str, Any]] = {
    "sft": {},
    "dpo": {},
    "grpo": {"rewards": ["pattern:^[12]"], "group_size": 4, "max_new_tokens": 6, "beta": 0.1, "updates": 5},
    "distill": {"teacher": "teacher"},
    "distill-prompts": {"name": "distill", "teacher": "teacher", "rows": "prompts", "max_new_tokens": 6},
}


def as_pair(row: dict[str, Any]) -> dict[str, Any]:
    prompt = row["input_ids"][:4]
    answer = row["input_ids"][4:]
    answers = {"chosen": answer, "rejected": answer[:0:-1]}
    return {name: {"input_ids": prompt + ids, "labels": [-100] * 4 + ids} for name, ids in answers.items()}


def write_job(folder: Path, clipping: bool, on_disk: bool, objective: str, state: str, lora: bool) -> Path:
    torch.manual_seed(0)
    shape = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 4}
    if on_disk:  # the state must outweigh the buffers that the disk takes
        shape |= {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 12}
    config = AutoConfig.for_model("llama", vocab_size=VOCABULARY, attention_dropout=0.1, **shape)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "source")
    if "teacher" in OBJECTIVES[objective]:
        config = AutoConfig.for_model("llama", vocab_size=VOCABULARY, **shape | {"num_hidden_layers": 2})
        config.initializer_range = 0.1  # so that its predictions are far from uniform
        AutoModelForCausalLM.from_config(config).save_pretrained(folder / "teacher")
    rng = random.Random(0)
    for name, count in (("rows", STEPS // 2 * 3 - 1), ("held-out", 4)):
        # The model first learns which few tokens occur, which holds for other rows too, and then overfits.
        rows = [{"input_ids": rng.choices(range(USED_TOKENS), k=rng.randint(8, 40))} for _ in range(count)]
        rows = list(map(as_pair, rows)) if objective == "dpo" else rows
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    recipe = {
        "model": {"path": str(folder / "source")},
        "data": {"path": str(folder / "rows.jsonl"), "eval_path": str(folder / "held-out.jsonl"), "shuffle": True},
        "objective": {"name": objective, **OBJECTIVES[objective]},
        "train": {"batch_size": 3, "epochs": 2, "eval_every": 6 if on_disk else 1},
        "optimizer": {
            "lr": 1e-2,
            "warmup_steps": 4,
            "weight_decay": 0.1,
            "max_grad_norm": 1.0 if clipping else None,
            "state": state,
        },
        "resources": {"device": "cpu"},
        "output": {"checkpoint_every": 2, "export_every": 10},
    }
    if lora:
        recipe["lora"] = {"rank": 16, "dropout": 0.1 if objective == "sft" else 0, "also_train": ["lm_head"]}
    (folder / "job.yaml").write_text(json.dumps(recipe))
    if on_disk:
        command = [sys.executable, "-m", "megatrain_cli", "profile", str(folder / "job.yaml"), "--json"]
        plan = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["plan"]
        too_little = plan["host_bytes"] - plan["device_bytes"]
        recipe["resources"] = {
            "device": "cpu",
            "host_memory": f"{too_little >> 20}MiB",
            "disk_dir": str(folder / "state"),
        }
        (folder / "job.yaml").write_text(json.dumps(recipe))
    return folder / "job.yaml"


class Attempt:
    """One start of the command."""

    def __init__(self, recipe: Path, run: Path) -> None:
        self.run = run
        self._log = run.with_suffix(".log")
        with self._log.open("wb") as log:
            command = [sys.executable, "-m", "megatrain_cli", "train", str(recipe), f"output.dir={run}"]
            self._process = subprocess.Popen(command, stdout=log, stderr=log)

    def said(self, text: str) -> bool:
        return text in self._log.read_text()

    def writes(self, name: str) -> bool:
        return self.said("Training ") and (self.run / ".partial" / name).exists()

    def keeps_a_model(self) -> bool:
        return not self.has_trained() and any(map(self.writes, WEIGHTS))

    def has_trained(self) -> bool:
        return (self.run / "checkpoints" / f"step-{STEPS:06d}").exists()

    def kill_after(self, condition: Callable[["Attempt"], bool], seconds: float) -> str | None:
        """Returns what the run was doing, judged by what it left; None if it finished first."""
        while self._process.poll() is None and not condition(self):
            time.sleep(0.001)
        time.sleep(seconds)
        self._process.kill()
        if self._process.wait() != -9:
            self.finish()
            return None
        if not self.said("Training "):
            return "loading" if self.said("Plan:") else "starting"
        if self.keeps_a_model():
            return "keeping a model"
        if self.writes("weights.bin") or any(self.run.glob(".discarded-*")):
            return "saving"
        if (self.run / "summary.json").exists():
            return "exiting"
        return "exporting" if self.has_trained() else "updating"

    def finish(self) -> None:
        if self._process.wait() != 0:
            sys.exit(f"The command exited {self._process.returncode}:\n{self._log.read_text()}")


# What to wait for, and the longest random delay after it. Most of a start is importing, where a kill shows little.
MOMENTS: dict[str, tuple[Callable[[Attempt], bool], float]] = {
    "load": (lambda attempt: attempt.said("Plan:"), 0.15),
    "step": (lambda attempt: attempt.said("Training "), 2.0),
    "save": (lambda attempt: attempt.writes("weights.bin"), 0.3),
    "best": (Attempt.keeps_a_model, 0.04),
    "export": (lambda attempt: attempt.has_trained() and attempt.writes("model.safetensors"), 0.04),
    "adapter": (lambda attempt: attempt.has_trained() and attempt.writes("adapter_model.safetensors"), 0.02),
}


def check_best(job: Path, run: Path, objective: str, lora: bool) -> None:
    """Exits unless best/ is whole, scores what its record says, and is at least as good as each logged evaluation."""
    logged = (run / "metrics.jsonl").read_text().split("\n")[:-1] if (run / "metrics.jsonl").exists() else []
    losses = [
        line[name] for line in map(json.loads, logged) for name in line.keys() & {"initial_eval_loss", "eval_loss"}
    ]
    if not (run / "best").exists():
        # A run with no checkpoint discards it as it starts again. Between two renames, both models lie beside it.
        if any(run.glob("checkpoints/*")) and len(list(run.glob("earlier-best/*"))) < 2:
            sys.exit(f"{run} has a checkpoint, and no best/.")
        return
    loss = json.loads((run / "best" / ".megatrain.json").read_text())["evaluation"]["loss"]
    if loss > min(losses, default=loss):
        sys.exit(f"{run / 'best'} has a loss of {loss}, and the metrics have {min(losses)}.")
    model: Any = AutoModelForCausalLM.from_pretrained(job / "source" if lora else run / "best")
    model = PeftModel.from_pretrained(model, run / "best") if lora else model
    if objective == "sft":
        rows = [
            torch.tensor([json.loads(row)["input_ids"]]) for row in (job / "held-out.jsonl").read_text().splitlines()
        ]
        with torch.no_grad():
            total = sum(model(input_ids=ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in rows)
        if not math.isclose(plain := total / sum(ids.numel() - 1 for ids in rows), loss, rel_tol=1e-5):
            sys.exit(f"{run / 'best'} scores {plain} in plain transformers, and its evaluation gave {loss}.")


def outcome(run: Path) -> dict[str, Any]:
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    last_checkpoint = run / "checkpoints" / f"step-{STEPS:06d}"
    return {
        "lines": [
            [line.get(name) for name in ("step", "loss", "grad_norm", "lr", "tokens", "eval_loss")] for line in lines
        ],
        "weights": (run / "model" / "model.safetensors").read_bytes(),
        "kept models": [path.read_bytes() for kept in KEPT for path in sorted((run / kept).rglob("*.safetensors"))],
        "best step": json.loads((run / "summary.json").read_text())["best_step"],
        "adapter": [path.read_bytes() for path in sorted((run / "adapter").glob("*"))],
        "saved weights": (last_checkpoint / "weights.bin").read_bytes(),
        "moments": (last_checkpoint / "moments.bin").read_bytes(),
        "files": sorted(str(path.relative_to(run)) for path in run.rglob("*")),
    }


def kill_test(
    folder: Path, kills: int, seed: int, on_disk: bool, objective: str, state: str = "full", lora: bool = False
) -> Counter[str]:
    rng = random.Random(seed)
    phases: Counter[str] = Counter()
    unbroken = {}
    for number in range(10 * kills):
        if phases.total() >= kills:
            break
        job = folder / ("unclipped" if number % 2 else "clipped")
        if job not in unbroken:
            job.mkdir()
            Attempt(write_job(job, job.name == "clipped", on_disk, objective, state, lora), job / "unbroken").finish()
            unbroken[job] = outcome(job / "unbroken")
        run = job / f"run-{number}"
        moments = [
            *rng.sample(["load", "step", "step", "save", "save", "best"], k=6),
            "best",
            *(["adapter"] if lora else []),
            "export",
        ]
        for moment in moments[-(kills - phases.total()) :]:
            condition, longest = MOMENTS[moment]
            # On a fast disk a save is over before most delays are, and a short test would never interrupt one.
            if not phases["saving"] and (moment == "save" or phases.total() == kills - 1):
                condition = MOMENTS["save"][0]
                longest = 0.0
            phase = Attempt(job / "job.yaml", run).kill_after(condition, rng.uniform(0, longest))
            if phase is None:
                break
            phases[phase] += 1
            check_best(job, run, objective, lora)
        Attempt(job / "job.yaml", run).finish()
        check_best(job, run, objective, lora)
        if differing := [name for name, value in outcome(run).items() if value != unbroken[job][name]]:
            sys.exit(f"Run {number} differs from the unbroken run in its {' and '.join(differing)}.")
        if on_disk and (" on disk" not in run.with_suffix(".log").read_text() or any((job / "state").iterdir())):
            sys.exit(f"Run {number} had no state on disk, or left some there.")
        shutil.rmtree(run)
        best = f", whose best was step {unbroken[job]['best step']}"
        print(f"run {number} ({job.name}) equals the unbroken run{best}; {phases.total()} kills so far", flush=True)
    return phases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--disk", action="store_true", help="hold RAM so low that state goes to disk")
    parser.add_argument("--objective", choices=OBJECTIVES, default="sft")
    parser.add_argument("--state", choices=["full", "compact"], default="full", help="optimizer.state")
    parser.add_argument("--lora", action="store_true", help="train adapters, and merge them")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        phases = kill_test(
            Path(folder), options.kills, options.seed, options.disk, options.objective, options.state, options.lora
        )
    print(f"{phases.total()} kills, no difference: {dict(phases)}")


if __name__ == "__main__":
    main()
