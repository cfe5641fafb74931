"""This process's place among the ranks. The plain command is one rank, for which every exchange does nothing."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import TypeVar, cast

import torch.distributed as dist

from megatrain_cli.core.rates import ExchangeRates
from megatrain_cli.core.topology import Topology
from megatrain_cli.distributed.channel import Channel
from megatrain_cli.errors import RunError

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class DeviceGroups:
    """The process groups for tensors on the device. A group is None where there is nothing to exchange."""

    everyone: dist.ProcessGroup | None = None
    machine: dist.ProcessGroup | None = None
    counterparts: dist.ProcessGroup | None = None  # the ranks with this one's place, on each machine


@dataclass
class Ranks:
    """This rank, and its channels to the others."""

    topology: Topology = field(default_factory=Topology)
    rank: int = 0
    names: list[str] = field(default_factory=lambda: ["rank 0"])
    main: Channel = field(default_factory=Channel)
    # The checkpoint's threads: among all ranks, and within the machine.
    saving: Channel = field(default_factory=Channel)
    locking: Channel = field(default_factory=Channel)
    # The thread that passes new weights on: to the counterparts, and within the machine.
    sending: Channel = field(default_factory=Channel)
    updating: Channel = field(default_factory=Channel)
    groups: DeviceGroups = field(default_factory=DeviceGroups)
    rates: ExchangeRates | None = None
    sharing_the_gpu: int = 1
    seconds_to_stop: float = float("inf")  # from a signal until the launcher kills the ranks

    @property
    def machine(self) -> int:
        return self.rank // self.topology.per_machine

    @property
    def local_rank(self) -> int:
        return self.rank % self.topology.per_machine

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    @property
    def is_local_rank_zero(self) -> bool:
        return self.local_rank == 0

    def writes(self, owner: int) -> bool:
        """Whether this rank puts that machine's units in the run's files."""
        return self.is_local_rank_zero and owner == self.machine

    def slice_of(self, size: int, owner: int) -> slice:
        """What this rank updates of a unit off the device."""
        return self.topology.slice_of(size, self.local_rank) if owner == self.machine else slice(0, 0)

    def by_machine(self, value: _Value) -> list[list[_Value]]:
        values = self.main.gather(value)
        size = self.topology.per_machine
        return [values[start : start + size] for start in range(0, len(values), size)]

    def on_rank_zero(self, action: Callable[[], _Value]) -> _Value:
        """Runs the action on rank 0. Every rank gets its result, or its error."""
        return cast(_Value, self.main.together(action if self.is_rank_zero else lambda: None)[0])

    def share_file(self, make: Callable[[], int]) -> int:
        """The machine's first rank makes a file, which needs no name. Each rank gets a descriptor of its own."""
        descriptor = make() if self.is_local_rank_zero else -1
        process, original = self.by_machine((os.getpid(), descriptor))[self.machine][0]
        if not self.is_local_rank_zero:
            try:
                descriptor = os.open(f"/proc/{process}/fd/{original}", os.O_RDWR)
            except OSError as error:
                raise RunError(
                    f"The ranks of a machine share its state through {error.filename}, which cannot be opened "
                    f"({error.strerror}). Run them as one user, in one container, with /proc mounted."
                ) from error
        self.main.barrier()
        return descriptor

    # What follows means something only under torchrun.

    def fetching(self) -> AbstractContextManager[None]:
        """Wraps what may download, or fill a cache: the machine's first rank goes first, and may take very long."""
        return nullcontext()

    def leaving_on_failure(self) -> AbstractContextManager[None]:
        """A failure within ends all ranks before any cleaning up, which could wait for a collective without end."""
        return nullcontext()

    def watch(self, timeout_seconds: float, exchange_signal: Callable[[int], int], what_next: str) -> None:
        """Sets the watchdog's timeout. `what_next` is said when a rank is lost.

        `exchange_signal` is called a few times a second with any rank's signal or 0, and returns this rank's.
        """

    def open_device_groups(self, gpu: str | None) -> None:
        """Sets `groups`. `gpu` is the UUID of this rank's GPU."""

    def may_discard(self) -> bool:
        """Whether --restart still holds. It must not discard what this same launch has trained."""
        return True

    def note_discarded(self) -> None:
        """Records that --restart has been carried out."""
