"""Facts about the machine, and warnings about those that slow a run and that its user can change."""

import contextlib
import os
import platform
import re
import resource
import subprocess
from dataclasses import dataclass

import psutil

from megatrain_cli.quantities import GIB, counted, format_bytes
from megatrain_cli.system import cgroups, host
from megatrain_cli.system.kernel_files import read_sizes, read_text
from megatrain_cli.system.numa import NumaNodes, read_numa_nodes
from megatrain_cli.system.pcie import PcieLink, read_gpu_numa_node, read_link

__all__ = ["PcieLink", "Survey", "survey_machine", "warnings_about"]

_ENOUGH_CORES = 8
_ENOUGH_LOCKED_MEMORY = GIB


@dataclass(frozen=True)
class Survey:
    """Cores, RAM and swap are what this process may use, within its container's limits."""

    processor: str
    cores: int
    ram_bytes: int
    available_bytes: int
    swap_bytes: int
    locked_memory_limit: int | None
    pcie: PcieLink | None
    gpu_numa_node: int | None
    numa_nodes: NumaNodes | None = None
    machine_cores: int | None = None
    cpu_quota: float | None = None


def survey_machine(gpu_uuid: str | None) -> Survey:
    """Call this right after using the link: an idle GPU drops to a lower PCIe generation."""
    root = host.ROOT
    pcie = read_link(root, gpu_uuid) if gpu_uuid else None
    locked_memory_limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    # psutil's swap_memory() prints a warning where /proc/vmstat is missing.
    swap_bytes = read_sizes(root / "proc/meminfo").get("SwapTotal", 0)
    return Survey(
        processor=_processor_name(),
        cores=host.usable_cores(),
        ram_bytes=_within(psutil.virtual_memory().total, cgroups.memory_limit(root)),
        available_bytes=host.bytes_possible(),
        swap_bytes=_within(swap_bytes, cgroups.swap_limit(root)),
        locked_memory_limit=None if locked_memory_limit == resource.RLIM_INFINITY else locked_memory_limit,
        pcie=pcie,
        gpu_numa_node=read_gpu_numa_node(root, gpu_uuid) if gpu_uuid else None,
        numa_nodes=read_numa_nodes(root),
        machine_cores=os.cpu_count(),
        cpu_quota=cgroups.cpu_quota(root),
    )


def warnings_about(survey: Survey, has_gpu: bool) -> list[str]:
    about_gpu = [_few_lanes, _old_generation, _wrong_numa_node, _low_locked_memory] if has_gpu else []
    warnings = [*(check(survey) for check in about_gpu), _swap_is_on(survey), _few_cores(survey, has_gpu)]
    return [warning for warning in warnings if warning]


def _within(size: int, limit: int | None) -> int:
    return size if limit is None else min(size, limit)


def _processor_name() -> str:
    model_name = re.compile(r"^\s*model name\s*: +(\w.*)$", re.IGNORECASE | re.MULTILINE)
    names = model_name.findall(read_text(host.ROOT / "proc/cpuinfo"))
    if not names:
        # On Arm the kernel gives only part numbers, and lscpu knows their names.
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            listing = subprocess.check_output(
                ["lscpu"], text=True, stderr=subprocess.DEVNULL, env=os.environ | {"LC_ALL": "C"}, timeout=5
            )
            names = model_name.findall(listing)
    return " + ".join(dict.fromkeys(names)) or platform.machine()


def _few_lanes(survey: Survey) -> str | None:
    link = survey.pcie
    if link is None or link.width >= link.card_width:
        return None
    return (
        f"The GPU's link has {link.width} of the card's {link.card_width} PCIe lanes, which slows every layer's copy. "
        f"Move the card to a slot wired for x{link.card_width}, and check for a riser, "
        "or another card or drive, that takes lanes from it."
    )


def _old_generation(survey: Survey) -> str | None:
    link = survey.pcie
    if link is None or link.generation >= link.card_generation:
        return None
    return (
        f"The GPU's link runs at PCIe {link.generation}.0 and the card can do {link.card_generation}.0; "
        "each generation about doubles the speed of copies. With an older board or processor that is normal, "
        "otherwise check the slot's speed in the BIOS, and any riser."
    )


def _wrong_numa_node(survey: Survey) -> str | None:
    node = survey.gpu_numa_node
    nodes = survey.numa_nodes
    if node is None or nodes is None:
        return None
    # --preferred, as --membind would kill a run that outgrows the node.
    cores = f"--cpunodebind={node} " if node in nodes.with_cores else ""
    command = f"`numactl {cores}--preferred={node} megatrain ...`"
    if node not in nodes.with_ram:
        cause = "which has no RAM of its own"
        fix = "Fill that node's memory slots, or move the card to a slot on another node"
        fix += f"; until then, `numactl {cores}megatrain ...` takes the nearest RAM" if cores else ""
    elif node not in nodes.allowed_by_cpuset:
        cause = "whose RAM this container or job may not use"
        fix = f"Give it that node (Docker: `--cpuset-mems={node}`), then run {command}"
    elif node not in nodes.allowed_by_policy:
        cause = "but this process's memory policy takes RAM from other nodes"
        fix = f"Run {command}"
    elif cores and node not in nodes.allowed_by_affinity:
        cause = "but this process's CPU affinity keeps it on other nodes"
        fix = f"Run {command}, in a container or job that has that node's cores"
    else:
        return None
    return f"The GPU is on NUMA node {node}, {cause}, so data crosses between nodes, which is slower. {fix}."


def _low_locked_memory(survey: Survey) -> str | None:
    limit = survey.locked_memory_limit
    if limit is None or limit >= _ENOUGH_LOCKED_MEMORY:
        return None
    return (
        f"The locked-memory limit is {format_bytes(limit)}, which is usually harmless: NVIDIA's Linux driver does not "
        "count pinned memory against it. If a run says that it could not pin host memory, "
        "try `ulimit -l unlimited` (Docker: `--ulimit memlock=-1`)."
    )


def _swap_is_on(survey: Survey) -> str | None:
    if not survey.swap_bytes:
        return None
    return (
        f"Swap is on ({format_bytes(survey.swap_bytes)}): if RAM runs short, the optimizer's moments, which are not "
        "pinned, can be swapped out, and every step then waits for the disk. Leave some RAM free, or run "
        "`sudo swapoff -a` (Docker: set `--memory-swap` equal to `--memory`)."
    )


def _few_cores(survey: Survey, has_gpu: bool) -> str | None:
    if survey.cores >= _ENOUGH_CORES:
        return None
    cores = counted(survey.cores, "core")
    if survey.machine_cores is None or survey.cores >= survey.machine_cores:
        cause = f"This machine has only {cores}"
        fix = "use a machine with more"
    elif survey.cpu_quota is not None and int(survey.cpu_quota) <= survey.cores:
        cause = f"A CPU quota holds this process to {cores} of the machine's {survey.machine_cores}"
        fix = "raise the quota (Docker: `--cpus`; Kubernetes: `limits.cpu`; systemd: `CPUQuota`)"
    else:
        cause = f"CPU affinity holds this process to {cores} of the machine's {survey.machine_cores}"
        fix = "allow it more (`taskset`; Docker: `--cpuset-cpus`; Slurm: `--cpus-per-task`)"
    if has_gpu:
        effect = "the optimizer updates about 0.3 billion parameters a second per core, up to about 14 cores"
    else:
        effect = "with no GPU the cores do the model's arithmetic as well as the optimizer's"
    return f"{cause}, and {effect}. For quicker steps, {fix}."
