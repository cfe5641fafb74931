"""Trains each dimension of scale at its true size, and prints a table of the plans beside the measurements.

    python -m scripts.benchmarks.check_scale                 # all of them: half an hour on an H200 with 128 GiB of RAM
    python -m scripts.benchmarks.check_scale 14b disk        # by name

The disk run keeps 21 GB of state in the temporary folder, which TMPDIR sets. For the ratio to ZeRO-3 at a width,
use compare_peers.py with --layers.
"""

import argparse
import json
import statistics
import sys
import tempfile
from dataclasses import asdict, dataclass

from scripts.benchmarks.check_plans import describe_placement
from scripts.benchmarks.shapes import ROW_TOKENS, shape_of
from scripts.benchmarks.train import GIB, measure


@dataclass(frozen=True)
class Case:
    shape: str
    layers: int | None
    settings: str
    tokens: int = 65536
    row: int = ROW_TOKENS
    warm_up: int = 2
    steps: int = 2


CASES = {
    "14b": Case("qwen2.5-14b", None, ""),
    "wide-3": Case("mistral-large", 3, "resources.device_memory=48GiB"),
    "wide-7": Case("mistral-large", 7, "resources.device_memory=48GiB"),
    "deep-28": Case("deep", 28, "resources.device_memory=8GiB"),
    "deep-180": Case("deep", 180, "resources.device_memory=8GiB"),
    "parts": Case("qwen3-4b", None, "resources.device_memory=5GiB", 32768),
    "disk": Case("qwen3-4b", None, "resources.device_memory=16GiB resources.host_memory=32GiB", 32768),
    "512k-4": Case("qwen2.5-7b", 4, "resources.device_memory=64GiB", 2**19, 2**19, warm_up=1, steps=1),
    "128k": Case("qwen2.5-7b", None, "", 2**17, 2**17, warm_up=1, steps=1),
    "512k": Case("qwen2.5-7b", None, "", 2**19, 2**19, warm_up=0, steps=1),
}


def line_of(name: str) -> str:
    case = CASES[name]
    shape = shape_of(case.shape, case.layers)
    settings = case.settings.split()
    on_disk = [f"resources.disk_dir={tempfile.gettempdir()}"] if name == "disk" else []
    run = measure(shape, case.tokens, case.steps, [*settings, *on_disk], (case.row, case.row), case.warm_up)
    print(json.dumps(asdict(run)), file=sys.stderr)
    plan = run.summary["plan"]
    seconds = statistics.mean(run.step_seconds)
    gpu_peak = max(run.gpu_peak, run.summary["device_peak_bytes"] or 0)
    cells = [
        name,
        f"{case.shape}, {shape.num_hidden_layers} layers",
        f"{case.tokens:,} in rows of {case.row:,}",
        " ".join(f"`{setting.partition('.')[2]}`" for setting in settings),
        describe_placement(plan),
        f"{plan['device_bytes'] / GIB:.1f}, {gpu_peak / GIB:.1f}",
        f"{plan['host_bytes'] / GIB:.1f}, {run.ram_peak / GIB:.1f}",
        f"{plan['step_seconds']:.2f}, {seconds:.2f}",
        f"{case.tokens * shape.flops_a_token(case.row) / seconds / 1e12:.0f}",
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    names = parser.parse_args().names or list(CASES)
    if unknown := set(names) - CASES.keys():
        parser.error(f"there is no run named {min(unknown)}")
    print("| Run | Shape | Tokens a step | Settings | Plan | GPU GiB | RAM GiB | Seconds a step | TFLOPS |")
    print("|---" * 9 + "|")
    for name in names:
        print(line_of(name), flush=True)


if __name__ == "__main__":
    main()
