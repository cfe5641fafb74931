"""Measures one layer of each kind in a model, and prints the planner's predictions beside that.

    python -m scripts.benchmarks.layers qwen3.5-4b --micro-batches 16384 4096 --rows chats 2048
    python -m scripts.benchmarks.layers path/to/config.json --kernels 25

It needs no state in RAM, and memory for one layer on the GPU. Times are in nanoseconds a token, the backward's with its
recompute. Peaks are in KiB a token, beside the weights, their gradient's sum and what is kept. Each cell has the
prediction, the measurement, and by how much the second is over. The constants are in plan/cost/layer_*.py.

With --lock, several copies can run at once: they compile side by side, and when all have, they take turns to measure.
"""

import argparse
import fcntl
import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from megatrain_cli.core.placement import Placement
from megatrain_cli.core.rates import Rates
from megatrain_cli.data.packing import whole_row_length
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.events import Event, Notice
from megatrain_cli.hardware.compiler import Compiler
from megatrain_cli.hardware.device import Device, open_device
from megatrain_cli.plan import default_gpu
from megatrain_cli.plan.cost.unmodelled import unmodelled_kinds
from megatrain_cli.plan.job import Job
from megatrain_cli.probes.layer import LayerProbe, Meter
from megatrain_cli.probes.rates import copy_gb_per_s, launch_seconds, matmul_tflops
from megatrain_cli.recipe.load import load_recipe
from megatrain_cli.runtime import Runtime
from megatrain_cli.setup.layer_measuring import expected_of, layer_to_measure
from megatrain_cli.setup.planning import job_of
from megatrain_cli.setup.run_setup import Setup, set_up
from scripts.benchmarks.shapes import SHAPES, Chats, Lengths, shape_of
from scripts.benchmarks.train import write_recipe

KEEPING = ("nothing", "o_proj", "attention", "matmuls")
COLUMNS = ("forward ns", "backward ns", "forward KiB", "backward KiB")


class Case(NamedTuple):
    """One line of the table."""

    rows: str
    job: Job
    probe: LayerProbe
    layer: int
    placement: Placement


class KernelMeter(Meter):
    """Also profiles one round of each work that it times."""

    def __init__(self, device: Device, least_seconds: float) -> None:
        super().__init__(device, least_seconds)
        self.kernel_seconds: list[dict[str, float]] = []

    def seconds(self, prepare: Callable[[], object], work: Callable[[], None]) -> float:
        seconds = super().seconds(prepare, work)
        on_gpu = self._device.is_gpu
        prepare()
        self._device.synchronize()
        with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
            work()
            self._device.synchronize()
        attribute = "self_device_time_total" if on_gpu else "self_cpu_time_total"
        self.kernel_seconds.append({each.key: getattr(each, attribute) / 1e6 for each in profiler.key_averages()})
        return seconds


def say(event: Event) -> None:
    if isinstance(event, Notice):
        print(event.text, flush=True)


def lengths_of(rows: str) -> Lengths:
    return Chats() if rows == "chats" else (int(rows), int(rows))


def setup_of(options: argparse.Namespace, rows: str, device: Device, folder: Path) -> Setup:
    if options.model in SHAPES:
        model = shape_of(options.model, min(options.layers, SHAPES[options.model].num_hidden_layers))
    else:
        model = json.loads(Path(options.model).read_text())
    path = write_recipe(folder, model, 2 * max(options.micro_batches), 1, lengths_of(rows))
    ranks = Ranks()
    return set_up(load_recipe(str(path), options.overrides), device, say, None, ranks, ranks.topology)


def placement_of(job: Job, micro_batch: int, keep: str) -> Placement:
    depth = len(job.layout.layers)
    return Placement(
        pass_tokens=job.workload.most_tokens,
        micro_batch_tokens=micro_batch,
        kept_layers=depth if keep == "matmuls" else 0,
        layers_kept_on_host=depth if keep in ("o_proj", "attention") else 0,
        keeps_attention=keep == "attention" and job.capabilities.can_keep_attention,
    )


def cases_of(options: argparse.Namespace, rows: str, setup: Setup, runtime: Runtime) -> Iterator[Case]:
    job = job_of(setup, runtime.compiler.enabled, setup.device.is_gpu)
    whole_row = whole_row_length(setup.data.train.lengths)
    probe = LayerProbe(setup.streamed_model, setup.source.config, job, runtime, setup.lengths.ravel(), whole_row)
    kinds = [kind for kind in job.layout.layers_by_kind if options.only in str(kind)]
    for kind, micro_batch in product(kinds, options.micro_batches):
        yield Case(rows, job, probe, layer_to_measure(job, kind), placement_of(job, micro_batch, options.keep))


def rates_of(setup: Setup) -> Rates:
    """The device's own rates. The link's and the optimizer's have no part in a layer's arithmetic."""
    device = setup.device
    stand_in = default_gpu.RATES[setup.dtype.itemsize]
    return replace(
        stand_in,
        link=stand_in.link if device.is_gpu else None,
        matmul_tflops=matmul_tflops(device, setup.dtype),
        device_copy_gb_per_s=copy_gb_per_s(device),
        launch_seconds=launch_seconds(device),
    )


