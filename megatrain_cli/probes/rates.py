"""The rates that a plan needs: of the device, the link, the optimizer and the exchanges between ranks."""

import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial

import numpy as np
import torch

from megatrain_cli.core.buffers import EXCHANGE_PIECE_BYTES, PROBE_BYTES, PROBE_PARAMETERS
from megatrain_cli.core.layout import ALIGNMENT, lay_out
from megatrain_cli.core.rates import ExchangeRates, LinkRates, Rates
from megatrain_cli.core.state_format import DEFAULT_FORMAT, StateFormat
from megatrain_cli.distributed.device_collectives import RankReducer
from megatrain_cli.distributed.ranks import Ranks, collective
from megatrain_cli.events import Report
from megatrain_cli.hardware.device import Device
from megatrain_cli.hardware.memory.host import HostMemory
from megatrain_cli.hardware.streams import Stream
from megatrain_cli.optim import apply_rule
from megatrain_cli.recipe.schema import OptimizerSettings
from megatrain_cli.state.unit_state import HostState
from megatrain_cli.state.values import as_array
from megatrain_cli.system.host import bytes_possible, usable_cores

# A GPU slows down as it reaches its power limit, and training runs at the rate that it settles to.
_SETTLING_SECONDS = 0.8
_LONG_ENOUGH_SECONDS = 0.02
_COPY_ROUNDS = 8
_LINK_ROUNDS = 5
_OPTIMIZER_SECONDS = 0.4
_UPDATE_PIECE_SIZE = 2**22
_CPU_PROBE_BYTES = 2**20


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
        for _ in range(_COPY_ROUNDS):
            np.copyto(share[0], share[1])

    with ThreadPoolExecutor(threads) as pool:
        start = time.perf_counter()
        list(pool.map(copy, shares))
        return _COPY_ROUNDS * shares.nbytes / 2 / (time.perf_counter() - start) / 1e9


def _queue_copies(stream: Stream, target: torch.Tensor, source: torch.Tensor, copies: int) -> None:
    with stream.active():
        for _ in range(copies):
            target.copy_(source, non_blocking=True)


class LinkProbe:
    """Times copies between host and GPU, each way and both at once."""

    def __init__(self, device: Device, memory: HostMemory, *, pinned: bool) -> None:
        on_host = partial(memory.zeros, PROBE_BYTES, torch.uint8, pin_from=0 if pinned else None)
        on_device = partial(torch.empty, PROBE_BYTES, dtype=torch.uint8, device=device.torch)
        self._device = device
        self._up = partial(_queue_copies, device.upload, on_device(), on_host())
        self._down = partial(_queue_copies, device.download, on_host(), on_device())
        self._rate(self._up, self._down)  # an idle link takes a moment to come up to speed

    def rates(self) -> LinkRates:
        return LinkRates(self._rate(self._up), self._rate(self._down), self._rate(self._up, self._down))

    @contextmanager
    def kept_busy(self, seconds: float, rates: LinkRates) -> Iterator[None]:
        """Keeps copying both ways, for about that long."""
        for _ in range(1 + int(seconds * rates.duplex_gb_per_s * 1e9 / PROBE_BYTES)):
            self._up(copies=1)
            self._down(copies=1)
        yield
        self._device.synchronize()

    def _rate(self, *routes: partial[None]) -> float:
        """GB/s on each route, while all of them are in use."""
        seconds = []
        for _ in range(_LINK_ROUNDS):
            start = time.perf_counter()
            for route in routes:
                route(copies=4)
            self._device.synchronize()
            seconds.append(time.perf_counter() - start)
        return 4 * PROBE_BYTES / statistics.median(seconds) / 1e9


@contextmanager
def open_link_probe(device: Device, report: Report, *, pinned: bool = True) -> Iterator[LinkProbe]:
    with closing(HostMemory(device, report)) as memory:
        yield LinkProbe(device, memory, pinned=pinned)


