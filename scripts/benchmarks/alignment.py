"""Times generation, DPO beside SFT, GRPO and distillation on shapes with random weights, beside their plans.

    python -m scripts.benchmarks.alignment qwen2.5-7b generate answer
    python -m scripts.benchmarks.alignment qwen2.5-7b generate dpo grpo resources.device_memory=24GiB
    python -m scripts.benchmarks.alignment qwen3-1.7b distill --teacher qwen3-32b resources.device_memory=24GiB

Prompts have 128 tokens. `generate` and `grpo` make 256 more for each of 512 sequences, and `answer` for one. No token
stops them. `dpo` and `distill` have 32 rows of 2,048 tokens a step. Each part prints a line of JSON.

Generating is timed from its first prompt. Training warms up for two steps: the first compiles the layers, and the
second waits for the host's optimizer to be compiled.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from scripts.benchmarks.shapes import ROW_TOKENS, SHAPES, Shape, shape_of
from scripts.benchmarks.train import GIB, WARM_UP_STEPS, Watched, config_of, watch, write_recipe

PROMPT = 128
GROUP = 8
MEGATRAIN = [sys.executable, "-m", "megatrain_cli"]


def write_rows(path: Path, rows: list[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def train(folder: Path, name: str, overrides: list[str]) -> tuple[list[dict[str, Any]], Watched]:
    """Trains into the folder of this name. Returns the metrics too."""
    metrics = folder / name / "metrics.jsonl"
    watched = watch(
        [*MEGATRAIN, "train", str(folder / "recipe.yaml"), f"output.dir={metrics.parent}", *overrides], metrics
    )
    if watched.exit_status:
        sys.exit(watched.exit_status)
    return list(map(json.loads, metrics.read_text().splitlines())), watched


def beside_the_plan(folder: Path, name: str, options: argparse.Namespace, settings: list[str]) -> dict[str, Any]:
    steps = f"train.max_steps={options.warm_up + options.steps}"
    lines, watched = train(folder, name, [f"objective.name={name}", steps, *settings, *options.overrides])
    summary = json.loads((folder / name / "summary.json").read_text())
    plan = summary["plan"]
    seconds = watched.step_seconds(options.warm_up)
    return {
        "step_seconds": statistics.fmean(seconds),
        "planned_step_seconds": plan["step_seconds"],
        "sampling_seconds": lines[-1].get("sampling_seconds"),
        "planned_sampling_seconds": plan["sampling_seconds"],
        "tokens_a_second": sum(line["tokens"] for line in lines[options.warm_up :]) / sum(seconds),
        # Samples from outside may miss a short peak.
        "gpu_peak_gib": max(watched.gpu_peak, summary["device_peak_bytes"] or 0) / GIB,
        "planned_gpu_gib": plan["device_bytes"] / GIB,
        "ram_peak_gib": max(watched.ram_peak, summary["host_peak_bytes"]) / GIB,
        "planned_ram_gib": plan["host_bytes"] / GIB,
        "seconds_to_first_line": watched.line_times[0],
        "last_step": lines[-1],
        "plan": plan,
    }


def write_prompts(folder: Path, shape: Shape, count: int) -> Path:
    ids = np.random.default_rng(0).integers(shape.vocab_size, size=(count, PROMPT)).tolist()
    return write_rows(folder / "prompts.jsonl", [{"input_ids": row} for row in ids])


def generate(folder: Path, shape: Shape, options: argparse.Namespace, sequences: int | None = None) -> dict[str, Any]:
    command = [sys.executable, "-m", "scripts.benchmarks.generate_with_plan", str(folder / "figures.json")]
    command += ["generate", str(folder), "model.init=random", *options.overrides]
    command += ["--prompts", str(write_prompts(folder, shape, sequences or options.sequences))]
    command += ["--max-new-tokens", str(options.new_tokens), "--temperature", "1"]
    watched = watch(command, folder / "no metrics")
    if watched.exit_status:
        sys.exit(watched.exit_status)
    figures: dict[str, Any] = json.loads((folder / "figures.json").read_text())
    return figures | {"gpu_peak_gib": watched.gpu_peak / GIB}


def dpo(folder: Path, shape: Shape, options: argparse.Namespace) -> dict[str, Any]:
    count = (WARM_UP_STEPS + 3) * options.tokens // ROW_TOKENS
    ids = np.random.default_rng(0).integers(shape.vocab_size, size=(count, ROW_TOKENS))
    ids[1::2, :PROMPT] = ids[0::2, :PROMPT]
    rows = [{"input_ids": row, "labels": [-100] * PROMPT + row[PROMPT:]} for row in ids.tolist()]
    pairs = [{"chosen": chosen, "rejected": rejected} for chosen, rejected in zip(rows[0::2], rows[1::2], strict=True)]
    rates = {}
    for name, examples in (("sft", rows), ("dpo", pairs)):
        data = f"data.path={write_rows(folder / f'{name}.jsonl', examples)}"
        lines, watched = train(folder, name, [data, f"objective.name={name}", *options.overrides])
        seconds = watched.step_seconds()
        rates[f"{name}_tokens_a_second"] = sum(line["tokens"] for line in lines[WARM_UP_STEPS:]) / sum(seconds)
    return rates | {"ratio": rates["dpo_tokens_a_second"] / rates["sft_tokens_a_second"]}


def grpo(folder: Path, shape: Shape, options: argparse.Namespace) -> dict[str, Any]:
    prompts = max(1, options.sequences // GROUP)
    settings = [
        f"data.path={write_prompts(folder, shape, prompts)}",
        "objective.rewards=pattern:^1",
        f"objective.max_new_tokens={options.new_tokens}",
        f"objective.beta={options.beta}",
        f"train.batch_size={prompts}",
        "train.batch_tokens=null",
    ]
    return beside_the_plan(folder, "grpo", options, settings)


def distill(folder: Path, shape: Shape, options: argparse.Namespace) -> dict[str, Any]:
    teacher = folder / "teacher"
    teacher.mkdir()
    config = config_of(shape_of(options.teacher or options.shape, options.layers), ROW_TOKENS)
    (teacher / "config.json").write_text(json.dumps({"dtype": "bfloat16"} | config))
    settings = [f"objective.teacher={teacher}", "objective.teacher_init=random"]
    return beside_the_plan(folder, "distill", options, settings)


def main() -> None:
    parts: dict[str, Callable[[Path, Shape, argparse.Namespace], dict[str, Any]]] = {
        "generate": generate,
        "answer": partial(generate, sequences=1),
        "dpo": dpo,
        "grpo": grpo,
        "distill": distill,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("words", nargs="+", metavar="PART|KEY=VALUE", help=f"{', '.join(parts)}; keys under resources")
    parser.add_argument("--layers", type=int, help="cut the model, and any teacher, to this depth")
    parser.add_argument("--teacher", choices=SHAPES, help="by default, of the student's shape")
    parser.add_argument("--steps", type=int, default=1, help="of GRPO or distillation that are timed")
    parser.add_argument("--warm-up", type=int, default=WARM_UP_STEPS, help="steps before those")
    parser.add_argument("--tokens", type=int, default=65536, help="in a step of DPO, SFT or distillation")
    parser.add_argument("--sequences", type=int, default=512)
    parser.add_argument("--new-tokens", type=int, default=256)
    parser.add_argument("--beta", type=float, default=0.0, help="of GRPO's KL term")
    options = parser.parse_intermixed_args()
    options.overrides = [word for word in options.words if word not in parts]
    if not all(override.startswith("resources.") for override in options.overrides):
        parser.error(f"give {', '.join(parts)}, and only keys under resources")
    if min(options.steps, options.warm_up, options.sequences, options.new_tokens, options.tokens // ROW_TOKENS) < 1:
        parser.error(f"--steps, --warm-up, --sequences and --new-tokens must be at least 1, and --tokens {ROW_TOKENS}")
    shape = shape_of(options.shape, options.layers)
    for name in (word for word in options.words if word in parts):
        with tempfile.TemporaryDirectory() as scratch:
            write_recipe(Path(scratch), shape, options.tokens, WARM_UP_STEPS + 3)
            (Path(scratch) / "generation_config.json").write_text('{"eos_token_id": []}')
            started = time.perf_counter()
            figures = parts[name](Path(scratch), shape, options)
            print(json.dumps({name: figures, "wall_seconds": time.perf_counter() - started}), flush=True)


if __name__ == "__main__":
    main()
