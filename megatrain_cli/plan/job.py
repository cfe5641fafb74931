"""What the planner is given, and what it chooses."""

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Literal

from megatrain_cli.plan.layout import ModelLayout, Unit
from megatrain_cli.plan.parts import EndSizes, end_sizes
from megatrain_cli.plan.team import Team


@dataclass(frozen=True)
class Workload:
    """The steps of a run, for its busiest rank. The largest decides the memory, and the average the time."""

    most_tokens: int  # in any step, padding included
    most_padded: int  # padding makes a step at most this many times larger
    longest_example: int
    tokens: float  # in the average step
    epoch_tokens: int
    trained_share: float
    example_length: float  # of the example that the average token is in
    whole_rows: bool  # nearly every example has the greatest length
    evaluated_tokens: int = 0  # over the whole run, by forward walks alone
    prompts: tuple[int, ...] = ()  # the lengths of those that the step with the most of them samples from
    least_walk: int = 0  # where several examples must share one
    others_tokens: float = 0.0  # the other ranks', in the average step

    @property
    def all_tokens(self) -> float:
        return self.tokens + self.others_tokens


@dataclass(frozen=True)
class Decoding:
    """How a model generates. The self-check finds the fastest way that is exact."""

    attention: Literal["sdpa", "eager"]
    cached: bool
    padding: bool  # prompts of unequal length may share a call
    reference: bool = False

    def costs(self) -> list[str]:
        if not self.cached:
            return ["At this length the model cannot use a cache exactly, so each token reruns its sequence, slowly."]
        return ["Padding changes this model's results, so only prompts of one length share a call."] * (
            not self.padding
        )


@dataclass(frozen=True)
class Decoder:
    layout: ModelLayout
    element_bytes: int
    way: Decoding
    max_new_tokens: int
    group_tokens: int  # in one call of a layer, unless a single prompt has more

    @property
    def cached(self) -> bool:
        return self.way.cached


@dataclass(frozen=True)
class Job:
    layout: ModelLayout
    workload: Workload
    element_bytes: int  # of the arithmetic
    native_bf16: bool
    clipping: bool
    compiled: bool
    eager_attention: bool
    unfused_dropout: bool  # of attention scores, outside the attention kernel
    micro_batch_tokens: int | None  # None: choose
    saves: bool  # a checkpoint or an export
    own_masks: bool = False  # the model's attention runs with its own masks, which may be square
    attention_dropout: bool = False
    balancing: bool = False
    why_whole: str | None = "none is long"  # why no row may be longer than a micro-batch
    dividing: bool = False  # the embedding and the head may travel in parts
    previews: bool = False  # the objective has the head run twice
    reference_copy: bool = False  # the starting weights are kept, and score every step
    sampling: Decoder | None = None  # each step begins by generating its examples
    direct_sums: bool = True  # the device has a matmul that adds to an fp32 sum
    passed_through_bytes: int = 0  # of the source's tensors that only go on to the export
    team: Team = field(default_factory=Team)

    @property
    def keeps_attention_scores(self) -> bool:
        return self.eager_attention or self.unfused_dropout or (self.layout.edits_scores and not self.compiled)

    @property
    def cutting(self) -> bool:
        return self.why_whole is None

    @property
    def has_flash(self) -> bool:
        head_size = self.layout.widths.query / self.layout.attention_heads
        return self.element_bytes == 2 and self.native_bf16 and head_size % 8 == 0 and head_size <= 256

    @property
    def can_keep_attention(self) -> bool:
        """On a GPU it takes a flash kernel."""
        special = self.eager_attention or self.attention_dropout or self.own_masks or self.layout.edits_scores
        return self.has_flash and not special

    @property
    def layers_compiled(self) -> bool:
        return self.compiled and not self.layout.widths.recurrent

    def splits_steps(self, placement: "Placement") -> bool:
        return placement.walk_tokens < self.workload.most_tokens


@dataclass(frozen=True)
class Budgets:
    """Limits for the whole process, and what it holds already. On the CPU, the device's bytes are RAM too.

    With several ranks, the device's are for each, and the host's for all of a machine together.
    """

    on_gpu: bool
    device_bytes: int
    device_bytes_in_use: int
    host_bytes: int
    host_bytes_in_use: int
    cores: int
    device_reserve: int = 0
    disk_bytes: int = 0  # the room for state in resources.disk_dir
    disk_note: str = ""  # how that comes about, if one is set
    unified: bool = False  # the GPU has no memory but the machine's RAM

    @property
    def device_is_ram(self) -> bool:
        return self.unified or not self.on_gpu


@dataclass(frozen=True)
class LinkRates:
    h2d_gb_per_s: float
    d2h_gb_per_s: float
    duplex_gb_per_s: float  # each way, while both are busy


@dataclass(frozen=True)
class DiskRates:
    write_gb_per_s: float
    read_gb_per_s: float


@dataclass(frozen=True)
class ExchangeRates:
    """Each way. None where nothing goes that way."""

    gpu_link_gb_per_s: float | None  # for each GPU, to the others of its machine
    # For each machine: of gradients, from GPU to GPU, and of weights, from RAM to RAM.
    network_gb_per_s: float | None
    weights_gb_per_s: float | None


@dataclass(frozen=True)
class Rates:
    """What the time of a step depends on. The CPU has no link."""

    link: LinkRates | None
    matmul_tflops: float
    device_copy_gb_per_s: float
    launch_seconds: float  # the host's, for one trivial kernel
    optimizer_gparams_per_second: float
    optimizer_gparams_per_second_link_busy: float
    disk: DiskRates | None = None  # of resources.disk_dir, where state goes there
    exchange: ExchangeRates | None = None


@dataclass(frozen=True)
class Placement:
    walk_tokens: int  # a larger step is split into several walks through the model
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
        layers = layout.layers_to_keep_attention if self.keeps_attention else layout.layers_to_keep_dearest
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
        return layout.keepable_in_last[len(self.layers_kept(layout))]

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
        ends, layers = self.streamed_ends(layout), layout.layers[self.resident_layers :]
        head = [layout.head] * (layout.head in ends and not layout.tied)
        return [*head, *reversed(layers), *[layout.embedding] * (layout.embedding in ends)]

    def units_with_moments_on_disk(self, layout: ModelLayout) -> list[Unit]:
        return self.coldest_units(layout)[: self.moments_on_disk] if self.moments_on_disk else []

    def units_with_weights_on_disk(self, layout: ModelLayout) -> list[Unit]:
        return self.coldest_units(layout)[: self.weights_on_disk] if self.weights_on_disk else []


@dataclass(frozen=True)
class Plan:
    placement: Placement
    step_tokens: int
    fits: bool
    # Bytes by purpose, at the run's peak.
    device_memory: dict[str, int]
    host_memory: dict[str, int]
    disk_memory: dict[str, int] = field(default_factory=dict)

    @property
    def device_bytes(self) -> int:
        return sum(self.device_memory.values())

    @property
    def host_bytes(self) -> int:
        return sum(self.host_memory.values())

    @property
    def disk_bytes(self) -> int:
        return sum(self.disk_memory.values())

    @property
    def splits_steps(self) -> bool:
        return self.placement.walk_tokens < self.step_tokens
