"""Collectives on the host, over Gloo. A channel of one rank needs no process group, and its calls do nothing."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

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
