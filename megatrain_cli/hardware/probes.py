"""Measurements of the machine."""

from dataclasses import dataclass

import torch

from megatrain_cli.hardware.device import Device
from megatrain_cli.hardware.streams import Stream
from megatrain_cli.quantities import MIB

_PROBE_BYTES = 64 * MIB


@dataclass(frozen=True)
class LinkRates:
    h2d_gb_per_s: float
    d2h_gb_per_s: float


def measure_link(device: Device) -> LinkRates | None:
    """The best rate of pinned copies, one way at a time. The CPU has no link."""
    if not device.is_gpu:
        return None
    on_host = torch.ones(_PROBE_BYTES, dtype=torch.uint8, pin_memory=True)
    on_device = torch.empty(_PROBE_BYTES, dtype=torch.uint8, device=device.torch)
    rates = LinkRates(_best_rate(device.upload, on_device, on_host), _best_rate(device.download, on_host, on_device))
    del on_device
    torch.cuda.empty_cache()
    return rates


def _best_rate(stream: Stream, target: torch.Tensor, source: torch.Tensor) -> float:
    seconds = []
    with stream.active():
        for _ in range(8):
            start = stream.mark()
            target.copy_(source, non_blocking=True)
            end = stream.mark()
            end.wait()
            seconds.append(start.seconds_until(end))
    return source.nbytes / min(seconds) / 1e9
