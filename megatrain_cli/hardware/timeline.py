"""What each stream and each optimizer thread did when, as a trace that Perfetto opens."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from megatrain_cli.hardware.streams import Stream, StreamEvent

_STREAMS = ("upload", "compute", "download")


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
