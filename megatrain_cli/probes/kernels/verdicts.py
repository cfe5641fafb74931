"""What this machine has learnt of its kernels, kept in the cache folder. Any change of GPU or software starts anew."""

import faulthandler
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib import metadata
from pathlib import Path

import pynvml
import torch

from megatrain_cli import __version__
from megatrain_cli.core.capabilities import Kernel
from megatrain_cli.data.cache.token_cache import key_of
from megatrain_cli.hardware.device import Device
from megatrain_cli.models import ops
from megatrain_cli.probes.kernels.trial import Trial
from megatrain_cli.system.caches import cache_folder


class Verdicts:
    """The files that say that a trial has passed, or has crashed the GPU or the process. An empty one says nothing."""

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
        return verdict.stat().st_size > 0
    return False


def note(verdict: Path, details: str) -> None:
    """Keeps a verdict, if the folder can be written to."""
    with suppress(OSError):
        verdict.parent.mkdir(parents=True, exist_ok=True)
        verdict.write_text(f"{details}\n", errors="replace")


@contextmanager
def noting_an_abort(verdict: Path) -> Iterator[None]:
    """Notes the verdict if the process aborts or segfaults within, as Triton may on a GPU that it does not know.

    Python writes its traceback to the file then, and only then: Ctrl-C or a kill leaves it empty.
    """

    def remove_if_empty() -> None:
        with suppress(OSError):
            if not verdict.stat().st_size:
                verdict.unlink()

    with ExitStack() as cleanup:
        if not faulthandler.is_enabled():  # or the user has asked to see that traceback
            with suppress(OSError):
                verdict.parent.mkdir(parents=True, exist_ok=True)
                file = cleanup.enter_context(verdict.open("a"))
                cleanup.callback(remove_if_empty)
                faulthandler.enable(file, all_threads=False)
                cleanup.callback(faulthandler.disable)
        yield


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
