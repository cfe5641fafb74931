"""The machine's NUMA nodes: which cores and RAM lie beside a GPU, and whether this process may use them."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

import psutil

from megatrain_cli.system import host
from megatrain_cli.system.kernel_files import read_number, read_text

_NODES = "sys/devices/system/node"


def has_several_nodes() -> bool:
    return len(_listed("online")) > 1


def cores_to_bind_to(node: int, byte_count: int) -> set[int] | None:
    """This process's cores in that node's socket, if it also has others, and the socket has that much RAM free.

    A memory policy shows that the user has placed the process already, so there are then none.
    """
    nodes = _nodes_of_socket(node)
    allowed = os.sched_getaffinity(0)
    cores = allowed & {core for near in nodes for core in _listed(f"node{near}/cpulist")}
    free = sum(_free_bytes(near) for near in nodes if not _excludes(_cpuset_nodes(), near))
    if not cores or cores == allowed or free < byte_count or _policy_nodes():
        return None
    return cores


def move_threads(cores: set[int]) -> None:
    """Holds every thread of this process, and so those that they start, to these cores."""
    for thread in psutil.Process().threads():
        with suppress(OSError):  # the thread has ended, or a sandbox forbids the call
            os.sched_setaffinity(thread.id, cores)


def node_warnings(node: int | None) -> Iterator[str]:
    """Says what keeps this process from the GPU's node. A restriction that cannot be read allows every node."""
    if node is None or not has_several_nodes():
        return
    cores = _listed(f"node{node}/cpulist")
    bind_cores = f"--cpunodebind={node} " if cores else ""
    # --preferred, as --membind would kill a run that outgrows the node.
    command = f"`numactl {bind_cores}--preferred={node} megatrain ...`"
    if _excludes(_listed("has_memory"), node):
        cause = "which has no RAM of its own"
        fix = "Fill that node's memory slots, or move the card to a slot on another node"
        fix += f"; until then, `numactl {bind_cores}megatrain ...` takes the nearest RAM" if cores else ""
    elif _excludes(_cpuset_nodes(), node):
        cause = "whose RAM this container or job may not use"
        fix = f"Give it that node (Docker: `--cpuset-mems={node}`), then run {command}"
    elif _excludes(_policy_nodes(), node):
        cause = "but this process's memory policy takes RAM from other nodes"
        fix = f"Run {command}"
    elif cores and os.sched_getaffinity(0).isdisjoint(cores):
        cause = "but this process's CPU affinity keeps it on other nodes"
        fix = f"Run {command}, in a container or job that has that node's cores"
    else:
        return
    yield f"The GPU is on NUMA node {node}, {cause}, so data crosses between nodes, which is slower. {fix}."


def _nodes_of_socket(node: int) -> list[int]:
    """A BIOS may cut a socket into several nodes, each of which has only some of its memory channels."""
    socket = _socket_of(node)
    if socket is None:
        return [node]
    return [other for other in _listed("online") if _socket_of(other) == socket]


def _socket_of(node: int) -> int | None:
    cores = _listed(f"node{node}/cpulist")
    if not cores:
        return None
    return read_number(host.ROOT / f"sys/devices/system/cpu/cpu{cores[0]}/topology/physical_package_id")


def _free_bytes(node: int) -> int:
    """Without the page cache, since Linux takes another node's free RAM before it drops that."""
    free = re.search(r"MemFree: +(\d+) kB", read_text(host.ROOT / _NODES / f"node{node}/meminfo"))
    return 1024 * int(free[1]) if free else 0


def _excludes(restriction: list[int], node: int) -> bool:
    return bool(restriction) and node not in restriction


def _cpuset_nodes() -> list[int]:
    cpuset = re.search(r"^Mems_allowed_list:\s(.*)$", read_text(host.ROOT / "proc/self/status"), re.MULTILINE)
    return _expand(cpuset[1]) if cpuset else []


def _policy_nodes() -> list[int]:
    # The first mapping shows the process's policy. Reading them all would visit every page that it holds.
    with suppress(OSError), (host.ROOT / "proc/self/numa_maps").open(errors="replace") as mappings:
        # Such as `bind:0-1`, `prefer (many):1` or `interleave=static:0,2`. `default` and `local` name no nodes.
        if policy := re.match(r"\w+ [a-z ()]+(?:=[a-z|]+)?:([\d,-]+)", mappings.readline()):
            return _expand(policy[1])
    return []


def _listed(name: str) -> list[int]:
    return _expand(read_text(host.ROOT / _NODES / name))


def _expand(ranges: str) -> list[int]:
    """`0-2,5` is 0, 1, 2 and 5."""
    bounds = re.findall(r"(\d+)(?:-(\d+))?", ranges)
    return [number for first, last in bounds for number in range(int(first), int(last or first) + 1)]
