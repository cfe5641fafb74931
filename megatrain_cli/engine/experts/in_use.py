"""Uploads only those of a layer's experts that some token chose, side by side in the slots of its groups."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from megatrain_cli.core.frozen import SPLIT
from megatrain_cli.core.layout import TensorLayout
from megatrain_cli.core.shards import Shard
from megatrain_cli.engine.weights import Weights
from megatrain_cli.hardware.copy_engine import Uploaded
from megatrain_cli.state.frozen import FrozenBytes
from megatrain_cli.state.unit_state import UnitState


class _Run(NamedTuple):
    """Consecutive experts of one group."""

    group: Shard
    rows: slice  # within the group


class _Plane(NamedTuple):
    """Bytes that have an equal part for each of a group's experts."""

    start: int  # in a slot that holds the group
    on_host: Uploaded


class ExpertsInUse:
    """Some of a layer's experts, cut into packs. Each is laid out as the first group is, and takes a group's turn."""

    def __init__(self, weights: Weights, groups: Sequence[Shard], experts: Sequence[int]) -> None:
        self._weights = weights
        self._like = groups[0].unit
        size = len(groups[0].rows)
        self.packs = [_runs(groups, experts[start : start + size]) for start in range(0, len(experts), size)]
        self._slots = [weights.slot_of(group.unit) for group in groups[: len(self.packs)]]
        self._started = 0  # the packs whose uploads have

    @contextmanager
    def acquired(self, number: int) -> Iterator[list[Tensor]]:
        """Yields a pack's stacks, in the order of a group's tensors. Take the packs in order."""
        for later in range(self._started, len(self.packs)):
            if self._slots[later] in self._slots[number:later]:
                break
            self._upload(later)
            self._started += 1
        pack = self.packs[number]
        slot = self._slots[number]
        tag = self._tag(pack)
        stacks = self._weights.weights_in(self._like, slot.acquire(tag), tag)
        if self._weights.states[self._like].uploaded is None:  # adapters that live on the device
            of_runs = (
                [stack[rows] for stack in self._weights.states[group.unit].weights(None)] for group, rows in pack
            )
            adapters = [torch.cat(parts) for parts in zip(*of_runs, strict=True)]
            stacks[: len(adapters)] = adapters
        count = sum(rows.stop - rows.start for _, rows in pack)
        yield [stack[:count] for stack in stacks]  # past them, the slot holds anything
        slot.release(keep=True)

    def _upload(self, number: int) -> None:
        weights = self._weights
        pack = self.packs[number]
        starts = [plane.start for plane in _planes(weights.states[self._like])]
        pieces = []
        done = 0
        for group, rows in pack:
            weights.wait_for_update(group.unit)
            for start, plane in zip(starts, _planes(weights.states[group.unit]), strict=True):
                each = len(plane.on_host) // len(group.rows)
                pieces.append((start + done * each, plane.on_host[rows.start * each : rows.stop * each]))
            done += rows.stop - rows.start
        self._slots[number].gather(self._tag(pack), weights.streamed[self._like], pieces)

    def _tag(self, pack: list[_Run]) -> tuple[object, ...]:
        return tuple((self._weights.tag_of(group.unit), rows.start, rows.stop) for group, rows in pack)


def _runs(groups: Sequence[Shard], experts: Sequence[int]) -> list[_Run]:
    """Joins rising numbers of experts into runs, each of which takes one copy of a plane."""
    size = len(groups[0].rows)
    runs = []
    for (number, _), members in groupby(enumerate(experts), lambda pair: (pair[1] // size, pair[1] - pair[0])):
        rows = [expert % size for _, expert in members]
        runs.append(_Run(groups[number], slice(rows[0], rows[-1] + 1)))
    return runs


def _planes(state: UnitState) -> list[_Plane]:
    """All of a group that crosses the link. It has only matrices: the trained ones, and then the frozen."""
    planes = []
    frozen_start = 0
    if state.uploaded is not None and len(state.uploaded):
        as_bytes = state.uploaded.view(torch.uint8)
        spans = (_bytes_of(tensor, state.dtype) for tensor in state.unit.trained_tensors)
        planes += [_Plane(span.start, as_bytes[span]) for span in spans]
        frozen_start = len(as_bytes)
    if isinstance(state.frozen, FrozenBytes):
        assert state.frozen.uploaded is not None
        for form, spans_held in state.frozen.held.values():
            crossing = spans_held[:1] if form == SPLIT else spans_held
            planes += [_Plane(frozen_start + span.start, state.frozen.uploaded[span]) for span in crossing]
    return planes


def _bytes_of(tensor: TensorLayout, dtype: torch.dtype) -> slice:
    return slice(tensor.offset * dtype.itemsize, (tensor.offset + tensor.size) * dtype.itemsize)
