"""Times `megatrain train` on a model's shape with random weights, and watches its memory from outside.

    python -m scripts.benchmarks.train qwen2.5-7b --tokens 65536 resources.device_memory=24GiB

Each KEY=VALUE under `resources`, `optimizer` or `lora` goes to the command, and so does `train.precision`. The first
steps compile, and are not timed. TFLOPS are by the count of full training, so a run with `lora.rank` gives none.
"""

import argparse
import contextlib
import json
import math
import statistics
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import IO, Any

import numpy as np
import psutil
import pynvml

from scripts.benchmarks.shapes import QUANTIZATIONS, ROW_TOKENS, SHAPES, Chats, Lengths, Shape, draw_lengths, shape_of

WARM_UP_STEPS = 2
GIB = 2**30
SETTABLE = ("resources.", "optimizer.", "lora.", "train.precision=")


def config_of(shape: Shape | dict[str, Any], longest_row: int) -> dict[str, Any]:
    if isinstance(shape, dict):
        return shape
    return {"sliding_window": None, "max_position_embeddings": max(longest_row, ROW_TOKENS)} | vars(shape)


def write_recipe(
    folder: Path, shape: Shape | dict[str, Any], tokens: int, steps: int, lengths: Lengths = (ROW_TOKENS, ROW_TOKENS)
) -> Path:
    """Writes a recipe with its rows and its model's config, which is that of a shape or is given whole."""
    longest = ROW_TOKENS if isinstance(lengths, Chats) else lengths[1]
    config = config_of(shape, longest)
    (folder / "config.json").write_text(json.dumps({"dtype": "bfloat16"} | config))
    rng = np.random.default_rng(0)
    vocabulary = config.get("text_config", config)["vocab_size"]
    rows = (rng.integers(vocabulary, size=size).tolist() for size in draw_lengths(rng, lengths, steps * tokens))
    (folder / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    recipe = {
        "model": {"path": str(folder), "init": "random"},
        "data": {"path": str(folder / "rows.jsonl"), "max_length": longest},
        "train": {"batch_tokens": tokens, "max_steps": steps},
        "optimizer": {"max_grad_norm": 1.0},
        "output": {"dir": str(folder / "run"), "export": False, "checkpoint_every": None},
    }
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return folder / "recipe.yaml"


def gpu_bytes_used() -> int:
    """Over all cards, by NVML's count; 0 with no GPU."""
    with contextlib.suppress(pynvml.NVMLError):
        cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        return sum(pynvml.nvmlDeviceGetMemoryInfo(card, pynvml.nvmlMemory_v2).used for card in cards)
    return 0


def ram_bytes_used(process: psutil.Process) -> int:
    """With any child processes, whose shared pages count once between them."""
    used = 0
    with contextlib.suppress(psutil.Error):
        used = process.memory_info().rss
        used += sum(child.memory_full_info().pss for child in process.children(recursive=True))
    return used


@dataclass(frozen=True)
class Watched:
    exit_status: int
    timed_out: bool
    line_times: list[float]  # the seconds at which each step's line appeared
    gpu_peak: int
    ram_peak: int
    # The greatest fall in the machine's available RAM. It would show pinned memory that no process is charged for.
    machine_ram_peak: int

    def step_seconds(self, warm_up: int = WARM_UP_STEPS) -> list[float]:
        return [end - start for start, end in pairwise(self.line_times[warm_up - 1 :])]


def watch(
    command: list[str], metrics: Path, log: IO[str] | None = None, timeout: float = math.inf, *, ram: bool = True
) -> Watched:
    """Runs the command, and times it and samples its memory from outside. It prints to `log`, or else to stderr."""
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
    gpu_before = gpu_bytes_used()
    available_before = psutil.virtual_memory().available
    start = time.perf_counter()
    process = psutil.Popen(command, stdout=log or sys.stderr, stderr=log)
    line_times: list[float] = []
    gpu_peak = 0
    ram_peak = 0
    machine_ram_peak = 0
    timed_out = False

    def sample() -> None:
        nonlocal gpu_peak, ram_peak, machine_ram_peak, timed_out
        while process.poll() is None:
            gpu_peak = max(gpu_peak, gpu_bytes_used() - gpu_before)
            ram_peak = max(ram_peak, ram_bytes_used(process) if ram else 0)
            machine_ram_peak = max(machine_ram_peak, available_before - psutil.virtual_memory().available)
            if time.perf_counter() - start > timeout:
                timed_out = True
                process.kill()
            time.sleep(0.5)

    sampler = threading.Thread(target=sample)
    sampler.start()
    running = True
    while running:
        running = sampler.is_alive()
        lines = metrics.read_text().count("\n") if metrics.exists() else 0
        line_times += [time.perf_counter() - start] * (lines - len(line_times))
        time.sleep(0.01)
    return Watched(process.returncode, timed_out, line_times, gpu_peak, ram_peak, machine_ram_peak)


@dataclass(frozen=True)
class Measured:
    step_seconds: list[float]
    seconds_to_first_line: float
    gpu_peak: int
    ram_peak: int
    lines: list[dict[str, Any]]  # of the timed steps
    summary: dict[str, Any]


def measure(
    shape: Shape | dict[str, Any],
    tokens: int,
    steps: int,
    overrides: list[str],
    lengths: Lengths = (ROW_TOKENS, ROW_TOKENS),
    warm_up: int = WARM_UP_STEPS,
    ranks: int | None = None,
) -> Measured:
    """With no step to warm up, the first has no line before it, so the times are the run's own."""
    with tempfile.TemporaryDirectory() as name:
        run = Path(name) / "run"
        recipe = write_recipe(Path(name), shape, tokens, warm_up + steps, lengths)
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks else []
        command = [sys.executable, *launcher, "-m", "megatrain_cli", "train", str(recipe), *overrides]
        # Counting a rank's shared pages walks all its page tables, which would slow it. The run's own peak serves.
        watched = watch(command, run / "metrics.jsonl", ram=not ranks)
        if watched.exit_status:
            sys.exit(watched.exit_status)
        lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()][warm_up:]
        summary = json.loads((run / "summary.json").read_text())
    ram_peak = max(watched.ram_peak, summary["host_peak_bytes"])
    seconds = watched.step_seconds(warm_up) if warm_up else [line["seconds"] for line in lines]
    return Measured(seconds, watched.line_times[0], watched.gpu_peak, ram_peak, lines, summary)


