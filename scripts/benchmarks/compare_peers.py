"""Times `megatrain train` and other trainers on one shape, one after another, by the clock of train.py.

    python -m scripts.benchmarks.compare_peers qwen3-4b --tokens 32768 --trainers megatrain:16GiB,reflow:16GiB,zero3

The trainers:
  megatrain:SIZE  `megatrain train` with that resources.device_memory. `auto` is the whole card.
  reflow          DeepSpeed ZeRO-3 with Reflow, whose optimizer on the CPU overlaps backward. Weights stay on the GPU
  reflow-offload  the same, with the weights offloaded too
  zero3           DeepSpeed ZeRO-3, with weights and optimizer offloaded to the CPU
  fsdp2           PyTorch's FSDP2, with CPU offload
  recompute       plain PyTorch with no offload, recomputing each layer
  kept            plain PyTorch with no offload, keeping the activations

A peer with a size, as in `reflow:16GiB`, is held to that much GPU memory. It gets the largest micro-batch that fits,
found by trial. With `--search 2` the next smaller one is timed too, and the faster counts. `Rows` shows its size.

All get the same rows, clipping at 1.0, bf16 arithmetic, and fp32 weights and moments, though every peer but fsdp2 sums
its gradients in bf16. The peers need `pip install liger-kernel deepspeed`, and Reflow needs DeepSpeed 0.20, which
compiles its optimizer with g++ at first use. Each KEY=VALUE under `resources` goes to megatrain.
With --rank, all train LoRA adapters: recompute and kept through PEFT, and the other peers not at all.
scripts/benchmarks/chart_peers.py draws what --json writes. The exit status is 1 if any trainer gave no result.
"""

import argparse
import contextlib
import json
import math
import signal
import statistics
import sys
import tempfile
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil
import pynvml

from megatrain_cli.recipe.values import parse_size
from scripts.benchmarks.shapes import ROW_TOKENS, SHAPES, Shape, shape_of
from scripts.benchmarks.train import GIB, WARM_UP_STEPS, Watched, watch, write_recipe

PEERS = {
    "reflow": "DeepSpeed Reflow, weights on the GPU",
    "reflow-offload": "DeepSpeed Reflow, weights offloaded",
    "zero3": "DeepSpeed ZeRO-3 offload",
    "fsdp2": "FSDP2 offload",
    "recompute": "No offload, recompute",
    "kept": "No offload, activations kept",
}
DEEPSPEED_PEERS = ("reflow", "reflow-offload", "zero3")
LORA_PEERS = ("recompute", "kept")
MEGATRAIN = "megatrain"
OUT_OF_MEMORY = "ran out of memory"
COLUMNS = ["Trainer", "Rows", "Median step, s", "Min to max, s", "Model TFLOPS", "Tokens/s", "GPU GiB", "Host GiB"]
_ERROR_LINES = 15
_USABLE_SHARE = 0.93  # of a card: the rest is for CUDA's context, the head's chunks and fragments

Result = dict[str, Any]


@dataclass(frozen=True)
class Comparison:
    folder: Path  # with the recipe, config.json and the rows
    shape: Shape
    tokens: int
    steps: int
    most_rows: int
    overrides: list[str]
    timeout: float
    rank: int | None
    search: int  # how many of the micro-batches that fit a peer's budget are timed


@dataclass(frozen=True)
class Trainer:
    name: str
    size: str  # of GPU memory, as it was typed. A peer may have none

    @classmethod
    def parse(cls, text: str) -> "Trainer":
        name, _, size = text.partition(":")
        if name not in PEERS and not (name == MEGATRAIN and size):
            choices = ", ".join([f"{MEGATRAIN}:SIZE", *PEERS])
            raise argparse.ArgumentTypeError(f"no trainer is called {text!r}: choose from {choices}")
        if name in PEERS and size and not parse_size(size):
            raise argparse.ArgumentTypeError(f"{size!r} is not a size: write it as in {name}:16GiB")
        return cls(name, size)

    @property
    def is_peer(self) -> bool:
        return self.name in PEERS

    def describe(self) -> Result:
        name = PEERS.get(self.name, self.name)
        if not self.size:
            return {"trainer": self.name, "label": name, "is_peer": self.is_peer}
        label = f"{name}, {'whole card' if self.size == 'auto' else self.size}"
        return {"trainer": f"{self.name}:{self.size}", "label": label, "is_peer": self.is_peer}


