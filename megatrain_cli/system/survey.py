"""Facts about the machine, and warnings about those that slow a run and that its user can change."""

import os
import platform
import re
import resource
from collections.abc import Iterator
from dataclasses import dataclass

import psutil

from megatrain_cli.quantities import GIB, counted, format_bytes
from megatrain_cli.system import cgroups, host
from megatrain_cli.system.kernel_files import read_sizes, read_text
from megatrain_cli.system.numa import wrong_node_warning
from megatrain_cli.system.pcie import PcieLink, read_gpu_numa_node, read_link

_ENOUGH_CORES = 8
_ENOUGH_LOCKED_MEMORY = GIB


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
    pcie = read_link(host.ROOT, gpu_uuid) if gpu_uuid else None
    about_gpu = _gpu_warnings(gpu_uuid, pcie) if gpu_uuid else ()
    # On Arm, the kernel gives only part numbers.
    names = re.findall(r"^model name\s*: +(\w.*)$", read_text(host.ROOT / "proc/cpuinfo"), re.MULTILINE)
    return Survey(
        processor=" + ".join(dict.fromkeys(names)) or platform.machine(),
        cores=host.usable_cores(),
        ram_bytes=_within(psutil.virtual_memory().total, cgroups.memory_limit(host.ROOT)),
        available_bytes=host.bytes_possible(),
        pcie=pcie,
        warnings=[*about_gpu, *_host_warnings(has_gpu=gpu_uuid is not None)],
    )


def _within(size: int, limit: int | None) -> int:
    return size if limit is None else min(size, limit)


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
    if warning := wrong_node_warning(host.ROOT, read_gpu_numa_node(host.ROOT, gpu_uuid)):
        yield warning
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit != resource.RLIM_INFINITY and limit < _ENOUGH_LOCKED_MEMORY:
        yield (
            f"The locked-memory limit is {format_bytes(limit)}, which is usually harmless: NVIDIA's Linux driver does "
            "not count pinned memory against it. If a run says that it could not pin host memory, "
            "try `ulimit -l unlimited` (Docker: `--ulimit memlock=-1`)."
        )


def _host_warnings(has_gpu: bool) -> Iterator[str]:
    # psutil's swap_memory() prints a warning where /proc/vmstat is missing.
    if swap := _within(read_sizes(host.ROOT / "proc/meminfo").get("SwapTotal", 0), cgroups.swap_limit(host.ROOT)):
        yield (
            f"Swap is on ({format_bytes(swap)}): if RAM runs short, the optimizer's moments, which are not "
            "pinned, can be swapped out, and every step then waits for the disk. Leave some RAM free, or run "
            "`sudo swapoff -a` (Docker: set `--memory-swap` equal to `--memory`)."
        )
    if (cores := host.usable_cores()) < _ENOUGH_CORES:
        yield _few_cores(cores, has_gpu)


def _few_cores(cores: int, has_gpu: bool) -> str:
    machine_cores = os.cpu_count()
    quota = cgroups.cpu_quota(host.ROOT)
    if machine_cores is None or cores >= machine_cores:
        cause = f"This machine has only {counted(cores, 'core')}"
        fix = "use a machine with more"
    elif quota is not None and int(quota) <= cores:
        cause = f"A CPU quota holds this process to {counted(cores, 'core')} of the machine's {machine_cores}"
        fix = "raise the quota (Docker: `--cpus`; Kubernetes: `limits.cpu`; systemd: `CPUQuota`)"
    else:
        cause = f"CPU affinity holds this process to {counted(cores, 'core')} of the machine's {machine_cores}"
        fix = "allow it more (`taskset`; Docker: `--cpuset-cpus`; Slurm: `--cpus-per-task`)"
    if has_gpu:
        effect = "the optimizer updates about 0.3 billion parameters a second per core, up to about 14 cores"
    else:
        effect = "with no GPU the cores do the model's arithmetic as well as the optimizer's"
    return f"{cause}, and {effect}. For quicker steps, {fix}."
