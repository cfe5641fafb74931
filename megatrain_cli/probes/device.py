"""The device's arithmetic and its memory."""

import time
from collections.abc import Callable
from functools import partial

import torch

from megatrain_cli.core.buffers import PROBE_BYTES
from megatrain_cli.hardware.device import Device

# A GPU slows down as it reaches its power limit, and training runs at the rate that it settles to.
_SETTLING_SECONDS = 0.8
_LONG_ENOUGH_SECONDS = 0.02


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
