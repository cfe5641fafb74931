"""The command, in which one rank meets a fault as a step begins. It springs once, and leaves a file to say so."""

import errno
import json
import os
import signal
import time
from pathlib import Path

import torch

from megatrain_cli.cli.app import main
from megatrain_cli.distributed.watchdog import Watchdog
from megatrain_cli.optim.optimizer import Optimizer
from megatrain_cli.recipe import load as recipes
from megatrain_cli.train import checkpointer, signals

_STOP_REQUESTS = []


def raising(error):
    def fault(*_, **__):
        raise error

    return fault


def note_stop_requests():
    watch = signals.watch_signals

    def noting(*arguments, **named):
        _STOP_REQUESTS.append(watch(*arguments, **named))
        return _STOP_REQUESTS[0]

    signals.watch_signals = noting


def wait_for_a_signal():
    while not _STOP_REQUESTS[0].signal:
        time.sleep(0.01)


def hurry_the_watchdog(sprung):
    """A timeout that is short from the start could run out while a busy machine starts the ranks."""
    judge, hurried = Watchdog._verdict, set()

    def verdict(watchdog):
        if sprung.exists() and watchdog not in hurried:
            hurried.add(watchdog)
            watchdog.timeout_seconds /= 100
        return judge(watchdog)

    Watchdog._verdict = verdict


FAULTS = {
    "kill": lambda: signal.raise_signal(signal.SIGKILL),
    "freeze": lambda: signal.raise_signal(signal.SIGSTOP),
    "hang": lambda: time.sleep(600),
    "wait for a signal": wait_for_a_signal,
    "sigterm": lambda: signal.raise_signal(signal.SIGTERM) or wait_for_a_signal(),
    "run out of memory": raising(torch.OutOfMemoryError("CUDA out of memory")),
    "fill the disk": lambda: setattr(checkpointer, "write_arrays", raising(OSError(errno.ENOSPC, "No space left"))),
}


def plant(sprung, rank, step, fault):
    """Step 0 is the reading of the recipe."""
    begin, load = Optimizer.begin_step, recipes.load_recipe

    def faulty_load(*arguments, **options):
        if (int(os.environ["RANK"]), 0) == (rank, step) and not sprung.exists():
            sprung.touch()
            FAULTS[fault]()
        return load(*arguments, **options)

    def faulty(optimizer, number, lr):
        if (int(os.environ["RANK"]), number) == (rank, step) and not sprung.exists():
            while not (sprung.parent / "run/checkpoints/step-000002").exists():
                time.sleep(0.05)
            sprung.touch()
            FAULTS[fault]()
        begin(optimizer, number, lr)

    Optimizer.begin_step, recipes.load_recipe = faulty, faulty_load
    note_stop_requests()
    if fault in ("freeze", "hang"):
        hurry_the_watchdog(sprung)


if __name__ == "__main__":
    path, *rest = json.loads(os.environ["PLANTED"])
    plant(Path(path), *rest)
    main()
