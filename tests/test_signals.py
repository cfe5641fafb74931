"""Stopping the real command."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.tiny import assert_identical, megatrain_command, random_rows, read_metrics, save_model, train, write_recipe

ROWS = random_rows(24)
SETTINGS = {"output.checkpoint_every": "auto"}


def start_slowly(folder, seconds):
    """Returns once step 2 is under way."""
    recipe = write_recipe(folder, save_model(folder / "model"), ROWS, SETTINGS)
    prelude = (
        "import pathlib, time; from megatrain_cli.engine.engine import Engine; step = Engine.queue_step\n"
        f"pause = lambda: (pathlib.Path({str(folder / 'begun')!r}).touch(), time.sleep({seconds}))\n"
        "Engine.queue_step = lambda *a: (a[3][-1] == 2 and pause(), step(*a))[1]\n"
        "import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL)"  # in case the tests run under nohup
    )
    process = subprocess.Popen(megatrain_command("train", recipe, prelude=prelude), stderr=subprocess.PIPE, text=True)
    while process.poll() is None and not (folder / "begun").exists():
        time.sleep(0.01)
    return process


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGHUP, 129)])
def test_a_signal_finishes_the_step_and_saves(tmp_path, sent, status):
    process = start_slowly(tmp_path, seconds=1)
    process.send_signal(sent)
    process.send_signal(sent)  # as `timeout` does
    errors = process.communicate()[1]
    assert process.returncode == status and f"Stopped by {sent.name} after step 2" in errors, errors
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == ["step-000002"]
    assert len(read_metrics(tmp_path / "run")) == 2 and not (tmp_path / "run" / "model").exists()
    assert_identical(
        train(tmp_path, tmp_path / "model", ROWS, SETTINGS), train(tmp_path / "b", tmp_path / "model", ROWS)
    )


def test_a_second_sigint_leaves_at_once(tmp_path):
    process = start_slowly(tmp_path, seconds=300)
    process.send_signal(signal.SIGINT)
    assert any("stopping after this step. Press Ctrl-C to leave at once." in line for line in process.stderr)
    time.sleep(0.3)
    process.send_signal(signal.SIGINT)
    assert process.wait(timeout=10) == 130
    assert not list(tmp_path.glob("run/checkpoints/*"))


def test_a_signal_before_the_steps_leaves_at_once(tmp_path):
    recipe = write_recipe(tmp_path, save_model(tmp_path / "model"), ROWS, SETTINGS)
    prelude = "import time; from megatrain_cli.train.start import Starter; Starter.fill = lambda *_: time.sleep(300)"
    command = megatrain_command("train", recipe, "--restart", prelude=prelude)
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    assert any("Plan:" in line for line in process.stderr)
    process.terminate()
    assert process.wait(timeout=10) == 143
    assert "The same command, without --restart, goes on" in process.stderr.read()


@pytest.mark.parametrize(
    "options",
    [["--kills", "6"], *(["--kills", "3", own] for own in ("--disk", "--objective=dpo", "--objective=grpo"))],
    ids=["in-ram", "on-disk", "dpo", "grpo"],
)
def test_a_few_kills(options):
    script = Path(__file__).parents[1] / "scripts" / "kill_test.py"
    result = subprocess.run([sys.executable, script, *options, "--seed", "1"], capture_output=True, text=True)
    assert result.returncode == 0 and f"{options[1]} kills, no difference" in result.stdout, result.stderr
    assert "saving" in result.stdout
