"""Host tensors that all the ranks of a machine map. They lie in a memfd, which no size of /dev/shm limits."""

import contextlib
import mmap
import os
from collections.abc import Callable

import torch

from megatrain_cli.hardware.direct_io import whole_pages
from megatrain_cli.hardware.memory.host import HostMemory, refused

# Has one rank of the machine open a file, and gives each a descriptor of it.
ShareFile = Callable[[Callable[[], int]], int]


class SharedMemory:
    """The shared RAM. Every rank must make the same calls in the same order, and none may write before all have."""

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
