"""The rates that a plan needs, in about three seconds: the device's arithmetic, and copies in its memory and in RAM."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch

from megatrain_cli.core.buffers import PROBE_BYTES
from megatrain_cli.core.rates import LinkRates, Rates
from megatrain_cli.events import Report
from megatrain_cli.hardware.device import Device
from megatrain_cli.probes.link import open_link_probe
from megatrain_cli.probes.optimizer import SECONDS, OptimizerProbe
from megatrain_cli.system.host import bytes_possible, usable_cores

# A GPU slows down as it reaches its power limit, and training runs at the rate that it settles to.
_SETTLING_SECONDS = 0.8
_LONG_ENOUGH_SECONDS = 0.02
_ROUNDS = 8


def matmul_tflops(device: Device, dtype: torch.dtype) -> float:
    # Random values: zeros draw less power, and run faster.
    generator = torch.Generator(device.torch).manual_seed(0)
    width = 256
    while True:
        inputs = torch.randn(2 * width, width, dtype=dtype, device=device.torch, generator=generator)
        matmul = partial(torch.mm, inputs, inputs[:width].t(), out=torch.empty_like(inputs))
        matmul()
        if width == 4096 or min(_seconds_a_call(device, matmul, 0) for _ in range(3)) > _LONG_ENOUGH_SECONDS:
            break
        del inputs, matmul
        width *= 2
    _seconds_a_call(device, matmul, _SETTLING_SECONDS if device.is_gpu else 0)
    return 4 * width**3 / _seconds_a_call(device, matmul, 0.7) / 1e12


def copy_gb_per_s(device: Device) -> float:
    source, target = torch.ones(2, PROBE_BYTES // 4, device=device.torch)
    return PROBE_BYTES / _seconds_a_call(device, partial(target.copy_, source), 0.1) / 1e9


def launch_seconds(device: Device) -> float:
    values = torch.ones(8, device=device.torch)
    values.neg()  # loads the kernel
    return _seconds_a_call(device, values.neg, 0.1)


def _seconds_a_call(device: Device, call: Callable[[], object], least_seconds: float) -> float:
    device.synchronize()
    start = time.perf_counter()
    calls = 0
    batch = 1
    while True:
        for _ in range(batch):
            call()
        device.synchronize()
        calls += batch
        seconds = time.perf_counter() - start
        if seconds >= least_seconds:
            return seconds / calls
        batch = 1 + int(_LONG_ENOUGH_SECONDS * calls / seconds)


def host_copy_gb_per_s() -> float:
    """The rate of copying. Each byte counts once, though it is both read and written."""
    threads = usable_cores()
    shares = np.ones((threads, 2, min(4 * PROBE_BYTES, bytes_possible() // 8) // threads), np.uint8)

    def copy(share: np.ndarray) -> None:
        for _ in range(_ROUNDS):
            np.copyto(share[0], share[1])

    with ThreadPoolExecutor(threads) as pool:
        start = time.perf_counter()
        list(pool.map(copy, shares))
        return _ROUNDS * shares.nbytes / 2 / (time.perf_counter() - start) / 1e9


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
