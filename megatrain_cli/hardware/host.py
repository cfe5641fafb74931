"""The host's cores and RAM, as far as this process may use them."""

import os
import resource
from pathlib import Path

import psutil

_CGROUP_ROOT = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def bytes_in_use() -> int:
    return int(psutil.Process().memory_info().rss)


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def bytes_possible() -> int:
    """The most that this process could hold: what it has and what is available, within its container's limit."""
    return min(bytes_in_use() + int(psutil.virtual_memory().available), *_container_limits(), 2**63)


def _container_limits() -> list[int]:
    files = (_CGROUP_ROOT / "memory.max", _CGROUP_ROOT / "memory" / "memory.limit_in_bytes")
    limits = [path.read_text().strip() for path in files if path.exists()]
    return [int(limit) for limit in limits if limit.isdigit()]
