"""The ranks find each other in torchrun's store, which outlives a restart and still holds the last attempt's keys."""

import json
import os
import socket
import time
import uuid
from dataclasses import asdict, dataclass
from datetime import timedelta

from torch.distributed import PrefixStore, Store, rendezvous  # type: ignore[attr-defined]

from megatrain_cli.distributed.launch import Launch
from megatrain_cli.errors import InputError, RunError, one_line
from megatrain_cli.quantities import counted

MEETING_SECONDS = 600
_POLL_SECONDS = 0.05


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
        raise RunError(
            f"torchrun's store at {address} does not answer ({one_line(error)}). Check the network."
        ) from error
    per_machine = members[0].per_machine
    expected = [(per_machine, rank % per_machine) for rank in range(len(members))]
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
