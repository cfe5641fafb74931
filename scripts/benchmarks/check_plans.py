"""Trains a set of shapes on the GPU, and prints the planner's predictions beside what was measured from outside.

    python -m scripts.benchmarks.check_plans          # all of them: a quarter of an hour, and 128 GiB of RAM
    python -m scripts.benchmarks.check_plans 1 4      # by number

GPU memory is NVML's count, or the run's own where that is higher, and RAM is resident memory. A step's time is the mean
of those after two that warm up.

Exits 1 if a peak is above its prediction or over 10% below it, or a step's time is over 15% off.
"""

import argparse
import json
import statistics
import sys
from dataclasses import asdict, dataclass
from typing import Any

from megatrain_cli.quantities import counted
from scripts.benchmarks.shapes import Chats, Lengths, shape_of
from scripts.benchmarks.train import GIB, Measured, measure

TIMED_STEPS = 3
EAGER = "resources.compile=false"


@dataclass(frozen=True)
class Case:
    shape: str
    lengths: Lengths
    tokens: int
    settings: str
    layers: int | None = None

    def run(self) -> Measured:
        shape = shape_of(self.shape, self.layers)
        return measure(shape, self.tokens, TIMED_STEPS, self.settings.split(), self.lengths)

    def cells(self) -> list[str]:
        settings = (setting.partition(".")[2] for setting in self.settings.split())
        rows = "chats"
        if not isinstance(self.lengths, Chats):
            rows = " to ".join(f"{length:,}" for length in dict.fromkeys(self.lengths))
        return [
            self.shape + (f", {self.layers} layers" if self.layers else ""),
            rows,
            f"{self.tokens:,}",
            " ".join(f"`{setting}`" for setting in settings),
        ]


CASES = [
    Case("qwen2.5-7b", (2048, 2048), 32768, "resources.device_memory=10GB"),
    Case("qwen2.5-7b", (2048, 2048), 65536, "resources.device_memory=24GiB"),
    Case("qwen2.5-7b", (2048, 2048), 65536, ""),
    Case("qwen3-4b", (2048, 2048), 32768, "resources.device_memory=16GiB"),
    Case("qwen3-4b", (2048, 2048), 32768, ""),
    Case("qwen3-4b", (2048, 2048), 131072, "resources.device_memory=16GiB"),
    Case("qwen3-4b", (2048, 2048), 131072, ""),
    Case("llama-3.2-1b", (1024, 1024), 8192, f"train.precision=fp32 resources.device_memory=12GiB {EAGER}"),
    Case("qwen2.5-3b", (1024, 1024), 131072, f"resources.device_memory=6GiB resources.host_memory=15GiB {EAGER}", 6),
    Case("qwen3-4b", (50, 1500), 32768, "resources.device_memory=16GiB"),
    Case("llama-3.1-8b", (16384, 16384), 49152, "resources.device_memory=22GiB optimizer.max_grad_norm=null", 7),
    Case("qwen2.5-14b", (200, 2500), 24000, f"resources.device_memory=44GiB {EAGER}", layers=5),
    Case("qwen3.5-4b", Chats(), 65536, "resources.device_memory=24GiB"),
    Case("qwen3-30b-a3b", (2048, 2048), 262144, "resources.device_memory=24GiB", layers=12),
    Case("qwen3-30b-a3b", Chats(), 262144, "resources.device_memory=24GiB", layers=12),
    Case("qwen3.5-35b-a3b", Chats(), 262144, "resources.device_memory=24GiB", layers=8),
    Case("gpt-oss-20b", (2048, 2048), 262144, "resources.device_memory=24GiB", layers=8),
]


def describe_placement(plan: dict[str, Any]) -> str:
    resident = [name for name in ("embedding", "head") if plan[f"resident_{name}"]]
    if plan["resident_layers"]:
        resident.append(counted(plan["resident_layers"], "layer"))
    applies = {
        f"{' + '.join(resident)} on the GPU": resident,
        f"{plan['layers_saved_on_host']} inputs in RAM": plan["layers_saved_on_host"],
        f"{counted(plan['kept_layers'], 'layer')} kept": plan["kept_layers"],
        f"{plan['layers_kept_on_host']} outputs in RAM": plan["layers_kept_on_host"],
        "with attention": plan["keeps_attention"],
        f"experts in groups of {plan['experts_in_group']}": plan["experts_in_group"],
        "tables in shards": plan["part_size"],
        f"{plan['state_disk_bytes'] / GIB:.1f} GiB on disk": plan["state_disk_bytes"],
        f"passes of {plan['walk_tokens']:,}": plan["walk_tokens"] < plan["step_tokens"],
    }
    parts = [text for text, is_so in applies.items() if is_so]
    return ", ".join([*parts, f"micro-batch {plan['micro_batch_tokens']:,}"])


def compare(run: Measured) -> tuple[list[str], bool]:
    """The table's cells, and whether all three figures are within their bounds."""
    plan = run.summary["plan"]
    # NVML is only sampled, so the run's own count of its peak stands in where it is higher.
    gpu_peak = max(run.gpu_peak, run.summary["device_peak_bytes"])
    pairs = (
        (plan["device_bytes"] / GIB, gpu_peak / GIB, 0.9, 1.0),
        (plan["host_bytes"] / GIB, run.ram_peak / GIB, 0.9, 1.0),
        (plan["step_seconds"], statistics.mean(run.step_seconds), 0.85, 1.15),
    )
    cells = [f"{predicted:.2f}, {measured:.2f} ({measured / predicted - 1:+.1%})" for predicted, measured, *_ in pairs]
    return cells, all(least <= measured / predicted <= most for predicted, measured, least, most in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("numbers", nargs="*", type=int, metavar="NUMBER", help=f"1 to {len(CASES)}")
    numbers = parser.parse_args().numbers or range(1, len(CASES) + 1)
    if not all(1 <= number <= len(CASES) for number in numbers):
        parser.error(f"the runs are numbered 1 to {len(CASES)}")
    print(
        "| | Shape | Row | Tokens a step | Settings | Plan | GPU GiB | RAM GiB | Seconds a step |\n" + "|---" * 9 + "|"
    )
    all_within = True
    for number in numbers:
        case = CASES[number - 1]
        run = case.run()
        print(json.dumps(asdict(run)), file=sys.stderr)
        cells, within = compare(run)
        all_within &= within
        print(
            "|",
            " | ".join([str(number), *case.cells(), describe_placement(run.summary["plan"]), *cells]),
            "|",
            flush=True,
        )
    sys.exit(not all_within)


if __name__ == "__main__":
    main()
