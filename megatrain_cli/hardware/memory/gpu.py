"""What this process holds on the GPU, CUDA's context and libraries included, and a cap on it."""

import contextlib
import os

import pynvml
import torch

from megatrain_cli.system import host


class GpuMemory:
    """A GPU's memory. Make this before CUDA's context, so that the context can be told from other processes' use."""

    def __init__(self, index: int) -> None:
        self._index = index
        properties = torch.cuda.get_device_properties(index)
        self.uuid = f"GPU-{properties.uuid}"
        self.is_unified = bool(properties.is_integrated)  # it is the machine's RAM, as on a DGX Spark
        self._handle = None
        self._held_by_others = 0
        self._most_outside_torch = 0
        # Some systems (WSL, MIG slices) answer few NVML calls or none. There the whole card's use counts as ours.
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            self._handle = pynvml.nvmlDeviceGetHandleByUUID(self.uuid)
            if not torch.cuda.memory_reserved(index):
                self._held_by_others = pynvml.nvmlDeviceGetMemoryInfo(self._handle, pynvml.nvmlMemory_v2).used
        torch.cuda.reset_peak_memory_stats(index)

    def bytes_in_use(self) -> int:
        if self.is_unified:  # CUDA's figures are then the whole machine's, with the page cache counted as used
            return torch.cuda.memory_reserved(self._index)
        free, total = torch.cuda.mem_get_info(self._index)
        if self._handle is not None:
            with contextlib.suppress(pynvml.NVMLError):
                for process in pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle):
                    if process.pid == os.getpid() and process.usedGpuMemory:
                        return int(process.usedGpuMemory)
        # In a container, NVML lists process ids that are not ours to know.
        return max(total - free - self._held_by_others, torch.cuda.memory_reserved(self._index))

    def bytes_possible(self) -> int:
        if self.is_unified:
            return self.bytes_in_use() + host.bytes_possible() - host.bytes_held()
        return self.bytes_in_use() + torch.cuda.mem_get_info(self._index)[0]

    def sample(self) -> None:
        """Of what lies outside torch's allocator, `peak_bytes` knows only what this has seen. It asks the driver."""
        self._most_outside_torch = max(self._most_outside_torch, self._outside_torch())

    def peak_bytes(self) -> int:
        return self._most_outside_torch + torch.cuda.max_memory_reserved(self._index)

    def cap(self, allowed: int) -> None:
        """Make torch's allocator fail rather than take more."""
        total = torch.cuda.mem_get_info(self._index)[1]
        torch.cuda.set_per_process_memory_fraction(min(1.0, allowed / total), self._index)

    def _outside_torch(self) -> int:
        return self.bytes_in_use() - torch.cuda.memory_reserved(self._index)
