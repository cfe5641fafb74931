"""Sums tensors on the device over the ranks, on a stream and a thread of its own, while the arithmetic goes on."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import torch.distributed as dist
from torch import Tensor

from megatrain_cli.distributed.ranks import Ranks, collective
from megatrain_cli.hardware.copy_engine import Transfer
from megatrain_cli.hardware.device import Device


def _scatters(group: dist.ProcessGroup) -> bool:
    """Whether to reduce-scatter. Gloo's is an all-reduce of a copy, so an all-reduce in place costs less."""
    return dist.get_backend(group) != "gloo"


class RankReducer:
    """Sums tensors over the ranks. One thread makes every call, so that all make them in one order, as NCCL needs.

    A tensor is flat, and is summed in place as the compute stream has left it. Keep it until the transfer has ended.
    """

    def __init__(self, ranks: Ranks, device: Device) -> None:
        self._ranks = ranks
        self._device = device
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="reduce")

    def to_all(self, values: Tensor) -> Future[Transfer]:
        return self._submit(partial(dist.all_reduce, values, group=self._ranks.groups.everyone))

    def to_owner(self, values: Tensor, owner: int) -> Future[Transfer]:
        """Each rank of that machine gets the sum of its slice. All the rest is left undefined."""
        return self._submit(partial(self.within_machine, values), partial(self.across_machines, values, owner))

    def within_machine(self, values: Tensor) -> None:
        topology = self._ranks.topology
        group = self._ranks.groups.machine
        if group is None:
            return
        slice_size = topology.slice_size(len(values)) if _scatters(group) else 0
        even = values[: slice_size * topology.per_machine]
        left_over = values[slice_size * topology.per_machine :]
        if slice_size:
            # torch 2.13 renamed it.
            scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
            scatter(even.view(-1, slice_size)[self._ranks.local_rank], even, group=group)
        if len(left_over):
            dist.all_reduce(left_over, group=group)

    def across_machines(self, values: Tensor, owner: int) -> None:
        rank_slice = values[self._ranks.topology.slice_of(len(values), self._ranks.local_rank)]
        group = self._ranks.groups.counterparts
        if group is not None and len(rank_slice):
            dist.reduce(rank_slice, group=group, group_dst=owner)

    def _submit(self, *calls: Callable[[], object]) -> Future[Transfer]:
        stream = self._device.exchange
        ready = self._device.compute.record_event()

        def run() -> Transfer:
            with stream.active(), collective():
                stream.wait_for(ready)
                start = stream.record_event()
                for call in calls:
                    call()
                return Transfer("ranks", False, [(start, stream.record_event())])

        return self._thread.submit(run)

    def close(self) -> None:
        self._thread.shutdown()
