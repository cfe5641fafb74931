"""What the planner chooses and the engine follows: batch sizes, and where state and activations live."""

from bisect import bisect_left
from dataclasses import dataclass

from megatrain_cli.core.layout import ModelLayout, Unit
from megatrain_cli.core.vocabulary_shards import EndSizes, end_sizes


@dataclass(frozen=True)
class Placement:
    pass_tokens: int  # a larger step is split into several walks through the model
    micro_batch_tokens: int
    head_chunk_tokens: int
    layers_saved_on_host: int  # the first layers, whose inputs backward needs last
    # Units whose state lives on the device. The first layers, since the host can update the rest while those compute.
    resident_layers: int
    resident_embedding: bool
    resident_head: bool  # not read where the head is tied to the embedding
    kept_layers: int = 0  # the last layers, whose projections' outputs stay on the device in place of being recomputed
    keeps_attention: bool = False  # so does their attention's
    # The layers before those, which keep one output on the host: attention's, or else the dearest projection's.
    layers_kept_on_host: int = 0
    longest_cut_row: int = 0  # where some are longer than a micro-batch
    part_size: int = 0  # of the parts in which the embedding and the head travel, if they do. Neither is resident then
    # For the caches and the weights held while sampling: on the device, in turn with the activations, and in RAM.
    sampling_bytes: int = 0
    sampling_host_bytes: int = 0
    # Numbers of units, counted from the one that a forward walk needs last. A gradient lives where its weights do.
    moments_on_disk: int = 0
    weights_on_disk: int = 0
    rereads_moments: bool = False  # those on disk are written in a second pass, as those in RAM are with clipping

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
        """What each layer of those two kinds keeps for one token."""
        return layout.kept_attention_width if self.keeps_attention else layout.hidden_size

    def kept_sizes(self, layout: ModelLayout) -> tuple[int, int]:
        """Of the projections kept on the device: their outputs for one token, and their weights."""
        shapes = layout.keepable_in_last[len(self.layers_kept(layout))].items()
        return sum(count * shape[0] for shape, count in shapes), sum(count * a * b for (a, b), count in shapes)

    def inputs_on_host(self, layout: ModelLayout) -> range:
        """Those before these are not saved at all, since backward never comes to them."""
        start = layout.backward_layers.start
        return range(start, max(start, self.layers_saved_on_host))

    def resident_ends(self, layout: ModelLayout) -> list[Unit]:
        return [layout.embedding] * self.resident_embedding + [layout.head] * (self.resident_head and not layout.tied)

    def resident_units(self, layout: ModelLayout) -> set[Unit]:
        return {*self.resident_ends(layout), *layout.layers[: self.resident_layers]}

    def resident_size(self, layout: ModelLayout) -> int:
        return layout.size_before[self.resident_layers] + sum(unit.size for unit in self.resident_ends(layout))

    def resident_trained_size(self, layout: ModelLayout) -> int:
        ends = sum(unit.trained_size for unit in self.resident_ends(layout))
        return layout.trained_size_before[self.resident_layers] + ends

    def streamed_ends(self, layout: ModelLayout) -> list[Unit]:
        return [unit for unit in layout.ends if unit not in self.resident_ends(layout)]

    def end_sizes(self, layout: ModelLayout) -> EndSizes:
        return end_sizes(layout, tuple(self.streamed_ends(layout)), self.part_size)

    def coldest_units(self, layout: ModelLayout) -> list[Unit]:
        """Those off the device, in the order in which they go to disk."""
        ends = self.streamed_ends(layout)
        layers = layout.layers[self.resident_layers :]
        head = [layout.head] * (layout.head in ends and not layout.tied)
        return [*head, *reversed(layers), *[layout.embedding] * (layout.embedding in ends)]

    def units_with_moments_on_disk(self, layout: ModelLayout) -> list[Unit]:
        return self.coldest_units(layout)[: self.moments_on_disk] if self.moments_on_disk else []

    def units_with_weights_on_disk(self, layout: ModelLayout) -> list[Unit]:
        return self.coldest_units(layout)[: self.weights_on_disk] if self.weights_on_disk else []
