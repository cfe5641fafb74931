"""What a reward's forked children hold, and when they end."""

import json
import time
from contextlib import suppress

import psutil
import pytest

from tests.objectives import test_grpo
from tests.support import warm
from tests.support.ranks.launching import Launch
from tests.support.tiny import megatrain, megatrain_command, read_metrics, save_model, write_recipe

# Rank 0's first call leaves a child, and its second kills the run.
LEAVING_A_CHILD = """
import os, signal, threading, time
from pathlib import Path

NOTE, calls = Path(__file__).with_name("child"), []

def fork(wait):
    if not (child := os.fork()):
        wait()
        os._exit(0)
    calls.append(child)

def stuck_in_c():
    fork(lambda: sum(range(10**12)))

def from_a_thread_that_ends():
    thread = threading.Thread(target=fork, args=[lambda: time.sleep(600)])
    thread.start()
    thread.join()

def reward(completions):
    if os.environ.get("RANK", "0") == "0" and not NOTE.exists():
        if not calls:
            {how}()
        else:
            time.sleep(0.5)
            assert os.waitpid(calls[0], os.WNOHANG) == (0, 0), "the child ended before the run"
            NOTE.write_text(str(calls[0]))
            signal.raise_signal(signal.SIGKILL)
    return [len(text) for text in completions]
"""

WEIGHING_A_CHILD = """
import os, psutil
from pathlib import Path

def reward(completions):
    if not (child := os.fork()):
        sizes = [psutil.Process(pid).memory_info().rss for pid in (os.getppid(), os.getpid())]
        Path(__file__).with_name("sizes").write_text(str(sizes))
        os._exit(0)
    os.waitpid(child, 0)
    return [len(text) for text in completions]
"""

ASKING_A_POOL = """
import multiprocessing

def reward(completions):
    with multiprocessing.get_context("fork").Pool(2) as pool:
        return pool.map(len, completions)
"""
FORKING_NOTHING = "def reward(completions): return [len(text) for text in completions]"
STREAMING_ALL = "import pytest; from tests.support.tiny import force_placement; force_placement(pytest.MonkeyPatch())"


def recipe_with(folder, source, **shape):
    folder.mkdir(exist_ok=True)
    settings = test_grpo.settings_in(folder) | {"objective.rewards": [f"{folder / 'forking.py'}:reward"]}
    (folder / "forking.py").write_text(source)
    return write_recipe(folder, save_model(folder / "model", num_hidden_layers=1, **shape), test_grpo.ROWS, settings)


def outlived_the_run(folder):
    """Kills the child if it did."""
    with suppress(psutil.NoSuchProcess):
        child = psutil.Process(int((folder / "child").read_text()))
        deadline = time.monotonic() + 60
        while child.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                child.kill()
                return True
            time.sleep(0.05)
    return False


@pytest.mark.parametrize("how", ["stuck_in_c", "from_a_thread_that_ends"])
@pytest.mark.slow
def test_a_child_lasts_as_long_as_the_run_and_no_longer(tmp_path, how):
    recipe = recipe_with(tmp_path, LEAVING_A_CHILD.format(how=how))
    # With no pipes, which an orphan would hold open.
    assert warm.Popen(megatrain_command("train", recipe)).wait() == -9
    assert not outlived_the_run(tmp_path)


@pytest.mark.slow
def test_a_killed_rank_s_child_neither_hides_its_death_nor_keeps_the_folder_locked(tmp_path):
    recipe = recipe_with(tmp_path, LEAVING_A_CHILD.format(how="from_a_thread_that_ends"))
    with Launch(tmp_path, (2, ("train", recipe)), options=["--max-restarts=1"]) as launch:
        statuses = launch.wait()
    assert not outlived_the_run(tmp_path) and statuses == [0], launch.errors()
    assert "error: No word from rank 0" in launch.errors() and len(read_metrics(tmp_path / "run")) == 3


@pytest.mark.slow
def test_a_child_has_no_copy_of_the_state(tmp_path):
    """A child's count also lacks the libraries' pages, which a run of a narrow model measures."""

    def bytes_spared(folder, width):
        result = megatrain("train", recipe_with(folder, WEIGHING_A_CHILD, intermediate_size=width))
        assert result.returncode == 0, result.stderr
        parent, child = json.loads((folder / "sizes").read_text())
        return parent - child

    spared = bytes_spared(tmp_path / "wide", 2**17) - bytes_spared(tmp_path / "narrow", 64)
    assert spared > 12 * json.loads((tmp_path / "wide/run/summary.json").read_text())["parameters"]


def test_forking_leaves_the_run_s_own_state_whole(tmp_path, device):
    """On a GPU, the pages that a child is denied are pinned."""

    def steps(folder, source):
        result = megatrain("train", recipe_with(folder, source), f"resources.device={device}", prelude=STREAMING_ALL)
        assert result.returncode == 0, result.stderr
        return [line[name] for line in read_metrics(folder / "run") for name in ("reward", "grad_norm")]

    expected = steps(tmp_path / "plain", FORKING_NOTHING)
    assert len(expected) == 6 and all(expected)
    assert steps(tmp_path / "forking", ASKING_A_POOL) == pytest.approx(expected, rel=1e-5)
