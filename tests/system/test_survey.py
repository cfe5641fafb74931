import os
import platform
import resource
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pynvml
import pytest
import torch

from megatrain_cli.quantities import GIB, MIB
from megatrain_cli.system import host
from megatrain_cli.system.survey import PcieLink, survey_machine
from tests.system.test_cgroups import write_cgroups, write_tree

UUID = "GPU-1234"
CARD = "sys/bus/pci/devices/0000:c1:00.0"
NODES = "sys/devices/system/node"
NVML_ANSWERS = {
    "nvmlInit": None,
    "nvmlDeviceGetHandleByUUID": "handle",
    "nvmlDeviceGetPciInfo": pynvml.nvmlPciInfo_t(domain=0, bus=0xC1, device=0),
    "nvmlDeviceGetCurrPcieLinkGeneration": 3,
    "nvmlDeviceGetMaxPcieLinkGeneration": 4,
    "nvmlDeviceGetGpuMaxPcieLinkGeneration": 5,
    "nvmlDeviceGetCurrPcieLinkWidth": 4,
    "nvmlDeviceGetMaxPcieLinkWidth": 8,
}


@pytest.fixture
def root(tmp_path, monkeypatch):
    """Two NUMA nodes of 8 cores, with the GPU on the second."""
    files = {
        "proc/cpuinfo": "model\t\t: 1\nmodel name\t: AMD EPYC 7763\n\nmodel name\t: AMD EPYC 7763",
        "proc/meminfo": "SwapCached:   0 kB\nSwapTotal:   4194304 kB",
        "proc/self/status": "Mems_allowed:\t3\nMems_allowed_list:\t0-1",
        "proc/self/numa_maps": "55d8 default file=/opt/a:0/python mapped=2 N0=2",
        f"{NODES}/online": "0-1",
        f"{NODES}/has_memory": "0-1",
        f"{NODES}/node0/cpulist": "0-3,8-11",
        f"{NODES}/node1/cpulist": "4-7,12-15",
        f"{CARD}/numa_node": 1,
        f"{CARD}/max_link_width": 16,
    }
    write_tree(tmp_path, files)
    monkeypatch.setattr(host, "ROOT", tmp_path)
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIB, available=50 * GIB))
    for name, answer in NVML_ANSWERS.items():
        monkeypatch.setattr(pynvml, name, Mock(return_value=answer))
    return tmp_path


def numa_warnings():
    return [warning for warning in survey_machine(UUID).warnings if "NUMA" in warning]


def test_a_survey_of_a_whole_machine(root):
    survey = survey_machine(UUID)
    assert (survey.processor, survey.cores) == ("AMD EPYC 7763", 16)
    assert (survey.ram_bytes, survey.pcie) == (64 * GIB, PcieLink(3, 4, 5, 16))
    pynvml.nvmlDeviceGetHandleByUUID.assert_called_with(UUID)


def test_a_survey_in_a_container_with_no_gpu(root):
    write_cgroups(root, {"memory.max": 8 * GIB, "memory.swap.max": 0, "cpu.max": "400000 100000"})
    survey = survey_machine(None)
    assert (survey.cores, survey.ram_bytes, survey.available_bytes, survey.pcie) == (4, 8 * GIB, 8 * GIB, None)
    [warning] = survey.warnings  # and none of swap, which the container does not allow
    assert warning.startswith("A CPU quota holds this process to 4 cores of the machine's 16, and with no GPU")
    pynvml.nvmlInit.assert_not_called()


@pytest.mark.parametrize(
    ("failing", "link", "knows_the_node"),
    [
        ("nvmlInit", None, False),
        ("nvmlDeviceGetHandleByUUID", None, False),
        ("nvmlDeviceGetCurrPcieLinkGeneration", None, True),
        ("nvmlDeviceGetCurrPcieLinkWidth", None, True),
        ("nvmlDeviceGetGpuMaxPcieLinkGeneration", PcieLink(3, 4, 4, 16), True),
        ("nvmlDeviceGetPciInfo", PcieLink(3, 4, 5, 8), False),
    ],
)
def test_a_failed_nvml_call_loses_only_its_own_answer(root, failing, link, knows_the_node):
    write_tree(root, {"proc/self/numa_maps": "55d8 bind:0"})
    getattr(pynvml, failing).side_effect = pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    assert (survey_machine(UUID).pcie, bool(numa_warnings())) == (link, knows_the_node)


def test_a_virtual_machines_made_up_width_is_passed_over(root):
    write_tree(root, {f"{CARD}/max_link_width": 255})
    assert survey_machine(UUID).pcie.card_width == 8


def test_an_arm_processor_is_named_by_lscpu_or_else_by_its_architecture(root, monkeypatch):
    write_tree(root, {"proc/cpuinfo": "CPU implementer\t: 0x41\nCPU part\t: 0xd85"})
    monkeypatch.setenv("PATH", str(root))
    assert survey_machine(None).processor == platform.machine()
    listing = "Vendor ID:  ARM\n  Model name:  Cortex-X925\n  BIOS Model name:  GB10\n  Model name:  Cortex-A725\n"
    monkeypatch.setattr(subprocess, "check_output", Mock(return_value=listing))
    assert survey_machine(None).processor == "Cortex-X925 + Cortex-A725"


