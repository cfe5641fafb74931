"""CUDA streams and events, and their CPU twins. No other module touches either."""

import time
from contextlib import AbstractContextManager, nullcontext

import torch


class StreamEvent:
    """A point in a stream's work. On the CPU, work is done when its call returns, so every event has been passed."""

    def __init__(self) -> None:
        self._time = time.perf_counter()

    def wait(self) -> None:
        """Blocks the calling thread until the stream has passed this point."""

    def seconds_until(self, later: "StreamEvent") -> float:
        """The time between two points, both of which must have been passed."""
        return later._time - self._time


class Stream:
    """A queue of a device's work. This is the CPU's, which has nothing to order."""

    def active(self) -> AbstractContextManager[object]:
        """Sends the calling thread's tensor operations to this stream."""
        return nullcontext()

    def record_event(self) -> StreamEvent:
        return StreamEvent()

    def wait_for(self, event: StreamEvent) -> None:
        """Holds back this stream's later work, but not the calling thread, until the event is passed."""


class CudaEvent(StreamEvent):
    """A point in a CUDA stream."""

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

    def seconds_until(self, later: StreamEvent) -> float:
        assert isinstance(later, CudaEvent)
        return float(self.inner.elapsed_time(later.inner)) / 1000


class CudaStream(Stream):
    """A stream of a GPU."""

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