def card_bytes() -> int | None:
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return int(pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).total)
    return None


def missing_packages(names: set[str], on_gpu: bool, lora: bool) -> list[str]:
    needed = {
        "liger-kernel": on_gpu and names.intersection(PEERS),
        "deepspeed": names.intersection(DEEPSPEED_PEERS),
        "peft": lora and names.intersection(PEERS),
    }
    return [name for name, users in needed.items() if users and find_spec(name.replace("-", "_")) is None]


def count_weights(shape: Shape) -> int:
    tables = (1 if shape.tie_word_embeddings else 2) * shape.vocab_size * shape.hidden_size
    return tables + sum(map(shape.layer_size, range(shape.num_hidden_layers)))


def activation_bytes(shape: Shape) -> int:
    """What one layer keeps for backward, for each row."""
    query = shape.num_attention_heads * shape.head_dim
    key = shape.num_key_value_heads * shape.head_dim
    return 2 * ROW_TOKENS * (4 * shape.hidden_size + 4 * query + 3 * key + 3 * shape.intermediate_size)


def rows_that_fit_when_kept(shape: Shape, card: int) -> int:
    """An estimate, since finding out by trial would cost a start for each guess."""
    state = 16 * count_weights(shape)  # bf16 weight and gradient, fp32 weight and moments
    return int((_USABLE_SHARE * card - state) / (shape.num_hidden_layers * activation_bytes(shape)))


def rows_that_might_fit(peer: str, shape: Shape, budget: int) -> int:
    """Errs on the high side, by counting only bf16 weights, the layers' inputs and one layer's activations."""
    weights = 2 * count_weights(shape) if peer in ("reflow", "recompute", "kept") else 0
    inputs = 2 * ROW_TOKENS * shape.hidden_size * shape.num_hidden_layers
    return (budget - weights) // (inputs + activation_bytes(shape))


