"""Checks that a setting ends as near to its baseline's held-out loss as two seeds of the baseline are to each other.

`megatrain train` runs with the baseline, with the baseline and the next seed, and with the setting and the first seed.
All start from the same weights, train on the same rows and are judged on the same held-out rows, so that the seed
changes only the order. One more run, of one step at a rate of 0, gives the starting loss. The figures are printed as
JSON. If the setting is farther from the baseline than the other seed is, the exit status is 1.

Each KEY=VALUE goes to every run.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import snapshot_download
from tokenizers import ByteLevelBPETokenizer
from torch import Tensor
from transformers import Qwen3MoeConfig

from scripts.validate.check_loss_curve import (
    DEFAULT_MODEL,
    HELD_OUT_STEPS,
    draw_batches,
    hold_out,
    read_rows,
    with_weights,
)

MIXTURE = "mixture"
# Many experts and no balancing loss, so that some experts rarely get a token.
MIXTURE_SHAPE: dict[str, Any] = {
    "vocab_size": 4096,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts": 64,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "norm_topk_prob": True,
    "router_aux_loss_coef": 0.0,
}


class Setting(NamedTuple):
    """What is compared: two values of one key."""

    key: str
    baseline: str
    candidate: str
    steps: int  # by default


def find_model(name: str, text: Path, scratch: Path) -> Path:
    """A folder with the model's config and tokenizer, and its weights if it has any."""
    if name == MIXTURE:
        Qwen3MoeConfig(**MIXTURE_SHAPE).save_pretrained(scratch)
        tokenizer = ByteLevelBPETokenizer()
        tokenizer.train(str(text), vocab_size=MIXTURE_SHAPE["vocab_size"], show_progress=False)
        tokenizer.save(str(scratch / "tokenizer.json"))
        return scratch
    if Path(name).is_dir():
        return Path(name)
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))


def write_rows(batches: Tensor, file: Path) -> str:
    file.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in batches.flatten(0, 1).tolist()))
    return str(file)


def write_recipe(options: argparse.Namespace, folder: Path) -> Path:
    source = find_model(options.model, options.text, folder / "source")
    if not (source / "tokenizer.json").is_file():
        sys.exit(f"{options.model} has no tokenizer.json.")
    rows = read_rows(options.text, source, options.length)
    if len(rows) < (needed := 2 * options.held_out):
        sys.exit(f"{options.text} makes {len(rows)} rows of {options.length} tokens, and {needed} are needed.")
    rows, held_out = hold_out(rows, options.held_out // HELD_OUT_STEPS)
    recipe = {
        "model": {"path": str(with_weights(source, folder / "model").resolve())},
        "data": {
            # Just one epoch's rows. From a longer file each seed would take others, and end farther from the rest.
            "path": write_rows(draw_batches(rows, options.steps, options.batch_size, seed=0), folder / "rows.jsonl"),
            "eval_path": write_rows(held_out, folder / "held-out.jsonl"),
            "max_length": options.length,
        },
        "train": {"batch_size": options.batch_size, "max_steps": options.steps, "seed": options.seed},
        "optimizer": {"lr": options.lr},
        "output": {"export": False, "checkpoint_every": None},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return folder / "recipe.yaml"


def train(recipe: Path, name: str, overrides: list[str]) -> float:
    """Returns the held-out loss after the last step."""
    run = recipe.parent / name
    log = recipe.parent / f"{name}.log"
    command = [sys.executable, "-m", "megatrain_cli", "train", str(recipe), *overrides, f"output.dir={run}"]
    with log.open("w") as output:
        if subprocess.run(command, stdout=output, stderr=output, check=False).returncode:
            sys.exit(f"megatrain train failed in the run {name!r}:\n{log.read_text()[-3000:]}")
    loss = float(json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["eval_loss"])
    print(f"{name}: {loss:.6f}", file=sys.stderr, flush=True)
    return loss


def compare(setting: Setting, options: argparse.Namespace, folder: Path) -> dict[str, float]:
    """Returns each run's held-out loss."""
    recipe = write_recipe(options, folder)
    baseline = f"{setting.key}={setting.baseline}"
    runs = {
        "start": [baseline, "optimizer.lr=0", "optimizer.warmup_steps=0", "train.max_steps=1"],
        setting.baseline: [baseline],
        f"{setting.baseline}_other_seed": [baseline, f"train.seed={options.seed + 1}"],
        setting.candidate: [f"{setting.key}={setting.candidate}"],
    }
    with ThreadPoolExecutor(len(runs) if options.together else 1) as pool:
        losses = pool.map(lambda name: train(recipe, name, [*options.overrides, *runs[name]]), runs)
        return dict(zip(runs, losses, strict=True))


def parse_options(setting: Setting, description: str, arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=f"{description}\n{__doc__}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path, help="a file of plain text in UTF-8")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument(
        "--model",
        default=DEFAULT_MODEL,
        help=f"a hub id; a folder, which gets random weights if it has none; or `{MIXTURE}`, a small mixture of "
        "experts with random weights and a tokenizer that is trained on the text. Default: %(default)s",
    )
    parser.add_argument("--lr", type=float, default=1e-5)
    parser.add_argument("--steps", type=int, default=setting.steps)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--length", type=int, default=128, help="tokens in a row")
    parser.add_argument("--held-out", type=int, default=64, metavar="ROWS")
    parser.add_argument("--seed", type=int, default=0, help="the other seed is the next number")
    parser.add_argument("--together", action="store_true", help="start all the runs at once")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new folder to leave the runs and their logs in")
    options = parser.parse_intermixed_args(arguments)
    if options.steps < 2 or options.batch_size < 1 or options.length < 2 or not options.lr > 0:
        parser.error("--steps and --length must be at least 2, --batch-size at least 1, and --lr above 0")
    if options.held_out < 1 or options.held_out % HELD_OUT_STEPS:
        parser.error(f"--held-out must be a positive multiple of {HELD_OUT_STEPS}")
    if any(override.startswith("train.seed=") for override in options.overrides):
        parser.error("use --seed in place of train.seed")
    if not options.text.is_file():
        parser.error(f"there is no file {options.text}")
    if options.keep and options.keep.exists():
        parser.error(f"--keep: {options.keep} exists already")
    return options


def check(setting: Setting, description: str, arguments: list[str] | None) -> int:
    """Returns the exit status."""
    options = parse_options(setting, description, arguments)
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        losses = compare(setting, options, folder)
    _, baseline, candidate, _ = setting
    distance = abs(losses[candidate] - losses[baseline])
    spread = abs(losses[f"{baseline}_other_seed"] - losses[baseline])
    passed = distance <= spread
    figures = {"held_out_loss": losses, f"{candidate}_from_{baseline}": distance, "seed_from_seed": spread}
    print(json.dumps(figures | {"passed": passed}, indent=2))
    return 0 if passed else 1
