"""The ranks of a run that torchrun has started, and how they find each other."""

import json
import os
import socket
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store, rendezvous  # type: ignore[attr-defined]

from megatrain_cli.core.topology import Topology
from megatrain_cli.distributed import heartbeat
from megatrain_cli.distributed.launch import Launch, seconds_to_stop
from megatrain_cli.distributed.ranks import Channel, DeviceGroups, LostRankError, Ranks, collective
from megatrain_cli.distributed.watchdog import Watchdog
from megatrain_cli.errors import InputError, LateFailureError, MegatrainError, RunError, StoppedError, one_line
from megatrain_cli.quantities import counted

MEETING_SECONDS = 600
_POLL_SECONDS = 0.05
# A rank may rightly wait hours for another that loads or saves. The watchdog decides what is too long.
_NO_TIMEOUT = timedelta(days=20)
_LONGER_THAN_ANY_RUN = timedelta(days=3650)
_DISCARDING = "discarding"


@dataclass(frozen=True)
class Member:
    """What a rank tells the others of itself."""

    token: str  # new at each start of a process
    host: str
    local_rank: int
    per_machine: int
    restarts: int


def meet(launch: Launch) -> tuple[Store, list[Member]]:
    """Waits for all ranks of this attempt. Returns the store, which lasts across restarts, and the ranks in order."""
    this_rank = Member(uuid.uuid4().hex, socket.gethostname(), launch.local_rank, launch.per_machine, launch.restarts)
    try:
        store = PrefixStore("megatrain", next(rendezvous("env://", timeout=timedelta(0, MEETING_SECONDS)))[0])
        members = (_call_the_roll if launch.rank == 0 else _answer)(store, launch, this_rank)
    except RuntimeError as error:
        address = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        message = f"torchrun's store at {address} does not answer ({one_line(error)}). Check the network."
        raise RunError(message) from error
    expected = [(launch.per_machine, rank % launch.per_machine) for rank in range(len(members))]
    if [(member.per_machine, member.local_rank) for member in members] != expected:
        counts = ", ".join(f"{member.per_machine} on {member.host}" for member in members if member.local_rank == 0)
        raise InputError(f"The machines have different numbers of ranks: {counts}. Give all the same --nproc-per-node.")
    return store, members


def store_of_attempt(store: Store, members: list[Member], purpose: str) -> Store:
    """A store for this attempt alone, on a new connection: a call that waits holds up all others on its one."""
    return PrefixStore(f"{members[0].token}/{purpose}", store.clone())  # type: ignore[attr-defined]


def _call_the_roll(store: Store, launch: Launch, this_rank: Member) -> list[Member]:
    store.set("call", this_rank.token)
    deadline = time.monotonic() + MEETING_SECONDS
    keys = [f"{this_rank.token}/{rank}" for rank in range(1, launch.size)]
    while missing := [rank for rank, key in enumerate(keys, 1) if not store.check([key])]:
        if time.monotonic() > deadline:
            raise _absent(f"{counted(len(missing), 'rank')}, beginning with rank {missing[0]},")
        time.sleep(_POLL_SECONDS)
    members = [asdict(this_rank), *(json.loads(store.get(key)) for key in keys)]
    store.set("roll", json.dumps(members))
    return [Member(**member) for member in members]


def _answer(store: Store, launch: Launch, this_rank: Member) -> list[Member]:
    """Answers each call until a roll has this rank's token: the first call found may be an earlier attempt's."""
    deadline = time.monotonic() + 1.1 * MEETING_SECONDS
    while time.monotonic() < deadline:
        roll = json.loads(store.get("roll")) if store.check(["roll"]) else []
        if asdict(this_rank) in roll:
            return [Member(**member) for member in roll]
        if store.check(["call"]):
            store.set(f"{store.get('call').decode()}/{launch.rank}", json.dumps(asdict(this_rank)))
        time.sleep(_POLL_SECONDS)
    raise _absent("Some ranks")


def _absent(who: str) -> RunError:
    return RunError(f"{who} did not start within {MEETING_SECONDS // 60} minutes. Look at each machine's output.")


