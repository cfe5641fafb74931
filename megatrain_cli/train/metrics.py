"""Turns a finished step into its line of metrics."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from megatrain_cli.core.layout import ModelLayout
from megatrain_cli.core.rates import LinkRates
from megatrain_cli.data.packing import count_trained
from megatrain_cli.engine.engine import StepResult
from megatrain_cli.events import StepFinished
from megatrain_cli.objectives.base import StepBatch
from megatrain_cli.plan.cost.compute import model_flops
from megatrain_cli.runtime import Runtime
from megatrain_cli.system import host


class _RankCounts(NamedTuple):
    """What one rank has done and held in a step."""

    tokens: int
    trained_tokens: int
    flops: float
    bytes_up: int
    bytes_down: int
    device_peak: int | None
    host_peak: int
    shared_bytes: int
    shared_bytes_touched: int


@dataclass
class _NotedStep:
    """What is known of a step before its time is taken. The defaults are those of a skipped one."""

    step: int
    lr: float
    loss: float = math.nan
    grad_norm: float = math.nan
    lengths: Sequence[int] = ()
    trained_tokens: int = 0
    wait_seconds: dict[str, float] = field(default_factory=dict)
    results: dict[str, float] = field(default_factory=dict)
    skipped: bool = False


def _machine_peak(counts: list[_RankCounts]) -> int:
    """A machine's peak RAM. What its ranks share counts once; each rank's peak has the part that it has touched."""
    counted_again = sum(rank.shared_bytes_touched for rank in counts) - counts[0].shared_bytes
    return sum(rank.host_peak for rank in counts) - max(0, counted_again)


@dataclass(eq=False)
class StepMeter:
    """Is told of a step and of any evaluation after it, and then makes the step's line of metrics.

    Counts and rates are the ranks' totals. A peak is the fullest GPU's or machine's, and the waits are this rank's.
    """

    layouts: Sequence[ModelLayout]  # the model's, and any teacher's
    runtime: Runtime
    link_rates: LinkRates | None
    _noted: _NotedStep = field(init=False)

    def start(self) -> None:
        """Starts a step's clock. `finish` does so for the next."""
        self._time = time.perf_counter()
        self._bytes = self.runtime.copy_engine.bytes_moved()

    def note_trained(self, step: int, lr: float, batch: StepBatch, result: StepResult, update_seconds: float) -> None:
        """All ranks call this together."""
        results = batch.results()
        unexplained = time.perf_counter() - self._time - batch.seconds - result.seconds - update_seconds
        waits = result.wait_seconds | {"data": max(0.0, unexplained)}
        waits["optimizer"] += update_seconds
        trained_tokens = count_trained(batch.micro_batches)
        self._noted = _NotedStep(
            step, lr, result.loss, result.gradient_norm, batch.lengths, trained_tokens, waits, results
        )

    def note_skipped(self, step: int, lr: float) -> None:
        self._noted = _NotedStep(step, lr, skipped=True)

    def note_evaluation(self, results: dict[str, float]) -> None:
        self._noted.results |= {f"eval_{name}": value for name, value in results.items()}

    def finish(self) -> StepFinished:
        """The metrics of all that has happened since the last call. All ranks call this together."""
        noted = self._noted
        time_before = self._time
        bytes_before = self._bytes
        self.start()
        seconds = self._time - time_before
        machines = self.runtime.ranks.by_machine(self._count(bytes_before))
        counts = [rank for machine in machines for rank in machine]
        up = None
        down = None
        utilization = None
        if self.link_rates is not None:
            up = sum(rank.bytes_up for rank in counts) / seconds / 1e9
            down = sum(rank.bytes_down for rank in counts) / seconds / 1e9
            utilization = max(up / self.link_rates.h2d_gb_per_s, down / self.link_rates.d2h_gb_per_s) / len(counts)
        tokens = sum(rank.tokens for rank in counts)
        return StepFinished(
            step=noted.step,
            loss=noted.loss,
            grad_norm=noted.grad_norm,
            lr=noted.lr,
            tokens=tokens,
            trained_tokens=sum(rank.trained_tokens for rank in counts),
            seconds=seconds,
            tokens_per_second=tokens / seconds,
            tflops=sum(rank.flops for rank in counts) / seconds / 1e12,
            h2d_gb_per_s=up,
            d2h_gb_per_s=down,
            link_utilization=utilization,
            device_peak_bytes=max(rank.device_peak or 0 for rank in counts) or None,
            host_peak_bytes=max(map(_machine_peak, machines)),
            wait_seconds=noted.wait_seconds,
            eval_loss=noted.results.pop("eval_loss", None),
            results=noted.results,
            skipped=noted.skipped,
        )

    def _count(self, bytes_before: Sequence[int]) -> _RankCounts:
        device_memory = self.runtime.device.memory
        return _RankCounts(
            tokens=sum(self._noted.lengths),
            trained_tokens=self._noted.trained_tokens,
            flops=sum(model_flops(layout, self._noted.lengths) for layout in self.layouts),
            bytes_up=self._bytes[0] - bytes_before[0],
            bytes_down=self._bytes[1] - bytes_before[1],
            device_peak=device_memory.peak_bytes() if device_memory else None,
            host_peak=host.peak_bytes(),
            shared_bytes=self.runtime.memory.shared_bytes,
            shared_bytes_touched=min(host.shared_bytes(), self.runtime.memory.shared_bytes),
        )
