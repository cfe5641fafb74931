"""The link's figures, against counts that share no code with the product. These need the GPU to themselves."""

import json
import time
from dataclasses import replace

import pytest
import torch

from megatrain_cli.events import StepFinished
from megatrain_cli.probes.rates import measure_rates
from megatrain_cli.recipe.load import load_recipe
from megatrain_cli.setup import planning
from megatrain_cli.train.run import run_training
from scripts.benchmarks import train
from tests.support.tiny import force_placement, megatrain

pytestmark = pytest.mark.gpu


def timed_copies(*pairs):
    """GB/s of each (target, source) pair, all at once."""
    streams, seconds = [torch.cuda.Stream() for _ in pairs], []
    for _ in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for stream, (target, source) in zip(streams, pairs, strict=True):
            with torch.cuda.stream(stream):
                target.copy_(source, non_blocking=True)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return pairs[0][0].nbytes / sorted(seconds)[2] / 1e9


def test_profile_agrees_with_timed_copies():
    start = time.perf_counter()
    found = json.loads(megatrain("profile", "--json", check=True).stdout)["hardware"]
    seconds = time.perf_counter() - start
    host, gpu = (
        [torch.ones(2**29, dtype=torch.uint8, **place) for _ in "ab"]
        for place in ({"pin_memory": True}, {"device": "cuda"})
    )
    up, down = (gpu[0], host[0]), (host[1], gpu[1])
    timed = {
        "h2d_gb_per_s": timed_copies(up),
        "d2h_gb_per_s": timed_copies(down),
        "duplex_gb_per_s": timed_copies(up, down),
    }
    print(f"profile took {seconds:.0f} s: {found}; timed copies: {timed}")
    assert {name: found[name] for name in timed} == pytest.approx(timed, rel=0.1)
    assert found["pageable_h2d_gb_per_s"] > 0 and seconds < 30


def test_the_display_agrees_with_a_profiler_trace(tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "measure_rates", measure_rates)
    force_placement(monkeypatch, layers_saved_on_host=6)
    shape = replace(train.SHAPES["qwen3-4b"], num_hidden_layers=8, vocab_size=32768)
    recipe = load_recipe(str(train.write_recipe(tmp_path, shape, 16384, steps=7)), ["resources.compile=false"])
    profiler, lines = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]), []

    def report(event):
        if isinstance(event, StepFinished):
            lines.append(event)
            if event.step == 2:
                profiler.start()

    run_training(recipe, report)
    profiler.stop()
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    copies = [
        e for e in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if e.get("cat") == "gpu_memcpy"
    ]
    seconds = (max(copy["ts"] + copy["dur"] for copy in copies) - min(copy["ts"] for copy in copies)) / 1e6
    # The profiler starts up within step 3's time, and sees five equal steps.
    for field, kind in (("h2d_gb_per_s", "HtoD"), ("d2h_gb_per_s", "DtoH")):
        traced = sum(copy["args"]["bytes"] for copy in copies if kind in copy["name"]) / seconds / 1e9
        shown = sum(getattr(line, field) * line.seconds for line in lines[3:]) / sum(line.seconds for line in lines[3:])
        print(f"{field}: {shown:.2f} shown, {traced:.2f} traced")
        assert shown == pytest.approx(traced, rel=0.1)
