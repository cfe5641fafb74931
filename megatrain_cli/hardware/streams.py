"""CUDA streams and events, and their CPU twins. No other module touches either."""

import time
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol, Self

import torch


class StreamEvent(Protocol):
    """A point in a stream's work."""

    def wait(self) -> None:
        """Block the calling thread until the stream has passed this point."""

    def seconds_until(self, later: Self) -> float:
        """Both points must have been passed."""


class Stream(Protocol):
    def active(self) -> AbstractContextManager[object]:
        """Send the calling thread's tensor operations to this stream."""

    def record_event(self) -> StreamEvent: ...

    def wait_for(self, event: StreamEvent) -> None:
        """Hold back this stream's later work, but not the calling thread, until the event is passed."""


class CudaEvent:
    def __init__(self, stream: torch.cuda.Stream) -> None:
        # Blocking, so that a waiting thread sleeps and leaves its core to the optimizer.
        self.inner = torch.cuda.Event(enable_timing=True, blocking=True)
        self.inner.record(stream)
        self._device = stream.device
        self._passed = False

    def wait(self) -> None:
        # Many tasks wait for one event, and each call into CUDA means queueing for the GIL again.
        if not self._passed:
            torch.cuda.set_device(self._device)
            self.inner.synchronize()
            self._passed = True

    def seconds_until(self, later: Self) -> float:
        return float(self.inner.elapsed_time(later.inner)) / 1000


class CudaStream:
    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream = stream

    def active(self) -> AbstractContextManager[object]:
        # Each thread starts on GPU 0, and would make a context there.
        torch.cuda.set_device(self._stream.device)
        return torch.cuda.stream(self._stream)

    def record_event(self) -> StreamEvent:
        return CudaEvent(self._stream)

    def wait_for(self, event: StreamEvent) -> None:
        assert isinstance(event, CudaEvent)
        self._stream.wait_event(event.inner)


class CpuEvent:
    def __init__(self) -> None:
        self.time = time.perf_counter()

    def wait(self) -> None:
        pass

    def seconds_until(self, later: Self) -> float:
        return later.time - self.time


class CpuStream:
    """Work is done by the time its call returns, so every event that exists has been passed."""

    def active(self) -> AbstractContextManager[object]:
        return nullcontext()

    def record_event(self) -> StreamEvent:
        return CpuEvent()

    def wait_for(self, event: StreamEvent) -> None:
        pass
