"""Turns a finished step into its line of metrics."""

import math
import time
from dataclasses import replace
from typing import NamedTuple

from megatrain_cli.core.layout import ModelLayout
from megatrain_cli.core.rates import LinkRates
from megatrain_cli.data.packing import count_trained
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.engine.engine import StepResult
from megatrain_cli.events import StepFinished
from megatrain_cli.hardware.copy_engine import CopyEngine
from megatrain_cli.hardware.device import Device
from megatrain_cli.hardware.memory.host import HostMemory
from megatrain_cli.objectives.base import StepBatch
from megatrain_cli.objectives.sft import SupervisedLoss
from megatrain_cli.plan.cost.flops import model_flops
from megatrain_cli.system import host
from megatrain_cli.train.evaluation import Evaluation


class _Tally(NamedTuple):
    """One rank's."""

    tokens: int
    trained_tokens: int
    flops: float
    bytes_moved: list[int]  # up and down
    device_peak: int | None
    host_peak: int
    shared_bytes: int
    shared_bytes_touched: int


def _machine_peak(tallies: list[_Tally]) -> int:
    """What the ranks share counts once. A rank's own peak has only the part that it has touched."""
    counted_again = sum(own.shared_bytes_touched for own in tallies) - tallies[0].shared_bytes
    return sum(own.host_peak for own in tallies) - max(0, counted_again)


class StepMeter:
    """Counts and rates are the ranks' totals. A peak is the fullest GPU's or machine's, and the waits this rank's."""

    def __init__(
        self,
        layout: ModelLayout,
        device: Device,
        memory: HostMemory,
        link: CopyEngine,
        link_rates: LinkRates | None,
        ranks: Ranks,
    ) -> None:
        self._ranks = ranks
        self._memory = memory
        self._link_rates = link_rates
        self._layout = layout
        self._device = device
        self._link = link
        self.start()

    def start(self) -> None:
        self._time = time.perf_counter()
        self._bytes = self._link.bytes_moved()

    def sample_memory(self) -> None:
        if self._device.memory is not None:
            self._device.memory.sample()

    def finish_skipped(self, step: int, lr: float, evaluation: Evaluation | None) -> StepFinished:
        no_lesson = StepBatch(batches=[], objective=SupervisedLoss(0), lengths=[], passes=[])
        no_result = StepResult(loss=math.nan, gradient_norm=math.nan, seconds=0.0, wait_seconds={"optimizer": 0.0})
        return replace(self.finish(step, lr, no_lesson, {}, no_result, 0.0, evaluation), wait_seconds={}, skipped=True)

    def finish(
        self,
        step: int,
        lr: float,
        lesson: StepBatch,
        results: dict[str, float],
        result: StepResult,
        update_seconds: float,
        evaluation: Evaluation | None,
    ) -> StepFinished:
        time_before = self._time
        bytes_before = self._bytes
        self.start()
        seconds = self._time - time_before
        machines = self._ranks.by_machine(
            _Tally(
                sum(lesson.lengths),
                count_trained(lesson.batches),
                model_flops(self._layout, lesson.lengths),
                [now - before for now, before in zip(self._bytes, bytes_before, strict=True)],
                self._device.memory.peak_bytes() if self._device.memory else None,
                host.peak_bytes(),
                self._memory.shared_bytes,
                min(host.shared_bytes(), self._memory.shared_bytes),
            )
        )
        tallies = [own for machine in machines for own in machine]
        up = down = utilization = None
        if self._link_rates is not None:
            up, down = (sum(own.bytes_moved[way] for own in tallies) / seconds / 1e9 for way in (0, 1))
            utilization = max(up / self._link_rates.h2d_gb_per_s, down / self._link_rates.d2h_gb_per_s) / len(tallies)
        tokens = sum(own.tokens for own in tallies)
        results = results | (evaluation.results if evaluation else {})
        training = seconds - lesson.seconds - (evaluation.seconds if evaluation else 0)
        waits = result.wait_seconds | {"data": max(0.0, training - result.seconds - update_seconds)}
        waits["optimizer"] += update_seconds
        return StepFinished(
            step=step,
            loss=result.loss,
            grad_norm=result.gradient_norm,
            lr=lr,
            tokens=tokens,
            trained_tokens=sum(own.trained_tokens for own in tallies),
            seconds=seconds,
            tokens_per_second=tokens / seconds,
            tflops=sum(own.flops for own in tallies) / seconds / 1e12,
            h2d_gb_per_s=up,
            d2h_gb_per_s=down,
            link_utilization=utilization,
            device_peak_bytes=max(own.device_peak or 0 for own in tallies) or None,
            host_peak_bytes=max(map(_machine_peak, machines)),
            wait_seconds=waits,
            eval_loss=results.pop("eval_loss", None),
            results=results,
        )
