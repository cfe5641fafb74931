"""The outputs of the last layers' projections and attention, kept through a walk so that the recompute skips them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from megatrain_cli.core.placement import Placement
from megatrain_cli.engine.activations.saved_tensors import SavedTensors
from megatrain_cli.engine.device_batch import DeviceMicroBatch
from megatrain_cli.engine.slots import Slot
from megatrain_cli.hardware.copy_engine import CopyEngine
from megatrain_cli.hardware.memory.host import HostMemory
from megatrain_cli.models.ops.linear import Kept, o_proj, worth_keeping
from megatrain_cli.models.streamed import StreamedModel

KeptFor = Callable[[DeviceMicroBatch], Kept]


class KeptOutputs:
    """Allocated once: tensors that came and went among a layer's short-lived ones would leave holes."""

    def __init__(
        self,
        streamed_model: StreamedModel,
        placement: Placement,
        dtype: torch.dtype,
        device: torch.device,
        memory: HostMemory,
        link: CopyEngine,
        new_slot: Callable[[int], Slot],
    ) -> None:
        layout = streamed_model.layout
        tokens = placement.pass_tokens
        self._projections = {
            index: {
                projection: torch.empty(tokens, projection.out_features, dtype=dtype, device=device)
                for projection in worth_keeping(streamed_model.layers[index], layout.hidden_size)
            }
            for index in placement.layers_kept(layout)
        }
        on_host = placement.kept_on_host(layout)
        width = placement.kept_width(layout)
        self._o_proj = {
            index: o_proj(streamed_model.layers[index], layout.hidden_size)
            for index in on_host
            if not placement.keeps_attention
        }
        self._in_slots = SavedTensors(
            "kept output",
            passing=on_host,
            staying=placement.attention_on_device(layout),
            on_host={index: memory.zeros(tokens * width, dtype, pin_from=0) for index in on_host},
            most_tokens=tokens,
            width=width,
            link=link,
            new_slot=new_slot,
        )

    def begin_pass(self, tokens: int) -> None:
        self._in_slots.begin_pass(tokens)

    @contextmanager
    def writing(self, index: int, *, saving: bool) -> Iterator[KeptFor]:
        """The buffers are filled even where nothing is saved: without them, the layer would be compiled again."""
        in_slot = self._in_slots.create(index) if index in self._in_slots else None
        yield partial(self._of, index, in_slot)
        if in_slot is not None:
            if saving:
                self._in_slots.save(index)
            self._in_slots.release(index)

    def prefetch(self, index: int) -> None:
        self._in_slots.prefetch(index)

    @contextmanager
    def reading(self, index: int) -> Iterator[KeptFor]:
        in_slot = self._in_slots.acquire(index) if index in self._in_slots else None
        yield partial(self._of, index, in_slot)
        if in_slot is not None:
            self._in_slots.release(index)

    def _of(self, index: int, in_slot: torch.Tensor | None, micro: DeviceMicroBatch) -> Kept:
        kept: Kept = {
            projection: micro.tokens_of(buffer) for projection, buffer in self._projections.get(index, {}).items()
        }
        if in_slot is not None:
            kept[self._o_proj.get(index) or micro.documents.kept] = micro.tokens_of(in_slot)
        return kept
