"""The processor that does the arithmetic: a CUDA GPU, or the CPU standing in for one."""

import contextlib
import os
import warnings
from functools import cached_property

import pynvml
import torch

from megatrain_cli.core.capabilities import FP8_CAPABILITY, FP8_KERNELS, FP32_KERNELS, DeviceFeatures, Kernel
from megatrain_cli.errors import DoesNotFitError, InputError
from megatrain_cli.hardware.streams import CudaStream, Stream, Timeline
from megatrain_cli.system import host

_OR_THE_CPU = "To use the CPU instead, set resources.device=cpu."
_WHERE = "with the command from pytorch.org/get-started/locally"
# What CUDA_VISIBLE_DEVICES is set to, by users and by Slurm, in order to hide every GPU.
_NONE_VISIBLE = ("", "-1", "NoDevFiles")
# Compute capabilities. CUDA 13 has no kernels for cards before Turing, and CUDA 12.6 none from Blackwell on.
_TURING = (7, 5)
_BLACKWELL = (10, 0)


def refuse_rocm() -> None:
    if torch.version.hip:
        raise InputError(
            "This PyTorch is built for ROCm, and megatrain does not support AMD GPUs. For an NVIDIA GPU, install a "
            f"CUDA build, {_WHERE}. {_OR_THE_CPU}"
        )


def refuse_if_a_gpu_is_present(reason: str, *, driver_failed: bool) -> None:
    """Raises if the driver has a GPU that torch did not find. `driver_failed`: torch could not start the driver."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in _NONE_VISIBLE:
        return
    try:
        pynvml.nvmlInit()
        present = pynvml.nvmlDeviceGetCount() > 0
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
            raise InputError(
                "The NVIDIA driver that is running is not the one that is installed, so the GPU cannot be used. "
                f"Restart the machine. {_OR_THE_CPU}"
            ) from error
        present = False
    if present or driver_failed:
        raise cannot_use(reason)


def cannot_use(reason: str, index: int | None = None) -> InputError:
    """The error that names the build for torch's GPU of this index, or else for the driver's first."""
    try:
        pynvml.nvmlInit()
        if index is None:
            handle = pynvml.nvmlDeviceGetHandleByIndex(0)
        else:
            handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(index).uuid}")
        name = pynvml.nvmlDeviceGetName(handle)
        capability = tuple(pynvml.nvmlDeviceGetCudaComputeCapability(handle))
        # A driver runs every build of its own major version.
        if capability >= _BLACKWELL or (capability >= _TURING and pynvml.nvmlSystemGetCudaDriverVersion() >= 13000):
            build = "cu130 build (for NVIDIA's driver 580 or later)"
        else:
            build = "cu126 build (for NVIDIA's driver 525 or later)"
    except (pynvml.NVMLError, RuntimeError):
        name = "GPU"
        build = "build for the CUDA version that nvidia-smi shows (or update the driver)"
    return InputError(
        f"PyTorch {torch.__version__} cannot use this machine's {name}: {reason.rstrip('.')}. Install PyTorch's "
        f"{build}, {_WHERE}. If you have it, check CUDA_VISIBLE_DEVICES and nvidia-smi. {_OR_THE_CPU}"
    )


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
        outside_torch = self.bytes_in_use() - torch.cuda.memory_reserved(self._index)
        self._most_outside_torch = max(self._most_outside_torch, outside_torch)

    def peak_bytes(self) -> int:
        return self._most_outside_torch + torch.cuda.max_memory_reserved(self._index)

    def cap(self, allowed: int) -> None:
        """Make torch's allocator fail rather than take more."""
        total = torch.cuda.mem_get_info(self._index)[1]
        torch.cuda.set_per_process_memory_fraction(min(1.0, allowed / total), self._index)


class Device:
    """The CPU. A GPU replaces the streams and the handling of host memory; the engine is the same on both."""

    def __init__(self) -> None:
        self.torch = torch.device("cpu")
        self.name = "cpu"
        self.memory: GpuMemory | None = None
        self.compute = Stream()
        self.upload = Stream()
        self.download = Stream()
        self.exchange = Stream()  # with other ranks
        self.files = Stream()  # to and from the state on the device, behind no step's work
        self.timeline = Timeline(self.compute)
        self.take_cores(host.usable_cores())
        self.generator = torch.default_generator

    @property
    def features(self) -> DeviceFeatures:
        return features_of(self.torch)

    @cached_property
    def native_bf16(self) -> bool:
        return self.features.native_bf16

    @property
    def is_gpu(self) -> bool:
        return self.torch.type == "cuda"

    def take_cores(self, cores: int) -> None:
        # One is left to the threads that feed a GPU.
        self.optimizer_threads = max(1, cores - 1 if self.is_gpu else cores)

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
    """A GPU, which becomes the process's current one."""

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
        self.take_cores(host.usable_cores())
        self.generator = torch.cuda.default_generators[index]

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

    def try_a_kernel(self) -> None:
        torch.ones(1, device=self.torch).add_(1).item()
        self.free_cache()


