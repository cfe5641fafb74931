"""CUDA graphs, which replay a function's kernels without running its Python."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import torch

from megatrain_cli.hardware.device import Device


class Graphs(Protocol):
    """Captures functions. Their temporaries share memory, so none may keep a tensor that it has made."""

    def waits_for_device(self, function: Callable[[], None]) -> bool:
        """Runs the function, and says whether the host waited for the device, which a capture forbids."""

    def capture(self, function: Callable[[], None]) -> Callable[[], None]:
        """Returns the replay, which reads and writes the addresses that the function would now."""

    def release(self) -> None:
        """Drops every graph, and gives their memory back."""


class _CudaGraphs:
    """The graphs of a GPU."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device.torch)  # the default stream cannot be captured
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []
        with torch.cuda.stream(self._stream):  # cuBLAS makes a workspace for each stream, which must outlast the pool
            matrix = torch.ones(16, 16, device=device.torch)
            torch.addmm(matrix[0], matrix @ matrix, matrix)

    def waits_for_device(self, function: Callable[[], None]) -> bool:
        # Not as an error: the mode also holds for the threads that copy.
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                function()
            finally:
                torch.cuda.set_sync_debug_mode(before)
        return any("called a synchronizing" in str(warning.message) for warning in caught or ())

    def capture(self, function: Callable[[], None]) -> Callable[[], None]:
        with suppress(torch.OutOfMemoryError):
            return self._capture(function)
        # At its cap the allocator would free what it has cached, but during a capture it cannot.
        self._device.free_cache()
        return self._capture(function)

    def _capture(self, function: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)  # even if it fails: a pool that has lost its last graph cannot be used again
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # other threads go on copying
            try:
                function()
            finally:
                graph.capture_end()
        return graph.replay

    def release(self) -> None:
        self._device.synchronize()
        for graph in self._graphs:  # not left to the garbage collector, which might do it during a later capture
            graph.reset()
        self._graphs.clear()
        self._pool = torch.cuda.graph_pool_handle()
        self._device.free_cache()


def open_graphs(device: Device) -> Graphs | None:
    return _CudaGraphs(device) if device.is_gpu else None
