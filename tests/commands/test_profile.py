"""`megatrain profile`, and its agreement with `train`."""

import json
import os
import shlex
import subprocess
import time
from collections import defaultdict
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
import torch

from megatrain_cli.commands import profile as sizing
from megatrain_cli.errors import DoesNotFitError, InputError
from megatrain_cli.events import Notice
from megatrain_cli.hardware.device import Device
from megatrain_cli.models.source import hub
from megatrain_cli.plan import default_gpu
from megatrain_cli.plan.projection import Projection
from megatrain_cli.plan.report import forecast
from megatrain_cli.recipe.load import load_recipe
from megatrain_cli.recipe.paths import bundled_recipes
from megatrain_cli.setup import planning
from megatrain_cli.setup.run_setup import native_precision
from megatrain_cli.train.run import run_training
from megatrain_cli.ui.profile import print_profile
from scripts import machine_table
from scripts.benchmarks import train
from tests.support.paths import CHECKOUT
from tests.support.tiny import megatrain, megatrain_command, names_in, random_rows, save_model, write_recipe

GIB = 2**30
NO_GPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
LINK = ("h2d_gb_per_s", "d2h_gb_per_s", "duplex_gb_per_s", "pageable_h2d_gb_per_s", "pageable_d2h_gb_per_s")
without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")


@pytest.fixture
def quick_probes(monkeypatch):
    rates = replace(default_gpu.RATES[4], link=None)
    monkeypatch.setattr(sizing, "measure_rates", lambda *_: rates)
    monkeypatch.setattr(sizing, "host_copy_gb_per_s", lambda: 10.0)
    monkeypatch.setattr(sizing, "disk_gb_per_s", lambda _: (1.0, 2.0))


def profile(recipe, *overrides, trace=None):
    return sizing.profile_recipe(load_recipe(str(recipe), overrides), trace, lambda _: None, Projection())


def watched(*arguments):
    """The exit status, both outputs and the peak of RAM."""
    command = megatrain_command(*arguments)
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True, env=NO_GPU, cwd=CHECKOUT) as run:
        # From /proc: the peak that wait4 gives includes this process's own, from before the exec.
        peak = 0
        while run.poll() is None:
            status = Path(f"/proc/{run.pid}/status").read_text()
            peak = max([peak, *(1024 * int(line.split()[1]) for line in status.splitlines() if "VmHWM" in line)])
            time.sleep(0.05)
        return run.returncode, run.stdout.read(), run.stderr.read(), peak


@pytest.mark.slow
def test_the_machine_alone():
    status, output, errors, _ = watched("profile", "--json")
    assert status == 0 and "without a GPU" in errors
    (found,) = json.loads(output).values()
    assert all(found[name] is None for name in LINK)
    rates = ("host_copy_gb_per_s", "optimizer_gparams_per_second", "matmul_tflops", "disk_write_gb_per_s")
    assert all(0.001 < found[name] < 1000 for name in rates)
    assert not list(Path(found["disk_folder"]).glob(".megatrain-*"))


@pytest.mark.slow
def test_a_killed_profile_leaves_nothing_on_the_disk(tmp_path):
    dying = (
        f"import os; os.chdir({str(tmp_path)!r}); from megatrain_cli.probes import disk\n"
        "disk.read_file = lambda *_: os.kill(os.getpid(), 9)"
    )
    assert megatrain("profile", prelude=dying, env=NO_GPU).returncode == -9
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_mistral_large_is_sized_from_its_config_and_refused_by_train(tmp_path):
    recipe = train.write_recipe(tmp_path, train.SHAPES["mistral-large"], 65536, steps=2)
    settings = "optimizer.max_grad_norm=null", "resources.host_memory=1.5TiB"
    status, output, errors, peak = watched("profile", recipe, *settings, "--json")
    plan = json.loads(output)["plan"]
    assert (status, plan["fits"], plan["parameters"], plan["disk_bytes"]) == (0, True, 122_610_069_504, 0), errors
    assert 12 * plan["parameters"] < plan["host_bytes"] < 1.5 * 2**40 and peak < 2 * GIB
    status, _, errors, peak = watched("train", recipe, *settings)
    assert status == 3 and "too little" in errors and peak < GIB and "Plan:" not in errors
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_plan_that_does_not_fit_is_still_printed(tmp_path):
    recipe = train.write_recipe(tmp_path, train.SHAPES["qwen2.5-7b"], 32768, steps=2)
    result = megatrain("profile", recipe, "resources.device_memory=12GiB", "resources.host_memory=96GiB", env=NO_GPU)
    assert result.returncode == 3 and "Traceback" not in result.stderr
    for text in ("does not fit", "7,615,616,512", "weights and moments", "projected for an H200", "link headroom"):
        assert text in result.stdout
    assert "GiB too little" in result.stderr and "\n  optimizer.max_grad_norm=null" in result.stderr


