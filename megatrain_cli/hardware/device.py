"""The processor that does the arithmetic: a CUDA GPU, or the CPU standing in for one."""

import contextlib
import os
import warnings

import torch

from megatrain_cli.errors import InputError
from megatrain_cli.hardware.gpu_memory import GpuMemory
from megatrain_cli.hardware.host import usable_cores
from megatrain_cli.hardware.streams import CpuStream, CudaStream, Stream
from megatrain_cli.hardware.timeline import Timeline


class Device:
    """The CPU. A GPU replaces the streams and the handling of host memory; the engine is the same on both."""

    def __init__(self) -> None:
        self.torch = torch.device("cpu")
        self.name = "cpu"
        self.memory: GpuMemory | None = None
        self.compute: Stream = CpuStream()
        self.upload: Stream = CpuStream()
        self.download: Stream = CpuStream()
        self.exchange: Stream = CpuStream()  # with other ranks
        self.files: Stream = CpuStream()  # to and from the state on the device, behind no step's work
        self.timeline = Timeline(self.compute)
        self.take_cores(usable_cores())
        self.generator = torch.default_generator
        capabilities = torch.cpu.get_capabilities()
        self.native_bf16 = any(capabilities.get(name) for name in ("amx_bf16", "avx512_bf16", "bf16"))

    @property
    def is_gpu(self) -> bool:
        return self.torch.type == "cuda"

    def take_cores(self, cores: int) -> None:
        self.optimizer_threads = max(1, cores - self.is_gpu)  # one is left to the threads that feed a GPU

    def pin(self, tensor: torch.Tensor) -> str | None:
        """Let the device copy to and from this host tensor by itself. Returns the reason if it cannot."""
        return None

    def unpin(self, tensor: torch.Tensor) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def free_cache(self) -> None:
        pass


class CudaDevice(Device):
    def __init__(self, index: int) -> None:
        self.torch = torch.device("cuda", index)
        self.name = torch.cuda.get_device_name(index)
        self.memory = GpuMemory(index)
        torch.cuda.set_device(index)
        self.compute = CudaStream(torch.cuda.current_stream())
        self.upload = CudaStream(torch.cuda.Stream())
        self.download = CudaStream(torch.cuda.Stream())
        self.exchange = CudaStream(torch.cuda.Stream(priority=-1))  # or it would wait behind every matmul
        self.files = CudaStream(torch.cuda.Stream())
        self.timeline = Timeline(self.compute)
        self.take_cores(usable_cores())
        self.generator = torch.cuda.default_generators[index]
        self.native_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)

    def pin(self, tensor: torch.Tensor) -> str | None:
        # Registering takes the exact size, where pin_memory=True rounds up to a power of two.
        runtime = torch.cuda.cudart()
        status = runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0)
        if status == runtime.cudaError.success:
            return None
        # CUDA keeps the error, and the next kernel launch raises it. Let that be this one.
        with contextlib.suppress(RuntimeError):
            torch.ones(1, device=self.torch)
        return str(runtime.cudaGetErrorString(status))

    def unpin(self, tensor: torch.Tensor) -> None:
        torch.cuda.cudart().cudaHostUnregister(tensor.data_ptr())

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.torch)

    def free_cache(self) -> None:
        torch.cuda.empty_cache()


def open_device(requested: str, *, or_cpu: bool = False, local_rank: int = 0) -> tuple[Device, str | None]:
    """Also returns why there is no GPU, where `auto` or `or_cpu` lets the CPU stand in."""
    if requested == "cpu":
        return Device(), None
    with warnings.catch_warnings(record=True) as driver_warnings:
        warnings.simplefilter("always")
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if count == 0:
        reason = "no GPU is visible" if torch.version.cuda else "this build of PyTorch has no CUDA"
        reason = str(driver_warnings[0].message) if driver_warnings else reason
        if requested == "auto" or or_cpu:
            return Device(), reason
        raise InputError(f"resources.device is {requested}, but {reason}. Fix that, or set resources.device=cpu.")
    index = int(requested.partition(":")[2] or local_rank % count)
    if index >= count:
        raise InputError(f"resources.device is {requested}, but the last GPU here is cuda:{count - 1}.")
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        # The head and the layers take turns with very different tensors, which fixed segments would not share.
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    return CudaDevice(index), None
