"""Ends every rank, with the cause, when one has failed, died or hung.

A rank that waits in a collective cannot be woken, so the watchdog leaves with os._exit. The run folder is made to
survive that at any moment.
"""

import json
import os
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import NoReturn

from torch.distributed import Store  # type: ignore[attr-defined]

from megatrain_cli.distributed import heartbeat
from megatrain_cli.distributed.ranks import LostRankError, Ranks, waiting_threads
from megatrain_cli.errors import MegatrainError, RunError, one_line
from megatrain_cli.quantities import some
from megatrain_cli.recipe.schema import ResourceSettings

_TICK_SECONDS = 0.2
_GRACE_SECONDS = 2.0  # to hear the others' account of a failure
_PATIENCE = 30  # timeouts, for work that shows no progress
_IF_SLOW = "If the work is only slow, raise resources.rank_timeout."


@dataclass
class Status:
    """What a rank posts at every tick."""

    tick: int = 0
    work: int = 0
    waiting: bool = False
    patient: bool = False  # it is doing something that shows no progress, such as a download
    signal: int = 0
    failure: str = ""
    exit_status: int = 1
    is_cause: bool = False  # the failure is its own, and not just that of a collective
    leaving: bool = False  # and its machine's output has the cause


class Watchdog:
    """Posts this rank's status to the store, reads the others', and judges them."""

    def __init__(self, store: Store, ranks: Ranks, show_failure: Callable[[MegatrainError], None]) -> None:
        self.status = Status()
        self.timeout_seconds = ResourceSettings().rank_timeout.count
        self.exchange_signal: Callable[[int], int] = lambda signal: 0  # see Ranks.watch
        self.what_next = ""
        self._store = store
        self._rank = ranks.rank
        self._names = ranks.names
        self._show_failure = show_failure
        first_neighbour = ranks.rank - ranks.local_rank
        self._neighbours = range(first_neighbour, first_neighbour + ranks.topology.per_machine)
        self._posted = [Status() for _ in ranks.names]
        self._seen = list(self._posted)  # at the last look
        self._silent_seconds = [0.0 for _ in ranks.names]
        self._idle_seconds = 0.0
        self._closed = threading.Event()
        # Two threads, since a call to a store whose machine has frozen does not return.
        self._threads = [
            threading.Thread(target=loop, name="watchdog", daemon=True) for loop in (self._post, self._judge)
        ]
        for thread in self._threads:
            thread.start()

    def note(self, error: MegatrainError) -> None:
        """Records this rank's first failure. The process then ends within seconds."""
        if not self.status.failure:
            self.status.exit_status = error.exit_status
            self.status.is_cause = not isinstance(error, LostRankError)
            self.status.failure = str(error)

    def fail(self, error: MegatrainError) -> NoReturn:
        self.note(error)
        while True:
            time.sleep(60)

    def close(self) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join(_GRACE_SECONDS)

    def _post(self) -> None:
        keys = [str(rank) for rank in range(len(self._names))]
        try:
            while True:
                self.status.tick += 1
                self.status.work = heartbeat.beats
                self.status.waiting = bool(waiting_threads)
                self._store.set(keys[self._rank], json.dumps(asdict(self.status)))
                self._posted = [Status(**json.loads(text)) for text in self._store.multi_get(keys)]
                if self._closed.wait(_TICK_SECONDS):
                    return
        except RuntimeError as error:
            self.note(LostRankError(f"The torchrun that hosts the rendezvous is gone ({one_line(error)})."))

    def _judge(self) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            self._look()
            self.status.signal = self.exchange_signal(max(status.signal for status in self._posted))
            if verdict := self._verdict():
                self.note(LostRankError(verdict))
            if self.status.failure or any(status.failure for status in self._posted):
                self._leave()

    def _look(self) -> None:
        """Times the ranks' silence in ticks, so that a job which was suspended whole blames nobody when it wakes."""
        self._idle_seconds += _TICK_SECONDS
        for rank, status in enumerate(self._posted):
            seen = self._seen[rank]
            self._silent_seconds[rank] = self._silent_seconds[rank] + _TICK_SECONDS if status.tick == seen.tick else 0.0
            if (status.patient, status.work) != (seen.patient, seen.work):
                self._idle_seconds = 0.0
            self._seen[rank] = status

    def _verdict(self) -> str | None:
        # No sooner, since a sound rank is silent too while a library holds its GIL.
        if self._silent(self.timeout_seconds):
            return f"A rank has been silent for {self.timeout_seconds:g} s. {_IF_SLOW}"
        patient = any(status.patient for status in self._posted)
        limit = self.timeout_seconds * (_PATIENCE if patient else 1)
        if self._idle_seconds < limit:
            return None
        busy = [rank for rank, status in enumerate(self._posted) if not status.waiting]
        blame = f", and the others wait for {self._name(busy)}" if 0 < len(busy) < len(self._names) else ""
        suspects = "download or disk" if patient else "GPU, disk or reward function"
        return f"No rank has made progress for {limit:g} s{blame}. Check for a hung {suspects}. {_IF_SLOW}"

    def _silent(self, seconds: float) -> list[int]:
        staying = (rank for rank, seen in enumerate(self._seen) if not seen.leaving)
        return [rank for rank in staying if self._silent_seconds[rank] > seconds]

    def _name(self, ranks: list[int]) -> str:
        return some([self._names[rank] for rank in ranks], most=4)

    def _wait_until(self, condition: Callable[[], bool]) -> bool:
        for _ in range(round(_GRACE_SECONDS / _TICK_SECONDS)):
            if condition():
                return True
            time.sleep(_TICK_SECONDS)
            self._look()
        return condition()

    def _leave(self) -> NoReturn:
        """Ends the process, once one rank of its machine has shown the cause: torchrun stops all when one ends."""
        self._wait_until(lambda: self._posted[0].is_cause)
        silent = self._silent(0.7 * _GRACE_SECONDS)
        error = self._cause(silent)
        reporter = next((rank for rank in self._neighbours if rank not in silent), self._neighbours[0])
        if reporter == self._rank or not self._wait_until(lambda: self._posted[reporter].leaving):
            self._show_failure(error)
        self.status.leaving = True
        self._wait_until(lambda: self._posted[self._rank].leaving)
        os._exit(error.exit_status)

    def _cause(self, silent: list[int]) -> MegatrainError:
        statuses = [self.status if rank == self._rank else status for rank, status in enumerate(self._posted)]
        for rank, status in enumerate(statuses):
            if status.failure and status.is_cause:
                error = RunError(f"On {self._names[rank]}: {status.failure}" if rank else status.failure)
                error.exit_status = status.exit_status
                return error
        timed_out = bool(self._silent(self.timeout_seconds / 2))
        if silent and self._rank not in silent:  # its own post comes back unless the store is lost
            text = f"No word from {self._name(silent)}: killed, frozen or cut off. Check that machine and its log."
            text += f" {_IF_SLOW}" if timed_out else ""
        elif timed_out:
            text = "The torchrun that hosts the rendezvous has stopped answering. Check that machine and the network."
        else:
            text = next(status.failure for status in statuses if status.failure)
        return RunError(f"{text} {self.what_next}".rstrip())
