"""What the planner chooses and the engine follows: batch sizes, and where state and activations live."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass

from megatrain_cli.core.buffers import Tier
from megatrain_cli.core.layout import ModelLayout, Unit


@dataclass(frozen=True)
class TeacherPlacement:
    """Where a teacher's weights live, in the terms of `Placement`. Its batches and its shards follow the student's."""

    resident_layers: int = 0
    resident_ends: bool = False
    experts_in_group: int = 0
    frozen_in_files: int = 0
    weights_on_disk: int = 0


@dataclass(frozen=True)
class Placement:
    """The fields are in users' JSON, `pass_tokens` as `walk_tokens`. To keep is selective activation checkpointing."""

    pass_tokens: int  # a larger step is split into several passes through the model
    micro_batch_tokens: int = 0
    head_chunk_tokens: int = 0
    layers_saved_on_host: int = 0  # the first layers, whose inputs backward needs last
    # Units whose state lives on the device. The first layers, since the host can update the rest while those compute.
    resident_layers: int = 0
    resident_embedding: bool = False
    resident_head: bool = False  # not read where the head is tied to the embedding
    resident_adapters: bool = False  # so does what trains in the other layers, of which only the frozen matrices travel
    kept_layers: int = 0  # the last layers, whose projections' outputs stay on the device in place of being recomputed
    keeps_attention: bool = False  # so does their attention's
    # The layers before those, which keep one output on the host: attention's, or else o_proj's.
    layers_kept_on_host: int = 0
    longest_cut_row: int = 0  # for sequence chunking, where some rows are longer than a micro-batch
    part_size: int = 0  # of the vocabulary shards, if the embedding and the head travel so. Neither is resident then
    experts_in_group: int = 0  # if the experts of the layers that are not resident travel in groups
    # For the caches and the weights held while sampling: on the device, in turn with the activations, and in RAM.
    sampling_bytes: int = 0
    sampling_host_bytes: int = 0
    # Numbers of the `coldest_units`. A gradient lives where its weights do.
    moments_on_disk: int = 0
    weights_on_disk: int = 0
    frozen_in_files: int = 0  # whose frozen matrices stay in the source's files, wherever the rest of them lies
    rereads_moments: bool = False  # those on disk are written in a second pass, as those in RAM are with clipping
    teacher: TeacherPlacement | None = None

    def layers_kept(self, layout: ModelLayout) -> range:
        return layout.backward_layers[max(0, len(layout.backward_layers) - self.kept_layers) :]

    def kept_on_host(self, layout: ModelLayout) -> tuple[int, ...]:
        layers = layout.layers_to_keep_attention if self.keeps_attention else layout.layers_to_keep_o_proj
        stop = bisect_left(layers, len(layout.layers) - self.kept_layers)
        return layers[max(0, stop - self.layers_kept_on_host) : stop]

    def attention_on_device(self, layout: ModelLayout) -> tuple[int, ...]:
        layers = layout.layers_to_keep_attention if self.keeps_attention else ()
        return layers[bisect_left(layers, len(layout.layers) - self.kept_layers) :]

    def kept_width(self, layout: ModelLayout) -> int:
        """The values for one token in each output that is kept on the host, or attention's on the device."""
        return layout.kept_attention_width if self.keeps_attention else layout.hidden_size

    def kept_projections(self, layout: ModelLayout) -> Counter[tuple[int, int]]:
        """The shapes of the projections whose outputs are kept on the device, with how many there are of each."""
        return layout.keepable_in_last[len(self.layers_kept(layout))]

    def inputs_on_host(self, layout: ModelLayout) -> range:
        """The layers whose inputs wait on the host. Earlier ones are not saved, since backward never comes to them."""
        start = layout.backward_layers.start
        return range(start, max(start, self.layers_saved_on_host))

    def resident_ends(self, layout: ModelLayout) -> tuple[Unit, ...]:
        embedding = (layout.embedding,) if self.resident_embedding else ()
        return (*embedding, layout.head) if self.resident_head and not layout.tied else embedding

    def streamed_ends(self, layout: ModelLayout) -> tuple[Unit, ...]:
        embedding = () if self.resident_embedding else (layout.embedding,)
        return embedding if self.resident_head or layout.tied else (*embedding, layout.head)

    def resident_units(self, layout: ModelLayout) -> set[Unit]:
        return {*self.resident_ends(layout), *layout.layers[: self.resident_layers]}

    def coldest_units(self, layout: ModelLayout) -> tuple[Unit, ...]:
        """Those off the device, in the order in which they go to disk: from the one that a forward pass needs last."""
        embedding = () if self.resident_embedding else (layout.embedding,)
        head = () if self.resident_head or layout.tied else (layout.head,)
        return head + layout.layers_first_called_from[self.resident_layers][::-1] + layout.host_units + embedding

    def resident_size(self, layout: ModelLayout) -> int:
        whole = layout.size_before[self.resident_layers] + sum(unit.size for unit in self.resident_ends(layout))
        return whole + self._resident_adapter_size(layout)

    def resident_trained_size(self, layout: ModelLayout) -> int:
        ends = sum(unit.trained_size for unit in self.resident_ends(layout))
        return layout.trained_size_before[self.resident_layers] + ends + self._resident_adapter_size(layout)

    def _resident_adapter_size(self, layout: ModelLayout) -> int:
        before = layout.trained_size_before
        return before[-1] - before[self.resident_layers] if self.resident_adapters else 0

    def has_resident_adapters(self, layout: ModelLayout, unit: Unit) -> bool:
        """Whether all but the unit's frozen matrices lives on the device, whatever `tier_of` says."""
        return self.resident_adapters and unit in layout.calls_of

    def tier_of(self, layout: ModelLayout, unit: Unit, on_disk: int) -> Tier:
        """Where one kind of a unit's state lies, given `weights_on_disk` or `moments_on_disk`."""
        coldest = self.coldest_units(layout)
        if unit not in coldest:
            return "device"
        return "disk" if unit in coldest[:on_disk] else "host"

    def units_in_files(self, layout: ModelLayout) -> tuple[Unit, ...]:
        return self.coldest_units(layout)[: self.frozen_in_files] if self.frozen_in_files else ()

    @property
    def reads_files(self) -> bool:
        """Whether a pass reads the source's files, or the teacher's."""
        return self.frozen_in_files > 0 or (self.teacher is not None and self.teacher.frozen_in_files > 0)

    @property
    def uses_disk(self) -> bool:
        return self.moments_on_disk > 0 or self.weights_on_disk > 0
