"""CUDA streams and events, their CPU twins, and a timeline of what they did."""

import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from numpy.typing import NDArray

_STREAMS = ("upload", "compute", "download")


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


class Timeline:
    """The spans of work on the streams and on the host's threads. It keeps nothing until `start`."""

    def __init__(self, compute: Stream) -> None:
        self._compute = compute
        self._origin: tuple[StreamEvent, float] | None = None
        self._on_streams: list[tuple[str, str, StreamEvent, StreamEvent]] = []
        self._on_threads: list[tuple[str, str, float, float]] = []

    @property
    def recording(self) -> bool:
        return self._origin is not None

    def start(self) -> None:
        event = self._compute.record_event()
        event.wait()
        self._origin = event, time.perf_counter()

    def add(self, stream: str, name: str, start: StreamEvent, end: StreamEvent) -> None:
        self._on_streams.append((stream, name, start, end))

    @contextmanager
    def computing(self, name: str) -> Iterator[None]:
        start = self._compute.record_event() if self.recording else None
        yield
        if start is not None:
            self.add("compute", name, start, self._compute.record_event())

    @contextmanager
    def on_this_thread(self, name: str) -> Iterator[None]:
        start = time.perf_counter() if self.recording else None
        yield
        if start is not None:
            self._on_threads.append((threading.current_thread().name, name, start, time.perf_counter()))

    def trace(self) -> dict[str, Any]:
        """The spans in Chrome's trace event format. The streams must have caught up."""
        assert self._origin is not None
        origin, clock = self._origin
        since = origin.seconds_until
        spans = [(track, name, since(start), since(end)) for track, name, start, end in self._on_streams]
        spans += [(track, name, start - clock, end - clock) for track, name, start, end in self._on_threads]
        threads = sorted({track for track, *_ in self._on_threads}, key=lambda name: (len(name), name))
        places = {name: {"pid": 1, "tid": number} for number, name in enumerate(_STREAMS, 11)}
        places |= {name: {"pid": 2, "tid": number} for number, name in enumerate(threads, 21)}
        events: list[dict[str, Any]] = [
            {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
            for pid, name in enumerate(("Streams", "Host"), 1)
        ]
        events += [
            {"ph": "M", "name": "thread_name", **place, "args": {"name": name}} for name, place in places.items()
        ]
        for track, name, start, end in sorted(spans, key=lambda span: span[2]):
            # Both ends are rounded, so that spans which touch never overlap.
            begins = round(start * 1e6)
            ends = round(end * 1e6)
            events.append({"ph": "X", "name": name, **places[track], "ts": begins, "dur": ends - begins})
        return {"traceEvents": events, "displayTimeUnit": "ms"}


def upload_small(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    """A copy on the device, for which the host does not wait. From memory that is not pinned, it might have to."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
