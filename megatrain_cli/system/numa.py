"""On a machine with several NUMA nodes, whether this process's memory and threads may go to the GPU's."""

import os
import re
from contextlib import suppress
from pathlib import Path

from megatrain_cli.system.kernel_files import read_text

_NODES = "sys/devices/system/node"


def cores_of_node(root: Path, node: int) -> list[int]:
    return _expand(read_text(root / _NODES / f"node{node}/cpulist"))


def wrong_node_warning(root: Path, node: int | None) -> str | None:
    """Says what keeps this process from the GPU's node. A restriction that cannot be read allows every node."""
    if node is None or len(_expand(read_text(root / _NODES / "online"))) < 2:
        return None

    def excludes_it(nodes: str) -> bool:
        return bool(nodes) and node not in _expand(nodes)

    cores = cores_of_node(root, node)
    cpuset = re.search(r"^Mems_allowed_list:\s(.*)$", read_text(root / "proc/self/status"), re.MULTILINE)
    bind_cores = f"--cpunodebind={node} " if cores else ""
    # --preferred, as --membind would kill a run that outgrows the node.
    command = f"`numactl {bind_cores}--preferred={node} megatrain ...`"
    if excludes_it(read_text(root / _NODES / "has_memory")):
        cause = "which has no RAM of its own"
        fix = "Fill that node's memory slots, or move the card to a slot on another node"
        fix += f"; until then, `numactl {bind_cores}megatrain ...` takes the nearest RAM" if cores else ""
    elif cpuset and excludes_it(cpuset[1]):
        cause = "whose RAM this container or job may not use"
        fix = f"Give it that node (Docker: `--cpuset-mems={node}`), then run {command}"
    elif excludes_it(_policy_nodes(root)):
        cause = "but this process's memory policy takes RAM from other nodes"
        fix = f"Run {command}"
    elif cores and os.sched_getaffinity(0).isdisjoint(cores):
        cause = "but this process's CPU affinity keeps it on other nodes"
        fix = f"Run {command}, in a container or job that has that node's cores"
    else:
        return None
    return f"The GPU is on NUMA node {node}, {cause}, so data crosses between nodes, which is slower. {fix}."


def _policy_nodes(root: Path) -> str:
    # The first mapping shows the process's policy. Reading them all would visit every page that it holds.
    with suppress(OSError), (root / "proc/self/numa_maps").open(errors="replace") as mappings:
        # Such as `bind:0-1`, `prefer (many):1` or `interleave=static:0,2`. `default` and `local` name no nodes.
        if policy := re.match(r"\w+ [a-z ()]+(?:=[a-z|]+)?:([\d,-]+)", mappings.readline()):
            return policy[1]
    return ""


def _expand(ranges: str) -> list[int]:
    """`0-2,5` is 0, 1, 2 and 5."""
    bounds = re.findall(r"(\d+)(?:-(\d+))?", ranges)
    return [number for first, last in bounds for number in range(int(first), int(last or first) + 1)]