@pytest.mark.slow
def test_train_uses_the_plan_that_profile_shows(tmp_path, device):
    shape = replace(train.SHAPES["llama-3.2-1b"], hidden_size=256, intermediate_size=1024, num_hidden_layers=4)
    recipe = train.write_recipe(tmp_path, replace(shape, vocab_size=32000), 1024, steps=3, lengths=(100, 256))
    settings = (
        f"resources.device={device}",
        "resources.compile=false",
        "output.checkpoint_every=2",
        "output.export=true",
    )
    shown = json.loads(megatrain("profile", recipe, *settings, "--json", check=True).stdout)["plan"]
    assert not (tmp_path / "run").exists()
    megatrain("train", recipe, *settings, check=True)
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    for name in ("micro_batch_tokens", "head_chunk_tokens", "walk_tokens", "disk_bytes"):
        assert summary["plan"][name] == shown[name]
    assert summary["plan"]["host_bytes"] == pytest.approx(shown["host_bytes"], rel=0.1)
    assert 0.6 * shown["host_bytes"] < summary["host_peak_bytes"] <= summary["plan"]["host_bytes"]
    assert device == "cpu" or 0.85 * shown["device_bytes"] < summary["device_peak_bytes"] <= shown["device_bytes"]
    written = sum(path.stat().st_size for path in (tmp_path / "run").rglob("*") if path.is_file())
    assert 0.99 * shown["disk_bytes"] < written <= shown["disk_bytes"] + 2**16


# As published: the parameters, and the GB to download.
LORA_BASES = {
    "qwen3-32b-lora": (32_762_123_264, 65.5),
    "qwen2.5-72b-lora": (72_706_203_648, 145.4),
    "gpt-oss-120b-lora": (116_829_156_672, 65.2),
}


def rows_of_the_readme():
    table = machine_table.README.read_text().partition(machine_table.HEADER)[2].partition("\n\n")[0]
    rows = [line.strip("| ").split(" | ") for line in table.splitlines()]
    return {row[-1].strip("`"): row for row in rows}


def test_the_readme_s_table_has_each_recipe_for_a_gpu_and_each_kind_of_training():
    rows = rows_of_the_readme()
    assert set(rows) == set(machine_table.MODELS) == {name for name in bundled_recipes() if "demo" not in name}
    assert {row[1] for row in rows.values()} == {"full", "compact", "LoRA"}


@pytest.mark.slow
@pytest.mark.parametrize("name", machine_table.MODELS)
def test_a_bundled_recipe_fits_its_machine_as_the_readme_says(tmp_path, monkeypatch, name):
    monkeypatch.setattr(forecast, "tokens_that_hide_streaming", lambda *_: None)  # which makes many more plans
    outlook = machine_table.project(name, tmp_path)
    parameters = outlook.job.layout.parameters
    download = outlook.disk.by_purpose["download"]
    assert machine_table.MODELS[name][1] in outlook.model.lower() and not outlook.shortages
    assert outlook.job.workload.longest_example == (2**19 if "512k" in name else 2048)
    if name in LORA_BASES:
        assert (parameters, download / 1e9) == pytest.approx(LORA_BASES[name], abs=0.1)
        assert outlook.disk.merges and outlook.pace.bottleneck == "compute"
        assert not outlook.plan.placement.frozen_in_files
    else:
        assert download == 2 * parameters
    *machine, speed, _ = machine_table.cells_of(name, outlook)
    *listed, listed_speed, _ = rows_of_the_readme()[name]
    stale = "run python -m scripts.machine_table"
    assert machine == listed, stale
    # The RAM that this process holds can tip a plan, and with it the last digit.
    assert int(speed.replace(",", "")) == pytest.approx(int(listed_speed.replace(",", "")), rel=0.1), stale
    assert f"{listed[3]} of RAM" in bundled_recipes()[name].read_text().splitlines()[0]


@pytest.mark.slow
@without_a_gpu
def test_lora_is_offered_last_where_nothing_else_fits_and_then_fits(tmp_path, monkeypatch, quick_probes):
    recipe = train.write_recipe(tmp_path, replace(train.SHAPES["qwen3-8b"], num_hidden_layers=12), 2048, steps=2)
    monkeypatch.setattr(forecast, "tokens_that_hide_streaming", lambda *_: None)

    def outlook_of(host_gib, *overrides):
        limits = "resources.device_memory=5GiB", f"resources.host_memory={host_gib}GiB"
        return profile(recipe, *limits, "model.init=pretrained", *overrides)[1]

    def fixes(host_gib, *overrides):
        (shortage,) = outlook_of(host_gib, *overrides).shortages
        return shortage.fixes

    assert [fix.partition("=")[0] for fix in fixes(32)[1:]] == ["optimizer.state", "resources.disk_dir"]
    frozen = "model.freeze=[lm_head.weight]"
    _, disk, lora = fixes(5, frozen)
    assert disk.startswith("resources.disk_dir") and "can learn less" in lora and "from the model's files" in lora
    offered = outlook_of(5, frozen, *shlex.split(lora.partition(", which")[0]))
    assert not offered.shortages and offered.job.layout.has_adapters and offered.plan.placement.frozen_in_files
    assert not any("lora" in fix or "compact" in fix for fix in fixes(1) + fixes(1, "lora.rank=32"))


