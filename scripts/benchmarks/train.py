"""Times `megatrain train` on a model's shape with random weights, and watches its memory from outside.

    python -m scripts.benchmarks.train qwen2.5-7b --tokens 65536 resources.device_memory=24GiB

Each KEY=VALUE under `resources` or `optimizer` goes to the command. The first steps compile, and are not timed.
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
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import IO, Any

import numpy as np
import psutil
import pynvml
from numpy.typing import NDArray

ROW_TOKENS = 2048
WARM_UP_STEPS = 2
GIB = 2**30


@dataclass(frozen=True)
class Shape:
    model_type: str
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    vocab_size: int
    tie_word_embeddings: bool

    def flops(self, lengths: Sequence[int]) -> int:
        """For rows of these lengths. Counted here as well as in the product, so that the two can be compared."""
        query = self.num_attention_heads * self.head_dim
        matrices = self.vocab_size * self.hidden_size + sum(map(self.layer_size, range(self.num_hidden_layers)))
        windows = [self.window(layer) for layer in range(self.num_hidden_layers)]
        squares = sum(length**2 - max(0, length - window) ** 2 for window in windows for length in lengths)
        return 6 * (matrices * sum(lengths) + query * int(squares))

    def flops_a_token(self, row_tokens: int = ROW_TOKENS) -> int:
        return self.flops([row_tokens]) // row_tokens

    def layer_size(self, layer: int) -> int:
        """The weights of the matrices that a token passes through."""
        return self.hidden_size * (self.mixer_widths(layer) + self.feed_forward_widths())

    def mixer_widths(self, layer: int) -> int:
        return 2 * (self.num_attention_heads + self.num_key_value_heads) * self.head_dim

    def feed_forward_widths(self) -> int:
        return 3 * self.intermediate_size

    def window(self, layer: int) -> float:
        return math.inf


@dataclass(frozen=True)
class Mixture(Shape):
    num_experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int
    norm_topk_prob: bool = True

    def feed_forward_widths(self) -> int:
        """The router, and the experts that it chooses."""
        return self.num_experts + 3 * self.num_experts_per_tok * self.moe_intermediate_size


@dataclass(frozen=True)
class Hybrid(Shape):
    """Qwen3.5: of every four layers, three have linear attention, and the last has attention with a gate."""

    linear_num_key_heads: int = field(default=16, kw_only=True)
    linear_num_value_heads: int = field(default=32, kw_only=True)
    linear_key_head_dim: int = field(default=128, kw_only=True)
    linear_value_head_dim: int = field(default=128, kw_only=True)

    def mixer_widths(self, layer: int) -> int:
        if self.window(layer):
            return super().mixer_widths(layer) + self.num_attention_heads * self.head_dim
        keys = self.linear_num_key_heads * self.linear_key_head_dim
        return 2 * keys + self.linear_num_value_heads * (3 * self.linear_value_head_dim + 2)

    def window(self, layer: int) -> float:
        return math.inf if layer % 4 == 3 else 0


@dataclass(frozen=True)
class HybridMixture(Hybrid, Mixture):
    shared_expert_intermediate_size: int = 512

    def feed_forward_widths(self) -> int:
        """With a shared expert, and its gate."""
        return super().feed_forward_widths() + 3 * self.shared_expert_intermediate_size + 1


@dataclass(frozen=True)
class GptOss(Shape):
    """Every other layer has a sliding window."""

    num_local_experts: int
    num_experts_per_tok: int = 4
    sliding_window: int = 128
    max_position_embeddings: int = 131072

    def feed_forward_widths(self) -> int:
        return self.num_local_experts + 3 * self.num_experts_per_tok * self.intermediate_size

    def window(self, layer: int) -> float:
        return math.inf if layer % 2 else self.sliding_window


@dataclass(frozen=True)
class NemotronH(Shape):
    """Each layer has one part: Mamba-2 (M), attention (*) or a feed-forward block with no gate (-)."""

    hybrid_override_pattern: str = "M-M-M-M*-" + 3 * "M-M-M-M-M*-" + "M-M-M-M-M-"
    mamba_num_heads: int = 128
    mamba_head_dim: int = 64
    n_groups: int = 8
    ssm_state_size: int = 128

    def __post_init__(self) -> None:
        object.__setattr__(self, "hybrid_override_pattern", self.hybrid_override_pattern[: self.num_hidden_layers])

    def layer_size(self, layer: int) -> int:
        mamba = self.mamba_num_heads * (3 * self.mamba_head_dim + 1) + 2 * self.n_groups * self.ssm_state_size
        widths = {"M": mamba, "*": self.mixer_widths(layer), "-": 2 * self.intermediate_size}
        return self.hidden_size * widths[self.hybrid_override_pattern[layer]]

    def window(self, layer: int) -> float:
        return math.inf if self.hybrid_override_pattern[layer] == "*" else 0


SHAPES = {
    "qwen2.5-7b": Shape("qwen2", 3584, 18944, 28, 28, 4, 128, 152064, tie_word_embeddings=False),
    "qwen3-4b": Shape("qwen3", 2560, 9728, 36, 32, 8, 128, 151936, tie_word_embeddings=True),
    "qwen2.5-3b": Shape("qwen2", 2048, 11008, 36, 16, 2, 128, 151936, tie_word_embeddings=True),
    "qwen2.5-14b": Shape("qwen2", 5120, 13824, 48, 40, 8, 128, 152064, tie_word_embeddings=False),
    "qwen2.5-72b": Shape("qwen2", 8192, 29568, 80, 64, 8, 128, 152064, tie_word_embeddings=False),
    "llama-3.2-1b": Shape("llama", 2048, 8192, 16, 32, 8, 64, 128256, tie_word_embeddings=True),
    "llama-3.1-8b": Shape("llama", 4096, 14336, 32, 32, 8, 128, 128256, tie_word_embeddings=False),
    "mistral-large": Shape("mistral", 12288, 28672, 88, 96, 8, 128, 32768, tie_word_embeddings=False),
    "qwen3-30b-a3b": Mixture("qwen3_moe", 2048, 6144, 48, 32, 4, 128, 151936, False, 128, 8, 768),
    "qwen3.5-4b": Hybrid("qwen3_5_text", 2560, 9216, 32, 16, 4, 256, 248320, tie_word_embeddings=True),
    "qwen3.5-35b-a3b": HybridMixture("qwen3_5_moe_text", 2048, 512, 40, 16, 2, 256, 248320, False, 256, 8, 512),
    "gpt-oss-20b": GptOss("gpt_oss", 2880, 2880, 24, 64, 8, 64, 201088, False, 32),
    "gpt-oss-120b": GptOss("gpt_oss", 2880, 2880, 36, 64, 8, 64, 201088, False, 128),
    "nemotron-h": NemotronH("nemotron_h", 4096, 21504, 52, 32, 8, 128, 131072, tie_word_embeddings=False),
    "deep": Shape("llama", 1536, 6144, 180, 12, 12, 128, 32768, tie_word_embeddings=False),
    "tiny": Shape("llama", 64, 128, 2, 2, 1, 32, 256, tie_word_embeddings=False),
}


def shape_of(name: str, layers: int | None) -> Shape:
    return replace(SHAPES[name], num_hidden_layers=layers or SHAPES[name].num_hidden_layers)


@dataclass(frozen=True)
class Chats:
    """Rows whose lengths are spread as those of chats are: lognormally, from 16 tokens to a whole row."""

    median: int = 400


# Rows of any length from the shortest to the longest, or chats.
Lengths = tuple[int, int] | Chats


def draw_lengths(rng: np.random.Generator, lengths: Lengths, tokens: int) -> NDArray[np.int64]:
    """The lengths of as many rows as have at most these tokens together."""
    if isinstance(lengths, Chats):
        sizes = (lengths.median * rng.lognormal(0, 0.7, tokens // 16)).astype(np.int64).clip(16, ROW_TOKENS)
    else:
        sizes = rng.integers(*lengths, endpoint=True, size=tokens // lengths[0])
    return sizes[sizes.cumsum() <= tokens]


def write_recipe(
    folder: Path, shape: Shape | dict[str, Any], tokens: int, steps: int, lengths: Lengths = (ROW_TOKENS, ROW_TOKENS)
) -> Path:
    """Writes a recipe with its rows and its model's config, which is that of a shape or is given whole."""
    longest = ROW_TOKENS if isinstance(lengths, Chats) else lengths[1]
    config = shape
    if not isinstance(config, dict):
        config = {"sliding_window": None, "max_position_embeddings": max(longest, ROW_TOKENS)} | vars(shape)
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
    parser.add_argument("--ranks", type=int, help="run under torchrun, with this many processes")
    options = parser.parse_intermixed_args()
    if options.ranks is not None and options.ranks < 1:
        parser.error("--ranks must be at least 1")
    shortest, longest = options.lengths or (ROW_TOKENS, ROW_TOKENS)
    if not 2 <= shortest <= longest <= options.tokens:
        parser.error("a row must have at least 2 tokens and at most --tokens, and --lengths takes the shorter first")
    if options.tokens <= 0 or options.tokens % ROW_TOKENS or options.steps < 1 or options.warm_up < 0:
        parser.error(f"--tokens must be a multiple of {ROW_TOKENS}, --steps at least 1, and --warm-up at least 0")
    if not all(override.startswith(("resources.", "optimizer.")) for override in options.overrides):
        parser.error("only keys under resources and optimizer may be set: others could change the work that is counted")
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
    run = measure(shape, options.tokens, options.steps, options.overrides, lengths, options.warm_up, options.ranks)
    print(json.dumps(figures(run, flops_a_token), indent=2))


if __name__ == "__main__":
    main()