class OptimizerProbe:
    """Times the host's update of a stand-in unit, a share of it on each thread."""

    def __init__(self, threads: int, dtype: torch.dtype, state_format: StateFormat) -> None:
        memory = HostMemory(Device(), lambda _: None)
        self._threads = threads
        self._share = min(PROBE_PARAMETERS, bytes_possible() // 64) // threads // ALIGNMENT * ALIGNMENT
        unit = lay_out("probe", [(("probe",), (threads, self._share))])
        self._state = HostState(unit, dtype, memory, state_format=state_format)
        self._gradient = as_array(memory.zeros(threads * self._share, dtype).fill_(0.01))
        self._hyper = apply_rule.hyperparameters(OptimizerSettings(), 1, 1e-5, 1.0)
        apply_rule.on_host(self._state, 0, self._gradient[:ALIGNMENT], self._hyper)  # compiles it

    def gparams_per_second(self) -> float:
        start = time.perf_counter()
        with ThreadPoolExecutor(self._threads) as pool:
            updated = sum(pool.map(partial(self._work, start + _OPTIMIZER_SECONDS), range(self._threads)))
        return updated / (time.perf_counter() - start) / 1e9

    def _work(self, deadline: float, thread: int) -> int:
        updated = 0
        while not updated or time.perf_counter() < deadline:
            offset = updated % self._share
            start = thread * self._share + offset
            size = min(_UPDATE_PIECE_SIZE, self._share - offset)
            apply_rule.on_host(self._state, start, self._gradient[start : start + size], self._hyper)
            updated += size
        return updated


def measure_rates(
    device: Device, dtype: torch.dtype, report: Report, state_format: StateFormat = DEFAULT_FORMAT
) -> Rates:
    link, alone, link_busy = _link_and_optimizer(device, dtype, report, state_format)
    device.free_cache()
    matmul = matmul_tflops(device, dtype)
    device.free_cache()
    copy = copy_gb_per_s(device)
    device.free_cache()
    return Rates(link, matmul, copy, launch_seconds(device), alone, link_busy)


def measure_update(device: Device, dtype: torch.dtype, state_format: StateFormat) -> float:
    """The billions of parameters that the host updates in a second, while the link is busy as in a step."""
    *_, link_busy = _link_and_optimizer(device, dtype, lambda _: None, state_format)
    device.free_cache()
    return link_busy


def _link_and_optimizer(
    device: Device, dtype: torch.dtype, report: Report, state_format: StateFormat
) -> tuple[LinkRates | None, float, float]:
    optimizer = OptimizerProbe(device.optimizer_threads, dtype, state_format)
    alone = optimizer.gparams_per_second()
    if not device.is_gpu:
        return None, alone, alone
    with open_link_probe(device, report) as probe:
        link = probe.rates()
        with probe.kept_busy(_OPTIMIZER_SECONDS, link):
            return link, alone, optimizer.gparams_per_second()


def measure_exchange(ranks: Ranks, device: Device) -> ExchangeRates:
    """Times each kind of exchange. NCCL also takes its buffers now, before the GPU's free memory is read."""
    topology = ranks.topology
    values = torch.zeros((PROBE_BYTES if device.is_gpu else _CPU_PROBE_BYTES) // 4, device=device.torch)
    weights = np.zeros(min(values.nbytes, EXCHANGE_PIECE_BYTES), np.uint8)

    def gb_per_s(byte_count: float, exchange: Callable[[], None]) -> float | None:
        if not byte_count:
            return None
        for _ in range(2):  # the first connects
            ranks.main.barrier()
            start = time.perf_counter()
            with collective():
                exchange()
            device.synchronize()
        return byte_count / max(ranks.main.gather(time.perf_counter() - start)) / 1e9

    with closing(RankReducer(ranks, device)) as reducer:
        reducer.to_all(values).result().end.wait()
        sent = weights.nbytes * topology.per_machine * topology.broadcast_rounds
        return ExchangeRates(
            gb_per_s(values.nbytes * (1 - 1 / topology.per_machine), lambda: reducer.within_machine(values)),
            gb_per_s(values.nbytes if topology.machines > 1 else 0, lambda: reducer.across_machines(values, 0)),
            gb_per_s(sent, lambda: ranks.sending.broadcast(weights, 0)),
        )