def micro_batch_rows(trainer: Trainer, shape: Shape, tokens: int, most_rows: int, card: int | None) -> list[int]:
    """The numbers of rows to try, from the most down. Each divides a step evenly."""
    budget = parse_size(trainer.size)
    if budget:
        most_rows = min(most_rows, rows_that_might_fit(trainer.name, shape, budget))
    elif trainer.name == "kept" and card is not None:
        most_rows = min(most_rows, rows_that_fit_when_kept(shape, card))
    choices = [rows for rows in range(max(1, most_rows), 0, -1) if tokens // ROW_TOKENS % rows == 0]
    return choices if budget else choices[:1]


def run_peer(trainer: Trainer, comparison: Comparison) -> Result:
    """The fastest of the micro-batches that are tried, or the last failure."""
    attempts: list[Result] = []
    timed: list[Result] = []
    for rows in micro_batch_rows(trainer, comparison.shape, comparison.tokens, comparison.most_rows, card_bytes()):
        attempt = show_progress(run_trainer(trainer, comparison, rows) | {"micro_batch_rows": rows})
        attempts.append(attempt)
        if "failure" not in attempt:
            timed.append(attempt)
        elif attempt["failure"] != OUT_OF_MEMORY:
            break
        if len(timed) == comparison.search:
            break
    best = min(timed, key=lambda attempt: attempt["median_seconds"], default=attempts[-1])
    return best | {"other_attempts": [attempt for attempt in attempts if attempt is not best]}


def run_trainer(trainer: Trainer, comparison: Comparison, rows: int | None = None) -> Result:
    """One process. `rows` are those in a peer's micro-batch."""
    folder = comparison.folder
    run = Path(tempfile.mkdtemp(dir=folder))
    metrics = run / "metrics.jsonl"
    log_file = folder / "log.txt"
    result = trainer.describe()
    if trainer.is_peer:
        arguments = [str(Path(__file__).with_name("peer.py")), trainer.name, str(folder), str(metrics)]
        arguments += [f"--rows-a-step={comparison.tokens // ROW_TOKENS}", f"--rows={rows}"]
        if trainer.size:
            arguments.append(f"--gpu-bytes={parse_size(trainer.size)}")
        if comparison.rank:
            arguments.append(f"--rank={comparison.rank}")
    else:
        arguments = ["-m", "megatrain_cli", "train", str(folder / "recipe.yaml"), *comparison.overrides]
        arguments += [f"resources.device_memory={trainer.size}", f"output.dir={run}"]
        if comparison.rank:
            arguments.append(f"lora.rank={comparison.rank}")
    with log_file.open("w") as log:
        watched = watch([sys.executable, *arguments], metrics, log, comparison.timeout)
    # Steps that were timed count, even if the process then failed on its way out.
    if len(watched.line_times) < WARM_UP_STEPS + comparison.steps:
        output = log_file.read_text(errors="replace")
        return result | {"failure": failure(watched, output), "last_lines": output.splitlines()[-_ERROR_LINES:]}
    timed_steps = [json.loads(line) for line in metrics.read_text().splitlines()[WARM_UP_STEPS:]]
    last_step = timed_steps[-1]
    if not math.isfinite(last_step["loss"]):
        return result | {"failure": f"the loss became {last_step['loss']}", "last_lines": []}
    result |= figures(watched, comparison.shape, comparison.tokens) | {"last_step": last_step}
    result["grad_norms"] = [step["grad_norm"] for step in timed_steps]  # Reflow is slower in a step that clips
    if (run / "summary.json").exists():
        result["summary"] = json.loads((run / "summary.json").read_text())
    return result | {"device": result.get("summary", last_step).get("device")}


def failure(watched: Watched, output: str) -> str:
    if watched.timed_out:
        return "ran out of time"
    if "out of memory" in output.lower():
        return OUT_OF_MEMORY
    if watched.exit_status == -signal.SIGKILL:
        return "was killed, probably for lack of RAM"
    return f"failed with status {watched.exit_status}"


def figures(watched: Watched, shape: Shape, tokens: int) -> Result:
    median = statistics.median(watched.step_seconds())
    return {
        "step_seconds": watched.step_seconds(),
        "median_seconds": median,
        "tflops": tokens * shape.flops_a_token() / median / 1e12,
        "tokens_a_second": tokens / median,
        "gpu_gib": watched.gpu_peak / GIB,
        "host_gib": watched.ram_peak / GIB,
        "host_gib_by_machine": watched.machine_ram_peak / GIB,
        "seconds_to_first_line": watched.line_times[0],
        "exit_status": watched.exit_status,
    }


def table_row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def table_head(columns: list[str]) -> str:
    return f"{table_row(columns)}\n|{'---|' * len(columns)}"


def result_cells(result: Result) -> list[str]:
    setting = [result["label"], str(result.get("micro_batch_rows", ""))]
    if "failure" in result:
        return [*setting, result["failure"], *[""] * (len(COLUMNS) - 3)]
    return [
        *setting,
        f"{result['median_seconds']:.2f}",
        f"{min(result['step_seconds']):.2f} to {max(result['step_seconds']):.2f}",
        f"{result['tflops']:.0f}",
        f"{result['tokens_a_second']:,.0f}",
        f"{result['gpu_gib']:.1f}",
        f"{result['host_gib']:.1f}",
    ]


def show_progress(result: Result) -> Result:
    print(table_row(result_cells(result)), *result.get("last_lines", []), sep="\n", file=sys.stderr, flush=True)
    return result


def table(results: list[Result]) -> str:
    """With a column for each run of megatrain: its speed as a multiple of each peer's."""
    ours = [result for result in results if not result["is_peer"] and "failure" not in result]
    lines = [table_head(COLUMNS + [f"Speed of {run['label']}" for run in ours])]
    for result in results:
        compared = result["is_peer"] and "failure" not in result
        ratios = [f"{result['median_seconds'] / run['median_seconds']:.2f}x" if compared else "" for run in ours]
        lines.append(table_row(result_cells(result) + ratios))
    return "\n".join(lines)


def describe_machine() -> dict[str, Any]:
    versions = {}
    for package in ("torch", "transformers", "triton", "deepspeed", "liger-kernel", "peft"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {"cores": psutil.cpu_count(), "ram_gib": psutil.virtual_memory().total / GIB, "versions": versions}


def parse_trainers(text: str) -> list[Trainer]:
    return [Trainer.parse(part) for part in text.split(",")]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=[name for name, shape in SHAPES.items() if type(shape) is Shape])
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    everyone = ",".join([f"{MEGATRAIN}:auto", *PEERS])
    parser.add_argument("--trainers", type=parse_trainers, default=everyone, help="with commas between")
    parser.add_argument("--tokens", type=int, default=32768, help="tokens a step, in rows of 2,048")
    parser.add_argument("--steps", type=int, default=5, help="steps that are timed")
    parser.add_argument("--layers", type=int, help="cut the model to this depth")
    parser.add_argument(
        "--rank", type=int, help="train adapters of this rank. TFLOPS are still by full training's count"
    )
    parser.add_argument("--rows", type=int, default=16, help="the most rows in a peer's micro-batch")
    parser.add_argument("--search", type=int, default=1, help="micro-batches that are timed, for a peer with a size")
    parser.add_argument("--timeout", type=float, default=math.inf, help="seconds after which a trainer is stopped")
    parser.add_argument("--json", type=Path, metavar="FILE", help="where the results go, after each trainer")
    options = parser.parse_intermixed_args()
    if options.tokens <= 0 or options.tokens % ROW_TOKENS:
        parser.error(f"--tokens must be a multiple of {ROW_TOKENS}")
    if min(options.steps, options.rows, options.search, 1 if options.layers is None else options.layers) < 1:
        parser.error("--steps, --rows, --search and --layers must be at least 1")
    names = {trainer.name for trainer in options.trainers}
    if options.rank is not None and (options.rank < 1 or names - {MEGATRAIN, *LORA_PEERS}):
        parser.error(f"--rank must be at least 1, and needs --trainers with no peer but {' and '.join(LORA_PEERS)}")
    if not all(override.startswith("resources.") for override in options.overrides):
        parser.error("only keys under resources may be set: others would give megatrain different work from the peers")
    if missing := missing_packages(names, on_gpu=card_bytes() is not None, lora=options.rank is not None):
        parser.error(f"these peers need packages that megatrain does not. Run: pip install {' '.join(missing)}")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    return options


def main() -> None:
    options = parse_options()
    shape = shape_of(options.shape, options.layers)
    results: list[Result] = []
    record = {"shape": options.shape, "layers": options.layers, "tokens": options.tokens, "results": results}
    record |= {"overrides": options.overrides, "rank": options.rank, "machine": describe_machine()}
    print(table_head(COLUMNS), file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory() as name:
        write_recipe(Path(name), shape, options.tokens, WARM_UP_STEPS + options.steps)
        settings = options.tokens, options.steps, options.rows, options.overrides, options.timeout, options.rank
        comparison = Comparison(Path(name), shape, *settings, options.search)
        for trainer in options.trainers:
            if trainer.is_peer:
                results.append(run_peer(trainer, comparison))
            else:
                results.append(show_progress(run_trainer(trainer, comparison)))
            if options.json:
                options.json.write_text(json.dumps(record, indent=2) + "\n")
    print(f"\n{table(results)}")
    sys.exit(any("failure" in result for result in results))


if __name__ == "__main__":
    main()
