"""Explains a GPU that is present and that torch cannot use. The driver's own library knows it without torch."""

import os

import pynvml
import torch

from megatrain_cli.errors import InputError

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
