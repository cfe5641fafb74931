"""Standard output and standard error that are full or closed, or that nobody reads."""

import os
import subprocess
from contextlib import contextmanager

import pytest

from tests.objectives import test_grpo
from tests.support import warm
from tests.support.paths import CHECKOUT
from tests.support.tiny import megatrain_command, random_rows, read_metrics, save_model, write_recipe

ROOT = CHECKOUT
TALKING = """
import sys
def parity_of_ids(completions):
    for stream in (sys.stdout, sys.stderr):
        print("judging " * 5000, file=stream, flush=True)
    return list(range(len(completions)))
"""


@contextmanager
def broken(kind):
    if kind == "full":
        descriptor = os.open("/dev/full", os.O_WRONLY)
    else:
        reader, descriptor = os.pipe()
        os.close(reader)
    yield descriptor
    os.close(descriptor)


def run(*arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE):
    return warm.run(megatrain_command(*arguments), stdout=stdout, stderr=stderr, text=True, cwd=ROOT)


def run_with_closed(redirection, *arguments):
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", *megatrain_command(*arguments)]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return test_grpo.stopping(save_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1))


@pytest.mark.parametrize("command", ["--version", "--help", "recipes", "recipes demo", "data", "generate"])
def test_a_result_that_cannot_be_written_exits_1_with_the_cause(tmp_path, model, command):
    recipe = write_recipe(tmp_path, model, random_rows(2))
    (tmp_path / "prompts.jsonl").write_text('{"input_ids": [20, 21]}')
    more = {"data": [recipe], "generate": [model, "--prompts", tmp_path / "prompts.jsonl", "--max-new-tokens", 1]}
    with broken("full") as stdout:
        result = run(*command.split(), *more.get(command, []), stdout=stdout)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith("error: Standard output cannot be written: No space left")


def test_a_result_that_nobody_reads_ends_quietly():
    with broken("unread") as stdout:
        result = run("--version", stdout=stdout)
    assert (result.returncode, result.stderr) == (1, "")


def test_closed_streams():
    result = run_with_closed(">&-", "recipes")
    assert result.returncode == 1 and result.stderr.startswith("error: Standard output cannot be written: it is closed")
    result = run_with_closed("<&- 2>&-", "recipes", "no-such-recipe")
    assert (result.returncode, result.stdout) == (2, "")


def test_an_error_keeps_its_status_when_it_cannot_be_shown():
    with broken("full") as stderr:
        assert run("train", "--no-such-option", stderr=stderr).returncode == 2


@pytest.mark.parametrize("kind", ["full", "unread"])
def test_a_run_loses_nothing_though_its_reward_prints(tmp_path, model, kind):
    recipe = write_recipe(tmp_path, model, test_grpo.ROWS, test_grpo.settings_in(tmp_path, max_new_tokens=2))
    (tmp_path / "rewards.py").write_text(TALKING)
    with broken(kind) as stream:
        assert run("train", recipe, stdout=stream, stderr=stream).returncode == 0
    assert len(read_metrics(tmp_path / "run")) == 3 and (tmp_path / "run/model").is_dir()


def test_a_command_that_writes_files_warns_and_succeeds(tmp_path, model):
    with broken("full") as stdout:
        result = run("convert", model, tmp_path / "store", stdout=stdout)
    assert result.returncode == 0 and (tmp_path / "store/megatrain.json").exists()
    assert result.stderr.splitlines()[-1].startswith("warning: Standard output cannot be written: No space left")
