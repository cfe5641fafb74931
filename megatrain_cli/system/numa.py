"""On a machine with several NUMA nodes, where this process's memory and threads may go."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from megatrain_cli.system.kernel_files import read_text


@dataclass(frozen=True)
class NumaNodes:
    with_ram: list[int]
    with_cores: list[int]
    allowed_by_cpuset: list[int]
    allowed_by_policy: list[int]
    allowed_by_affinity: list[int]


def read_numa_nodes(root: Path) -> NumaNodes | None:
    """None with one node, or none known. A restriction that cannot be read allows every node."""
    folder = root / "sys/devices/system/node"
    online = _expand(read_text(folder / "online"))
    if len(online) < 2:
        return None
    cores = {node: _expand(read_text(folder / f"node{node}/cpulist")) for node in online}
    affinity = os.sched_getaffinity(0)
    cpuset = re.search(r"^Mems_allowed_list:(.*)$", read_text(root / "proc/self/status"), re.MULTILINE)
    return NumaNodes(
        with_ram=_expand(read_text(folder / "has_memory")) or online,
        with_cores=[node for node in online if cores[node]],
        allowed_by_cpuset=_expand(cpuset[1]) if cpuset else online,
        allowed_by_policy=_policy_nodes(root) or online,
        allowed_by_affinity=[node for node in online if affinity.intersection(cores[node])] or online,
    )


def _policy_nodes(root: Path) -> list[int]:
    # The first mapping shows the process's policy. Reading them all would walk every page that it holds.
    try:
        with (root / "proc/self/numa_maps").open(errors="replace") as mappings:
            first = mappings.readline()
    except OSError:
        return []
    # Such as `bind:0-1`, `prefer (many):1` or `interleave=static:0,2`. `default` and `local` name no nodes.
    policy = re.match(r"\w+ [a-z ()]+(?:=[a-z|]+)?:([\d,-]+)", first)
    return _expand(policy[1]) if policy else []


def _expand(ranges: str) -> list[int]:
    """`0-2,5` is 0, 1, 2 and 5."""
    bounds = re.findall(r"(\d+)(?:-(\d+))?", ranges)
    return [number for first, last in bounds for number in range(int(first), int(last or first) + 1)]
