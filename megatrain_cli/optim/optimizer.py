"""One optimizer over the whole model. Each unit is updated where its state lives."""

import threading
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import cast

import torch

from megatrain_cli.core.capabilities import Kernel
from megatrain_cli.core.layout import Unit
from megatrain_cli.hardware.copy_engine import Transfer
from megatrain_cli.hardware.memory.disk import HostTensor
from megatrain_cli.hardware.streams import StreamEvent
from megatrain_cli.optim import apply_rule
from megatrain_cli.optim.host_updates import HostUpdater, Update
from megatrain_cli.optim.row_sums import RowSums
from megatrain_cli.optim.rules import Hyperparameters
from megatrain_cli.recipe.schema import OptimizerSettings
from megatrain_cli.runtime import Runtime
from megatrain_cli.state.allocate import Allocation
from megatrain_cli.state.unit_state import DeviceState, as_it_travels, parts_of


@dataclass
class StateLock:
    """Holds a unit's state still while a checkpoint reads it. Its next update waits until `released` is set."""

    unit: Unit
    updates: list[Update] = field(default_factory=list)  # of the step before, one for each of its shards
    released: threading.Event = field(default_factory=threading.Event)

    def wait(self) -> None:
        """Waits until the state is that of the step after which it was locked."""
        for update in self.updates:
            update.wait()