@pytest.fixture
def machine(root, monkeypatch):
    """Makes a sound machine, but for what it is told."""

    def make(generation=5, width=16, locked=resource.RLIM_INFINITY, swap=0, cores=16, machine_cores=16, quota="max"):
        pynvml.nvmlDeviceGetCurrPcieLinkGeneration.return_value = generation
        pynvml.nvmlDeviceGetCurrPcieLinkWidth.return_value = width
        monkeypatch.setattr(resource, "getrlimit", {resource.RLIMIT_MEMLOCK: (locked, resource.RLIM_INFINITY)}.get)
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(4, 4 + cores)))
        monkeypatch.setattr(os, "cpu_count", lambda: machine_cores)
        write_tree(root, {"proc/meminfo": f"SwapTotal: {swap >> 10} kB"})
        write_cgroups(root, {"cpu.max": f"{quota} 100"})

    return make


@pytest.mark.parametrize(
    ("change", "words", "needs_gpu"),
    [
        ({"width": 4}, "4 of the card's 16 PCIe lanes", True),
        ({"generation": 3}, "PCIe 3.0 and the card can do 5.0", True),
        ({"locked": 8 * MIB}, "8.0 MiB, which is usually harmless", True),
        ({"swap": 2 * GIB}, "Swap is on (2.0 GiB)", False),
        ({"cores": 7, "machine_cores": 7, "quota": 700}, "This machine has only 7 cores", False),
        ({"quota": 50}, "quota holds this process to 1 core of the machine's 16", False),
        ({"cores": 4}, "affinity holds this process to 4 cores", False),
        ({"cores": 4, "quota": 1200}, "affinity holds this process to 4 cores", False),
    ],
)
def test_each_fault_gives_one_warning(machine, change, words, needs_gpu):
    machine(**change)
    [warning] = survey_machine(UUID).warnings
    assert words in warning
    assert len(survey_machine(None).warnings) == (0 if needs_gpu else 1)


@pytest.mark.parametrize("change", [{}, {"width": None}, {"locked": GIB}, {"cores": 8}])
def test_a_sound_machine_gives_none(machine, change):
    machine(**change)
    assert survey_machine(UUID).warnings == []


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({f"{NODES}/has_memory": 0, "proc/self/status": "Mems_allowed_list:\t0"}, "no RAM of its own"),
        ({"proc/self/status": "Mems_allowed_list:\t0"}, "--cpuset-mems=1"),
        ({"proc/self/numa_maps": "55d8 bind:0 file=/bin/python N1=2"}, "memory policy"),
        ({"proc/self/numa_maps": "55d8 prefer (many)=static|balancing:0"}, "memory policy"),
        ({f"{NODES}/node0/cpulist": "0-15", f"{NODES}/node1/cpulist": "16-31"}, "CPU affinity"),
    ],
)
def test_ram_on_the_wrong_node(root, files, words):
    write_tree(root, files)
    [warning] = numa_warnings()
    assert words in warning
    assert "numactl --cpunodebind=1" in warning


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"proc/self/numa_maps": "55d8 interleave:0-1 N0=2"},
        {f"{NODES}/node1/cpulist": ""},
        {f"{CARD}/numa_node": -1, "proc/self/numa_maps": "55d8 bind:0"},
        {f"{NODES}/online": 0, f"{NODES}/has_memory": 0},
        dict.fromkeys(["proc/self/status", "proc/self/numa_maps", f"{NODES}/has_memory"], ""),
    ],
)
def test_no_numa_warning_where_the_node_is_allowed_alone_or_unknown(root, files):
    write_tree(root, files)
    assert numa_warnings() == []


def test_this_machine_is_surveyed_without_torch():
    script = (
        "import sys; from megatrain_cli.system.survey import survey_machine; survey = survey_machine('GPU-0'); "
        "print(0 < survey.available_bytes <= survey.ram_bytes, survey.pcie, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True None False\n"


@pytest.mark.gpu
def test_the_link_is_what_nvidia_smi_reports():
    uuid = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    fields = "pcie.link.gen.current,pcie.link.width.current,pcie.link.gen.gpumax,pcie.link.width.max"
    source = torch.zeros(256 * MIB, dtype=torch.uint8, pin_memory=True)
    target = source.cuda()
    command = ["nvidia-smi", f"--id={uuid}", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as query:
        # The link stays busy, so that both see the same generation.
        while query.poll() is None:
            target.copy_(source)
        link = survey_machine(uuid).pcie
        answer = query.stdout.read()
    if "N/A" in answer:
        pytest.skip(f"this system hides the link: {answer}")
    generation, width, card_generation, slot_width = map(int, answer.split(","))
    assert (link.generation, link.width, link.card_generation) == (generation, width, card_generation)
    # nvidia-smi's maximum width is that of the card in this slot.
    assert link.card_width >= slot_width
