"""Takes a unit's gradient off the device and updates its state in worker threads, while the device goes on."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import torch

from megatrain_cli.errors import RunError
from megatrain_cli.hardware.device import Device
from megatrain_cli.hardware.link import Link, Piece, Transfer
from megatrain_cli.hardware.streams import Mark
from megatrain_cli.optim import kernels
from megatrain_cli.store.state import HostState, as_array

# Small enough that every worker shares in the unit that the device needs next.
_TASK_SIZE = 2**22
_MOMENTS_TASK_SIZE = 2**24


@dataclass
class Update:
    """One unit's update for one step."""

    state: HostState
    step: int
    may_begin: threading.Event | None  # set once a reader is done with the state
    coefficients: Future[kernels.Coefficients]  # with clipping, they wait for the norm
    download: Future[Transfer] = field(init=False)
    tasks: list[Future[None]] = field(default_factory=list)
    later_tasks: list[Future[None]] = field(default_factory=list)  # for the moments, where `tasks` leave them out
    has_weights: bool = False
    complete: bool = False

    def wait_for_weights(self) -> None:
        if not self.has_weights:
            self.download.result()
            assert self.tasks, f"{self.state.unit.name} is wanted before its update has begun"
            self._wait_for(self.tasks)
            self.has_weights = True

    def wait(self) -> None:
        if not self.complete:
            self.wait_for_weights()
            self._wait_for(self.later_tasks)
            self.complete = True

    def _wait_for(self, tasks: Sequence[Future[None]]) -> None:
        for task in tasks:
            if (error := task.exception()) is not None:
                raise RunError(f"Step {self.step}: the update of {self.state.unit.name} failed: {error!r}") from error


class HostAdamW:
    def __init__(self, device: Device, link: Link) -> None:
        self._link = link
        self._timeline = device.timeline
        # The moments of a rarely seen token decay to denormals, on which x86 is many times slower. The flag is the
        # thread's own, and moves no value by more than 1e-38.
        self._workers = ThreadPoolExecutor(
            device.optimizer_threads, "adamw", initializer=torch.set_flush_denormal, initargs=(True,)
        )

    def apply_to_weights(self, update: Update, home: torch.Tensor) -> None:
        landed, values = update.download.result().end, as_array(home)
        for start in range(0, len(values), _TASK_SIZE):
            self._submit(update, start, values[start : start + _TASK_SIZE], landed, moments=False)

    def apply_to_moments(self, update: Update, home: torch.Tensor) -> None:
        def task(start: int) -> None:
            update.wait_for_weights()  # which read the old moments
            gradient = values[start : start + _MOMENTS_TASK_SIZE]
            with self._timeline.on_this_thread(f"moments of {update.state.unit.name}"):
                kernels.update(update.state, start, gradient, update.coefficients.result(), weights=False)

        values = as_array(home)
        update.later_tasks += [self._workers.submit(task, start) for start in range(0, len(values), _MOMENTS_TASK_SIZE)]

    def apply_as_it_lands(self, update: Update, gradient: torch.Tensor, ready: Mark) -> None:
        def consume(piece: Piece) -> None:
            self._submit(update, piece.start, as_array(piece.values), piece.landed, moments=True)
            # Also runs if the task fails, so that the download never waits for a lost buffer.
            update.tasks[-1].add_done_callback(lambda _: piece.release())

        update.download = self._link.download_to_optimizer(consume, gradient, ready)

    def _submit(self, update: Update, start: int, gradient: np.ndarray, landed: Mark, *, moments: bool) -> None:
        def task() -> None:
            coefficients = update.coefficients.result()
            landed.wait()
            if update.may_begin is not None:
                update.may_begin.wait()
            with self._timeline.on_this_thread(f"update of {update.state.unit.name}"):
                kernels.update(update.state, start, gradient, coefficients, moments=moments)

        update.tasks.append(self._workers.submit(task))

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)
