"""`megatrain train`, run as users run it."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from megatrain_cli import __version__
from megatrain_cli.errors import DoesNotFitError, InputError, RunError
from megatrain_cli.events import StepFinished
from megatrain_cli.recipe.load import load_recipe
from megatrain_cli.run_folder.folder import open_run_folder
from megatrain_cli.train import metrics as meter
from megatrain_cli.train.run import run_training
from tests.support.oracle import train_plainly
from tests.support.tiny import (
    OPTIMIZER,
    assert_matches,
    in_steps,
    megatrain,
    random_rows,
    read_metrics,
    read_outcome,
    save_model,
    train,
    write_recipe,
)

ROWS = random_rows(10)


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "model")


def test_a_recipe_goes_in_and_a_model_comes_out(tmp_path, model, device):
    recipe = write_recipe(tmp_path, model, ROWS, {"resources.device": device})
    result = megatrain("train", recipe, "optimizer.lr=5e-3")
    assert result.returncode == 0, result.stderr
    run = tmp_path / "run"
    assert result.stdout.startswith("Trained 3 steps") and str(run / "model") in result.stdout
    assert "step 3/3" in result.stderr and "\x1b" not in result.stderr
    assert_matches(read_outcome(run), train_plainly(model, in_steps(ROWS, 4), **OPTIMIZER | {"lr": 5e-3}))
    lines = read_metrics(run)
    for step, (line, rows) in enumerate(zip(lines, in_steps(ROWS, 4), strict=True), start=1):
        assert (line["step"], line["tokens"]) == (step, sum(len(row["input_ids"]) for row in rows))
        assert line["trained_tokens"] == sum(label != -100 for row in rows for label in row["labels"][1:])
        assert line["tokens_per_second"] == pytest.approx(line["tokens"] / line["seconds"])
        assert line["tflops"] > 0 and line["host_peak_bytes"] > 10**8
        for name in ("h2d_gb_per_s", "d2h_gb_per_s", "link_utilization", "device_peak_bytes"):
            assert (line[name] is None) == (device == "cpu")
    summary = json.loads((run / "summary.json").read_text())
    assert (summary["steps"], summary["tokens"]) == (3, sum(line["tokens"] for line in lines))
    assert load_recipe(str(run / "recipe.yaml"), []) == load_recipe(str(recipe), ["optimizer.lr=5e-3"])


@pytest.mark.parametrize(
    ("override", "status", "message"),
    [
        ("optimizer.lrr=1", 2, "optimizer.lr"),
        ("resources.device=cuda:99", 2, "resources.device is cuda:99, but"),
        ("resources.host_memory=10MiB", 3, "resources.host_memory"),
        ("optimizer.lr=1e30", 1, "at step 2, so the run stops"),
    ],
)
def test_exit_statuses(tmp_path, model, override, status, message):
    result = megatrain("train", write_recipe(tmp_path, model, ROWS), override)
    assert (result.returncode, result.stdout) == (status, "")
    assert message in result.stderr and "Traceback" not in result.stderr
    assert not (tmp_path / "run" / "model").exists()


@pytest.mark.parametrize("option", ["--help", "--version"])
def test_help_and_version_load_nothing_heavy(option):
    command = [sys.executable, "-X", "importtime", "-m", "megatrain_cli", option]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert ("train" if option == "--help" else f"megatrain {__version__}") in result.stdout
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported and not imported & {"torch", "transformers", "numpy", "omegaconf"}


def test_each_line_is_written_as_its_step_ends_and_the_lines_add_up(tmp_path, model, monkeypatch):
    """The time that the display takes over one step is part of the next."""
    clock = SimpleNamespace(now=0.0)
    lines_seen = []

    def read_clock():
        clock.now += 1
        return clock.now

    def report(event):
        if isinstance(event, StepFinished):
            lines_seen.append(len(read_metrics(tmp_path / "run")))
            clock.now += 100

    monkeypatch.setattr(meter, "time", SimpleNamespace(perf_counter=read_clock))
    run_training(load_recipe(str(write_recipe(tmp_path, model, ROWS)), []), report)
    assert lines_seen == [1, 2, 3]
    assert [line["seconds"] for line in read_metrics(tmp_path / "run")] == [2, 102, 102]


@pytest.mark.parametrize("max_grad_norm", [0.5, None])
def test_a_diverging_run_stops_at_the_step(tmp_path, model, device, max_grad_norm):
    settings = {"optimizer.lr": 1e30, "optimizer.max_grad_norm": max_grad_norm, "resources.device": device}
    with pytest.raises(RunError, match=r"is (nan|inf) at step 2"):
        train(tmp_path, model, ROWS, settings)
    assert [line["step"] for line in read_metrics(tmp_path / "run")] == [1]


@pytest.mark.slow
def test_the_device_budget_sends_saved_inputs_to_the_host_and_then_splits_the_step(tmp_path):
    model = save_model(tmp_path / "model", num_hidden_layers=12)
    rows = random_rows(16, 24, 24)
    settings = {"train.batch_size": 16, "resources.micro_batch_tokens": 24}

    def plan_under(name, budget):
        outcome = train(tmp_path / name, model, rows, settings | {"resources.device_memory": budget})
        assert_matches(outcome, train_plainly(model, [rows], **OPTIMIZER))
        return json.loads((tmp_path / name / "run" / "summary.json").read_text())["plan"]

    roomy = plan_under("roomy", "auto")
    tight = plan_under("tight", f"{roomy['device_bytes'] - 3 * 16 * 24 * 32 * 4}B")
    assert (roomy["layers_saved_on_host"], tight["layers_saved_on_host"]) == (0, 5)
    tighter = plan_under("tighter", f"{roomy['device_bytes'] - 20 * 16 * 24 * 32 * 4}B")
    assert tighter["walk_tokens"] < tighter["step_tokens"] == roomy["walk_tokens"]
    with pytest.raises(DoesNotFitError):
        plan_under("none", "1KiB")


@pytest.mark.slow
@pytest.mark.parametrize("compile", ["auto", True])
def test_a_compiler_that_cannot_run(tmp_path, model, device, compile):
    as_on_a_gpu = "from megatrain_cli.setup.run_setup import Setup; Setup.compile = 'auto'"
    prelude = as_on_a_gpu if (device, compile) == ("cpu", "auto") else None
    recipe = write_recipe(tmp_path, model, ROWS, {"resources.device": device, "resources.compile": compile})
    broken = {"CC": "/no/cc", "CXX": "/no/c++", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    caches = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor"), "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    result = megatrain("train", recipe, prelude=prelude, env=os.environ | broken | caches)
    assert result.stderr.count("torch.compile cannot run here") == 1 and "Traceback" not in result.stderr
    assert result.stderr.index("torch.compile cannot") < (result.stderr + "Plan:").index("Plan:")
    if compile is True:
        assert result.returncode == 1 and "resources.compile=false" in result.stderr
    else:
        assert_matches(read_outcome(tmp_path / "run"), train_plainly(model, in_steps(ROWS, 4), **OPTIMIZER))


def start(recipe, *overrides, restart=False):
    return run_training(load_recipe(str(recipe), overrides), lambda _: None, restart=restart)


def test_a_finished_run_is_kept_until_restart(tmp_path, model):
    recipe = write_recipe(tmp_path, model, ROWS)
    start(recipe)
    (tmp_path / "run" / "notes.txt").write_text("mine")
    metrics = read_metrics(tmp_path / "run")
    assert "already finished" in start(recipe, "resources.micro_batch_tokens=30", "data.packing=false")
    with pytest.raises(InputError, match=r"differs in: optimizer.lr \(0.01, now 0.02\)"):
        start(recipe, "optimizer.lr=0.02")
    with pytest.raises(InputError, match="differs in: the data's tokens"):
        start(recipe, "data.max_length=20")
    with pytest.raises(DoesNotFitError):
        start(recipe, "resources.host_memory=1MiB", restart=True)
    assert read_metrics(tmp_path / "run") == metrics
    start(recipe, "optimizer.lr=0.02", restart=True)
    assert [line["lr"] for line in read_metrics(tmp_path / "run")] == pytest.approx([0.02, 0.015, 0.005])
    assert (tmp_path / "run" / "notes.txt").read_text() == "mine"


def test_a_run_never_replaces_what_is_not_its_own(tmp_path, model):
    recipe = write_recipe(tmp_path, model, ROWS)
    with pytest.raises(InputError, match="was not written by a run"):
        start(recipe, f"output.dir={tmp_path}", restart=True)
    (tmp_path / "run.json").write_text('{"written by": "another tool"}')
    with pytest.raises(InputError, match="was not written by a run"):
        start(recipe, f"output.dir={tmp_path}")
    start(recipe)
    (tmp_path / "run" / "metrics.jsonl").unlink()
    with pytest.raises(InputError, match="differs in"):
        start(recipe, "optimizer.lr=1")
    with pytest.raises(InputError, match="would replace its own input"):
        start(recipe, f"model.path={tmp_path / 'run' / 'model'}", restart=True)
    with open_run_folder(tmp_path / "run", print), pytest.raises(InputError, match="another run is using"):
        start(recipe, restart=True)
    assert (model / "model.safetensors").exists() and (tmp_path / "run" / "model" / "model.safetensors").exists()
