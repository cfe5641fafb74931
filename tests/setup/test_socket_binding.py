"""A run moves to its GPU's socket only where it fits there and the optimizer is no slower. The machines are mocks."""

import os
import threading
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from megatrain_cli.hardware.device import Device
from megatrain_cli.quantities import GIB
from megatrain_cli.setup import socket_binding
from megatrain_cli.system import host
from tests.system.test_cgroups import write_tree

NODES = "sys/devices/system/node"
ALL = set(range(16))
SOCKET = set(range(8, 16))


def package(core):
    return f"sys/devices/system/cpu/cpu{core}/topology/physical_package_id"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Two sockets of two nodes, each with 4 cores and 10 GiB free. The GPU is on the last node."""
    files = {f"{NODES}/online": "0-3", "proc/self/status": "Mems_allowed_list:\t0-3"}
    files["proc/self/numa_maps"] = "55d8 default file=/opt/a:0/python mapped=2 N0=2"
    for node in range(4):
        files[f"{NODES}/node{node}/cpulist"] = f"{4 * node}-{4 * node + 3}"
        files[f"{NODES}/node{node}/meminfo"] = (
            f"Node {node} MemTotal: {2**26} kB\nNode {node} MemFree:  {10 * 2**20} kB"
        )
        files[package(4 * node)] = node // 2
    write_tree(tmp_path, files)
    monkeypatch.setattr(host, "ROOT", tmp_path)
    monkeypatch.setattr(socket_binding, "gpu_node", lambda uuid: 3)
    return tmp_path


@pytest.fixture
def affinity(machine, monkeypatch):
    """Each mask that the process has had."""
    masks = [ALL]

    def set_affinity(thread, cores):
        if cores != masks[-1]:
            masks.append(cores)

    monkeypatch.setattr(os, "sched_getaffinity", lambda thread: masks[-1])
    monkeypatch.setattr(os, "sched_setaffinity", set_affinity)
    return masks


@contextmanager
def run(gib=15, ranks=1, rates=(4.0, 4.0)):
    device = Device()
    device.memory = SimpleNamespace(uuid="GPU-1234")
    notices = []
    measured_with = []

    def measure():
        measured_with.append(device.optimizer_threads)
        return rates[len(measured_with) - 1]

    with socket_binding.bound_to_gpu_socket(device, ranks, gib * GIB, measure, notices.append):
        yield SimpleNamespace(device=device, notices=notices, measured_with=measured_with)


@pytest.mark.parametrize(
    ("files", "allowed", "gib", "cores"),
    [
        ({}, ALL, 20, SOCKET),
        ({}, {0, 1, 9, 10, 15}, 20, {9, 10, 15}),
        ({package(12): -1}, ALL, 10, {12, 13, 14, 15}),
        ({"proc/self/status": "Mems_allowed_list:\t0,3"}, ALL, 10, SOCKET),
        ({"proc/self/status": "", "proc/self/numa_maps": ""}, ALL, 20, SOCKET),
    ],
)
def test_a_run_that_fits_has_the_socket_until_it_ends(machine, affinity, files, allowed, gib, cores):
    write_tree(machine, files)
    affinity[:] = [allowed]
    with run(gib) as bound:
        assert affinity[-1] == cores
        assert bound.device.optimizer_threads == len(cores)
    assert bound.measured_with == [len(allowed), len(cores)]
    assert f"{len(cores)} cores of the GPU's socket" in bound.notices[0].text
    assert (affinity[-1], bound.device.optimizer_threads) == (allowed, len(allowed))


@pytest.mark.parametrize(
    ("files", "changes"),
    [
        pytest.param({f"{NODES}/online": 3}, {"gib": 1}, id="one node"),
        pytest.param({f"{NODES}/online": ""}, {"gib": 0}, id="no sysfs"),
        pytest.param({package(0): 1, package(4): 1}, {}, id="one socket"),
        pytest.param({}, {"node": None}, id="unknown node"),
        pytest.param({}, {"gib": 21}, id="larger than the socket"),
        pytest.param({}, {"ranks": 2}, id="several ranks"),
        pytest.param({}, {"allowed": SOCKET}, id="bound already"),
        pytest.param({}, {"allowed": ALL - SOCKET}, id="only far cores"),
        pytest.param({f"{NODES}/node3/cpulist": ""}, {"gib": 1}, id="a node without cores"),
        pytest.param({f"{NODES}/node3/meminfo": ""}, {}, id="unknown RAM"),
        pytest.param({"proc/self/status": "Mems_allowed_list:\t0-2"}, {}, id="RAM that the cpuset withholds"),
        pytest.param({"proc/self/numa_maps": "55d8 interleave:0-3 N0=2"}, {}, id="the user's policy"),
    ],
)
def test_elsewhere_nothing_is_measured_or_moved(machine, affinity, monkeypatch, files, changes):
    write_tree(machine, files)
    allowed = changes.get("allowed", ALL)
    affinity[:] = [allowed]
    monkeypatch.setattr(socket_binding, "gpu_node", lambda uuid: changes.get("node", 3))
    with run(changes.get("gib", 15), changes.get("ranks", 1)) as unbound:
        assert (affinity, unbound.device.optimizer_threads) == ([allowed], len(allowed))
    assert unbound.measured_with == unbound.notices == []


def test_a_run_keeps_both_sockets_where_they_update_faster(affinity):
    with run(rates=(4.0, 3.7)) as unbound:
        assert (affinity, unbound.device.optimizer_threads) == ([ALL, SOCKET, ALL], 16)
    assert unbound.notices == []


def test_a_sandbox_may_forbid_the_move(affinity, monkeypatch):
    monkeypatch.setattr(os, "sched_setaffinity", Mock(side_effect=PermissionError))
    with run() as unbound:
        assert (unbound.device.optimizer_threads, unbound.notices) == (16, [])


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_threads_that_are_already_running_move_and_return_after_a_failure(machine):
    """The cores are real here. torch's threads, which touch the state first, start before the binding."""
    allowed = os.sched_getaffinity(0)
    near = max(allowed)
    write_tree(machine, {f"{NODES}/node3/cpulist": near, package(near): 9})
    done = threading.Event()
    thread = threading.Thread(target=done.wait, daemon=True)
    thread.start()
    threads = [threading.get_native_id(), thread.native_id]
    with pytest.raises(ZeroDivisionError), run(gib=1):
        assert [os.sched_getaffinity(each) for each in threads] == [{near}, {near}]
        raise ZeroDivisionError
    assert [os.sched_getaffinity(each) for each in threads] == [allowed, allowed]
    done.set()
