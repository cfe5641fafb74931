"""What this machine has learnt of its kernels, kept in the cache folder. Any change of GPU or software starts anew."""

from contextlib import suppress
from importlib import metadata
from pathlib import Path

import pynvml
import torch

from megatrain_cli import __version__
from megatrain_cli.core.capabilities import Kernel
from megatrain_cli.data.cache.token_cache import cache_folder, key_of
from megatrain_cli.hardware.device import Device
from megatrain_cli.models import ops
from megatrain_cli.probes.kernels.trial import Trial


class Verdicts:
    """An empty file for each trial that has passed, and for each that has crashed the GPU."""

    def __init__(self, device: Device) -> None:
        sources = [path.read_bytes() for path in sorted(Path(ops.__file__).parent.rglob("*.py"))]
        self._machine = key_of(device.name, _versions(), sources)
        self._folder = cache_folder() / "kernels"

    def passed(self, kernel: Kernel, trial: Trial) -> Path:
        return self._folder / f"{kernel.name.lower()}-{key_of(self._machine, trial)}.passed"

    def crashed(self, kernel: Kernel, trial: Trial) -> Path:
        return self.passed(kernel, trial).with_suffix(".crashed")


def is_noted(verdict: Path) -> bool:
    with suppress(OSError):
        return verdict.exists()
    return False


def note(verdict: Path) -> None:
    """Keeps a verdict, if the folder can be written to."""
    with suppress(OSError):
        verdict.parent.mkdir(parents=True, exist_ok=True)
        verdict.touch()


def _versions() -> list[object]:
    versions: list[object] = [__version__, torch.__version__]
    for package in ("triton", "fla-core"):
        with suppress(metadata.PackageNotFoundError):
            versions.append(metadata.version(package))
    with suppress(RuntimeError):  # it raises where the cuDNN that is loaded does not suit torch
        versions.append(torch.backends.cudnn.version())
    with suppress(pynvml.NVMLError):
        versions.append(pynvml.nvmlSystemGetDriverVersion())
    return versions
