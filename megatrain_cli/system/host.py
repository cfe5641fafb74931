"""The host's cores and RAM, as far as this process may use them."""

import os
import resource
from pathlib import Path

import psutil

from megatrain_cli.system import cgroups
from megatrain_cli.system.kernel_files import read_sizes

ROOT = Path("/")


def usable_cores(allowed: set[int] | None = None) -> int:
    """The cores within this process's affinity and quota. `allowed` stands in for the affinity."""
    cores = len(allowed or os.sched_getaffinity(0))
    # Rounded down, because threads that overrun the quota are all stopped until its next period.
    return max(1, min(cores, int(cgroups.cpu_quota(ROOT))))


def bytes_in_use() -> int:
    return int(psutil.Process().memory_info().rss)


def peak_bytes() -> int:
    # getrusage's peak starts at that of the process that launched this one. Not every kernel has the other.
    peak = read_sizes(ROOT / "proc/self/status").get("VmHWM")
    return peak or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def shared_bytes() -> int:
    """Of what is in use, the part that other processes may map too."""
    return read_sizes(ROOT / "proc/self/status").get("RssShmem", 0)


def bytes_held() -> int:
    """What is in use, less mapped files. Those are page cache, which already counts as available."""
    return bytes_in_use() - read_sizes(ROOT / "proc/self/status").get("RssFile", 0)


def bytes_possible(held_by_other_ranks: int = 0) -> int:
    """The most that this process could hold: what it has and what is available, within its cgroups' limits."""
    held = bytes_held() + held_by_other_ranks
    on_machine = held + int(psutil.virtual_memory().available)
    return min(on_machine, cgroups.memory_possible(ROOT, held))
