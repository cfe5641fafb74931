"""Times generation, DPO beside SFT on the same rows, and a whole GRPO step, on a shape with random weights.

    python -m scripts.benchmarks.alignment qwen2.5-7b generate dpo grpo resources.device_memory=24GiB

Prompts have 128 tokens. Generation and GRPO make 256 more for each of 512 sequences, and no token stops them.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from scripts.benchmarks.shapes import ROW_TOKENS, SHAPES, Shape, shape_of
from scripts.benchmarks.train import GIB, WARM_UP_STEPS, watch, write_recipe

PROMPT = 128
GROUP = 8
MEGATRAIN = [sys.executable, "-m", "megatrain_cli"]


def write_rows(path: Path, rows: list[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def train(folder: Path, name: str, overrides: list[str]) -> tuple[list[dict[str, Any]], list[float], float]:
    """The metrics, the seconds of the steps after those that warm up, and the GPU's peak in GiB."""
    metrics = folder / name / "metrics.jsonl"
    watched = watch(
        [*MEGATRAIN, "train", str(folder / "recipe.yaml"), f"output.dir={metrics.parent}", *overrides], metrics
    )
    if watched.exit_status:
        sys.exit(watched.exit_status)
    return list(map(json.loads, metrics.read_text().splitlines())), watched.step_seconds(), watched.gpu_peak / GIB


def generate(folder: Path, shape: Shape, options: argparse.Namespace) -> dict[str, Any]:
    ids = np.random.default_rng(0).integers(shape.vocab_size, size=(options.sequences, PROMPT)).tolist()
    prompts = write_rows(folder / "prompts.jsonl", [{"input_ids": row} for row in ids])
    command = [*MEGATRAIN, "generate", str(folder), "model.init=random", *options.overrides, "--prompts", str(prompts)]
    with (folder / "generated").open("w") as log:
        arguments = ["--max-new-tokens", str(options.new_tokens), "--temperature", "1"]
        watched = watch([*command, *arguments], folder / "no metrics", log)
    lines = (folder / "generated").read_text().splitlines()
    print(*(line for line in lines if not line.startswith("{")), sep="\n", file=sys.stderr)
    if watched.exit_status or not (timed := re.search(r"tokens in ([\d.]+) s", lines[-1])):
        raise subprocess.CalledProcessError(watched.exit_status, command)
    tokens = sum(len(json.loads(line)["token_ids"]) for line in lines if line.startswith("{"))
    return {"tokens": tokens, "tokens_a_second": tokens / float(timed[1]), "gpu_peak_gib": watched.gpu_peak / GIB}


def dpo(folder: Path, shape: Shape, options: argparse.Namespace) -> dict[str, Any]:
    count = (WARM_UP_STEPS + 3) * options.tokens // ROW_TOKENS
    ids = np.random.default_rng(0).integers(shape.vocab_size, size=(count, ROW_TOKENS))
    ids[1::2, :PROMPT] = ids[0::2, :PROMPT]
    rows = [{"input_ids": row, "labels": [-100] * PROMPT + row[PROMPT:]} for row in ids.tolist()]
    pairs = [{"chosen": chosen, "rejected": rejected} for chosen, rejected in zip(rows[0::2], rows[1::2], strict=True)]
    rates = {}
    for name, examples in (("sft", rows), ("dpo", pairs)):
        data = f"data.path={write_rows(folder / f'{name}.jsonl', examples)}"
        lines, seconds, _ = train(folder, name, [data, f"objective.name={name}", *options.overrides])
        rates[f"{name}_tokens_a_second"] = sum(line["tokens"] for line in lines[WARM_UP_STEPS:]) / sum(seconds)
    return rates | {"ratio": rates["dpo_tokens_a_second"] / rates["sft_tokens_a_second"]}


def grpo(folder: Path, shape: Shape, options: argparse.Namespace) -> dict[str, Any]:
    ids = np.random.default_rng(0).integers(shape.vocab_size, size=(options.sequences // GROUP, PROMPT)).tolist()
    settings = [
        f"data.path={write_rows(folder / 'prompts.jsonl', [{'input_ids': row} for row in ids])}",
        *("objective.name=grpo", "objective.rewards=pattern:^1", f"objective.max_new_tokens={options.new_tokens}"),
        *(
            f"objective.beta={options.beta}",
            f"train.batch_size={len(ids)}",
            "train.batch_tokens=null",
            "train.max_steps=2",
        ),
    ]
    lines, _, peak = train(folder, "grpo", [*settings, *options.overrides])
    plan = json.loads((folder / "grpo" / "summary.json").read_text())["plan"]
    return {name: value for name, value in lines[-1].items() if name.endswith("seconds")} | {
        "gpu_peak_gib": peak,
        "plan": plan,
    }


def main() -> None:
    parts = {"generate": generate, "dpo": dpo, "grpo": grpo}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("words", nargs="+", metavar="PART|KEY=VALUE", help=f"{', '.join(parts)}; keys under resources")
    parser.add_argument("--layers", type=int, help="cut the model to this depth")
    parser.add_argument("--tokens", type=int, default=65536, help="in a step of DPO or SFT")
    parser.add_argument("--sequences", type=int, default=512)
    parser.add_argument("--new-tokens", type=int, default=256)
    parser.add_argument("--beta", type=float, default=0.0, help="of GRPO's KL term")
    options = parser.parse_intermixed_args()
    options.overrides = [word for word in options.words if word not in parts]
    if not all(override.startswith("resources.") for override in options.overrides):
        parser.error(f"give {', '.join(parts)}, and only keys under resources")
    shape = shape_of(options.shape, options.layers)
    for name in (word for word in options.words if word in parts):
        with tempfile.TemporaryDirectory() as scratch:
            write_recipe(Path(scratch), shape, options.tokens, WARM_UP_STEPS + 3)
            (Path(scratch) / "generation_config.json").write_text('{"eos_token_id": []}')
            print(json.dumps({name: parts[name](Path(scratch), shape, options)}), flush=True)


if __name__ == "__main__":
    main()
