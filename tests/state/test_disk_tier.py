"""State that lives in resources.disk_dir."""

import ctypes
import errno
import fcntl
import gc
import json
import mmap
import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

from megatrain_cli.engine.layer_runner import LayerRunner
from megatrain_cli.errors import DoesNotFitError, InputError, RunError
from megatrain_cli.hardware import direct_io
from megatrain_cli.hardware.memory import host
from megatrain_cli.hardware.memory.disk import DiskMemory
from megatrain_cli.optim import host_updates
from megatrain_cli.plan import default_gpu
from megatrain_cli.plan.cost.step_time import step_time
from megatrain_cli.recipe.load import load_recipe
from megatrain_cli.setup import planning
from megatrain_cli.train.trainer import Trainer
from scripts.benchmarks import train as benchmark
from tests.commands.test_profile import NO_GPU, watched
from tests.engine.test_overlap import assert_no_worker_is_left, stall
from tests.support.oracle import train_plainly
from tests.support.paths import CHECKOUT
from tests.support.tiny import (
    OPTIMIZER,
    assert_identical,
    assert_matches,
    force_placement,
    in_steps,
    megatrain,
    megatrain_command,
    optimizer_keys,
    random_rows,
    read_metrics,
    read_outcome,
    save_model,
    train,
    write_recipe,
)
from tests.train.test_checkpoints import clipped_and_not, job, state_in  # noqa: F401

