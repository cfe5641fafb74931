"""What the planner is given, and what it chooses."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Literal

from megatrain_cli.core.capabilities import Capabilities, DeviceFeatures, Kernel
from megatrain_cli.core.frozen import UNKNOWN_FORMS, FrozenForms
from megatrain_cli.core.layer_kind import LayerKind, Rule
from megatrain_cli.core.layout import ModelLayout, Unit
from megatrain_cli.core.placement import Placement, TeacherPlacement
from megatrain_cli.core.rates import Rates
from megatrain_cli.core.state_format import DEFAULT_FORMAT, StateFormat
from megatrain_cli.core.topology import Topology
from megatrain_cli.plan import default_gpu
from megatrain_cli.plan.measured import Excess

_RULE_KERNELS = {
    Rule.DELTA: Kernel.DELTA_RULE,
    Rule.CHANNEL_DELTA: Kernel.CHANNEL_DELTA_RULE,
    Rule.MAMBA2: Kernel.DECAYED_ATTENTION,
    Rule.MAMBA1: Kernel.SELECTIVE_SCAN,
}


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
    evaluated_tokens: int = 0  # over the whole run, by forward passes alone
    prompts: tuple[int, ...] = ()  # the lengths of those that the round with the most of them samples from
    round_steps: int = 1  # how many steps one round samples for
    least_pass: int = 0  # where several examples must share one
    others_tokens: float = 0.0  # the other ranks', in the average step
    # Entry i is the mean length of the shortest examples, taking enough of them for 1 / 2**i of all tokens.
    short_lengths: tuple[float, ...] = ()

    @property
    def all_tokens(self) -> float:
        return self.tokens + self.others_tokens

    def mean_length(self, share: float = 1.0) -> float:
        """The mean length of the shortest examples that hold this share of the tokens."""
        lengths = self.short_lengths or (self.example_length,)
        return lengths[min(len(lengths) - 1, max(0, math.ceil(-math.log2(share))))]


@dataclass(frozen=True)
class CachedKeys:
    """What one call of attention keeps of each token."""

    number: int  # calls that read the same keys and values have the same
    heads: int
    key_size: int
    value_size: int
    window: int | None = None
    chunk: int | None = None  # a token sees only those of its own run of this many

    @property
    def width(self) -> int:
        return self.heads * (self.key_size + self.value_size)


@dataclass(frozen=True)
class DecodeConfig:
    """How a model generates. The self-check finds the fastest way that is exact.

    The first three say how the plain loop runs it, which also serves where a cache has to wait in RAM.
    """

    attention: Literal["sdpa", "eager"]
    cached: bool
    padding: bool  # prompts of unequal length may share a call
    reference: bool = False
    shards_experts: bool = False  # a layer's experts may travel in groups. Not looked into where they are small
    pages: tuple[tuple[CachedKeys, ...], ...] | None = None  # for each layer. None where only the plain loop is exact
    embeds_on_host: bool = False  # only the embedding's rows in use travel. Not looked into where all weights fit
    why_not_paged: str | None = None

    def costs(self) -> list[str]:
        if self.pages is not None:
            return []
        texts = []
        if self.why_not_paged is not None:
            texts.append(f"This model takes the slower, plain decoding loop, since {self.why_not_paged}.")
        if not self.cached:
            texts.append("At this length the model cannot use a cache exactly, so each token reruns its sequence.")
        elif not self.padding:
            texts.append("Padding changes this model's results, so only prompts of one length share a call.")
        return texts


@dataclass(frozen=True)
class Decoder:
    """What the plan for generating is made from."""

    layout: ModelLayout
    element_bytes: int
    decode_config: DecodeConfig
    max_new_tokens: int
    group_tokens: int  # in one call of a layer, unless a single prompt has more
    frozen: FrozenForms = UNKNOWN_FORMS
    group_size: int = 1  # the prompts come in runs of so many that are the same
    rates: Rates | None = None  # of the card, as far as its name tells
    answer_tokens: int | None = None  # by which plans are compared, where `max_new_tokens` only sizes their memory

    @property
    def assumed_rates(self) -> Rates:
        """What choices are made by. They are never measured: rounding depends on the batches, and must not vary."""
        return self.rates or default_gpu.RATES[self.element_bytes]

    @property
    def state_format(self) -> StateFormat:
        return replace(DEFAULT_FORMAT, frozen=self.frozen)

    def weight_bytes(self, units: Iterable[Unit]) -> int:
        state_format = self.state_format
        return self.element_bytes * sum(state_format.slot_size(unit, self.element_bytes) for unit in units)

    @property
    def cached(self) -> bool:
        return self.decode_config.cached


@dataclass(frozen=True)
class TeacherShape:
    """What a teacher's job does not share with its student's. The fields are as in `Job`."""

    layout: ModelLayout
    frozen: FrozenForms
    eager_attention: bool = False
    model_masks: bool = False
    shards_experts: bool = False
    adds_experts: bool = False


@dataclass(frozen=True, eq=False)  # hashed by identity, which keeps the planner's caches quick
class Job:
    """What the plan for training is made from, and then the engine."""

    layout: ModelLayout
    workload: Workload
    element_bytes: int  # of the arithmetic
    device: DeviceFeatures
    clipping: bool
    compiled: bool = False
    eager_attention: bool = False
    unfused_dropout: bool = False  # of attention scores, outside the attention kernel
    micro_batch_tokens: int | None = None  # None: choose
    only_evaluates: bool = False  # so not even an adapter has moments or a gradient
    saves: bool = False  # a checkpoint or an export
    model_masks: bool = False  # the model's attention runs with its own masks, which may be square
    attention_dropout: bool = False
    balancing: bool = False
    why_not_chunked: str | None = "none is long"  # why no row may be longer than a micro-batch
    shards_vocabulary: bool = False  # the embedding and the head may travel in shards
    shards_experts: bool = False  # a layer's experts may travel in groups
    adds_experts: bool = False  # a layer only adds their output to its own
    scores_first: bool = False  # the objective has the head run twice
    reference_copy: bool = False  # the starting weights are kept, and score every step
    sampling: Decoder | None = None  # each step begins by generating its examples
    passed_through_bytes: int = 0  # of the source's tensors that only go on to the export
    topology: Topology = field(default_factory=Topology)
    state_format: StateFormat = DEFAULT_FORMAT
    eager_experts: bool = False  # they run the model's own code
    measured: Mapping[LayerKind, Excess] = field(default_factory=dict)  # in place of the cost model's guesses
    teacher: TeacherShape | None = None  # it takes each pass forward first, and its head runs beside this one

    @cached_property
    def teacher_job(self) -> "Job":
        teacher = self.teacher
        assert teacher is not None
        return Job(
            teacher.layout,
            self.workload,
            self.element_bytes,
            self.device,
            clipping=True,
            compiled=self.compiled,
            eager_attention=teacher.eager_attention,
            micro_batch_tokens=self.micro_batch_tokens,
            only_evaluates=True,
            model_masks=teacher.model_masks,
            why_not_chunked=self.why_not_chunked,
            shards_vocabulary=self.shards_vocabulary,
            shards_experts=teacher.shards_experts,
            adds_experts=teacher.adds_experts,
            topology=self.topology,
            state_format=replace(DEFAULT_FORMAT, frozen=teacher.frozen),
            eager_experts=self.eager_experts,
        )

    @property
    def with_teacher(self) -> tuple["Job", ...]:
        """This job, and its teacher's if it has one."""
        return (self,) if self.teacher is None else (self, self.teacher_job)

    def teacher_placement(self, placement: Placement) -> Placement:
        """The teacher's own, given its student's. The two share their batches, and cut their heads at the same rows."""
        given = placement.teacher or TeacherPlacement()
        part_size = placement.part_size and placement.part_size // self.head_width * self.teacher_job.head_width
        return Placement(
            placement.pass_tokens,
            placement.micro_batch_tokens,
            placement.head_chunk_tokens,
            resident_layers=given.resident_layers,
            resident_embedding=given.resident_ends and not part_size,
            resident_head=given.resident_ends and not part_size,
            longest_cut_row=placement.longest_cut_row,
            part_size=part_size,
            experts_in_group=given.experts_in_group,
            weights_on_disk=given.weights_on_disk,
            frozen_in_files=given.frozen_in_files,
        )

    @property
    def head_width(self) -> int:
        return next((table.width for table in self.layout.tables if table.is_head), self.layout.hidden_size)

    @cached_property
    def capabilities(self) -> Capabilities:
        plain = not (self.eager_attention or self.attention_dropout or self.model_masks)
        plain = plain and not any(map(self.selects_keys, self.layout.layers_by_kind))
        return Capabilities.resolve(self.device, self.layout, self.element_bytes, plain_attention=plain)

    @cached_property
    def state_bytes(self) -> int:
        return sum(self.state_format.state_bytes(unit, self.element_bytes) for unit in self.layout.units)

    def frozen_bytes(self, unit: Unit) -> int:
        return self.state_format.frozen.byte_count(unit, self.element_bytes)

    def link_size(self, unit: Unit) -> int:
        """A unit's size on the link, in values of the arithmetic's dtype."""
        return unit.vectors_end + self.state_format.frozen.uploaded_size(unit, self.element_bytes)

    @cached_property
    def link_size_before(self) -> tuple[int, ...]:
        """As the layout's `size_before`."""
        calls_of = self.layout.calls_of
        calls = enumerate(self.layout.layers)
        return tuple(
            accumulate((self.link_size(unit) if calls_of[unit][0] == index else 0 for index, unit in calls), initial=0)
        )

    def streamed_size(self, placement: Placement) -> int:
        """The size on the link of all the units that cross it."""
        ends = sum(map(self.link_size, placement.streamed_ends(self.layout)))
        return ends + self.link_size_of_layers(placement, placement.resident_layers, len(self.layout.layers))

    def link_size_of_layers(self, placement: Placement, start: int, stop: int) -> int:
        """The size on the link of the units that are first called among these layers, none of which is resident."""
        size = self.link_size_before[stop] - self.link_size_before[start]
        trained = self.layout.trained_size_before
        return size - (trained[stop] - trained[start]) if placement.resident_adapters else size

    @property
    def scoring_passes(self) -> float:
        """The average step's forward passes for log-probabilities: the reference's, and those as a round sampled."""
        as_sampled = 1 - 1 / self.workload.round_steps  # a round's first step needs none
        return as_sampled + 1 if self.reference_copy else as_sampled

    @property
    def keeps_attention_scores(self) -> bool:
        # Sinks run the kernels whose output can be kept. Without those they need flex attention, as a soft-cap does.
        has_flex = self.compiled and Kernel.FLEX_ATTENTION in self.capabilities.kernels
        unfused_edits = self.layout.edits_scores and not (has_flex or self.capabilities.can_keep_attention)
        return self.eager_attention or self.unfused_dropout or unfused_edits

    @property
    def chunks_sequences(self) -> bool:
        return self.why_not_chunked is None

    @property
    def layers_compiled(self) -> bool:
        return self.compiled and not self.capabilities.uncompiled_layers

    def compiles(self, kind: LayerKind) -> bool:
        return self.compiled and self.capabilities.uncompiled_layers.isdisjoint(self.layout.layers_by_kind[kind])

    def groups_experts(self, kind: LayerKind) -> bool:
        """Whether such a layer has experts that run in megatrain's grouped matmuls."""
        return kind.experts is not None and kind.experts.grouped and not self.eager_experts

    def has_experts_kernel(self, kind: LayerKind) -> bool:
        return self.groups_experts(kind) and Kernel.EXPERTS in self.capabilities.kernels

    def selects_keys(self, kind: LayerKind) -> bool:
        """Whether such a layer has sparse attention, and some example is long enough for that to leave keys out."""
        length = None if kind.attention is None else kind.attention.dense_length
        return length is not None and self.workload.longest_example > length

    def runs_our_mixer(self, kind: LayerKind) -> bool:
        """Whether such a layer has a convolution or a recurrence that megatrain runs in place of the model's own."""
        return self.layout.carried_sizes[self.layout.layers_by_kind[kind][0]] > 0

    def has_rule_kernel(self, kind: LayerKind) -> bool:
        kernel = None if kind.recurrence is None else _RULE_KERNELS[kind.recurrence.rule]
        return kernel in self.capabilities.kernels and self.runs_our_mixer(kind)

    def excess_of(self, kind: LayerKind, *, stubbed: bool) -> Excess | None:
        """What a measurement adds to such a layer. With `stubbed`, its experts run elsewhere."""
        excess = self.measured.get(kind)
        return None if stubbed and excess is not None and excess.is_of_experts else excess

    def input_bytes(self, tokens: int) -> int:
        """The size of a layer's input."""
        return tokens * self.layout.widths.state * self.element_bytes

    def splits_steps(self, placement: Placement) -> bool:
        return placement.pass_tokens < self.workload.most_tokens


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
    reads_files: bool = False  # frozen matrices may stay in the source's files. The planner sets it

    @property
    def spills(self) -> bool:
        """Whether what RAM has no room for can go anywhere."""
        return self.disk_bytes > 0 or self.reads_files

    @property
    def device_is_ram(self) -> bool:
        return self.unified or not self.on_gpu


@dataclass(frozen=True)
class Plan:
    """A placement, and the memory that it takes."""

    placement: Placement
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