class Optimizer:
    """Schedules each unit's update, and takes its gradient to where its state lives.

    A step is `begin_step`, `download_gradient` or `keep_gradient` for each unit, `queue_updates` and `finish_step`.

    Clipping needs the whole model's norm first, so gradients wait, and the host's updates run in the order that the
    next forward pass needs them. The pass waits only for the weights, so the moments are written after all of those,
    behind its backward half. For state on disk that means reading them twice, so the plan decides. Without clipping,
    the host applies each piece as it lands.
    """

    def __init__(
        self,
        settings: OptimizerSettings,
        allocation: Allocation,
        runtime: Runtime,
        kernels: frozenset[Kernel],
        *,
        rereads_moments: bool,
        seed: int,
    ) -> None:
        self._settings = settings
        self._kernels = kernels
        self._seed = seed
        self._clipping = settings.max_grad_norm is not None
        self._gradients = allocation.gradients
        self._row_sums: dict[Unit, RowSums] = {}  # in their place, for the tables on the host
        self._runtime = runtime
        trained = {unit: state for unit, state in as_it_travels(allocation.model_state).items() if unit.trained_size}
        self._on_host = {unit: state for unit, state in trained.items() if state.uploaded is not None}
        self._on_device = {unit: state for unit, state in trained.items() if isinstance(state, DeviceState)}
        self._in_one_pass = {unit for unit, state in self._on_host.items() if state.on_disk and not rereads_moments}
        self._wholes = {shard: unit for unit, state in allocation.model_state.items() for shard in parts_of(state)}
        self._host = HostUpdater(runtime)
        self._updates: dict[Unit, Update] = {}
        self._released: dict[Unit, threading.Event] = {}
        self._step = 0
        self._lr = 0.0
        self._skipped_steps = 0
        self._hyper: Future[Hyperparameters | None] = Future()

    def skip_steps(self, count: int) -> None:
        """Notes steps that make no update. As in torch.optim, the moments' bias correction counts only updates."""
        self._skipped_steps += count

    def begin_step(self, step: int, lr: float) -> None:
        self._step = step
        self._lr = lr
        self._hyper = Future()
        if not self._clipping:
            self._settle(gradient_scale=1.0)

    def download_gradient(self, unit: Unit, gradient: torch.Tensor, ready: StreamEvent) -> Future[Transfer]:
        """Sends off this rank's slice of a gradient. The device's copy may be overwritten once the transfer ends."""
        update = self._new_update(unit)
        if unit in self._gradients:
            update.download = self.download_to_host(unit, self._gradients[unit], gradient, ready)
        else:
            update.download = self._host.apply_as_it_lands(update, gradient, ready)
        self._begin(update)
        return update.download

    def take_row_sums(self, unit: Unit, sums: RowSums, download: Future[Transfer]) -> None:
        """Takes the gradient of a table on the host, whose last rows are on their way in `download`."""
        update = self._new_update(unit)
        update.download = download
        if self._clipping:
            self._row_sums[unit] = sums
        else:
            self._host.apply_to_weights(update, sums, moments=True)
        self._begin(update)

    def leave_to_others(self, unit: Unit) -> None:
        """Takes the place of a download, where this rank has no slice."""
        self._begin(self._new_update(unit))

    def _new_update(self, unit: Unit) -> Update:
        state = self._on_host[unit]
        start = self._runtime.ranks.slice_of(unit.trained_size, state.owner).start
        return Update(state, start, self._step, self._released.get(unit), self._hyper)

    def _begin(self, update: Update) -> None:
        self._updates[update.state.unit] = update
        if not self._clipping:
            self._host.broadcast(update)

    def download_to_host(
        self, unit: Unit, target: HostTensor, source: torch.Tensor, ready: StreamEvent
    ) -> Future[Transfer]:
        """Copies into the memory of a unit's gradient, once the last step's update is done reading that."""
        last = self._updates.get(unit)
        wait = last.wait if last is not None and not last.complete else None
        return self._runtime.copy_engine.download(target, source, ready, wait)

    def keep_gradient(self, unit: Unit, gradient: torch.Tensor) -> None:
        """Keeps the gradient of a unit on the device, rounded as a downloaded one is."""
        self._gradients[unit].copy_(gradient)

    def queue_updates(self) -> None:
        """Queues the updates that `finish_step` starts. That takes long enough to be done while the device is busy."""
        gradients: dict[Unit, HostTensor | RowSums] = {**self._gradients, **self._row_sums}
        waiting = [unit for unit in self._on_host if unit in gradients]
        for unit in waiting:
            self._host.apply_to_weights(self._updates[unit], gradients[unit], moments=unit in self._in_one_pass)
        for unit in reversed(waiting):  # the order in which the next gradients need their memory
            if unit not in self._in_one_pass:
                self._host.apply_to_moments(self._updates[unit], gradients[unit])
        if self._clipping:
            for unit in self._on_host:
                self._host.broadcast(self._updates[unit])

    def finish_step(self, gradient_norm: float) -> None:
        """Updates the device's units, and waits for them. The host's updates go on behind the next step."""
        if (limit := self._settings.max_grad_norm) is not None:
            self._settle(min(1.0, limit / (gradient_norm + 1e-6)))  # as in clip_grad_norm_
        hyper = self._hyper.result()
        assert hyper is not None
        for unit, state in self._on_device.items():
            if unit in self._released:
                self._released[unit].wait()
            gradient = cast(torch.Tensor, self._gradients[unit])
            with self._runtime.device.timeline.computing(f"update of {unit.name}"):
                apply_rule.on_device(state, gradient, hyper, self._runtime.compiler, self._kernels)
        self._runtime.device.compute.record_event().wait()

    def cancel_step(self) -> bool:
        """Takes the place of `finish_step`. Returns whether the state is still that of the step before."""
        if not self._clipping:
            return not self._on_host  # the host has applied its gradients as they landed
        # The queued updates still run, and change nothing, so that the ranks' exchanges stay in step.
        self._hyper.set_result(None)
        return True

    def _settle(self, gradient_scale: float) -> None:
        updates = self._step - self._skipped_steps
        hyper = apply_rule.hyperparameters(self._settings, updates, self._lr, gradient_scale, self._seed)
        self._hyper.set_result(hyper)

    def latest_update(self, unit: Unit) -> Update | None:
        """What must be waited for before a host unit's weights are read."""
        return self._updates.get(unit)

    def lock_state(self) -> list[StateLock]:
        """Locks every unit, between steps. The locks come in the order that the next step will want them released."""
        order = [*self._on_device, *self._on_host] if self._clipping else [*self._updates, *self._on_device]
        locks = {self._wholes[shard]: StateLock(self._wholes[shard]) for shard in (*order, *self._wholes)}
        for shard, update in self._updates.items():
            locks[self._wholes[shard]].updates.append(update)
        self._released = {shard: locks[unit].released for shard, unit in self._wholes.items()}
        return list(locks.values())

    def wait(self) -> None:
        """Waits until the state has every update so far."""
        for update in self._updates.values():
            update.wait()

    def close(self) -> None:
        self._hyper.cancel()  # a step that failed leaves its updates waiting
        self._host.close()
