"""File systems, processors and networks that the tests never run on, each through a stand-in."""

import ctypes
import errno
import fcntl
import mmap
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from megatrain_cli.checkpoint.disk_io import large_file, read_file, try_writing
from megatrain_cli.distributed import launched
from megatrain_cli.distributed.launch import Launch
from megatrain_cli.errors import DiskError, DoesNotFitError, InputError
from megatrain_cli.events import StepFinished
from megatrain_cli.hardware import direct_io
from megatrain_cli.hardware.memory.disk import DiskMemory
from megatrain_cli.probes import disk as probe
from megatrain_cli.selfcheck.check import choose_execution
from megatrain_cli.setup import run_setup
from tests.support.paths import CHECKOUT
from tests.support.tiny import random_rows, save_model, train

CONTENT = np.random.default_rng(0).integers(256, size=200_001, dtype=np.uint8)


@pytest.fixture
def lustre(monkeypatch):
    """Accepts O_DIRECT, and then refuses transfers that are not aligned to 64 KiB. Notes whether each was direct."""
    direct, transfers = set(), []
    set_flags, pwrite, preadv = fcntl.fcntl, os.pwrite, os.preadv

    def noting(descriptor, command, flags=0):
        if command != fcntl.F_SETFL:
            return set_flags(descriptor, command, flags)
        (direct.add if flags & os.O_DIRECT else direct.discard)(descriptor)
        return 0

    def check(descriptor, memory, offset):
        address = np.frombuffer(memory, np.uint8).ctypes.data
        if descriptor in direct and (address | len(memory) | offset) % 2**16:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        transfers.append(descriptor in direct)

    monkeypatch.setattr(fcntl, "fcntl", noting)
    monkeypatch.setattr(os, "pwrite", lambda file, memory, at: check(file, memory, at) or pwrite(file, memory, at))
    monkeypatch.setattr(os, "preadv", lambda file, parts, at: check(file, parts[0], at) or preadv(file, parts, at))
    return transfers


@pytest.mark.parametrize("page", [2**16, 2**12], ids=["the machine's pages", "more than its pages"])
def test_files_and_state_where_direct_transfers_take_64_kib(tmp_path, monkeypatch, lustre, page):
    monkeypatch.setattr(mmap, "PAGESIZE", page)
    with large_file(tmp_path / "file", len(CONTENT)) as write:
        write(CONTENT)
    assert (tmp_path / "file").read_bytes() == CONTENT.tobytes()
    np.testing.assert_array_equal(read_file(tmp_path / "file", 4096, 5, 195_905), CONTENT[4101:])
    disk = DiskMemory(tmp_path)
    tensors = [disk.zeros(len(CONTENT), torch.uint8, pin_from=start) for start in (0, 7)]
    for tensor in tensors:
        tensor.copy_(torch.from_numpy(CONTENT))
    for tensor in tensors:
        tensor[3:].read_into(target := torch.empty(len(CONTENT) - 3, dtype=torch.uint8))
        np.testing.assert_array_equal(target, CONTENT[3:])
    assert all(lustre) == (page == 2**16)
    assert direct_io.padded(1) == 4096  # the format is the same on every machine


@pytest.mark.parametrize(("number", "kind"), [(errno.EINVAL, InputError), (errno.EDQUOT, DoesNotFitError)])
def test_a_folder_that_cannot_take_a_checkpoint_is_refused_before_training(tmp_path, monkeypatch, number, kind):
    def refuse(descriptor, *rest):
        if Path(f"/proc/self/fd/{descriptor}").readlink().is_relative_to(tmp_path / "run"):
            raise OSError(number, os.strerror(number))
        return pwrite(descriptor, *rest)

    pwrite = os.pwrite
    model, events = save_model(tmp_path / "model"), []
    monkeypatch.setattr(os, "pwrite", refuse)
    with pytest.raises(kind, match=f"output.dir: a trial write.*{os.strerror(number)}"):
        train(tmp_path, model, random_rows(4), events=events)
    assert not any(isinstance(event, StepFinished) for event in events)


