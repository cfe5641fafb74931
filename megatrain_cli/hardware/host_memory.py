"""Large host tensors, each in an anonymous mapping of its own, pinned where the device reads or writes them."""

import contextlib
import mmap

import torch

from megatrain_cli.errors import DoesNotFitError
from megatrain_cli.events import Notice, Report
from megatrain_cli.hardware.device import Device
from megatrain_cli.quantities import format_bytes


class HostMemory:
    def __init__(self, device: Device, report: Report) -> None:
        self._device = device
        self._report = report
        self._pinned: dict[int, torch.Tensor] = {}
        self._pinning_failed = False

    def zeros(self, size: int, dtype: torch.dtype, *, pin_from: int | None = None) -> torch.Tensor:
        """With `pin_from`, the elements from there on are pinned, and only they may cross the link."""
        if not size:
            return torch.empty(0, dtype=dtype)
        try:
            mapping = mmap.mmap(-1, size * dtype.itemsize, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise DoesNotFitError(
                f"The system refused {format_bytes(size * dtype.itemsize)} more of RAM ({error.strerror}). "
                "Free some memory, or raise the limit that `ulimit -v` shows."
            ) from error
        # Huge pages are several times quicker to touch and to pin. Not every kernel has them.
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
        # Touched now, so that a shortage of RAM shows at the start and not in the middle of a step.
        tensor = torch.frombuffer(mapping, dtype=dtype).zero_()
        if pin_from is not None and not self._pinning_failed:
            self._pin(tensor[pin_from:])
        return tensor

    def _pin(self, tensor: torch.Tensor) -> None:
        failure = self._device.pin(tensor)
        if failure is None:
            self._pinned[tensor.untyped_storage().data_ptr()] = tensor
            return
        self._pinning_failed = True
        pinned = format_bytes(sum(tensor.nbytes for tensor in self._pinned.values()))
        text = f"Could not pin host memory beyond {pinned} ({failure}). The rest goes through a small pinned pool, "
        self._report(Notice(text + "which is slower. A higher `ulimit -l` may help.", warning=True))

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._pinned

    def close(self) -> None:
        # After a CUDA error this raises again, and would hide the first report.
        with contextlib.suppress(RuntimeError):
            self._device.synchronize()
        while self._pinned:
            self._device.unpin(self._pinned.popitem()[1])