MIB = 2**20
ROWS = random_rows(10)
TIERS = {
    "some-moments": {"moments_on_disk": 3},
    "moments-reread": {"moments_on_disk": 9, "rereads_moments": True},
    "some-weights": {"moments_on_disk": 9, "weights_on_disk": 2, "resident_layers": 1},
    "everything": {"moments_on_disk": 9, "weights_on_disk": 9},
    "everything-in-passes": {"moments_on_disk": 9, "weights_on_disk": 9, "pass_tokens": 24, "rereads_moments": True},
    "everything-in-parts": {"moments_on_disk": 9, "weights_on_disk": 9, "part_size": 1280},
}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that a tiny unit spans several, and tasks share pages."""
    monkeypatch.setattr(host, "POOL_PIECE_BYTES", 2**13)
    monkeypatch.setattr(host, "POOL_PIECES", 2)
    monkeypatch.setattr(host_updates, "_TASK_SIZE", 3200)
    monkeypatch.setattr(host_updates, "DISK_PIECE_SIZE", 1408)


def on_disk(folder, model, settings=None, **placement):
    settings = {"resources.disk_dir": str(folder / "state"), "resources.micro_batch_tokens": 24} | (settings or {})
    return train(folder, model, ROWS, settings, **placement)


@pytest.mark.gpu_tier
@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("max_grad_norm", [0.5, None], ids=["clipped", "unclipped"])
def test_every_tier_equals_the_oracle(tmp_path, device, tier, tied, max_grad_norm):
    model = save_model(tmp_path / "model", tie_word_embeddings=tied)
    optimizer = OPTIMIZER | {"max_grad_norm": max_grad_norm}
    outcome = on_disk(tmp_path, model, optimizer_keys(optimizer) | {"resources.device": device}, **TIERS[tier])
    assert_matches(outcome, train_plainly(model, in_steps(ROWS, 4), **optimizer))
    assert not list((tmp_path / "state").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("max_grad_norm", [0.5, None], ids=["clipped", "unclipped"])
def test_in_bf16_a_slow_disk_gives_the_bits_of_ram(tmp_path, device, tier, max_grad_norm):
    model = save_model(tmp_path / "model", num_hidden_layers=4, tie_word_embeddings=True)
    settings = {"train.precision": "bf16", "optimizer.max_grad_norm": max_grad_norm, "resources.device": device}
    settings |= {"model.freeze": ["*layers.2.mlp*", "*layers.3.input*"], "model.attention": "eager"}
    in_ram = TIERS[tier] | {"moments_on_disk": 0, "weights_on_disk": 0}
    expected = on_disk(tmp_path / "ram", model, settings, **in_ram)
    for late in ("reads", "writes", "compute"):
        print(f"Late: {late}")
        with pytest.MonkeyPatch.context() as patch:
            make_late(patch, late, device)
            assert_identical(on_disk(tmp_path / late, model, settings, **TIERS[tier]), expected)


def make_late(patch, late, device):
    if late == "compute":
        stall(patch, late, device)
        return
    rng = random.Random(0)
    name = "_read_pages" if late == "reads" else "_write_pages"
    move = getattr(DiskMemory, name)

    def sometimes_late(*arguments):
        if rng.random() < 0.05:
            time.sleep(0.01)
        move(*arguments)

    patch.setattr(DiskMemory, name, sometimes_late)


@pytest.mark.parametrize(
    ("method", "move", "thread"),
    [("layer_forward", "_read_pages", "upload"), ("layer_backward", "_write_pages", "adamw")],
)
def test_it_reads_ahead_and_writes_behind_while_layers_compute(tmp_path, monkeypatch, method, move, thread):
    compute = getattr(LayerRunner, method)
    transfer = getattr(DiskMemory, move)
    moved = threading.Event()
    overlaps = []

    def held_until_the_disk_moves(*arguments, **named):
        if not any(overlaps):
            moved.clear()
            overlaps.append(moved.wait(0.5))
        return compute(*arguments, **named)

    def slow(*arguments):
        if threading.current_thread().name.startswith(thread) and not any(overlaps):
            time.sleep(0.02)
            moved.set()
        transfer(*arguments)

    monkeypatch.setattr(LayerRunner, method, held_until_the_disk_moves)
    monkeypatch.setattr(DiskMemory, move, slow)
    settings = {"optimizer.max_grad_norm": None, "train.max_steps": 1}
    on_disk(tmp_path, save_model(tmp_path / "model"), settings, **TIERS["everything"])
    assert any(overlaps)


def cached_pages(descriptor, size):
    with mmap.mmap(descriptor, size) as mapped:
        flags = ctypes.create_string_buffer(size // mmap.PAGESIZE)
        address = np.frombuffer(mapped, np.uint8).ctypes.data
        assert not ctypes.CDLL(None).mincore(ctypes.c_void_p(address), ctypes.c_size_t(size), flags)
    return sum(flag & 1 for flag in flags.raw)


def test_the_state_stays_out_of_the_page_cache(tmp_path):
    with (tmp_path / "trial").open("w+b") as trial:
        with suppress(OSError):
            fcntl.fcntl(trial, fcntl.F_SETFL, os.O_DIRECT)
        os.pwrite(trial.fileno(), mmap.mmap(-1, MIB), 0)
        if cached_pages(trial.fileno(), MIB):
            pytest.skip("this file system caches whatever is written")
    disk = DiskMemory(tmp_path)
    tensor = disk.zeros(MIB, torch.uint8)[5:-5]
    tensor.copy_(torch.ones(len(tensor), dtype=torch.uint8))
    assert disk.read(tensor.offset, len(tensor)).all()
    assert cached_pages(disk._descriptor, MIB) == 0


@pytest.mark.slow
@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_plan_counts_the_space_and_the_traffic(tmp_path, monkeypatch, tier, precision):
    moved = {"read": 0, "written": 0}
    totals = []
    train_step = Trainer.train_step
    disks = set()
    read = DiskMemory.read
    write = DiskMemory.write

    def reading(disk, offset, count):
        if sys._getframe(1).f_code.co_name == "__getitem__":
            moved["read"] += count
        return read(disk, offset, count)

    def reading_into(disk, offset, target):
        moved["read"] += len(target)
        target[:] = read(disk, offset, len(target))

    def writing(disk, offset, content):
        moved["written"] += len(content)
        disks.add(disk)
        write(disk, offset, content)

    def noting(trainer, step):
        train_step(trainer, step)
        trainer.optimizer.wait()
        totals.append(dict(moved))

    for name, counting in (("read", reading), ("read_into", reading_into), ("write", writing)):
        monkeypatch.setattr(DiskMemory, name, counting)
    monkeypatch.setattr(Trainer, "train_step", noting)
    planned = []
    plan_run = planning.check_fit
    monkeypatch.setattr(planning, "check_fit", lambda *given: planned.append(plan_run(*given)) or planned[-1])
    model = save_model(tmp_path / "model", num_hidden_layers=20, hidden_size=64)
    settings = {"resources.disk_dir": str(tmp_path), "train.precision": precision, "train.batch_size": 2}
    monkeypatch.setattr(host_updates, "DISK_PIECE_SIZE", 2**20)
    train(tmp_path, model, random_rows(4, 24), settings | {"resources.micro_batch_tokens": 24}, **TIERS[tier])
    planned_job, _, plan = planned[-1]
    traffic = step_time(planned_job, plan.placement, default_gpu.RATES[4]).disk_traffic
    assert totals[1]["written"] - totals[0]["written"] == pytest.approx(traffic.written, rel=0.02)
    # Less, since the last layers are still in their slots when backward begins.
    assert 0.8 * traffic.read < totals[1]["read"] - totals[0]["read"] < 1.02 * traffic.read
    assert plan.disk_bytes <= disks.pop()._size < plan.disk_bytes + 2**18


@clipped_and_not
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_run_moves_between_ram_and_disk_at_its_checkpoints(job, monkeypatch, tmp_path, clip, precision):  # noqa: F811
    settings = clip, f"train.precision={precision}", f"resources.disk_dir={tmp_path / 'state'}"
    force_placement(monkeypatch)
    job.start(*settings)
    expected = read_outcome(job.run)
    state = state_in(job.checkpoint(6))
    for tier, crash_after in (("everything", 3), ("some-moments", 5), ("moments-reread", None)):
        force_placement(monkeypatch, **TIERS[tier])
        job.start(*settings, crash_after=crash_after, restart=crash_after == 3)
    assert job.said("Resuming from step-000004") and state_in(job.checkpoint(6)) == state
    assert_identical(read_outcome(job.run), expected)


@clipped_and_not
def test_checkpoints_of_tables_in_parts(job, monkeypatch, tmp_path, clip):  # noqa: F811
    settings = clip, f"resources.disk_dir={tmp_path / 'state'}"
    force_placement(monkeypatch, **TIERS["everything-in-parts"])
    job.start(*settings, crash_after=3)
    force_placement(monkeypatch)
    job.start(*settings, crash_after=5)
    force_placement(monkeypatch, part_size=640)
    job.start(*settings)
    assert_matches(read_outcome(job.run), job.unbroken(*settings))


@pytest.mark.parametrize("seed", range(5))
def test_threads_that_share_pages_lose_nothing(tmp_path, seed):
    rng = np.random.default_rng(seed)
    disk = DiskMemory(tmp_path)
    tensor = disk.zeros(60_000, torch.uint8, pin_from=int(rng.integers(5000)))
    assert not disk.read(tensor.offset, 60_000).any()
    content = rng.integers(256, size=60_000, dtype=np.uint8)
    cuts = np.unique([0, 60_000, *rng.integers(60_000, size=30)])
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda a, b: disk.write(tensor.offset + a, content[a:b]), cuts[:-1].tolist(), cuts[1:].tolist()))
    for start, stop in np.sort(rng.integers(60_000, size=(20, 2))).tolist():
        tensor[start:stop].read_into(target := torch.empty(stop - start, dtype=torch.uint8))
        np.testing.assert_array_equal(target, content[start:stop])


@pytest.mark.parametrize("supported", [True, False])
def test_the_space_is_taken_at_once_and_given_back(tmp_path, monkeypatch, supported):
    if not supported:
        monkeypatch.setattr(direct_io, "_fallocate", lambda *_: fail(errno.EOPNOTSUPP))
    disk = DiskMemory(tmp_path)
    tensor = disk.zeros(10 * MIB, torch.float32)
    descriptor = disk._descriptor
    assert os.fstat(descriptor).st_blocks * 512 >= 40 * MIB and os.fstat(descriptor).st_nlink == 0
    del disk, tensor
    gc.collect()
    assert not Path(f"/proc/self/fd/{descriptor}").exists()


def fail(number):
    raise OSError(number, os.strerror(number))


def test_a_disk_that_fills_first_is_refused_before_anything_is_lost(tmp_path, monkeypatch):
    model = save_model(tmp_path / "model")
    monkeypatch.setattr(direct_io, "reserve_space", lambda *_: fail(errno.ENOSPC))
    with pytest.raises(DoesNotFitError, match=r"resources\.disk_dir.*No space left.*Make room"):
        on_disk(tmp_path, model, moments_on_disk=3)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("call", ["preadv", "pwrite"])
@pytest.mark.parametrize("max_grad_norm", [0.5, None], ids=["clipped", "unclipped"])
@pytest.mark.parametrize("tier", ["some-moments", "everything"])
def test_a_failing_disk_stops_the_run_by_name(tmp_path, monkeypatch, call, max_grad_norm, tier):
    model = save_model(tmp_path / "model")
    train_step = Trainer.train_step

    def failing_later(trainer, step):
        train_step(trainer, step)
        monkeypatch.setattr(os, call, lambda *_: fail(errno.EIO))

    monkeypatch.setattr(Trainer, "train_step", failing_later)
    with pytest.raises(RunError, match=r"\(resources\.disk_dir\) cannot be (read|written): Input/output error"):
        on_disk(tmp_path, model, {"optimizer.max_grad_norm": max_grad_norm}, **TIERS[tier])
    assert not (tmp_path / "run/model").exists()
    assert_no_worker_is_left()


def test_a_folder_that_takes_no_file(tmp_path):
    model = save_model(tmp_path / "model")
    with pytest.raises(InputError, match=r"disk_dir.*config\.json is a file"):
        load_recipe(str(write_recipe(tmp_path, model, ROWS)), [f"resources.disk_dir={model}/config.json/state"])
    with pytest.raises(InputError, match="disk_dir: no file can be made in /proc"):
        DiskMemory(Path("/proc"))


@pytest.mark.parametrize(("kind", "warns"), [("tmpfs", True), ("ext4", False)])
def test_a_folder_in_ram_is_warned_of(tmp_path, monkeypatch, kind, warns):
    mounts = [("/", "tmpfs"), (str(tmp_path), kind), (str(tmp_path / "other"), "tmpfs")]
    mounts = [SimpleNamespace(mountpoint=place, fstype=fstype) for place, fstype in mounts]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    planning.warn_of_a_disk_in_ram(tmp_path / "state", (events := []).append)
    assert len(events) == warns


class Larger:
    """A model of 208M parameters, whose 2.3 GiB of weights and moments are more than its cap."""

    # The program and its buffers are planned at 1.8 GiB. The rest is room for libraries that take more elsewhere.
    CAP = 2200 * MIB

    def __init__(self, folder):
        shape = replace(benchmark.SHAPES["tiny"], hidden_size=512, intermediate_size=2048, num_hidden_layers=64)
        recipe = benchmark.write_recipe(folder, shape, 64, steps=3, lengths=(32, 32))
        self.folder = folder
        self.state = folder / "state"
        self.free = recipe, "resources.device=cpu", "optimizer.lr=1e-3"
        self.capped = *self.free, f"resources.host_memory={self.CAP // MIB}MiB"
        self.spilling = *self.capped, f"resources.disk_dir={self.state}"


@pytest.mark.slow
def test_a_model_larger_than_its_ram(tmp_path):
    larger = Larger(tmp_path)
    refused = megatrain("train", *larger.capped)
    assert refused.returncode == 3 and "resources.disk_dir=FOLDER" in refused.stderr, refused.stderr
    assert megatrain("train", *larger.free, f"output.dir={tmp_path / 'free'}").returncode == 0
    status, _, errors, peak = watched("train", *larger.spilling, "output.checkpoint_every=3", "output.export=true")
    assert status == 0 and "on disk" in errors, errors
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert peak <= summary["plan"]["host_bytes"] <= larger.CAP < 12 * summary["parameters"]
    free, capped = ([line["loss"] for line in read_metrics(tmp_path / run)] for run in ("free", "run"))
    assert free == capped and len(set(free)) == 3


@pytest.mark.slow
def test_profile_shows_what_the_disk_costs(tmp_path):
    larger = Larger(tmp_path)
    plan = json.loads(megatrain("profile", *larger.spilling, "--json", env=NO_GPU).stdout)["plan"]
    assert plan["fits"] and 0 < plan["state_disk_seconds"] < plan["step_seconds"]
    assert plan["state_bytes_written_a_day"] == pytest.approx(plan["disk_bytes"] * 86400 / plan["step_seconds"])
    shown = megatrain("profile", *larger.spilling, env=NO_GPU).stdout
    assert "state on disk" in shown and "TB written a day" in shown and not larger.state.exists()


@pytest.mark.slow
def test_a_killed_run_leaves_nothing_there(tmp_path):
    larger = Larger(tmp_path)
    command = megatrain_command("train", *larger.spilling)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=CHECKOUT) as run:
        assert any(line.startswith("Training ") for line in run.stderr)
        held = [link for link in Path(f"/proc/{run.pid}/fd").iterdir() if link.resolve().parent == larger.state]
        assert [(link.stat().st_nlink, link.stat().st_size > 2**29) for link in held] == [(0, True)]
        run.send_signal(signal.SIGKILL)
    assert not list(larger.state.iterdir())