_FEATURES: dict[torch.device, DeviceFeatures] = {}


def features_of(device: torch.device) -> DeviceFeatures:
    """What a device can do, less the kernels that have been replaced. A GPU must be the current one."""
    if device not in _FEATURES:
        _FEATURES[device] = _ask_for_features(device)
    return _FEATURES[device]


def replace_kernel(device: torch.device, kernel: Kernel) -> None:
    """Has a kernel's twin take its place, in every plan and engine that this process makes from now on."""
    _FEATURES[device] = features_of(device).without(kernel)


def _ask_for_features(device: torch.device) -> DeviceFeatures:
    if device.type != "cuda":
        flags = torch.cpu.get_capabilities()
        return DeviceFeatures(native_bf16=any(flags.get(name) for name in ("amx_bf16", "avx512_bf16", "bf16")))
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        return DeviceFeatures(is_gpu=True, kernels=FP32_KERNELS)

    def flash_runs(head_size: int) -> bool:
        sample = torch.empty(1, 1, 8, head_size, device=device, dtype=torch.bfloat16, requires_grad=True)
        request = torch.backends.cuda.SDPAParams(sample, sample, sample, None, 0.0, True, False)
        return torch.backends.cuda.can_use_flash_attention(request)

    has_fp8 = torch.cuda.get_device_capability(device) >= FP8_CAPABILITY
    return DeviceFeatures(
        is_gpu=True,
        native_bf16=True,
        widest_flash_head=next(filter(flash_runs, (256, 192, 128, 64)), 0),
        kernels=frozenset(Kernel) if has_fp8 else frozenset(Kernel) - FP8_KERNELS,
    )


def open_device(requested: str, *, or_cpu: bool = False, local_rank: int = 0) -> tuple[Device, str | None]:
    """Opens resources.device. Where the CPU stands in, it also returns why there is no GPU.

    With `auto` it does so only on a machine that has no GPU. With `or_cpu` it also does for one that cannot be used.
    """
    # oneDNN, which does the CPU's bf16 matmuls, builds a kernel for each shape, and ragged rows have many. It keeps
    # 1,024 by default, and torch's wrapper as many, which no plan counts. Both read the limit at first use.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "16")  # those of one layer, forward and backward
    if requested == "cpu":
        return Device(), None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if count == 0:
        complaints = [str(warning.message) for warning in caught if "CUDA initialization" in str(warning.message)]
        reason = "no GPU is visible" if torch.version.cuda else "this build of PyTorch has no CUDA"
        if complaints:  # the rest is advice that names no build
            reason = complaints[0].partition(". ")[0]
        if not or_cpu:
            refuse_if_a_gpu_is_present(reason, driver_failed=bool(complaints))
        if requested == "auto" or or_cpu:
            return Device(), reason
        raise InputError(f"resources.device is {requested}, but {reason}. Fix that, or set resources.device=cpu.")
    index = int(requested.partition(":")[2] or local_rank % count)
    if index >= count:
        raise InputError(f"resources.device is {requested}, but the last GPU here is cuda:{count - 1}.")
    try:
        return _start_gpu(index), None
    except InputError:
        if not or_cpu:
            raise
        return Device(), "PyTorch cannot use this machine's GPU"


def _start_gpu(index: int) -> CudaDevice:
    refuse_rocm()
    # The head and the layers take turns with very different tensors, which fixed segments would not share.
    expanding = "PYTORCH_ALLOC_CONF" not in os.environ and "PYTORCH_CUDA_ALLOC_CONF" not in os.environ
    if expanding:
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    try:
        device = CudaDevice(index)
        try:
            device.try_a_kernel()
        except RuntimeError as error:
            # Expandable segments take the driver's calls for virtual memory, which a vGPU may lack.
            if not expanding or "CUDA driver error" not in str(error):
                raise
            torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
            device.try_a_kernel()
    except RuntimeError as error:
        if "out of memory" in str(error):
            raise DoesNotFitError(f"GPU {index} has no memory free. See what holds it with nvidia-smi.") from error
        raise cannot_use(str(error).strip().partition("\n")[0], index) from error
    return device
