"""Brings each unit's weights to the device, and sends its gradient back from the same slot."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch

from megatrain_cli.core.frozen import needs_decoding
from megatrain_cli.core.layout import ModelLayout, Unit
from megatrain_cli.distributed import heartbeat
from megatrain_cli.engine.decoding import DecodeBuffer
from megatrain_cli.engine.gradients.gradient_sum import GradientSum
from megatrain_cli.engine.slots import Slot, SlotMaker
from megatrain_cli.hardware.compiler import Compiler
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.optim.optimizer import Optimizer
from megatrain_cli.state.allocate import Tensors
from megatrain_cli.state.frozen import FrozenBytes
from megatrain_cli.state.unit_state import ModelState, ShardedState, UnitState, as_it_travels, parts_of


class _Tag(NamedTuple):
    name: str
    edition: int

    def __str__(self) -> str:
        return self.name


class Weights:
    """The units' weights on the device. Those that are streamed take turns in the slots of `weight_slots`."""

    def __init__(
        self,
        layout: ModelLayout,
        model_state: ModelState,
        optimizer: Optimizer | None,
        slot_maker: SlotMaker,
        tensors: Tensors,
        compiler: Compiler | None = None,
    ) -> None:
        self.layout = layout
        self.model_state = model_state
        self.states = as_it_travels(model_state)
        self._optimizer = optimizer
        self.slot_maker = slot_maker
        self._edition = 0  # of the weights that are being read
        # The units that cross the link, with the size of the slot that each needs.
        self.streamed = {
            unit: size
            for unit, state in self.states.items()
            if not unit.stays_on_host and (size := _uploaded_size(state)) is not None
        }
        ends = [list(parts_of(model_state[end])) for end in layout.ends]  # of each, all but its tables comes first
        self.layers = tuple(next(iter(parts_of(model_state[layer]))) for layer in layout.layers)  # less any groups
        self.expert_groups = {
            index: state.shards.shards
            for index, layer in enumerate(layout.layers)
            if isinstance(state := model_state[layer], ShardedState)
        }
        groups = {
            "layer slots": tuple(dict.fromkeys(self.layers)),
            "group slots": tuple(group.unit for groups in self.expert_groups.values() for group in groups),
            "end slots": tuple(units[0] for units in ends),
            "shard slots": tuple(shard for units in ends for shard in units[1:]),
        }
        self._rings = [
            ([unit for unit in group if unit in self.streamed], [Slot(buffer, slot_maker) for buffer in tensors[name]])
            for name, group in groups.items()
        ]
        self._share_out({})
        # A group or a shard is used while the rest of its unit is, so those have a buffer of their own.
        self._decoded: dict[Unit, DecodeBuffer] = {}
        for name, kinds in (("decoded", ("layer", "end")), ("decoded shard", ("group", "shard"))):
            buffer = DecodeBuffer(tensors[name][0], compiler)
            self._decoded |= {unit: buffer for kind in kinds for unit in groups[f"{kind} slots"]}

    def _share_out(self, dedicated: dict[Unit, Slot]) -> None:
        self._held = frozenset(dedicated)
        self._slots = dict(dedicated)
        for units, ring in self._rings:
            sharing = (unit for unit in units if unit not in dedicated)
            self._slots |= {unit: ring[index % len(ring)] for index, unit in enumerate(sharing)}

    @contextmanager
    def holding(self, whole: Iterable[Unit], less_experts: Iterable[Unit] = ()) -> Iterator[None]:
        """Gives each part of these units a slot of its own for a while, so that it crosses the link once."""
        parts = [part for unit in whole for part in parts_of(self.model_state[unit])]
        parts += [next(iter(parts_of(self.model_state[layer]))) for layer in less_experts]
        dedicated = {part: self.slot_maker(self.streamed[part]) for part in parts if part in self.streamed}
        self._share_out(dedicated)
        yield
        for slot in dedicated.values():
            slot.drain()
        self._share_out({})

    @contextmanager
    def reading(self, others: ModelState) -> Iterator[None]:
        """Has the passes use weights that never change, and that lie where the trained ones do."""
        trained = self.states
        optimizer = self._optimizer
        self.states = as_it_travels(others)
        self._optimizer = None
        self.forget()
        yield
        self.states = trained
        self._optimizer = optimizer
        self.forget()

    def stays(self, unit: Unit) -> bool:
        """Whether what `acquired` yields is still there after other units have come, until the next step's update."""
        state = self.states[unit]
        if isinstance(state.frozen, FrozenBytes):
            forms = (form for form, _ in state.frozen.held.values())
            if any(needs_decoding(form, state.dtype.itemsize) for form in forms):
                return False
        return unit not in self._slots or list(self._slots.values()).count(self._slots[unit]) == 1

    def takes_turns(self, unit: Unit) -> bool:
        """Whether the unit is streamed through slots that are there for others too."""
        return unit in self.streamed and unit not in self._held

    def slot_of(self, unit: Unit) -> Slot:
        return self._slots[unit]

    def forget(self) -> None:
        """Call when the weights have changed other than by a step."""
        self._edition += 1

    def prefetch(self, unit: Unit) -> None:
        if unit in self.streamed:
            state = self.states[unit]
            update = self._optimizer and self._optimizer.latest_update(unit)
            wait_for_update = update.wait_for_weights if update and not update.has_weights else None
            frozen = state.frozen.uploaded if isinstance(state.frozen, FrozenBytes) else None
            self._slots[unit].prefetch(self.tag_of(unit), state.uploaded, wait_for_update, frozen)

    def wait_for_update(self, unit: Unit) -> None:
        """Blocks until the host has the unit's latest weights."""
        if update := self._optimizer and self._optimizer.latest_update(unit):
            update.wait_for_weights()

    def prefetch_ahead(self, units: Iterable[Unit]) -> None:
        """Prefetches units in the order of their use, as far as they have slots."""
        taken = set()
        for unit in filter(self._slots.__contains__, units):
            if self._slots[unit] in taken:
                return
            taken.add(self._slots[unit])
            self.prefetch(unit)

    @contextmanager
    def acquired(self, unit: Unit, purpose: str) -> Iterator[list[torch.Tensor]]:
        """Yields the weights of a unit that has been prefetched, in the order of `unit.tensors`."""
        slot = self._slots.get(unit)
        if slot and self.layout.repeated:  # two units in a row may then have one slot, which the later has taken by now
            self.prefetch(unit)
        content = slot.acquire(self.tag_of(unit)) if slot else None
        with self.slot_maker.device.timeline.computing(f"{purpose} of {unit.name}"):
            yield self.weights_in(unit, content, (unit, self._edition))
        heartbeat.beat()
        if slot:
            slot.release(keep=True)

    def weights_in(self, unit: Unit, content: torch.Tensor | None, tag: Hashable) -> list[torch.Tensor]:
        """`content` is the slot's, which has whatever of the unit does not live on the device. `tag` names it."""
        state = self.states[unit]
        size = 0 if state.uploaded is None else len(state.uploaded)
        weights = state.weights(None if content is None or state.uploaded is None else content[:size])
        if not isinstance(state.frozen, FrozenBytes):
            return weights
        frozen = state.frozen.resident
        if frozen is None:
            assert content is not None
            frozen = content[size:].view(torch.uint8)
        return weights + self._decoded[unit].matrices(state.frozen, frozen, tag)

    @contextmanager
    def bound(
        self, streamed_model: StreamedModel, unit: Unit, purpose: str, total: GradientSum | None = None
    ) -> Iterator[list[torch.Tensor]]:
        """Lends a unit's weights to the model, and yields the trained. Projections add their gradients to `total`."""
        sums = total.tensors if total else []
        with (
            self.acquired(unit, purpose) as weights,
            streamed_model.bound(unit, weights, sums, backward=purpose != "forward") as trained,
        ):
            yield trained

    def send_gradient(self, unit: Unit, gradient: torch.Tensor) -> None:
        """Sends the gradient of this rank's slice, through the slot of the weights that it is about to outdate."""
        assert self._optimizer is not None
        if not len(gradient):
            self._optimizer.leave_to_others(unit)
        elif self.states[unit].uploaded is not None:
            slot = self._slots[unit]
            slot.claim(f"the gradient of {unit.name}", len(gradient)).copy_(gradient)
            slot.send(partial(self._optimizer.download_gradient, unit))
            slot.release(keep=False)
        else:
            self._optimizer.keep_gradient(unit, gradient)

    def tag_of(self, unit: Unit) -> Hashable:
        update = self._optimizer and self._optimizer.latest_update(unit)
        return _Tag(f"{unit.name} after step {update.step if update else 0}", self._edition)


def _uploaded_size(state: UnitState) -> int | None:
    """The values of a slot that a unit fills, or None if all of it lives on the device."""
    size = None if state.uploaded is None else len(state.uploaded)
    if isinstance(state.frozen, FrozenBytes) and state.frozen.uploaded is not None:
        return (size or 0) + len(state.frozen.uploaded) // state.dtype.itemsize
    return size
