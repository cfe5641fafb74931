"""The host's kernels, as they are kept between runs."""

import os
import sys

import numpy as np
import pytest

from megatrain_cli.optim.rules import host_kernels
from tests.support import warm
from tests.support.paths import CHECKOUT


def call(doubles):
    """The result of a new kernel, and whether that was loaded."""

    def run(values):
        values[0] = values[0] * 2 if doubles else values[0] + 1

    kernel = host_kernels.compile_kernel(run)
    kernel(values := np.array([5]))
    return int(values[0]), bool(kernel.stats.cache_hits)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MEGATRAIN_CACHE", str(tmp_path))
    return tmp_path / f"compiled-{os.getuid()}" / "numba"


def test_a_kernel_is_kept_until_it_is_damaged_or_the_source_changes(folder, monkeypatch):
    assert [call(True), call(True)] == [(10, False), (10, True)]
    (entry,) = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert [call(True), call(True)] == [(10, False), (10, True)]
    monkeypatch.setattr(host_kernels, "source_digest", lambda *_: "another")
    assert call(True) == (10, False)


def test_a_kernel_that_cannot_be_kept_still_runs(folder):
    folder.parent.mkdir()
    folder.touch()
    assert call(True) == (10, False)


@pytest.mark.slow
def test_variants_from_different_processes_stay_apart(folder):
    """numba numbers a process's functions from 1, and links machine code by name."""

    def in_a_process(calls):
        command = [sys.executable, "-c", f"from tests.optim.test_host_kernels import call; print({calls})"]
        return warm.run(command, capture_output=True, text=True, cwd=CHECKOUT, check=True).stdout.strip()

    assert [in_a_process("call(True)"), in_a_process("call(False)")] == ["(10, False)", "(6, False)"]
    assert in_a_process("call(True), call(False)") == "(10, True) (6, True)"
