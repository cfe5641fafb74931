"""One optimizer over the whole model. Each unit is updated where its state lives."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import cast

import torch

from megatrain_cli.core.layout import Unit
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.hardware.compiler import Compiler
from megatrain_cli.hardware.copy_engine import CopyEngine, Transfer
from megatrain_cli.hardware.device import Device
from megatrain_cli.hardware.memory.disk import HostTensor
from megatrain_cli.hardware.streams import StreamEvent
from megatrain_cli.optim import apply_rule, device_adamw
from megatrain_cli.optim.broadcast import WeightBroadcaster
from megatrain_cli.optim.host_updates import HostUpdater, Update
from megatrain_cli.recipe.schema import OptimizerSettings
from megatrain_cli.state.sharded import as_it_travels, parts_of
from megatrain_cli.state.unit_state import DeviceState, ModelState


@dataclass
class StateLock:
    """A unit's state, held still for a reader. Its next update waits until `returned` is set."""

    unit: Unit
    wait: Callable[[], None]  # until the state is that of the step after which it was lent
    returned: threading.Event = field(default_factory=threading.Event)


class AdamW:
    """A step is `begin_step`, `download_gradient` or `keep_gradient` for each unit, `queue_updates` and `finish_step`.

    Clipping needs the whole model's norm first, so gradients wait, and the host's updates run in the order that the
    next forward walk needs them. The walk waits only for the weights, so the moments are written after all of those,
    behind its backward half. For state on disk that means reading them twice, so the plan decides. Without clipping,
    the host applies each piece as it lands.
    """

    def __init__(
        self,
        settings: OptimizerSettings,
        store: ModelState,
        gradients: dict[Unit, HostTensor],
        device: Device,
        link: CopyEngine,
        compiler: Compiler,
        ranks: Ranks,
        *,
        rereads_moments: bool = False,
    ) -> None:
        self._settings = settings
        self._gradients = gradients
        self._device = device
        self._compiler = compiler
        trained = {unit: state for unit, state in as_it_travels(store).items() if unit.trained_size}
        self._on_host = {unit: state for unit, state in trained.items() if state.uploaded is not None}
        self._on_device = {unit: state for unit, state in trained.items() if isinstance(state, DeviceState)}
        self._in_one_pass = {unit for unit, state in self._on_host.items() if state.on_disk and not rereads_moments}
        self._wholes = {part: unit for unit, state in store.items() for part in parts_of(state)}
        self._link = link
        self._host = HostUpdater(device, link)
        self._ranks = ranks
        self._broadcaster = WeightBroadcaster(ranks)
        self._updates: dict[Unit, Update] = {}
        self._returned: dict[Unit, threading.Event] = {}
        self._step = 0
        self._lr = 0.0
        self._skipped_steps = 0
        self._coefficients: Future[apply_rule.Coefficients | None] = Future()

    def skip_steps(self, count: int) -> None:
        """Notes steps that make no update. As in torch.optim, the moments' bias correction counts only updates."""
        self._skipped_steps += count

    def begin_step(self, step: int, lr: float) -> None:
        self._step = step
        self._lr = lr
        self._coefficients = Future()
        if self._settings.max_grad_norm is None:
            self._settle(gradient_scale=1.0)

    def download_gradient(self, unit: Unit, gradient: torch.Tensor, ready: StreamEvent) -> Future[Transfer]:
        """Of this rank's slice. The device's copy may be overwritten once the returned transfer ends."""
        update = self._new_update(unit)
        if unit in self._gradients:
            update.download = self.download_to_host(unit, self._gradients[unit], gradient, ready)
        else:
            update.download = self._host.apply_as_it_lands(update, gradient, ready)
        self._begin(update)
        return update.download

    def leave_to_others(self, unit: Unit) -> None:
        """In place of a download, where this rank has no slice."""
        self._begin(self._new_update(unit))

    def _new_update(self, unit: Unit) -> Update:
        state = self._on_host[unit]
        start = self._ranks.slice_of(unit.trained_size, state.owner).start
        return Update(state, start, self._step, self._returned.get(unit), self._coefficients)

    def _begin(self, update: Update) -> None:
        self._updates[update.state.unit] = update
        if self._settings.max_grad_norm is None:
            self._broadcaster.publish(update)

    def download_to_host(
        self, unit: Unit, home: HostTensor, source: torch.Tensor, ready: StreamEvent
    ) -> Future[Transfer]:
        """Into the memory of a unit's gradient, which the last step's update may still be reading."""
        last = self._updates.get(unit)
        return self._link.download(home, source, ready, last.wait if last is not None and not last.complete else None)

    def keep_gradient(self, unit: Unit, gradient: torch.Tensor) -> None:
        """For a unit on the device. The gradient is rounded as a downloaded one is."""
        self._gradients[unit].copy_(gradient)

    def queue_updates(self) -> None:
        """They begin with `finish_step`. Queueing takes long enough to be worth doing while the device is busy."""
        waiting = [unit for unit in self._on_host if unit in self._gradients]
        for unit in waiting:
            self._host.apply_to_weights(self._updates[unit], self._gradients[unit], moments=unit in self._in_one_pass)
        for unit in reversed(waiting):  # the order in which the next gradients need their memory
            if unit not in self._in_one_pass:
                self._host.apply_to_moments(self._updates[unit], self._gradients[unit])
        if self._settings.max_grad_norm is not None:
            for unit in self._on_host:
                self._broadcaster.publish(self._updates[unit])

    def finish_step(self, gradient_norm: float) -> None:
        """Returns when the device's units are updated. The host's updates go on behind the next step."""
        if (limit := self._settings.max_grad_norm) is not None:
            self._settle(min(1.0, limit / (gradient_norm + 1e-6)))  # as in clip_grad_norm_
        coefficients = self._coefficients.result()
        assert coefficients is not None
        for unit, state in self._on_device.items():
            if unit in self._returned:
                self._returned[unit].wait()
            with self._device.timeline.computing(f"update of {unit.name}"):
                device_adamw.update(state, cast(torch.Tensor, self._gradients[unit]), coefficients, self._compiler)
        self._device.compute.mark().wait()

    def cancel_step(self) -> bool:
        """Takes the place of `finish_step`. Returns whether the state is still that of the step before."""
        if self._settings.max_grad_norm is None:
            return not self._on_host  # the host has applied its gradients as they landed
        # The queued updates still run, and change nothing, so that the ranks' exchanges stay in step.
        self._coefficients.set_result(None)
        return True

    def _settle(self, gradient_scale: float) -> None:
        updates = self._step - self._skipped_steps
        self._coefficients.set_result(apply_rule.hyperparameters(self._settings, updates, self._lr, gradient_scale))

    def latest_update(self, unit: Unit) -> Update | None:
        """What must be waited for before a host unit's weights are read."""
        return self._updates.get(unit)

    def lock_state(self) -> list[StateLock]:
        """Call between steps. The loans come in the order that the next step will want them back."""
        clipping = self._settings.max_grad_norm is not None
        order = [*self._on_device, *self._on_host] if clipping else [*self._updates, *self._on_device]
        updates: dict[Unit, list[Update]] = {self._wholes[part]: [] for part in (*order, *self._wholes)}
        for part, update in self._updates.items():
            updates[self._wholes[part]].append(update)
        locks = {unit: StateLock(unit, partial(_wait_for, own)) for unit, own in updates.items()}
        self._returned = {part: locks[unit].returned for part, unit in self._wholes.items()}
        return list(locks.values())

    def wait(self) -> None:
        _wait_for(self._updates.values())

    def close(self) -> None:
        self._coefficients.cancel()  # a step that failed leaves its updates waiting
        self._host.close()
        self._broadcaster.close()


def _wait_for(updates: Iterable[Update]) -> None:
    for update in updates:
        update.wait()
