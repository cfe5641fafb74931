"""Checks that `megatrain train` follows plain PyTorch's loss curve as closely as plain PyTorch's own seeds do.

    python -m scripts.validate.check_loss_curve book.txt --chart curves.png resources.device_memory=8GiB

Three runs in bf16 start from the same weights: the model's own, or random ones if its folder has none. megatrain and
one plain run take the same examples in the same order. A second plain run has another seed, and so another order.
At evenly spaced steps, each run gives its mean training loss since the last such step, and its loss on held-out text.
On both curves, megatrain's root-mean-square distance from the plain run with its seed must be no more than the
distance between the two plain runs. If not, the exit status is 1.

Each KEY=VALUE under `resources` goes to megatrain. It shares the device with the plain runs, which go on meanwhile.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import snapshot_download
from matplotlib.figure import Figure
from numpy.typing import NDArray
from tokenizers import Tokenizer
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, get_cosine_schedule_with_warmup

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"
POINTS = 10
HELD_OUT_STEPS = 4  # the held-out text has as many rows as this many steps
BETAS = (0.9, 0.95)
WEIGHT_DECAY = 0.1
MAX_GRAD_NORM = 1.0
RUNS = ("megatrain", "PyTorch, same seed", "PyTorch, other seed")


@dataclass(frozen=True)
class Training:
    model: Path
    steps: Tensor  # tokens by [step, row, position]
    held_out: Tensor  # tokens by [batch, row, position]
    lr: float

    @property
    def interval(self) -> int:
        """Steps between two points of a curve. The warm-up is one of these long."""
        return len(self.steps) // POINTS


@dataclass(frozen=True)
class Curves:
    losses: list[float]  # of each step
    held_out_losses: list[float]

    def points(self) -> dict[str, NDArray[np.float64]]:
        # Single steps of two seeds differ by how hard their rows are, which would be a spread too wide to fail.
        return {
            "Training loss": np.reshape(self.losses, (POINTS, -1)).mean(axis=1),
            "Held-out loss": np.array(self.held_out_losses),
        }


@dataclass(frozen=True)
class Verdict:
    curve: str
    distance: float  # of megatrain from the plain run with its seed
    spread: float  # between the plain runs

    @property
    def passed(self) -> bool:
        return self.distance <= self.spread  # false for NaN


def read_rows(text: Path, model: Path, length: int) -> Tensor:
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    lines = text.read_text(encoding="utf-8").splitlines(keepends=True)
    pieces = ["".join(lines[start : start + 1000]) for start in range(0, len(lines), 1000)]  # to use every core
    tokens = [token for piece in tokenizer.encode_batch(pieces, add_special_tokens=False) for token in piece.ids]
    return torch.tensor(tokens[: len(tokens) // length * length], dtype=torch.int64).reshape(-1, length)


def draw_batches(rows: Tensor, batches: int, batch_size: int, seed: int) -> Tensor:
    """No row comes twice until all have come once."""
    generator = torch.Generator().manual_seed(seed)
    wanted = batches * batch_size
    order = torch.cat([torch.randperm(len(rows), generator=generator) for _ in range(0, wanted, len(rows))])
    return rows[order[:wanted]].reshape(batches, batch_size, -1)


def hold_out(rows: Tensor, batch_size: int) -> tuple[Tensor, Tensor]:
    """Returns the rows to train on, and held-out batches from all over the text."""
    is_held = torch.zeros(len(rows), dtype=torch.bool)
    is_held[torch.arange(HELD_OUT_STEPS * batch_size) * len(rows) // (HELD_OUT_STEPS * batch_size)] = True
    return rows[~is_held], rows[is_held].unflatten(0, (HELD_OUT_STEPS, batch_size))


def with_weights(model: Path, scratch: Path) -> Path:
    if any(model.glob("*.safetensors")) or any(model.glob("pytorch_model*.bin")):
        return model
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model), dtype=torch.float32).save_pretrained(scratch)
    return scratch


def start_megatrain(training: Training, folder: Path, overrides: list[str]) -> subprocess.Popen[bytes]:
    for name, batches in (("rows.jsonl", training.steps), ("held-out.jsonl", training.held_out)):
        rows = batches.flatten(0, 1).tolist()
        (folder / name).write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    steps, batch_size, length = training.steps.shape
    recipe = {
        "model": {"path": str(training.model)},
        "data": {
            "path": str(folder / "rows.jsonl"),
            "eval_path": str(folder / "held-out.jsonl"),
            "max_length": length,
            "shuffle": False,  # the file is in the seed's order
        },
        "train": {"batch_size": batch_size, "max_steps": steps, "precision": "bf16", "eval_every": training.interval},
        "optimizer": {
            "lr": training.lr,
            "betas": BETAS,
            "weight_decay": WEIGHT_DECAY,
            "max_grad_norm": MAX_GRAD_NORM,
            "schedule": "cosine",
            "warmup_steps": training.interval,
        },
        "output": {"dir": str(folder / "run"), "export": False, "checkpoint_every": None},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    with (folder / "log.txt").open("w") as log:
        command = [sys.executable, "-m", "megatrain_cli", "train", str(folder / "recipe.yaml"), *overrides]
        return subprocess.Popen(command, stdout=log, stderr=log)


def finish_megatrain(process: subprocess.Popen[bytes], folder: Path) -> Curves:
    failed = process.wait()
    log = (folder / "log.txt").read_text()
    if failed:
        sys.exit(f"megatrain train failed:\n{log[-3000:]}")
    print(*re.findall(r"^Plan: .*(?:\n  .*)*", log, re.MULTILINE))
    lines = [json.loads(line) for line in (folder / "run" / "metrics.jsonl").read_text().splitlines()]
    return Curves([line["loss"] for line in lines], [line["eval_loss"] for line in lines if "eval_loss" in line])


def train_plainly(training: Training, device: torch.device) -> Curves:
    model: torch.nn.Module = AutoModelForCausalLM.from_pretrained(
        training.model, dtype=torch.float32, use_kernels=False
    )
    model.to(device)
    groups = [
        {"params": [weight for weight in model.parameters() if weight.ndim > 1], "weight_decay": WEIGHT_DECAY},
        {"params": [weight for weight in model.parameters() if weight.ndim <= 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=training.lr, betas=BETAS)
    schedule = get_cosine_schedule_with_warmup(optimizer, training.interval, len(training.steps))

    def loss_of(batch: Tensor) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16):
            loss: Tensor = model(input_ids=batch, labels=batch, use_cache=False).loss
        return loss

    curves = Curves([], [])
    for step, batch in enumerate(training.steps.to(device), 1):
        model.train()
        loss = loss_of(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        curves.losses.append(loss.item())
        if step % training.interval == 0:
            model.eval()
            with torch.no_grad():
                losses = [loss_of(held_out) for held_out in training.held_out.to(device)]
            curves.held_out_losses.append(torch.stack(losses).mean().item())
    return curves


def judge(ours: Curves, same_seed: Curves, other_seed: Curves) -> list[Verdict]:
    def distance(run: Curves, curve: str) -> float:
        return float(np.sqrt(np.mean((run.points()[curve] - same_seed.points()[curve]) ** 2)))

    return [Verdict(curve, distance(ours, curve), distance(other_seed, curve)) for curve in same_seed.points()]


def print_figures(runs: list[Curves], steps: range, verdicts: list[Verdict]) -> None:
    for verdict in verdicts:
        print(f"\n{verdict.curve}\n\n| Step | {' | '.join(RUNS)} |\n|---|---|---|---|")
        for step, *losses in zip(steps, *(run.points()[verdict.curve] for run in runs), strict=True):
            print(f"| {step} | {' | '.join(f'{loss:.4f}' for loss in losses)} |")
    print()
    for verdict in verdicts:
        print(
            f"{verdict.curve}: megatrain is {verdict.distance:.4f} from PyTorch, whose seeds are {verdict.spread:.4f} "
            f"apart. {'Passed' if verdict.passed else 'FAILED'}."
        )


def draw(runs: list[Curves], steps: range, file: Path) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    losses, gaps = figure.subplots(1, 2)
    styles = [("#1f6fb2", 2.5, 2), ("#f0a030", 0.8, 3), ("#a9b1ba", 1.0, 1)]
    for name, run, (color, width, order) in zip(RUNS, runs, styles, strict=True):
        losses.plot(range(1, len(run.losses) + 1), run.losses, label=name, color=color, linewidth=width, zorder=order)
        gaps.plot(steps, np.subtract(run.held_out_losses, runs[1].held_out_losses), "o-", color=color, markersize=3)
    losses.set(xlabel="Step", title="Training loss")
    losses.legend(frameon=False)
    gaps.set(xlabel="Step", title=f"Held-out loss, less that of {RUNS[1]}")
    figure.savefig(file, dpi=150)


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a file of plain text in UTF-8")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument(
        "--model", type=Path, help=f"a folder with config.json and tokenizer.json. Default: those of {DEFAULT_MODEL}"
    )
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--length", type=int, default=512, help="tokens in a row")
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--seed", type=int, default=0, help="the other seed is the next number")
    parser.add_argument("--chart", type=Path, metavar="PNG")
    options = parser.parse_intermixed_args(arguments)
    if options.steps < POINTS or options.steps % POINTS:
        parser.error(f"--steps must be a multiple of {POINTS}")
    if options.batch_size < 1 or options.length < 2 or options.lr <= 0:
        parser.error("--batch-size must be at least 1, --length at least 2, and --lr above 0")
    if not all(override.startswith("resources.") for override in options.overrides):
        parser.error("only keys under resources may be set: others would not reach the plain runs")
    files = [options.model / name for name in ("config.json", "tokenizer.json")] if options.model else []
    if missing := [file for file in (options.text, *files) if not file.is_file()]:
        parser.error(f"there is no file {missing[0]}")
    if options.chart and not options.chart.parent.is_dir():
        parser.error(f"--chart: there is no folder {options.chart.parent}")
    return options


def main(arguments: list[str] | None = None) -> int:
    options = parse_options(arguments)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source = options.model
        if source is None:  # not into the hub's cache, where weights may lie from some other use
            source = folder / "download"
            snapshot_download(DEFAULT_MODEL, allow_patterns=["config.json", "tokenizer.json"], local_dir=source)
        rows = read_rows(options.text, source, options.length)
        if len(rows) < (needed := 2 * HELD_OUT_STEPS * options.batch_size):
            sys.exit(f"{options.text} makes {len(rows)} rows of {options.length} tokens, and {needed} are needed.")
        rows, held_out = hold_out(rows, options.batch_size)
        model = with_weights(source, folder / "model").resolve()
        trainings = [
            Training(model, draw_batches(rows, options.steps, options.batch_size, seed), held_out, options.lr)
            for seed in (options.seed, options.seed + 1)
        ]
        weights = "its own" if model == source.resolve() else "random"
        print(f"{options.model or DEFAULT_MODEL} with {weights} weights, on {len(rows):,} rows", flush=True)
        process = start_megatrain(trainings[0], folder, options.overrides)
        try:
            plain = [train_plainly(training, device) for training in trainings]
            runs = [finish_megatrain(process, folder), *plain]
        finally:
            process.kill()
            process.wait()
    steps = range(trainings[0].interval, options.steps + 1, trainings[0].interval)
    verdicts = judge(*runs)
    print_figures(runs, steps, verdicts)
    if options.chart:
        draw(runs, steps, options.chart)
    return 0 if all(verdict.passed for verdict in verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
