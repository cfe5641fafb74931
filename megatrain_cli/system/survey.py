"""Facts about the machine, and warnings about those that slow a run and that its user can change."""

import os
import platform
import re
import resource
import subprocess
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil
import pynvml

from megatrain_cli.quantities import GIB, counted, format_bytes
from megatrain_cli.system import cgroups, host, numa
from megatrain_cli.system.kernel_files import read_number, read_sizes, read_text

_ENOUGH_CORES = 8
_ENOUGH_LOCKED_MEMORY = GIB
_WIDTHS = (1, 2, 4, 8, 16)


@dataclass(frozen=True)
class PcieLink:
    """The link as it runs now, and what the card itself could do."""

    generation: int
    width: int
    card_generation: int
    card_width: int


@dataclass(frozen=True)
class Survey:
    """The machine as `profile` shows it. Cores and RAM are what this process may use, within its container's limits."""

    processor: str
    cores: int
    ram_bytes: int
    available_bytes: int
    pcie: PcieLink | None
    warnings: list[str]


def survey_machine(gpu_uuid: str | None) -> Survey:
    """Surveys the host and that GPU. Call it right after using the link: an idle GPU drops to a lower generation."""
    pcie = _read_link(gpu_uuid) if gpu_uuid else None
    about_gpu = _gpu_warnings(gpu_uuid, pcie) if gpu_uuid else ()
    return Survey(
        processor=_processor_name(),
        cores=host.usable_cores(),
        ram_bytes=min(psutil.virtual_memory().total, cgroups.memory_limit(host.ROOT)),
        available_bytes=host.bytes_possible(),
        pcie=pcie,
        warnings=[*about_gpu, *_host_warnings(has_gpu=gpu_uuid is not None)],
    )


def gpu_node(gpu_uuid: str) -> int | None:
    """The NUMA node that the GPU's slot belongs to, if that is known."""
    # Not nvmlDeviceGetNumaNodeId, which is the node of the GPU's own memory on the few systems where it has one.
    return _device_number(gpu_uuid, "numa_node")


def _processor_name() -> str:
    model_name = re.compile(r"^\s*model name\s*: +(\w.*)$", re.IGNORECASE | re.MULTILINE)
    names = model_name.findall(read_text(host.ROOT / "proc/cpuinfo"))
    if not names:  # on Arm the kernel gives only part numbers, and lscpu knows their names
        with suppress(OSError, subprocess.SubprocessError):
            in_english = os.environ | {"LC_ALL": "C"}
            listing = subprocess.check_output("lscpu", text=True, stderr=subprocess.DEVNULL, env=in_english, timeout=5)
            names = model_name.findall(listing)
    return " + ".join(dict.fromkeys(names)) or platform.machine()


def _read_link(gpu_uuid: str) -> PcieLink | None:
    generation = _ask(pynvml.nvmlDeviceGetCurrPcieLinkGeneration, gpu_uuid)
    width = _ask(pynvml.nvmlDeviceGetCurrPcieLinkWidth, gpu_uuid)
    # NVML's plain maximums are those of the card and the board together, so they are the second choice.
    card_generation = _ask(pynvml.nvmlDeviceGetGpuMaxPcieLinkGeneration, gpu_uuid)
    card_generation = card_generation or _ask(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, gpu_uuid)
    card_width = _device_number(gpu_uuid, "max_link_width")
    if card_width not in _WIDTHS:
        card_width = _ask(pynvml.nvmlDeviceGetMaxPcieLinkWidth, gpu_uuid)
    if not (generation and width and card_generation and card_width):
        return None
    return PcieLink(generation, width, card_generation, card_width)


def _device_number(gpu_uuid: str, name: str) -> int | None:
    pci = _ask(pynvml.nvmlDeviceGetPciInfo, gpu_uuid)
    if pci is None:
        return None
    return read_number(host.ROOT / f"sys/bus/pci/devices/{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0" / name)


def _ask(query: Callable[[Any], Any], gpu_uuid: str) -> Any:
    """NVML's answer, or None. Some systems (WSL, MIG slices, virtual machines) answer few calls or none."""
    try:
        pynvml.nvmlInit()
        return query(pynvml.nvmlDeviceGetHandleByUUID(gpu_uuid))
    except pynvml.NVMLError:
        return None


def _gpu_warnings(gpu_uuid: str, link: PcieLink | None) -> Iterator[str]:
    if link and link.width < link.card_width:
        yield (
            f"The GPU's link has {link.width} of the card's {link.card_width} PCIe lanes, which slows every layer's "
            f"copy. Move the card to a slot wired for x{link.card_width}, and check for a riser, "
            "or another card or drive, that takes lanes from it."
        )
    if link and link.generation < link.card_generation:
        yield (
            f"The GPU's link runs at PCIe {link.generation}.0 and the card can do {link.card_generation}.0; "
            "each generation about doubles the speed of copies. With an older board or processor that is normal, "
            "otherwise check the slot's speed in the BIOS, and any riser."
        )
    yield from numa.node_warnings(gpu_node(gpu_uuid))
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit != resource.RLIM_INFINITY and limit < _ENOUGH_LOCKED_MEMORY:
        yield (
            f"The locked-memory limit is {format_bytes(limit)}, which is usually harmless: NVIDIA's Linux driver does "
            "not count pinned memory against it. If a run says that it could not pin host memory, "
            "try `ulimit -l unlimited` (Docker: `--ulimit memlock=-1`)."
        )


def _host_warnings(has_gpu: bool) -> Iterator[str]:
    # psutil's swap_memory() prints a warning where /proc/vmstat is missing.
    if swap := min(read_sizes(host.ROOT / "proc/meminfo").get("SwapTotal", 0), cgroups.swap_limit(host.ROOT)):
        yield (
            f"Swap is on ({format_bytes(swap)}): if RAM runs short, the optimizer's moments, which are not "
            "pinned, can be swapped out, and every step then waits for the disk. Leave some RAM free, or run "
            "`sudo swapoff -a` (Docker: set `--memory-swap` equal to `--memory`)."
        )
    cores = host.usable_cores()
    if cores >= _ENOUGH_CORES:
        return
    machine_cores = os.cpu_count()
    if machine_cores is None or cores >= machine_cores:
        cause = f"This machine has only {counted(cores, 'core')}"
        fix = "use a machine with more"
    elif cgroups.cpu_quota(host.ROOT) < cores + 1:
        cause = f"A CPU quota holds this process to {counted(cores, 'core')} of the machine's {machine_cores}"
        fix = "raise the quota (Docker: `--cpus`; Kubernetes: `limits.cpu`; systemd: `CPUQuota`)"
    else:
        cause = f"CPU affinity holds this process to {counted(cores, 'core')} of the machine's {machine_cores}"
        fix = "allow it more (`taskset`; Docker: `--cpuset-cpus`; Slurm: `--cpus-per-task`)"
    if has_gpu:
        effect = "the optimizer updates about 0.3 billion parameters a second per core, up to about 14 cores"
    else:
        effect = "with no GPU the cores do the model's arithmetic as well as the optimizer's"
    yield f"{cause}, and {effect}. For quicker steps, {fix}."
