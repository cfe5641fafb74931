"""What torchrun tells a process through its environment. No torch here."""

import os
from dataclasses import dataclass

from megatrain_cli.errors import InputError

_NUMBERS = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


@dataclass(frozen=True)
class Launch:
    rank: int
    size: int
    local_rank: int
    per_machine: int
    restarts: int  # so far, by this machine's torchrun


def read_launch() -> Launch | None:
    """None for the plain command. Some schedulers set RANK and WORLD_SIZE for any job, so those alone do not count."""
    if not all(name in os.environ for name in (*_NUMBERS, "MASTER_ADDR", "MASTER_PORT")):
        return None
    values = {name: os.environ.get(name, "0") for name in (*_NUMBERS, "TORCHELASTIC_RESTART_COUNT")}
    for name, value in values.items():
        if not value.isdecimal():
            raise InputError(f"{name} is `{value}`, which is not a number. Unset it, or leave it to torchrun.")
    return Launch(*map(int, values.values()))
