"""What torchrun tells a process through its environment. Reading that imports no torch."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass

import psutil

from megatrain_cli.errors import InputError

_NUMBERS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_SHUTDOWN_VARIABLE = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
_DEFAULT_SECONDS_TO_STOP = 30


@dataclass(frozen=True)
class Launch:
    """This process's place in the launch."""

    rank: int
    size: int
    local_rank: int
    per_machine: int
    restarts: int  # so far, by this machine's torchrun


def read_launch() -> Launch | None:
    """The launch, or None for the plain command. RANK and WORLD_SIZE alone do not count: some schedulers set them."""
    if not all(name in os.environ for name in (*_NUMBERS, "MASTER_ADDR", "MASTER_PORT")):
        return None
    values = {name: os.environ.get(name, "0") for name in (*_NUMBERS, "TORCHELASTIC_RESTART_COUNT")}
    for name, value in values.items():
        if not value.isdecimal():
            raise InputError(f"{name} is `{value}`, which is not a number. Unset it, or leave it to torchrun.")
    return Launch(*map(int, values.values()))


def has_shutdown_timeout() -> bool:
    """Whether torchrun has --shutdown-timeout. torch 2.11 has neither the flag nor its variable."""
    from torch.distributed.launcher.api import LaunchConfig

    return hasattr(LaunchConfig, "shutdown_timeout")


def seconds_to_stop() -> float:
    """How long torchrun lets its ranks live after a signal. It does not pass its flag on, so that is read here."""
    if not has_shutdown_timeout():
        return _DEFAULT_SECONDS_TO_STOP
    arguments = ""
    with suppress(psutil.Error):
        arguments = " ".join(psutil.Process(os.getppid()).cmdline())
    flag = re.search(r" --shutdown[-_]timeout[ =](\d+)", arguments)
    stated = flag[1] if flag else os.environ.get("PET_SHUTDOWN_TIMEOUT", os.environ.get(_SHUTDOWN_VARIABLE, ""))
    return int(stated) if stated.isdecimal() else _DEFAULT_SECONDS_TO_STOP
