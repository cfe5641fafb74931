"""How the GPU is attached. Some systems (WSL, MIG slices, virtual machines) answer few NVML calls or none."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pynvml

from megatrain_cli.system.kernel_files import read_number

_WIDTHS = (1, 2, 4, 8, 16)


@dataclass(frozen=True)
class PcieLink:
    """The link as it runs now, and what the card itself could do."""

    generation: int
    width: int
    card_generation: int
    card_width: int


def read_link(root: Path, gpu_uuid: str) -> PcieLink | None:
    generation = _ask(pynvml.nvmlDeviceGetCurrPcieLinkGeneration, gpu_uuid)
    width = _ask(pynvml.nvmlDeviceGetCurrPcieLinkWidth, gpu_uuid)
    # NVML's plain maximums are those of the card and the board together, so they are the second choice.
    card_generation = _ask(pynvml.nvmlDeviceGetGpuMaxPcieLinkGeneration, gpu_uuid)
    card_generation = card_generation or _ask(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, gpu_uuid)
    card_width = _device_number(root, gpu_uuid, "max_link_width")
    if card_width not in _WIDTHS:
        card_width = _ask(pynvml.nvmlDeviceGetMaxPcieLinkWidth, gpu_uuid)
    if not (generation and width and card_generation and card_width):
        return None
    return PcieLink(generation, width, card_generation, card_width)


def read_gpu_numa_node(root: Path, gpu_uuid: str) -> int | None:
    # Not nvmlDeviceGetNumaNodeId, which is the node of the GPU's own memory on the few systems where it has one.
    return _device_number(root, gpu_uuid, "numa_node")


def _device_number(root: Path, gpu_uuid: str, name: str) -> int | None:
    pci = _ask(pynvml.nvmlDeviceGetPciInfo, gpu_uuid)
    if pci is None:
        return None
    return read_number(root / f"sys/bus/pci/devices/{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0" / name)


def _ask(query: Callable[[Any], Any], gpu_uuid: str) -> Any:
    try:
        pynvml.nvmlInit()
        return query(pynvml.nvmlDeviceGetHandleByUUID(gpu_uuid))
    except pynvml.NVMLError:
        return None
