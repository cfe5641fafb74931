"""Takes each unit's gradient off the device and updates the store in worker threads, while the device goes on."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import torch

from megatrain_cli.errors import RunError
from megatrain_cli.hardware.host_memory import HostMemory
from megatrain_cli.hardware.link import Link, Piece, Transfer
from megatrain_cli.hardware.streams import Mark
from megatrain_cli.optim import kernels
from megatrain_cli.plan.layout import Unit
from megatrain_cli.recipe.schema import OptimizerSettings
from megatrain_cli.store.state import Store, as_array

# Small enough that every worker shares in the unit that the device needs next.
_TASK_SIZE = 2**22


@dataclass
class Update:
    """One unit's update for one step."""

    unit: Unit
    step: int
    download: Future[Transfer]
    tasks: list[Future[None]] = field(default_factory=list)
    complete: bool = False

    def wait(self) -> None:
        if self.complete:
            return
        self.download.result()
        assert self.tasks, f"{self.unit.name} is wanted before its update has begun"
        for task in self.tasks:
            if (error := task.exception()) is not None:
                raise RunError(f"Step {self.step}: the update of {self.unit.name} failed: {error!r}") from error
        self.complete = True


@dataclass
class Loan:
    """A unit's state, held still for a reader. Its next update waits until `returned` is set."""

    unit: Unit
    update: Update
    returned: threading.Event = field(default_factory=threading.Event)

    def wait(self) -> None:
        """Until the state is that of the step after which it was lent."""
        self.update.wait()


class HostAdamW:
    """A step is `begin_step`, `take_gradient` for each unit, then `finish_step`.

    Clipping needs the whole model's norm first, so gradients wait on the host, and `finish_step` starts the updates in
    the order that the next forward walk needs them. Without clipping, each piece is applied as it lands.
    """

    def __init__(self, settings: OptimizerSettings, store: Store, memory: HostMemory, link: Link, threads: int) -> None:
        self._settings = settings
        self._store = store
        self._link = link
        self._updates: dict[Unit, Update] = {}
        self._loans: dict[Unit, Loan] = {}
        self._gradients: dict[Unit, torch.Tensor] = {}
        if settings.max_grad_norm is not None:
            for unit, state in store.items():
                self._gradients[unit] = memory.zeros(unit.size, state.working.dtype, pin_from=0)
        # The moments of a rarely seen token decay to denormals, on which x86 is many times slower. The flag is the
        # thread's own, and moves no value by more than 1e-38.
        self._workers = ThreadPoolExecutor(threads, "adamw", initializer=torch.set_flush_denormal, initargs=(True,))
        self._step, self._lr = 0, 0.0

    def begin_step(self, step: int, lr: float) -> None:
        self._step, self._lr = step, lr

    def take_gradient(self, unit: Unit, gradient: torch.Tensor, ready: Mark) -> Future[Transfer]:
        """The device's copy may be overwritten once the returned transfer ends."""
        tasks: list[Future[None]] = []
        loan = self._loans.get(unit)
        if self._gradients:
            download = self._link.download(self._gradients[unit], gradient, ready)
        else:
            coefficients = kernels.coefficients(self._settings, self._step, self._lr, gradient_scale=1.0)

            def consume(piece: Piece) -> None:
                tasks.append(self._submit(unit, piece.start, as_array(piece.values), piece.landed, loan, coefficients))
                # Also runs if the task fails, so that the download never waits for a lost buffer.
                tasks[-1].add_done_callback(lambda _: piece.release())

            download = self._link.download_to_optimizer(consume, gradient, ready)
        self._updates[unit] = Update(unit, self._step, download, tasks)
        return download

    def finish_step(self, gradient_norm: float) -> None:
        if self._settings.max_grad_norm is None:
            return
        scale = min(1.0, self._settings.max_grad_norm / (gradient_norm + 1e-6))  # as in clip_grad_norm_
        coefficients = kernels.coefficients(self._settings, self._step, self._lr, scale)
        for unit, gradient in self._gradients.items():
            update = self._updates[unit]
            landed, values = update.download.result().end, as_array(gradient)
            for start in range(0, unit.size, _TASK_SIZE):
                piece = values[start : start + _TASK_SIZE]
                update.tasks.append(self._submit(unit, start, piece, landed, self._loans.get(unit), coefficients))

    def _submit(
        self,
        unit: Unit,
        start: int,
        gradient: np.ndarray,
        landed: Mark,
        loan: Loan | None,
        coefficients: kernels.Coefficients,
    ) -> Future[None]:
        def task() -> None:
            landed.wait()
            if loan is not None:
                loan.returned.wait()
            kernels.update(self._store[unit], start, gradient, coefficients)

        return self._workers.submit(task)

    def latest_update(self, unit: Unit) -> Update | None:
        """What must be waited for before the unit's weights are read."""
        return self._updates.get(unit)

    def lend_state(self) -> list[Loan]:
        """Call between steps. The loans come in the order that the next step will want them back."""
        self._loans = {unit: Loan(unit, self._updates[unit]) for unit in (self._gradients or self._updates)}
        return list(self._loans.values())

    def wait(self) -> None:
        for update in self._updates.values():
            update.wait()

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)
