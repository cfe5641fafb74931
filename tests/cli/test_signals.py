"""Stopping the real command."""

import signal
import subprocess
import time

import pytest

from scripts.validate.kill_test import kill_test
from tests.support import warm
from tests.support.tiny import (
    assert_identical,
    megatrain_command,
    random_rows,
    read_metrics,
    save_model,
    train,
    write_recipe,
)

ROWS = random_rows(24)
SETTINGS = {"output.checkpoint_every": "auto"}


def start_and_hold(folder, echo_seconds):
    """Returns once step 2 has begun. That step goes on when the file `go` exists.

    A second SIGINT within `echo_seconds` of the first counts as the same one.
    """
    recipe = write_recipe(folder, save_model(folder / "model"), ROWS, SETTINGS)
    prelude = f"""if True:
        import pathlib, signal, time
        from megatrain_cli.engine.engine import Engine
        from megatrain_cli.train import signals
        folder, queue_step = pathlib.Path({str(folder)!r}), Engine.queue_step
        def held(*arguments):
            while arguments[3][-1] == 2 and not (folder / "go").exists():
                (folder / "begun").touch()
                time.sleep(0.01)
            return queue_step(*arguments)
        Engine.queue_step = held
        signals._ECHO_SECONDS = {echo_seconds}
        signal.signal(signal.SIGHUP, signal.SIG_DFL)  # in case the tests run under nohup"""
    process = warm.Popen(megatrain_command("train", recipe, prelude=prelude), stderr=subprocess.PIPE, text=True)
    while process.poll() is None and not (folder / "begun").exists():
        time.sleep(0.01)
    return process


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGHUP, 129)])
def test_a_signal_finishes_the_step_and_saves(tmp_path, sent, status):
    process = start_and_hold(tmp_path, echo_seconds=600)
    process.send_signal(sent)
    assert any("stopping after this step" in line for line in process.stderr)
    process.send_signal(sent)  # as `timeout` does
    (tmp_path / "go").touch()
    errors = process.stderr.read()
    assert process.wait() == status and f"Stopped by {sent.name} after step 2" in errors, errors
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == ["step-000002"]
    assert len(read_metrics(tmp_path / "run")) == 2 and not (tmp_path / "run" / "model").exists()
    assert_identical(
        train(tmp_path, tmp_path / "model", ROWS, SETTINGS), train(tmp_path / "b", tmp_path / "model", ROWS)
    )


def test_a_second_sigint_leaves_at_once(tmp_path):
    process = start_and_hold(tmp_path, echo_seconds=-1)
    process.send_signal(signal.SIGINT)
    assert any("stopping after this step. Press Ctrl-C to leave at once." in line for line in process.stderr)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    assert not list(tmp_path.glob("run/checkpoints/*"))


def test_a_signal_before_the_steps_leaves_at_once(tmp_path):
    recipe = write_recipe(tmp_path, save_model(tmp_path / "model"), ROWS, SETTINGS)
    prelude = "import time; from megatrain_cli.setup.weight_loader import WeightLoader"
    prelude += "; WeightLoader.load = lambda *_: time.sleep(3600)"
    command = megatrain_command("train", recipe, "--restart", prelude=prelude)
    process = warm.Popen(command, stderr=subprocess.PIPE, text=True)
    assert any("Plan:" in line for line in process.stderr)
    process.terminate()
    assert process.wait() == 143
    assert "The same command, without --restart, goes on" in process.stderr.read()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kills", "on_disk", "objective"),
    [(5, False, "sft"), (2, True, "sft"), (2, False, "dpo"), (2, False, "grpo"), (2, False, "distill")],
)
def test_a_few_kills(tmp_path, kills, on_disk, objective):
    """`kill_test` exits at the first difference from an unbroken run."""
    with warm.forking():
        phases = kill_test(tmp_path, kills, 1, on_disk, objective)
    assert phases.total() == kills and phases["saving"]
