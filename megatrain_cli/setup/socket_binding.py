"""Moves a run to the cores and RAM of its GPU's socket, on a machine with several, where that costs it nothing.

Only threads are bound. Linux puts a page on the node of the thread that first touches it, and on another if that is
full. So the state follows the threads, and no run can be killed for outgrowing a node, as under a memory policy.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from megatrain_cli.events import Notice, Report
from megatrain_cli.hardware.device import Device
from megatrain_cli.quantities import counted
from megatrain_cli.system import host, numa
from megatrain_cli.system.survey import gpu_node

# Within the noise of the measurement, the GPU's copies still gain from RAM that is near.
_AS_FAST = 0.95


@contextmanager
def bound_to_gpu_socket(
    device: Device, ranks_here: int, host_bytes: int, measure_update: Callable[[], float], report: Report
) -> Iterator[None]:
    """Enter this before the run takes its `host_bytes`. `measure_update` gives the optimizer's rate on new memory."""
    cores = _socket_cores(device, ranks_here, host_bytes)
    with ExitStack() as binding:
        if cores is not None:
            # Whether the other socket's cores and bandwidth outweigh the way to them depends on the machine.
            unbound_rate = measure_update()
            binding.callback(_move, device, os.sched_getaffinity(0))
            _move(device, cores)
            if os.sched_getaffinity(0) == cores and measure_update() >= _AS_FAST * unbound_rate:
                report(Notice(f"Running on {counted(len(cores), 'core')} of the GPU's socket, and in its RAM."))
            else:
                binding.close()
        yield


def _socket_cores(device: Device, ranks_here: int, host_bytes: int) -> set[int] | None:
    # A machine's ranks share one state, all of which every GPU reads, so no socket is the right one for it.
    if device.memory is None or ranks_here > 1 or not numa.has_several_nodes():
        return None
    node = gpu_node(device.memory.uuid)
    return None if node is None else numa.cores_to_bind_to(node, host_bytes)


def _move(device: Device, cores: set[int]) -> None:
    numa.move_threads(cores)
    device.take_cores(host.usable_cores())
