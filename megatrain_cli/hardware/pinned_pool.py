"""A fixed set of small pinned buffers, for data that has no pinned home on the host."""

import queue

import torch

from megatrain_cli.hardware.device import Device
from megatrain_cli.hardware.streams import Mark


class PinnedPool:
    """One thread takes; any thread gives back. Buffers are made as they are first needed."""

    def __init__(self, device: Device, pieces: int, piece_bytes: int) -> None:
        self.piece_bytes = piece_bytes
        self._device = device
        self._unmade = pieces
        self._free: queue.SimpleQueue[tuple[torch.Tensor, Mark]] = queue.SimpleQueue()

    def take(self) -> torch.Tensor:
        """Blocks until a buffer is free."""
        if self._unmade:
            self._unmade -= 1
            # CUDA's own allocation works on systems where registering a mapping does not.
            return torch.empty(self.piece_bytes, dtype=torch.uint8, pin_memory=self._device.is_gpu)
        buffer, last_copy = self._free.get()
        last_copy.wait()
        return buffer

    def give_back(self, buffer: torch.Tensor, last_copy: Mark) -> None:
        self._free.put((buffer, last_copy))
