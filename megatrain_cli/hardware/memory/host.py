"""Large host tensors, private or shared among ranks, and pinned where the device reads or writes them."""

import contextlib
import errno
import mmap
import os
import queue
from collections.abc import Callable
from itertools import pairwise

import torch

from megatrain_cli.core.buffers import LEAST_POOL_PIECES, POOL_PIECE_BYTES, POOL_PIECES, UPLOAD_POOL_PIECES
from megatrain_cli.errors import DoesNotFitError, one_line
from megatrain_cli.events import Notice, Report
from megatrain_cli.hardware.device import Device
from megatrain_cli.hardware.direct_io import whole_pages
from megatrain_cli.hardware.forks import withheld_from_forks
from megatrain_cli.hardware.streams import StreamEvent
from megatrain_cli.quantities import GIB, format_bytes

# So that no size which the driver sees comes near 2^31.
_PINNED_PIECE_BYTES = GIB
# Has one rank of the machine open a file, and gives each a descriptor of it.
ShareFile = Callable[[Callable[[], int]], int]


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


def pinned_pieces(tensor: torch.Tensor) -> list[slice]:
    """Cuts a part of a mapping where its registrations meet, which no one copy may cross."""
    size = _PINNED_PIECE_BYTES // tensor.itemsize
    start = int(tensor.storage_offset())
    cuts = range(size - start % size, len(tensor), size)
    return [slice(*ends) for ends in pairwise([0, *cuts, len(tensor)])]


def refused(byte_count: int, error: OSError) -> DoesNotFitError:
    limit = "-f" if error.errno == errno.EFBIG else "-v"  # memory that ranks share counts as a file
    return DoesNotFitError(
        f"The system refused {format_bytes(byte_count)} more of RAM ({error.strerror}). "
        f"Free some memory, or raise the limit that `ulimit {limit}` shows."
    )


class HostMemory:
    """This process's own RAM, and the record of what is pinned."""

    def __init__(self, device: Device, report: Report) -> None:
        self._device = device
        self._report = report
        self._pinned: dict[int, list[torch.Tensor]] = {}
        self._pinning_failed = False
        self.shared_bytes = 0  # taken together with the machine's other ranks
        # For the link's copies of whatever is not pinned.
        self.upload_pool = PinnedPool(device, UPLOAD_POOL_PIECES, POOL_PIECE_BYTES)
        self.download_pool = PinnedPool(device, POOL_PIECES, POOL_PIECE_BYTES)

    def zeros(self, size: int, dtype: torch.dtype, *, pin_from: int | None = None) -> torch.Tensor:
        """With `pin_from`, the elements from there on are pinned, and only they may cross the link."""
        if not size:
            return torch.empty(0, dtype=dtype)
        try:
            mapping = mmap.mmap(-1, size * dtype.itemsize, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise refused(size * dtype.itemsize, error) from error
        withheld_from_forks.add(mapping)
        # Huge pages are several times quicker to touch and to pin. Not every kernel has them.
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
        # Touched now, so that a shortage of RAM shows at the start and not in the middle of a step.
        tensor = torch.frombuffer(mapping, dtype=dtype).zero_()
        self.pin(tensor, pin_from)
        return tensor

    def pin(self, tensor: torch.Tensor, start: int | None) -> None:
        if start is None or self._pinning_failed:
            return
        # First, since they are needed exactly when no more can be pinned.
        self.upload_pool.reserve()
        self.download_pool.reserve()
        pieces = [tensor[start:][span] for span in pinned_pieces(tensor[start:])]
        for count, piece in enumerate(pieces):
            if (failure := self._device.pin(piece)) is not None:
                self._unpin(pieces[:count])
                self._pinning_failed = True
                pinned = format_bytes(sum(piece.nbytes for pieces in self._pinned.values() for piece in pieces))
                fault = f"Could not pin host memory beyond {pinned} ({failure})."
                effect = "The rest goes through a small pinned pool, which is slower."
                self._report(Notice(f"{fault} {effect} A higher `ulimit -l` may help.", warning=True))
                return
        self._pinned[tensor.untyped_storage().data_ptr()] = pieces

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage().data_ptr() in self._pinned

    def close(self) -> None:
        # After a CUDA error this raises again, and would hide the first report.
        with contextlib.suppress(RuntimeError):
            self._device.synchronize()
        while self._pinned:
            self._unpin(self._pinned.popitem()[1])

    def _unpin(self, pieces: list[torch.Tensor]) -> None:
        for piece in pieces:
            self._device.unpin(piece)


class SharedMemory:
    """Host tensors that all of a machine's ranks map. They lie in a memfd, which no size of /dev/shm limits.

    Every rank must make the same calls in the same order, and none may write before all have.
    """

    def __init__(self, most_bytes: int, share: ShareFile, private: HostMemory, local_rank: int, ranks: int) -> None:
        def create() -> int:
            descriptor = os.memfd_create("megatrain-state")
            os.ftruncate(descriptor, most_bytes)  # only the pages that are touched take RAM
            return descriptor

        self._private = private
        self._local_rank = local_rank
        self._ranks = ranks
        self._used = 0
        try:
            descriptor = share(create)
            # One mapping for all, since each holds a descriptor open.
            self._mapping = mmap.mmap(descriptor, 0)
        except OSError as error:
            raise refused(most_bytes, error) from error
        os.close(descriptor)
        with contextlib.suppress(OSError):
            self._mapping.madvise(mmap.MADV_HUGEPAGE)

    def zeros(self, size: int, dtype: torch.dtype, *, pin_from: int | None = None) -> torch.Tensor:
        if not size:
            return torch.empty(0, dtype=dtype)
        tensor = torch.frombuffer(self._mapping, dtype=dtype, count=size, offset=self._used)
        self._used += whole_pages(tensor.nbytes)
        self._private.shared_bytes += tensor.nbytes
        # Each rank touches a part, so that the pages are spread over the ranks' NUMA nodes.
        tensor.tensor_split(self._ranks)[self._local_rank].zero_()
        self._private.pin(tensor, pin_from)
        return tensor