class LaunchedRanks(Ranks):
    """Ranks with process groups, and a watchdog that ends them all when one fails."""

    def __init__(self, launch: Launch, show_failure: Callable[[MegatrainError], None]) -> None:
        if launch.size == launch.per_machine:
            # Ranks exchange pickles, and neither Gloo nor NCCL checks who connects.
            os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        self._store, members = meet(launch)
        topology = Topology(launch.per_machine, launch.size // launch.per_machine)
        names = [f"rank {rank} ({member.host})" for rank, member in enumerate(members)]
        super().__init__(topology, launch.rank, names, seconds_to_stop=seconds_to_stop())
        if self.is_rank_zero:
            # A store that is new after a restart has lost this key, and then it is safer not to discard.
            restarted = any(member.restarts for member in members)
            self._store.compare_set(_DISCARDING, "", "done" if restarted else "pending")
        self._watchdog = Watchdog(store_of_attempt(self._store, members, "status"), self, show_failure)
        per_machine = topology.per_machine
        everyone = list(range(topology.size))
        self._machines = [everyone[start : start + per_machine] for start in range(0, topology.size, per_machine)]
        self._counterparts = [everyone[start::per_machine] for start in range(per_machine)]
        with self.leaving_on_failure(), collective(), _without_standard_output():
            store = store_of_attempt(self._store, members, "groups")
            dist.init_process_group("gloo", store=store, rank=self.rank, world_size=topology.size, timeout=_NO_TIMEOUT)
            self.main = self._channel([everyone])
            self.saving = self._channel([everyone])
            self.locking = self._channel(self._machines)
            self.updating = self._channel(self._machines)
            self.sending = self._channel(self._counterparts)
        self._lifeline = threading.Thread(target=self._notice_a_death, name="lifeline", daemon=True)
        self._lifeline.start()

    def _group(self, sets: list[list[int]], backend: str) -> Any:
        heartbeat.beat()
        return dist.new_subgroups_by_enumeration(sets, _NO_TIMEOUT, backend)[0] if len(sets[0]) > 1 else None

    def _channel(self, sets: list[list[int]]) -> Channel:
        members = next(ranks for ranks in sets if self.rank in ranks)
        return Channel(self._group(sets, "gloo"), [self.names[rank] for rank in members])

    def _notice_a_death(self) -> None:
        """Waits for the one message that the rank before sends at its end. If that rank dies, this fails at once."""
        if self.topology.size > 1:
            try:
                message = dist.irecv(torch.zeros(1), (self.rank - 1) % self.topology.size)
                assert message is not None
                message.wait(_LONGER_THAN_ANY_RUN)
            except RuntimeError:
                self._watchdog.note(LostRankError(f"The connection to {self.names[self.rank - 1]} has closed."))

    def open_device_groups(self, gpu: str | None) -> None:
        gpus = self.main.gather(gpu)
        if None in gpus and any(gpus):
            raise InputError(
                f"Some ranks have a GPU, and {self.names[gpus.index(None)]} has none. Check nvidia-smi and "
                "CUDA_VISIBLE_DEVICES there."
            )
        # NCCL refuses two ranks on one GPU.
        backend = "nccl" if gpu and len(set(gpus)) == len(gpus) else "gloo"
        self.topology = replace(self.topology, over_gloo=backend == "gloo" and len(gpus) > 1)
        self.sharing_the_gpu = gpus.count(gpu) if gpu else 1
        with collective(), _without_standard_output():
            everyone = dist.new_group(timeout=_NO_TIMEOUT, backend=backend)
            within = everyone if len(self._machines) == 1 and len(gpus) > 1 else self._group(self._machines, backend)
            across = everyone if len(self._machines) == len(gpus) > 1 else self._group(self._counterparts, backend)
        self.groups = DeviceGroups(everyone, within, across)

    def watch(self, timeout_seconds: float, exchange_signal: Callable[[int], int], what_next: str) -> None:
        # A rank alone keeps nobody waiting.
        self._watchdog.timeout_seconds = timeout_seconds if self.topology.size > 1 else float("inf")
        self._watchdog.exchange_signal = exchange_signal
        self._watchdog.what_next = what_next

    @contextmanager
    def fetching(self) -> Iterator[None]:
        if not self.is_local_rank_zero:
            self.main.barrier()
        self._watchdog.status.patient = True
        yield
        self._watchdog.status.patient = False
        if self.is_local_rank_zero:
            self.main.barrier()

    @contextmanager
    def leaving_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (StoppedError, LateFailureError):  # all ranks have agreed on it
            raise
        except MegatrainError as error:
            self._watchdog.fail(error)
        except Exception as error:
            traceback.print_exc()
            self._watchdog.fail(RunError(f"An unexpected error: {one_line(error)}"))

    def may_discard(self) -> bool:
        return self.on_rank_zero(lambda: self._store.get(_DISCARDING) == b"pending")

    def note_discarded(self) -> None:
        self._store.set(_DISCARDING, "done")

    def shut_down(self) -> None:
        self._watchdog.status.patient = True
        with self.leaving_on_failure():
            self.main.barrier()
            with collective():
                if self.topology.size > 1:
                    dist.send(torch.zeros(1), (self.rank + 1) % self.topology.size)
                self._lifeline.join()
        self._watchdog.close()
        dist.destroy_process_group()


@contextmanager
def launched_ranks(launch: Launch, show_failure: Callable[[MegatrainError], None]) -> Iterator[Ranks]:
    """Joins the other ranks for the length of a run."""
    ranks = LaunchedRanks(launch, show_failure)
    try:
        with ranks.leaving_on_failure():
            yield ranks
    except StoppedError as stopped:
        # Before any rank ends, since torchrun then stops the others.
        if ranks.is_local_rank_zero:
            show_failure(stopped)
        ranks.shut_down()
        sys.exit(stopped.exit_status)
    ranks.shut_down()


@contextmanager
def _without_standard_output() -> Iterator[None]:
    """Discards standard output meanwhile. Some versions of Gloo announce each group there, among the results."""
    sys.stdout.flush()
    original = os.dup(1)
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    try:
        yield
    finally:
        os.dup2(original, 1)
        os.close(original)
        os.close(nowhere)