def test_a_folder_that_gives_other_bytes_back_is_refused(tmp_path, monkeypatch):
    try_writing(tmp_path)
    monkeypatch.setattr(os, "pwrite", lambda file, memory, at: len(memory))
    with pytest.raises(InputError, match=r"a trial write.*other bytes came back"):
        try_writing(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_folder_that_cannot_be_read_back_is_refused(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(os, "preadv", refuse)
    with pytest.raises(InputError, match=r"a trial write.*cannot be read back"):
        try_writing(tmp_path)


def test_a_full_temporary_folder_is_not_blamed_on_the_model(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left")

    model = save_model(tmp_path / "model")
    monkeypatch.setattr(run_setup, "choose_execution", choose_execution)  # not a remembered result
    monkeypatch.setattr(os, "pwrite", refuse)
    with pytest.raises(DiskError, match=r"self-check cannot use .*TMPDIR.*No space left"):
        train(tmp_path, model, random_rows(4))


def test_space_is_not_reserved_by_a_write_for_each_block(tmp_path, monkeypatch):
    def unsupported(*_):
        ctypes.set_errno(errno.EOPNOTSUPP)
        return -1

    def as_glibc_imitates_it(descriptor, offset, size):
        writes.extend([1] * (size // 4096))

    writes, pwrite = [], os.pwrite
    monkeypatch.setattr(direct_io, "_fallocate", unsupported, raising=False)
    monkeypatch.setattr(os, "posix_fallocate", as_glibc_imitates_it)
    monkeypatch.setattr(os, "pwrite", lambda *given: writes.append(len(given[1])) or pwrite(*given))
    with large_file(tmp_path / "file", len(CONTENT)) as write:
        write(CONTENT)
    DiskMemory(tmp_path).zeros(2**20, torch.uint8)
    assert len(writes) == 2 and writes[1] == 2**20
    writes.clear()
    monkeypatch.setattr(probe, "_SECONDS", 0)
    probe.state_disk_rates(tmp_path)
    assert len(writes) == 1  # only what it times


@pytest.mark.parametrize(("size", "expected"), [(2, "lo"), (4, "eth0")], ids=["one machine", "two machines"])
def test_one_machine_s_ranks_are_held_to_loopback(monkeypatch, size, expected):
    class MetError(Exception):
        pass

    def meet(_):
        raise MetError(os.environ["GLOO_SOCKET_IFNAME"], os.environ["NCCL_SOCKET_IFNAME"])

    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "eth0")
    monkeypatch.setattr(launched, "meet", meet)
    with pytest.raises(MetError) as met:
        launched.LaunchedRanks(Launch(0, size, 0, 2, 0), print)
    assert met.value.args == (expected, expected)


MANY_SHAPES = """
import psutil, torch
from megatrain_cli.hardware.device import open_device

open_device("cpu")
has_bf16 = torch.ops.mkldnn._is_mkldnn_bf16_supported()
rows, weight = (torch.randn(size, 256, dtype=torch.bfloat16 if has_bf16 else torch.float32) for size in (500, 256))

def multiply(count):
    if has_bf16:
        return rows[:count] @ weight.T
    return torch.ops.mkldnn._linear_pointwise(rows[:count], weight, None, "none", [], "")

multiply(500)
before = psutil.Process().memory_info().rss
for count in range(100, 500):
    multiply(count)
print((psutil.Process().memory_info().rss - before) // 2**20)
"""


def test_the_cpu_keeps_no_kernel_for_each_shape():
    """It takes a new process, since the limits are read once. Without bf16, fp32 is sent through oneDNN instead."""
    environment = {name: value for name, value in os.environ.items() if not name.endswith("CACHE_CAPACITY")}
    grown = subprocess.check_output([sys.executable, "-c", MANY_SHAPES], env=environment, cwd=CHECKOUT)
    assert int(grown) < 100  # MiB
