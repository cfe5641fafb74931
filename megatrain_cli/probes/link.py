"""The link between host and GPU."""

import statistics
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial

import torch

from megatrain_cli.core.buffers import PROBE_BYTES
from megatrain_cli.core.rates import LinkRates
from megatrain_cli.events import Report
from megatrain_cli.hardware.device import Device
from megatrain_cli.hardware.memory.host import HostMemory
from megatrain_cli.hardware.streams import Stream

_ROUNDS = 5


@dataclass(frozen=True)
class _Route:
    stream: Stream
    target: torch.Tensor
    source: torch.Tensor

    def queue(self, copies: int) -> None:
        with self.stream.active():
            for _ in range(copies):
                self.target.copy_(self.source, non_blocking=True)


class LinkProbe:
    """Times copies between host and GPU, each way and both at once."""

    def __init__(self, device: Device, memory: HostMemory, *, pinned: bool) -> None:
        on_host = partial(memory.zeros, PROBE_BYTES, torch.uint8, pin_from=0 if pinned else None)
        on_device = partial(torch.empty, PROBE_BYTES, dtype=torch.uint8, device=device.torch)
        self._device = device
        self._up = _Route(device.upload, on_device(), on_host())
        self._down = _Route(device.download, on_host(), on_device())
        self._rate(self._up, self._down)  # an idle link takes a moment to come up to speed

    def rates(self) -> LinkRates:
        return LinkRates(self._rate(self._up), self._rate(self._down), self._rate(self._up, self._down))

    @contextmanager
    def kept_busy(self, seconds: float, rates: LinkRates) -> Iterator[None]:
        """Keeps copying both ways, for about that long."""
        for _ in range(1 + int(seconds * rates.duplex_gb_per_s * 1e9 / PROBE_BYTES)):
            self._up.queue(1)
            self._down.queue(1)
        yield
        self._device.synchronize()

    def _rate(self, *routes: _Route) -> float:
        """GB/s on each route, while all of them are in use."""
        seconds = []
        for _ in range(_ROUNDS):
            start = time.perf_counter()
            for route in routes:
                route.queue(4)
            self._device.synchronize()
            seconds.append(time.perf_counter() - start)
        return 4 * PROBE_BYTES / statistics.median(seconds) / 1e9


@contextmanager
def open_link_probe(device: Device, report: Report, *, pinned: bool = True) -> Iterator[LinkProbe]:
    with closing(HostMemory(device, report)) as memory:
        yield LinkProbe(device, memory, pinned=pinned)
