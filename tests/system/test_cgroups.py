import os
from types import SimpleNamespace

import psutil
import pytest

from megatrain_cli.quantities import GIB
from megatrain_cli.system import cgroups, host
from megatrain_cli.system.cgroups import UNLIMITED

V1_UNLIMITED = 9223372036854771712
V2_MOUNT = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"


def write_tree(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")


def write_cgroups(root, files, memberships="0::/", mounts=V2_MOUNT):
    mountinfo = f"24 1 8:1 / / rw - ext4 /dev/sda1 rw\n{mounts}"
    write_tree(root, {"proc/self/cgroup": memberships, "proc/self/mountinfo": mountinfo})
    write_tree(root / "sys/fs/cgroup", files)


def v1_mount(controllers, top="/"):
    return f"40 36 0:36 {top} /sys/fs/cgroup/{controllers} ro,relatime - cgroup cgroup rw,{controllers}"


def stat(**gib):
    return "\n".join(f"{name} {size * GIB}" for name, size in gib.items())


@pytest.mark.parametrize(
    ("maximum", "high", "expected"),
    [(8 * GIB, "max", 8 * GIB), (8 * GIB, 6 * GIB, 6 * GIB), ("max", 6 * GIB, 6 * GIB), ("max", "max", UNLIMITED)],
)
def test_v2_in_a_namespace_takes_the_lower_of_max_and_high(tmp_path, maximum, high, expected):
    write_cgroups(tmp_path, {"memory.max": maximum, "memory.high": high})
    assert cgroups.memory_limit(tmp_path) == cgroups.memory_possible(tmp_path, GIB) == expected


def test_an_ancestor_that_others_fill_is_tighter_than_a_lower_limit(tmp_path):
    files = {
        "pods/memory.max": 32 * GIB,
        "pods/memory.current": 31 * GIB,
        "pods/memory.stat": stat(anon=20, file=10, shmem=4, active_file=2, inactive_file=4, slab_reclaimable=1),
        "pods/ours/memory.max": 16 * GIB,
        "pods/ours/task:1/memory.max": "max",
        "pods/theirs/memory.max": GIB,
    }
    write_cgroups(tmp_path, files, "0::/pods/ours/task:1")
    assert cgroups.memory_limit(tmp_path) == 16 * GIB
    # Others hold 18 GiB of their own and 4 GiB in tmpfs.
    assert cgroups.memory_possible(tmp_path, 2 * GIB) == 10 * GIB


def test_hybrid_finds_a_slurm_jobs_limit_and_counts_its_descendants(tmp_path):
    files = {
        "memory/memory.limit_in_bytes": V1_UNLIMITED,
        "memory/job/memory.limit_in_bytes": 16 * GIB,
        "memory/job/memory.usage_in_bytes": 15 * GIB,
        "memory/job/memory.kmem.usage_in_bytes": GIB,
        "memory/job/memory.stat": stat(inactive_file=0, total_cache=11, total_active_file=3, total_inactive_file=6),
        "memory/job/step/memory.limit_in_bytes": V1_UNLIMITED,
    }
    mounts = [V2_MOUNT.replace("/cgroup ", "/cgroup/unified "), v1_mount("pids"), v1_mount("memory")]
    write_cgroups(tmp_path, files, "5:pids:/\n4:memory:/job/step\n0::/user.slice", "\n".join(mounts))
    assert cgroups.memory_possible(tmp_path, GIB) == 12 * GIB


@pytest.mark.parametrize(("top", "escaped"), [("/docker/a1", "/docker/a1"), (r"/a\x2db c", r"/a\134x2db\040c")])
def test_without_a_namespace_the_path_is_taken_from_the_mounts_top(tmp_path, top, escaped):
    files = {"memory/memory.limit_in_bytes": 8 * GIB, "memory/inner/memory.limit_in_bytes": 4 * GIB}
    write_cgroups(tmp_path, files, f"4:memory:{top}/inner", v1_mount("memory", escaped))
    assert cgroups.memory_limit(tmp_path) == 4 * GIB


@pytest.mark.parametrize(("inherited", "expected"), [(8 * GIB, 8 * GIB), (V1_UNLIMITED, UNLIMITED)])
def test_v1_tells_of_a_hidden_ancestor(tmp_path, inherited, expected):
    files = {
        "memory/memory.limit_in_bytes": V1_UNLIMITED,
        "memory/memory.stat": f"hierarchical_memory_limit {inherited}",
    }
    write_cgroups(tmp_path, files, "4:memory:/task/a1", v1_mount("memory", "/task/a1"))
    assert cgroups.memory_limit(tmp_path) == expected


@pytest.mark.parametrize(("used", "expected"), [(0, 8), (20, 0)])
def test_what_is_possible_lies_between_nothing_and_the_limit(tmp_path, used, expected):
    write_cgroups(tmp_path, {"memory.max": 8 * GIB, "memory.current": used * GIB, "memory.stat": stat(inactive_file=0)})
    assert cgroups.memory_possible(tmp_path, GIB) == expected * GIB


def test_missing_unreadable_and_garbled_files_are_no_limit(tmp_path):
    assert cgroups.memory_possible(tmp_path, GIB) == UNLIMITED
    write_cgroups(tmp_path, {"memory.max/unreadable": "", "memory.high": "", "cpu.max": "5 0"}, "?", "? - cgroup2")
    assert cgroups.memory_possible(tmp_path, GIB) == UNLIMITED
    assert cgroups.swap_limit(tmp_path) == UNLIMITED
    assert cgroups.cpu_quota(tmp_path) == UNLIMITED


def test_with_no_proc_and_no_statistics_the_usual_place_still_gives_the_limit(tmp_path):
    write_tree(tmp_path / "sys/fs/cgroup/memory", {"memory.limit_in_bytes": 8 * GIB, "memory.usage_in_bytes": 7 * GIB})
    assert cgroups.memory_possible(tmp_path, GIB) == 8 * GIB


@pytest.mark.parametrize(("with_ram", "expected"), [(8 * GIB, 0), (10 * GIB, 2 * GIB), (V1_UNLIMITED, UNLIMITED)])
def test_v1_limits_ram_and_swap_together(tmp_path, with_ram, expected):
    files = {"memory/memory.limit_in_bytes": 8 * GIB, "memory/memory.stat": f"hierarchical_memsw_limit {with_ram}"}
    write_cgroups(tmp_path, files, "4:memory:/", v1_mount("memory"))
    assert cgroups.swap_limit(tmp_path) == expected


def test_v1_quota_is_found_on_an_ancestor_under_joined_controllers(tmp_path):
    files = {
        "cpu,cpuacct/pod/cpu.cfs_quota_us": 125000,
        "cpu,cpuacct/pod/cpu.cfs_period_us": 50000,
        "cpu,cpuacct/pod/ours/cpu.cfs_quota_us": -1,
        "cpu,cpuacct/pod/ours/cpu.cfs_period_us": 100000,
    }
    write_cgroups(tmp_path, files, "3:cpuset:/\n2:cpu,cpuacct:/pod/ours", v1_mount("cpu,cpuacct"))
    assert cgroups.cpu_quota(tmp_path) == 2.5


@pytest.mark.parametrize(("quota", "cores"), [("max", 16), (3200000, 16), (450000, 4), (20000, 1)])
def test_usable_cores_honours_quota_and_affinity_and_reads_once(tmp_path, monkeypatch, quota, cores):
    write_cgroups(tmp_path, {"cpu.max": f"{quota} 100000"})
    monkeypatch.setattr(host, "ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))
    assert host.usable_cores() == cores
    write_cgroups(tmp_path, {"cpu.max": "200000 100000"})
    assert host.usable_cores() == cores


@pytest.mark.parametrize(("limit", "expected"), [("max", 22), (64 * GIB, 22), (16 * GIB, 13)])
def test_bytes_possible_counts_mapped_files_once(tmp_path, monkeypatch, limit, expected):
    write_cgroups(tmp_path, {"memory.max": limit, "memory.current": 9 * GIB, "memory.stat": stat(inactive_file=4)})
    write_tree(tmp_path, {"proc/self/status": "Name:\tpython\nRssFile:\t 1048576 kB"})
    monkeypatch.setattr(host, "ROOT", tmp_path)
    monkeypatch.setattr(host, "bytes_in_use", lambda: 3 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=20 * GIB))
    assert host.bytes_possible() == expected * GIB