def print_case(case: Case, rates: Rates, meter: Meter, kernels: int) -> None:
    kind = case.job.layout.kinds[case.layer]
    micro_batch = case.placement.micro_batch_tokens
    name = f"{kind} (a guess)" if kind in unmodelled_kinds(case.job) else str(kind)
    try:
        measurement = case.probe.measure(case.layer, case.placement, meter)
    except torch.OutOfMemoryError:
        print(f"| {name} | {case.rows} | {micro_batch:,} | out of memory |", flush=True)
        return
    expected = expected_of(case.job, case.placement, rates, case.layer, measurement)
    nanoseconds = 1e9 / sum(measurement.lengths)
    scales = nanoseconds, nanoseconds, 1 / 1024 / micro_batch, 1 / 1024 / micro_batch
    cells = (
        f"{scale * predicted:,.0f}, {scale * found:,.0f} ({found / predicted - 1:+.0%})"
        for scale, predicted, found in zip(scales, expected, measurement.cost, strict=True)
    )
    print("|", " | ".join([name, case.rows, f"{micro_batch:,}", *cells]), "|", flush=True)
    if isinstance(meter, KernelMeter):
        for phase, seconds in zip(("forward", "backward"), meter.kernel_seconds, strict=False):
            print(f"  {sum(seconds.values()) * nanoseconds:9.1f}  ns a token in all kernels of the {phase}")
            for kernel in sorted(seconds, key=seconds.__getitem__, reverse=True)[:kernels]:
                print(f"  {seconds[kernel] * nanoseconds:9.1f}  {kernel[:110]}")


@contextmanager
def locked(path: Path | None, mode: int) -> Iterator[None]:
    with ExitStack() as cleanup:
        if path is not None:
            fcntl.flock(cleanup.enter_context(path.open("a")), mode)
        yield


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help=f"a config.json, or one of {', '.join(SHAPES)}")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="such as train.precision=fp8")
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[16384], metavar="TOKENS")
    parser.add_argument("--rows", nargs="+", default=["2048"], help="each a length, or `chats`")
    parser.add_argument("--keep", choices=KEEPING, default="nothing", help="what is not recomputed")
    parser.add_argument("--only", default="", metavar="TEXT", help="only the kinds with this in their names")
    parser.add_argument("--layers", type=int, default=8, help="cut a named shape to this depth")
    parser.add_argument("--seconds", type=float, default=0.5, help="time each direction for at least this long")
    parser.add_argument("--kernels", type=int, default=0, metavar="COUNT", help="list so many of the longest kernels")
    parser.add_argument("--lock", type=Path, metavar="FILE", help="the file that copies of this script take turns by")
    options = parser.parse_intermixed_args()
    if options.model not in SHAPES and not Path(options.model).is_file():
        parser.error(f"{options.model} is neither a file nor one of {', '.join(SHAPES)}")
    if not all(rows == "chats" or (rows.isdecimal() and int(rows) >= 2) for rows in options.rows):
        parser.error("--rows takes lengths of at least 2, or `chats`")
    if min(options.micro_batches) < max(2048 if rows == "chats" else int(rows) for rows in options.rows):
        parser.error("each of --micro-batches must hold the longest row, which has 2,048 tokens in chats")
    if options.layers < 1:
        parser.error("--layers must be at least 1")
    return options


def main() -> None:
    options = parse_options()
    with ExitStack() as cleanup:
        with locked(options.lock, fcntl.LOCK_SH):
            device, _ = open_device("auto")
            cases: list[Case] = []
            for rows in options.rows:
                setup = setup_of(options, rows, device, Path(cleanup.enter_context(tempfile.TemporaryDirectory())))
                runtime = Runtime(device, None, Compiler(device, setup.compile, say), setup.ranks, say, cleanup)
                cases += cases_of(options, rows, setup, runtime)
            for case in cases:
                try:
                    case.probe.measure(case.layer, case.placement, Meter(device, least_seconds=0))
                except torch.OutOfMemoryError:  # other copies may hold the memory now
                    print(f"Layer {case.layer} ran out of memory as it warmed up.", flush=True)
                device.free_cache()
        with locked(options.lock, fcntl.LOCK_EX):
            rates = rates_of(setup)
            print(
                f"{options.model} on {device.name}, keeping {options.keep}: {rates.matmul_tflops:.3g} TFLOPS, "
                f"copies at {rates.device_copy_gb_per_s:.0f} GB/s, {1e6 * rates.launch_seconds:.1f} µs a launch"
            )
            print("|", " | ".join(["Kind", "Rows", "Micro-batch", *COLUMNS]), "|\n" + "|---" * 7 + "|")
            for case in cases:
                meter = (KernelMeter if options.kernels else Meter)(device, options.seconds)
                print_case(case, rates, meter, options.kernels)
                device.free_cache()


if __name__ == "__main__":
    main()
