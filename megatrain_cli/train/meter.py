"""Turns a finished step into its line of metrics."""

import time

from megatrain_cli.data.packing import count_trained
from megatrain_cli.engine.engine import StepResult
from megatrain_cli.events import StepFinished
from megatrain_cli.hardware import host
from megatrain_cli.hardware.device import Device
from megatrain_cli.hardware.link import Link
from megatrain_cli.plan.flops import model_flops
from megatrain_cli.plan.job import LinkRates
from megatrain_cli.plan.layout import ModelLayout
from megatrain_cli.train.evaluation import Evaluation
from megatrain_cli.train.feeds.base import Lesson


class StepMeter:
    def __init__(self, layout: ModelLayout, device: Device, link: Link, link_rates: LinkRates | None) -> None:
        self._link_rates = link_rates
        self._layout = layout
        self._device = device
        self._link = link
        self.start()

    def start(self) -> None:
        self._time, self._bytes = time.perf_counter(), self._link.bytes_moved()

    def sample_memory(self) -> None:
        if self._device.memory is not None:
            self._device.memory.sample()

    def finish(
        self,
        step: int,
        lr: float,
        lesson: Lesson,
        results: dict[str, float],
        result: StepResult,
        update_seconds: float,
        evaluation: Evaluation | None,
    ) -> StepFinished:
        time_before, bytes_before = self._time, self._bytes
        self.start()
        seconds = self._time - time_before
        up = down = utilization = None
        if self._link_rates is not None:
            up, down = ((now - before) / seconds / 1e9 for now, before in zip(self._bytes, bytes_before, strict=True))
            utilization = max(up / self._link_rates.h2d_gb_per_s, down / self._link_rates.d2h_gb_per_s)
        lengths, results = lesson.lengths, results | (evaluation.results if evaluation else {})
        training = seconds - lesson.seconds - (evaluation.seconds if evaluation else 0)
        waits = result.wait_seconds | {"data": max(0.0, training - result.seconds - update_seconds)}
        waits["optimizer"] += update_seconds
        return StepFinished(
            step=step,
            loss=result.loss,
            grad_norm=result.gradient_norm,
            lr=lr,
            tokens=sum(lengths),
            trained_tokens=count_trained(lesson.batches),
            seconds=seconds,
            tokens_per_second=sum(lengths) / seconds,
            tflops=model_flops(self._layout, lengths) / seconds / 1e12,
            h2d_gb_per_s=up,
            d2h_gb_per_s=down,
            link_utilization=utilization,
            device_peak_bytes=self._device.memory.peak_bytes() if self._device.memory else None,
            host_peak_bytes=host.peak_bytes(),
            wait_seconds=waits,
            eval_loss=results.pop("eval_loss", None),
            results=results,
        )
