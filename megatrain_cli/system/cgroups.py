"""The limits that a container, a Slurm job or a systemd slice sets on this process, under cgroup v1, v2 or both."""

import functools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from megatrain_cli.system.kernel_files import read_number, read_sizes, read_text

# Stands for no limit. v1 writes that as 2**63 less one page, whatever size a page is, so anything greater counts too.
UNLIMITED = 2**62


def memory_limit(root: Path) -> int:
    return _tightest(_memory_limit_at(level) for level in _levels(root, "memory"))


def memory_possible(root: Path, held_bytes: int) -> int:
    """The least that any level's limit leaves once other processes have theirs. `held_bytes` excludes page cache."""
    return _tightest(
        max(0, limit - max(0, _unreclaimable_at(level) - held_bytes))
        for level in _levels(root, "memory")
        if (limit := _memory_limit_at(level)) < UNLIMITED
    )


def swap_limit(root: Path) -> int:
    levels = _levels(root, "memory")
    # v1 limits the sum of RAM and swap.
    with_ram = _tightest(read_sizes(level / "memory.stat").get("hierarchical_memsw_limit") for level in levels)
    if with_ram < UNLIMITED:
        return max(0, with_ram - memory_limit(root))
    return _tightest(read_number(level / "memory.swap.max") for level in levels)


@functools.cache
def cpu_quota(root: Path) -> float:
    """The CPU time allowed, in cores. It is read once, as it is asked for often."""
    quotas = []
    for level in _levels(root, "cpu"):
        v1 = f"{read_text(level / 'cpu.cfs_quota_us')} {read_text(level / 'cpu.cfs_period_us')}"
        if times := re.fullmatch(r"(\d+) ([1-9]\d*)", read_text(level / "cpu.max") or v1):
            quotas.append(int(times[1]) / int(times[2]))
    return min(quotas, default=UNLIMITED)


def _tightest(limits: Iterable[int | None]) -> int:
    return min((limit for limit in limits if limit is not None and limit < UNLIMITED), default=UNLIMITED)


def _memory_limit_at(level: Path) -> int:
    # Past memory.high nothing is killed, but the process is throttled almost to a stop.
    limits = [read_number(level / name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes")]
    # v1 also tells of ancestors that the container cannot see.
    return _tightest([*limits, read_sizes(level / "memory.stat").get("hierarchical_memory_limit")])


def _unreclaimable_at(level: Path) -> int:
    sizes = read_sizes(level / "memory.stat")
    # Not `file` or `cache`, which include tmpfs. In v1, only the `total_` figures include descendants.
    prefix = "total_" if "total_inactive_file" in sizes else ""
    if f"{prefix}inactive_file" not in sizes:
        # The usage may be all page cache, and must not refuse a run that fits.
        return 0
    used = read_number(level / "memory.current") or read_number(level / "memory.usage_in_bytes") or 0
    # v1 does not say how much of the kernel's memory is reclaimable. When it is large, it is cached directory entries.
    slab = sizes.get("slab_reclaimable") or read_number(level / "memory.kmem.usage_in_bytes") or 0
    return used - sizes[f"{prefix}inactive_file"] - sizes.get(f"{prefix}active_file", 0) - slab


def _levels(root: Path, controller: str) -> list[Path]:
    """The directories of this process's cgroup and of every ancestor that it can see."""
    memberships = re.findall(r"^\d+:([^:\n]*):(/.*)$", read_text(root / "proc/self/cgroup"), re.MULTILINE)
    paths = {name: PurePosixPath(path) for names, path in memberships for name in names.split(",")}
    # A controller belongs to v2, whose line names none, unless a v1 hierarchy has taken it.
    v1_controller = controller if controller in paths else None
    membership = paths.get(v1_controller or "")
    levels = []
    for top, mount_point in _mounts(root, v1_controller):
        # Without a cgroup namespace, a container is told its path on the host, but has only its own part mounted.
        below = membership.relative_to(top) if membership and membership.is_relative_to(top) else None
        if below is not None and ".." not in below.parts:
            levels += [root / mount_point.lstrip("/") / level for level in (below, *below.parents)]
    return levels or [root / "sys/fs/cgroup", root / "sys/fs/cgroup" / controller]


def _mounts(root: Path, v1_controller: str | None) -> Iterator[tuple[str, str]]:
    """For each mount of that controller's hierarchy, or else of v2: the cgroup at its top, and where it is."""
    pattern = r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$"
    for top, mount_point, kind, options in re.findall(pattern, read_text(root / "proc/self/mountinfo"), re.MULTILINE):
        if v1_controller in options.split(",") if v1_controller else kind == "cgroup2":
            yield _unescape(top), _unescape(mount_point)


def _unescape(path: str) -> str:
    """Undoes mountinfo's octal escapes of spaces and backslashes, which systemd's names have."""
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), path)
