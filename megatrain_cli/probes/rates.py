"""The rates that a plan needs, in about three seconds."""

import torch

from megatrain_cli.core.rates import LinkRates, Rates
from megatrain_cli.events import Report
from megatrain_cli.hardware.device import Device
from megatrain_cli.probes.device import copy_gb_per_s, launch_seconds, matmul_tflops
from megatrain_cli.probes.link import open_link_probe
from megatrain_cli.probes.optimizer import SECONDS, OptimizerProbe


def measure_rates(device: Device, dtype: torch.dtype, report: Report) -> Rates:
    link, alone, link_busy = _link_and_optimizer(device, dtype, report)
    device.free_cache()
    matmul = matmul_tflops(device, dtype)
    device.free_cache()
    copy = copy_gb_per_s(device)
    device.free_cache()
    return Rates(link, matmul, copy, launch_seconds(device), alone, link_busy)


def _link_and_optimizer(device: Device, dtype: torch.dtype, report: Report) -> tuple[LinkRates | None, float, float]:
    optimizer = OptimizerProbe(device.optimizer_threads, dtype)
    alone = optimizer.gparams_per_second()
    if not device.is_gpu:
        return None, alone, alone
    with open_link_probe(device, report) as probe:
        link = probe.rates()
        with probe.kept_busy(SECONDS, link):
            return link, alone, optimizer.gparams_per_second()
