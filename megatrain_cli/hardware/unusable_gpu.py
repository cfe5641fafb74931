"""Explains a GPU that is present and that torch cannot use. The driver's own library knows it without torch."""

import os
from dataclasses import dataclass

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


@dataclass(frozen=True)
class _Card:
    """A GPU as its driver describes it."""

    name: str
    capability: tuple[int, int]
    driver_cuda: tuple[int, int]  # the newest version that the driver runs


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
        card = _read_card(None)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
            raise InputError(
                "The NVIDIA driver that is running is not the one that is installed, so the GPU cannot be used. "
                f"Restart the machine. {_OR_THE_CPU}"
            ) from error
        card = None
    if card is not None or driver_failed:
        raise _refusal(card, reason)


def failed_to_start(index: int, error: RuntimeError) -> InputError:
    """The error for a GPU that torch finds, and on which it cannot run a kernel."""
    try:
        card = _read_card(f"GPU-{torch.cuda.get_device_properties(index).uuid}")
    except (pynvml.NVMLError, RuntimeError):
        card = None
    return _refusal(card, str(error).strip().partition("\n")[0])


def _read_card(uuid: str | None) -> _Card | None:
    """The GPU with this UUID, or else the first, if there is one."""
    pynvml.nvmlInit()
    if not pynvml.nvmlDeviceGetCount():
        return None
    handle = pynvml.nvmlDeviceGetHandleByUUID(uuid) if uuid else pynvml.nvmlDeviceGetHandleByIndex(0)
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    version = pynvml.nvmlSystemGetCudaDriverVersion()
    return _Card(pynvml.nvmlDeviceGetName(handle), (major, minor), (version // 1000, version % 1000 // 10))


def _refusal(card: _Card | None, reason: str) -> InputError:
    fault = f"PyTorch {torch.__version__} cannot use this machine's {card.name if card else 'GPU'}"
    return InputError(f"{fault}: {reason.rstrip('.')}. {_remedy(card)} {_OR_THE_CPU}")


def _remedy(card: _Card | None) -> str:
    if card is None:
        return f"Install PyTorch's build for the CUDA version that nvidia-smi shows, {_WHERE}, or update the driver."
    # A driver runs every build of its own major version.
    if card.capability >= _BLACKWELL or (card.capability >= _TURING and card.driver_cuda >= (13, 0)):
        build = "13.0"
        least_cuda = (13, 0)
        least_driver = 580
    else:
        build = "12.6"
        least_cuda = (12, 0)
        least_driver = 525
    install = f"PyTorch's cu{build.replace('.', '')} build (CUDA {build}), {_WHERE}"
    if card.driver_cuda < least_cuda:
        return f"Update the NVIDIA driver to {least_driver} or later, and install {install}."
    if torch.version.cuda == build:
        return "That build suits this GPU, so check CUDA_VISIBLE_DEVICES, and what nvidia-smi says of the GPU."
    return f"Install {install}."