def figures(run: Measured, flops_a_token: float | None) -> dict[str, Any]:
    tokens_a_second = sum(line["tokens"] for line in run.lines) / sum(run.step_seconds)
    return {
        "device": run.summary["device"],
        "ranks": run.summary["ranks"],
        "tokens_a_second": tokens_a_second,
        "tflops": tokens_a_second * flops_a_token / 1e12 if flops_a_token else None,
        "tflops_as_reported": statistics.harmonic_mean(line["tflops"] for line in run.lines),
        "step_seconds": [round(seconds, 2) for seconds in run.step_seconds],
        "seconds_to_first_line": run.seconds_to_first_line,
        "gpu_peak_gib": run.gpu_peak / GIB,
        "gpu_peak_gib_as_reported": (run.summary["device_peak_bytes"] or 0) / GIB,
        "ram_peak_gib": run.ram_peak / GIB,
        "last_step": run.lines[-1],
        "plan": run.summary["plan"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", help=f"a config.json, or one of: {', '.join(SHAPES)}")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--tokens", type=int, default=65536, help="tokens a step, by default in rows of 2,048")
    parser.add_argument("--warm-up", type=int, default=WARM_UP_STEPS, help="steps before those that are timed")
    parser.add_argument("--steps", type=int, default=6, help="steps that are timed")
    parser.add_argument("--layers", type=int, help="cut the model to this depth")
    parser.add_argument("--lengths", type=int, nargs=2, metavar=("SHORTEST", "LONGEST"), help="rows of any such length")
    parser.add_argument("--chats", action="store_true", help="rows of 400 x lognormal(0, 0.7) tokens, from 16 to 2,048")
    parser.add_argument("--quantized", choices=QUANTIZATIONS, help="give the model this format's config")
    parser.add_argument("--ranks", type=int, help="run under torchrun, with this many processes")
    options = parser.parse_intermixed_args()
    if options.ranks is not None and options.ranks < 1:
        parser.error("--ranks must be at least 1")
    shortest, longest = options.lengths or (ROW_TOKENS, ROW_TOKENS)
    if not 2 <= shortest <= longest <= options.tokens:
        parser.error("a row must have at least 2 tokens and at most --tokens, and --lengths takes the shorter first")
    if options.tokens <= 0 or options.tokens % ROW_TOKENS or options.steps < 1 or options.warm_up < 0:
        parser.error(f"--tokens must be a multiple of {ROW_TOKENS}, --steps at least 1, and --warm-up at least 0")
    if not all(override.startswith(SETTABLE) for override in options.overrides):
        parser.error("only train.precision and keys under resources, optimizer and lora leave the work as it is")
    if options.chats and options.lengths:
        parser.error("give either --chats or --lengths")
    lengths = Chats() if options.chats else (shortest, longest)
    shape: Shape | dict[str, Any]
    flops_a_token = None
    if options.shape in SHAPES:
        shape = shape_of(options.shape, options.layers)
        rows = draw_lengths(np.random.default_rng(0), lengths, (options.warm_up + options.steps) * options.tokens)
        flops_a_token = shape.flops(rows.tolist()) / int(rows.sum())
    elif Path(options.shape).is_file() and options.layers is None:
        shape = json.loads(Path(options.shape).read_text())
    else:
        parser.error(f"the shape must be a config.json, with no --layers, or one of: {', '.join(SHAPES)}")
    if options.quantized:
        shape = config_of(shape, longest) | {"quantization_config": QUANTIZATIONS[options.quantized]}
    if any(override.startswith("lora.") for override in options.overrides):
        flops_a_token = None
    run = measure(shape, options.tokens, options.steps, options.overrides, lengths, options.warm_up, options.ranks)
    print(json.dumps(figures(run, flops_a_token), indent=2))


if __name__ == "__main__":
    main()