@pytest.mark.parametrize("short_of", ["RAM", "disk"])
def test_train_refuses_before_it_downloads_weights(tmp_path, monkeypatch, short_of):
    model = save_model(tmp_path / "model")
    asked = []
    monkeypatch.setattr(hub, "download", lambda _name, _revision, files, **_: asked.extend(files) or model)
    (model / "model.safetensors").unlink()
    recipe = write_recipe(tmp_path, "someone/model", random_rows(4))
    overrides = ["resources.host_memory=1MiB"] if short_of == "RAM" else []
    if short_of == "disk":
        monkeypatch.setattr(planning, "free_bytes", lambda _: 10_000)
    with pytest.raises(DoesNotFitError, match=f"of {short_of}"):
        run_training(load_recipe(str(recipe), overrides), lambda _: None)
    assert "*.json" in asked and "model.safetensors" not in asked


def test_a_trace_has_each_stream_and_the_optimizer(tmp_path, quick_probes):
    recipe = write_recipe(tmp_path, save_model(tmp_path / "model"), random_rows(6))
    (tmp_path / "model" / "model.safetensors").unlink()
    profile(recipe, trace=tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    tracks = defaultdict(list)
    for event in (event for event in events if event["ph"] == "X"):
        tracks[names[event["tid"]]].append(event)
    assert all(a["ts"] + a["dur"] <= b["ts"] for track in tracks.values() for a, b in pairwise(track))

    def last(track, name):
        spans = [span for found in tracks if found.startswith(track) for span in tracks[found] if name in span["name"]]
        return max(span["ts"] for span in spans)

    assert [span["name"] for span in tracks["compute"]].count("backward of layer 2") == 3
    order = [("upload", "layer 2"), ("compute", "backward of layer 2"), ("download", "layer 2"), ("adamw", "layer 2")]
    assert [last(*span) for span in order] == sorted(last(*span) for span in order)
    assert names_in(tmp_path) == ["model", "recipe.yaml", "rows.jsonl", "trace.json"]


@without_a_gpu
@pytest.mark.slow
def test_a_trace_needs_the_real_machine(tmp_path, quick_probes):
    recipe = train.write_recipe(tmp_path, train.SHAPES["mistral-large"], 2048, steps=1)
    with pytest.raises(InputError, match="there is no GPU here"):
        profile(recipe, "resources.device=cuda", trace=tmp_path / "trace.json")
    with pytest.raises(DoesNotFitError, match="--trace runs the plan"):
        profile(recipe, "resources.host_memory=4TiB", "resources.device=cpu", trace=tmp_path / "trace.json")
    assert not (tmp_path / "trace.json").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--trace", "t.json"], "Give a RECIPE"),
        (["demo", "--trace", "no/such/t.json"], "cannot be written"),
        (["demo", "--trace", "README.md"], "is not a trace"),
        (["--gpu", "4090"], "Give a RECIPE"),
        (["demo", "--disk", "1TB", "--trace", "t.json"], "leave out --trace"),
        (["demo", "optimizer.lrr=1"], "optimizer.lr"),
        (["optimizer.lr=1"], "only resources.device"),
        (["resources.device=gpu"], "resources.device must be"),
        (["resources.device=cuda:99"], "resources.device is cuda:99, but"),
    ],
)
def test_bad_arguments(arguments, message):
    result = megatrain("profile", *arguments)
    assert (result.returncode, result.stdout) == (2, "") and message in result.stderr


def test_a_name_stays_text(tmp_path, quick_probes, capsys):
    model = save_model(tmp_path / "[bold]a\x1b[31m")
    found = profile(write_recipe(tmp_path, model, random_rows(4)))
    print_profile(*found)
    assert "[bold]a\\x1b[31m: fits" in capsys.readouterr().out


def test_a_disk_that_cannot_be_measured_is_named(tmp_path, quick_probes, monkeypatch):
    def refuse(_):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(sizing, "disk_gb_per_s", refuse)
    hardware, _ = profile(write_recipe(tmp_path, save_model(tmp_path / "model"), random_rows(4)))
    assert hardware.disk_write_gb_per_s is None and f"{tmp_path}: Permission denied" in hardware.warnings[-1]


def test_a_gpu_with_no_bf16_gets_fp32_and_says_so():
    old = Device()
    events = []
    old.torch = torch.device("cuda", 0)
    old.name = "Tesla T4"
    old.native_bf16 = False
    assert native_precision(old, events.append) == "fp32"
    assert events == [Notice("Tesla T4 has no native bf16, so the arithmetic is fp32.")]
