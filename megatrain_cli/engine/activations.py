"""What the forward pass saves for the backward pass, on the device or in RAM."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from megatrain_cli.core.placement import Placement
from megatrain_cli.engine.device_batch import DeviceMicroBatch
from megatrain_cli.engine.slots import Slot, SlotMaker
from megatrain_cli.models.ops.linear import Kept, o_proj, worth_keeping
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.state.allocate import Tensors


class SavedTensors:
    """The layers' tensors, in slots.

    The `staying` layers have one of the last `buffers` each. The `passing` share the rest, on their way to the host.
    """

    def __init__(
        self,
        name: str,
        width: int,
        buffers: Sequence[torch.Tensor],
        slot_maker: SlotMaker,
        *,
        passing: Sequence[int],
        staying: Sequence[int],
        on_host: dict[int, torch.Tensor],
    ) -> None:
        self._name = name
        self._on_host = on_host
        self._width = width
        self._copy_engine = slot_maker.copy_engine
        slots = [Slot(buffer, slot_maker) for buffer in buffers]
        shared = len(slots) - len(staying)
        self._slots = {index: slots[turn % shared] for turn, index in enumerate(passing)}
        self._slots |= zip(staying, slots[shared:], strict=True)
        self._pass = 0
        self._size = 0

    def begin_pass(self, tokens: int) -> None:
        self._pass += 1
        self._size = tokens * self._width

    def create(self, index: int) -> torch.Tensor:
        return self._slots[index].claim(self._tag(index), self._size).view(-1, self._width)

    def save(self, index: int) -> None:
        """Call once the tensor is written. It can still be read until it is released."""
        if index in self._on_host:
            self._slots[index].send(partial(self._copy_engine.download, self._on_host[index][: self._size]))

    def prefetch(self, index: int) -> None:
        if index in self._on_host:
            self._slots[index].prefetch(self._tag(index), self._on_host[index][: self._size])

    def acquire(self, index: int) -> torch.Tensor:
        return self._slots[index].acquire(self._tag(index)).view(-1, self._width)

    def release(self, index: int) -> None:
        self._slots[index].release(keep=True)

    def _tag(self, index: int) -> str:
        return f"{self._name} {index} of pass {self._pass}"


class KeptOutputs(SavedTensors):
    """Lends layers their buffers. These are fixed, since tensors that came and went would leave holes.

    Attention's output, or o_proj's, is in a slot. The other projections' never leave the device.
    """

    def __init__(
        self, streamed_model: StreamedModel, placement: Placement, tensors: Tensors, slot_maker: SlotMaker
    ) -> None:
        layout = streamed_model.layout
        layers = streamed_model.layers
        # The list has the projections' buffers by size, so sorting both pairs them.
        kept = [
            (index, linear)
            for index in placement.layers_kept(layout)
            for linear in worth_keeping(layers[index], layout.hidden_size)
        ]
        kept.sort(key=lambda pair: pair[1].out_features)
        self._projections: dict[int, Kept] = defaultdict(dict)
        for (index, linear), buffer in zip(kept, sorted(tensors["kept projections"], key=len), strict=True):
            self._projections[index][linear] = buffer.view(placement.pass_tokens, linear.out_features)
        on_host = placement.kept_on_host(layout)
        self._o_proj = {
            index: o_proj(layers[index], layout.hidden_size) for index in on_host if not placement.keeps_attention
        }
        super().__init__(
            "kept output",
            placement.kept_width(layout),
            tensors["kept slots"],
            slot_maker,
            passing=on_host,
            staying=placement.attention_on_device(layout),
            on_host=dict(zip(on_host, tensors["kept on host"], strict=True)),
        )

    @contextmanager
    def writing(self, index: int, *, saving: bool) -> Iterator[Callable[[DeviceMicroBatch], Kept]]:
        """Lends a layer its buffers to fill, even where nothing is saved: without them, it would be compiled again."""
        in_slot = self.create(index) if index in self._slots else None
        yield partial(self._of, index, in_slot)
        if in_slot is not None:
            if saving:
                self.save(index)
            self.release(index)

    @contextmanager
    def reading(self, index: int) -> Iterator[Callable[[DeviceMicroBatch], Kept]]:
        in_slot = self.acquire(index) if index in self._slots else None
        yield partial(self._of, index, in_slot)
        if in_slot is not None:
            self.release(index)

    def _of(self, index: int, in_slot: torch.Tensor | None, micro: DeviceMicroBatch) -> Kept:
        kept: Kept = {projection: micro.tokens_of(buffer) for projection, buffer in self._projections[index].items()}
        if in_slot is not None:
            kept[self._o_proj.get(index) or micro.documents.kept] = micro.tokens_of(in_slot)
        return kept
