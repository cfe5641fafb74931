"""A fixed set of small pinned buffers, for data that has no pinned tensor on the host."""

import queue

import torch

from megatrain_cli.core.buffers import LEAST_POOL_PIECES
from megatrain_cli.errors import DoesNotFitError, one_line
from megatrain_cli.hardware.device import Device
from megatrain_cli.hardware.streams import StreamEvent
from megatrain_cli.quantities import format_bytes


class PinnedPool:
    """Buffers that one thread takes and any gives back. Beyond the first few, they are made when first needed."""

    def __init__(self, device: Device, pieces: int, piece_bytes: int) -> None:
        self.piece_bytes = piece_bytes
        self._device = device
        self._most = pieces
        self._made = 0
        self._unused: list[torch.Tensor] = []
        self._free: queue.SimpleQueue[tuple[torch.Tensor, StreamEvent]] = queue.SimpleQueue()

    def reserve(self) -> None:
        """Makes the buffers that copies cannot do without. Call it before other memory takes what can be pinned."""
        while self._made < min(LEAST_POOL_PIECES, self._most):
            try:
                self._unused.append(self._make())
            except RuntimeError as error:
                raise DoesNotFitError(
                    f"The system refuses to pin even {format_bytes(self.piece_bytes)} more of RAM for the GPU's copies "
                    f"({one_line(error)}). Close other programs that use the GPU, or free some RAM."
                ) from error

    def take(self) -> torch.Tensor:
        """Blocks until a buffer is free."""
        self.reserve()
        if self._unused:
            return self._unused.pop()
        if self._made < self._most:
            try:
                return self._make()
            except RuntimeError:  # no more can be pinned, so the pool stays as it is
                self._most = self._made
        buffer, last_copy = self._free.get()
        last_copy.wait()
        return buffer

    def give_back(self, buffer: torch.Tensor, last_copy: StreamEvent) -> None:
        self._free.put((buffer, last_copy))

    def _make(self) -> torch.Tensor:
        # CUDA's own allocation works on systems where registering a mapping does not.
        buffer = torch.empty(self.piece_bytes, dtype=torch.uint8, pin_memory=self._device.is_gpu)
        self._made += 1
        return buffer
