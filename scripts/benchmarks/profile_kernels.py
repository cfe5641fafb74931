"""Trains a few layers of a shape with the activations placed as told, and sums torch.profiler's kernel times by kind.

    python -m scripts.benchmarks.profile_kernels qwen3-4b --keep one-in-ram

The layers stream, the embedding and the head stay on the GPU, and the vocabulary is cut so that they hardly count.
Two steps are recorded, after two that warm up. Without a GPU, it lists the CPU's operators.
Steps this short run their matmuls faster than the card can sustain, so the times come to a little less than real ones.
"""

import argparse
import re
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from megatrain_cli.events import Event, StepFinished
from megatrain_cli.recipe.load import load_recipe
from megatrain_cli.train.run import run_training
from scripts.benchmarks.shapes import ROW_TOKENS, SHAPES, shape_of
from scripts.benchmarks.train import WARM_UP_STEPS, write_recipe
from tests.support.tiny import force_placement

RECORDED_STEPS = 2
VOCABULARY = 1024
MICRO_BATCH_TOKENS = 16384
LISTED_KERNELS = 30
KINDS = {
    "on the link": "^Memcpy (HtoD|DtoH)",
    "fused": "^triton",  # before the others, since these are named after the operators around them
    "attention": "cudnn|flash",
    "matmuls": "nvjet|cublas|gemm|aten::(add)?mm",
}


def placement(keep: str, layers: int, tokens: int) -> dict[str, Any]:
    return {
        "resident_embedding": True,
        "resident_head": True,
        "kept_layers": layers if keep == "matmuls" else 0,
        "layers_kept_on_host": layers if keep == "one-in-ram" else 0,
        "keeps_attention": False,
        "pass_tokens": tokens,
        "micro_batch_tokens": min(tokens, MICRO_BATCH_TOKENS),
    }


def kind_of(kernel: str) -> str:
    return next((kind for kind, pattern in KINDS.items() if re.search(pattern, kernel)), "the rest")


def milliseconds_by_kernel(recipe: Path, choices: dict[str, Any]) -> dict[str, float]:
    on_gpu = torch.cuda.is_available()
    profiler = profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU])
    switches = {WARM_UP_STEPS: profiler.start, WARM_UP_STEPS + RECORDED_STEPS: profiler.stop}

    def report(event: Event) -> None:
        if isinstance(event, StepFinished) and event.step in switches:
            if on_gpu:
                torch.cuda.synchronize()
            switches[event.step]()

    with pytest.MonkeyPatch.context() as patch:
        force_placement(patch, **choices)
        run_training(load_recipe(str(recipe), []), report)
    return {
        kernel.key: (kernel.self_device_time_total if on_gpu else kernel.self_cpu_time_total) / 1e3 / RECORDED_STEPS
        for kernel in profiler.key_averages()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--keep", choices=["nothing", "one-in-ram", "matmuls"], default="nothing", help="of a layer")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=65536, help="tokens a step, in rows of 2,048")
    options = parser.parse_args()
    if options.layers < 1 or options.tokens <= 0 or options.tokens % ROW_TOKENS:
        parser.error(f"--layers must be at least 1, and --tokens a multiple of {ROW_TOKENS}")
    shape = replace(shape_of(options.shape, options.layers), vocab_size=VOCABULARY)
    with tempfile.TemporaryDirectory() as name:
        recipe = write_recipe(Path(name), shape, options.tokens, WARM_UP_STEPS + RECORDED_STEPS)
        kernels = milliseconds_by_kernel(recipe, placement(options.keep, options.layers, options.tokens))
    kinds: dict[str, float] = defaultdict(float)
    for kernel, milliseconds in kernels.items():
        kinds[kind_of(kernel)] += milliseconds
    for title, times in (("kind", kinds), ("kernel", kernels)):
        print(f"Milliseconds a step, by {title}")
        for label, milliseconds in sorted(times.items(), key=lambda pair: -pair[1])[:LISTED_KERNELS]:
            print(f"{milliseconds:9.1f}  {label[:110]}")


if __name__ == "__main__":
    main()
