"""This process's place among the ranks, and its collectives on the host. With one rank, those do nothing."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from megatrain_cli.core.rates import ExchangeRates
from megatrain_cli.core.topology import Topology
from megatrain_cli.errors import MegatrainError, RunError, one_line

_Value = TypeVar("_Value")

waiting_threads: set[int] = set()  # those that wait for another rank


class LostRankError(RunError):
    """A collective broke off. The cause lies with another rank, or with the network."""


@contextmanager
def collective() -> Iterator[None]:
    """Wraps a call that waits for other ranks, so that the watchdog knows of it and its failure is explained."""
    waiting_threads.add(threading.get_ident())
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise LostRankError(
            f"The ranks cannot reach each other ({one_line(error)}). Check the network. If a machine has several "
            "interfaces, name the right one in GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME."
        ) from error
    finally:
        waiting_threads.discard(threading.get_ident())


def add_up(gathered: list[dict[str, float]]) -> dict[str, float]:
    """Sums the ranks' values key by key. A rank may leave out any key."""
    totals: dict[str, float] = {}
    for sums in gathered:
        totals |= {name: totals.get(name, 0.0) + value for name, value in sums.items()}
    return totals


class Channel:
    """A group of ranks. All must make the same calls in the same order, so each thread has channels of its own."""

    def __init__(self, group: dist.ProcessGroup | None = None, names: Sequence[str] = ("",)) -> None:
        self._group = group
        self._names = names

    def gather(self, value: _Value) -> list[_Value]:
        """Every rank's value, in the ranks' order."""
        values = [value] * len(self._names)
        if self._group is not None:
            with collective():
                dist.all_gather_object(values, value, self._group)
        return values

    def of_first(self, value: _Value) -> _Value:
        return self.gather(value)[0]

    def barrier(self) -> None:
        if self._group is not None:
            with collective():
                dist.all_reduce(torch.zeros(1), group=self._group)  # dist.barrier would look for a GPU

    def broadcast(self, values: NDArray[Any], source: int) -> None:
        """Copies one rank's values over the others'. `source` is an index in this channel."""
        if self._group is not None:
            with collective():
                dist.broadcast(torch.from_numpy(values.view(np.uint8)), group=self._group, group_src=source)

    def together(self, action: Callable[[], _Value], *expected: type[Exception]) -> list[_Value]:
        """Runs the action, gathers the results, and raises the first expected error of any rank on all."""
        kinds: tuple[type[Exception], ...] = (MegatrainError, OSError, *expected)
        try:
            outcome: Any = action()
        except LostRankError:
            raise
        except kinds as error:
            outcome = error
        outcomes = self.gather(outcome)
        for index, outcome in enumerate(outcomes):
            if isinstance(outcome, MegatrainError) and index:
                outcome.args = (f"On {self._names[index]}: {outcome}",)
            elif isinstance(outcome, OSError) and index:
                outcome.strerror = f"{outcome.strerror or outcome}, on {self._names[index]}"
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes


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
