"""What is settled before a run is planned: the model's shape, the data, the device and the precision."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray

from megatrain_cli.checkpoint.export_index import ExportIndex
from megatrain_cli.checkpoint.lora.merge import merged
from megatrain_cli.checkpoint.source_weights import SourceWeights
from megatrain_cli.core.buffers import SHARD_SIZE, SHORTEST_CUT
from megatrain_cli.core.expert_groups import group_choices
from megatrain_cli.core.layout import ModelLayout
from megatrain_cli.core.topology import Topology
from megatrain_cli.data.history import SavedData
from megatrain_cli.data.load import Data, load_data
from megatrain_cli.data.order import StepOrder
from megatrain_cli.data.steps import item_lengths, longest_sequence, measure_steps, warn_of_few_steps
from megatrain_cli.data.tokenizer.export import with_faithful_tokenizer
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.errors import InputError
from megatrain_cli.events import Notice, Report, timed
from megatrain_cli.generation.stopping import StopTokens
from megatrain_cli.hardware.device import Device
from megatrain_cli.models.build import build_on_meta
from megatrain_cli.models.config_settings import reach_of, without_dropout
from megatrain_cli.models.execution import ExecutionConfig
from megatrain_cli.models.lora.transform import Lora
from megatrain_cli.models.source.config import ModelSource
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.models.transforms import Transform, choose_transforms, lora_among
from megatrain_cli.objectives.rewards.scoring import Rewards
from megatrain_cli.objectives.rollouts import Sampling
from megatrain_cli.optim.schedule import warn_of_no_peak
from megatrain_cli.plan.generation.batches import group_tokens_of
from megatrain_cli.plan.job import Decoder, Workload
from megatrain_cli.recipe.schema import Recipe
from megatrain_cli.run_folder.records import Amendment
from megatrain_cli.selfcheck.check import Request, choose_execution
from megatrain_cli.selfcheck.decoding import choose_decoding
from megatrain_cli.selfcheck.kept_results import checked_once
from megatrain_cli.setup.fp8 import check_device_has_fp8, check_model_takes_fp8
from megatrain_cli.setup.inputs import open_inputs
from megatrain_cli.setup.model_weights import index_by_config, open_weights
from megatrain_cli.setup.starting_adapter import StartingAdapter
from megatrain_cli.setup.stop_ids import auxiliary_files_with_stop_ids
from megatrain_cli.setup.teacher import Teacher, find_teacher
from megatrain_cli.setup.teacher_pairing import (
    check_tokenizers,
    set_up_teacher,
    warn_of_another_template,
    with_teachers_stop_ids,
)

Precision = Literal["bf16", "fp32", "fp8"]
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32, "fp8": torch.bfloat16}  # fp8 changes only the layers' matmuls


@dataclass(frozen=True, kw_only=True)
class Setup:
    """A recipe, resolved against its model, its data and this machine."""

    recipe: Recipe
    source: ModelSource
    adapter: StartingAdapter | None  # the one that the run starts from
    auxiliary_files: dict[str, bytes]  # the files beside the trained weights
    request: Request  # what the self-check was asked
    streamed_model: StreamedModel
    data: Data
    device: Device
    precision: Precision
    order: StepOrder
    total_steps: int
    workload: Workload
    ranks: Ranks
    topology: Topology  # that of the ranks, or the one that `profile` is to project
    sampling: Sampling | None  # where the objective samples
    teacher: Teacher | None = None
    amendments: tuple[Amendment, ...] = ()  # the run's, with any that this start makes

    @property
    def layout(self) -> ModelLayout:
        return self.streamed_model.layout

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.precision]

    @property
    def is_lora(self) -> bool:
        return self.recipe.lora.rank is not None

    @property
    def export_dtype(self) -> str:
        """The value of output.dtype that applies. It stays `auto` where each tensor keeps its dtype in the source."""
        setting = self.recipe.output.dtype
        # fp32 arithmetic learns with updates that are too small for a narrower dtype to hold. A merge measures that.
        return "fp32" if setting == "auto" and self.precision == "fp32" and not self.is_lora else setting

    @property
    def saves(self) -> bool:
        output = self.recipe.output
        return output.export or self.recipe.wants_best or (output.checkpoint_every or output.export_every) is not None

    def best_dtype(self, export_index: ExportIndex) -> str | None:
        """That of best/, which holds the weights as its evaluation saw them. None keeps each tensor's own."""
        if self.precision == "fp32":
            return "F32"
        return None if export_index.main_dtype() == "BF16" else "BF16"

    @property
    def held_out_fingerprint(self) -> str | None:
        return None if self.data.held_out is None else self.data.held_out.summary.fingerprint

    @property
    def amended_after(self) -> int:
        """The last step before the latest amendment, or 0."""
        return self.amendments[-1]["step"] if self.amendments else 0

    def exports_after(self, step: int) -> bool:
        every = self.recipe.output.export_every
        return every is not None and step > 0 and self.order.is_due(every, step)

    def evaluates_after(self, step: int) -> bool:
        every = self.recipe.train.eval_every or self.total_steps
        return self.data.held_out is not None and (self.order.is_due(every, step) or step == self.total_steps)

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        """The lengths of each training row's sequences, as `item_lengths` gives them."""
        return item_lengths(self.data.train, self.recipe.objective)

    def open_weights(self) -> SourceWeights:
        """What the run loads as the model's own weights. Only LoRA keeps a starting adapter apart from them."""
        base = open_weights(self.source, self.streamed_model, self.recipe.model, is_base=self.is_lora)
        return merged(base, self.adapter.changes) if self.adapter and not self.is_lora else base

    def as_started(self, weights: SourceWeights) -> SourceWeights:
        """The result of `open_weights`, with any starting adapter merged in."""
        return merged(weights, self.adapter.changes) if self.adapter and self.is_lora else weights

    def checkpoint_index(self, export_index: ExportIndex) -> ExportIndex:
        return ExportIndex.of_trained(self.layout) if self.is_lora else export_index

    def decoder(self, on_gpu: bool) -> Decoder:
        assert self.sampling is not None
        return Decoder(
            self.layout,
            self.dtype.itemsize,
            self.sampling.decode_config,
            self.recipe.objective.max_new_tokens,
            group_tokens_of(self.recipe.resources.micro_batch_tokens, on_gpu),
            group_size=self.recipe.objective.completions_per_prompt,
        )

    def export_index_by_config(self) -> ExportIndex:
        return index_by_config(self.source, self.streamed_model, self.recipe.model)

    def expected_export_index(self) -> ExportIndex:
        """What the model's files hold, as far as that is known without a download.

        A config may name another dtype than the files have, and the room for frozen weights depends on it.
        """
        settings = self.recipe.model
        if (settings.freeze or self.is_lora) and settings.init == "pretrained" and self.source.hub_id is None:
            with suppress(InputError):  # `profile` needs no weights, and loading names what is wrong with them
                return ExportIndex.of(self.open_weights())
        return self.export_index_by_config()

    @property
    def compile(self) -> bool | Literal["auto"]:
        wanted = self.recipe.resources.compile
        return False if wanted == "auto" and not self.device.is_gpu else wanted


def set_up(
    recipe: Recipe,
    device: Device,
    report: Report,
    settled_precision: Precision | None,
    ranks: Ranks,
    topology: Topology,
    *,
    training: bool = False,
    saved: SavedData | None = None,
) -> Setup:
    """Reads the config and the data, and runs the self-check. No weights are loaded.

    `settled_precision` is what `auto` stands for, where that is decided already. `open_inputs` explains `training`.
    """
    if recipe.train.precision == "fp8":
        check_device_has_fp8(device)
    with ranks.fetching():
        recipe, source = open_inputs(recipe, report, training=training)
        adapter = StartingAdapter.of(source) if source.adapter and recipe.model.init == "pretrained" else None
        recipe, teaching = find_teacher(recipe, report)
    if teaching is not None:
        check_tokenizers(source, teaching.source, report)
    if adapter is not None:
        recipe = adapter.settle(recipe, report)
    objective = recipe.objective
    if not objective.spec.is_language_modeling:  # the export keeps its dropout
        source = replace(source, config=without_dropout(source.config))
    transforms = choose_transforms(recipe.model, source.config, recipe.lora)
    if adapter is not None and (lora := lora_among(transforms)):
        transforms = (adapter.complete(lora, recipe.lora),)
    layout = StreamedModel(source.config, torch.device("cpu"), ExecutionConfig(transforms=transforms)).layout
    precision = recipe.train.precision
    if precision == "auto":
        if settled_precision == "fp8":  # a run in fp8 goes on only if its recipe still asks for that
            settled_precision = None
        precision = settled_precision or native_precision(device, report)
    with ranks.fetching():
        data = load_data(recipe, source.tokenizer_folder, layout.vocab_size, report, reach_of(source.config), saved)
    request = request_for(recipe, data, layout, precision, transforms)
    keeps_eos = recipe.model.add_tokens is False
    auxiliary_files = auxiliary_files_with_stop_ids(source, recipe.data, data.train, report, keeps_eos=keeps_eos)
    if teaching is not None:
        warn_of_another_template(source, teaching.source, recipe.data, data.train, report)
        auxiliary_files = with_teachers_stop_ids(auxiliary_files, source, teaching.source, report)
    auxiliary_files = with_faithful_tokenizer(auxiliary_files, source.tokenizer_folder, source.with_code, report)
    sampling = None
    if objective.spec.samples:
        sampling = _set_up_sampling(recipe, source, auxiliary_files, data, request, report)
    with timed(report, "Checking the model"):
        # Rewards are the user's code. On the CPU, the plan counts on the libraries that the check has loaded.
        if device.is_gpu and sampling is None:
            execution = checked_once(choose_execution, source.config, layout, request)
        else:
            execution = choose_execution(source.config, layout, request)
    execution = replace(execution, balancing=execution.balancing and objective.spec.is_language_modeling)
    for text in execution.costs(asked_for_packing=recipe.data.packing):
        report(Notice(text))
    teacher = None
    if teaching is not None:
        student = source.config, layout, execution
        teacher, execution = set_up_teacher(teaching, student, request, data, device.torch, report)
    if lora := lora_among(execution.transforms):
        _announce_adapters(lora, source, layout, report)
    streamed_model = StreamedModel(source.config, device.torch, execution)
    if execution.fp8:
        check_model_takes_fp8(streamed_model.layout, report)
    order, workload = measure_steps(data, recipe, execution.packing, topology.size)
    if warning := warn_of_few_steps(recipe, order, workload):
        report(Notice(warning, warning=True))
    if warning := warn_of_no_peak(recipe.optimizer, order.total_steps):
        report(Notice(warning, warning=True))
    return Setup(
        recipe=recipe,
        source=source,
        adapter=adapter,
        auxiliary_files=auxiliary_files,
        request=replace(request, transforms=execution.transforms),
        streamed_model=streamed_model,
        data=data,
        device=device,
        precision=precision,
        order=order,
        total_steps=order.total_steps,
        workload=workload,
        ranks=ranks,
        topology=topology,
        sampling=sampling,
        teacher=teacher,
    )


def request_for(
    recipe: Recipe, data: Data, layout: ModelLayout, precision: Precision, transforms: tuple[Transform, ...]
) -> Request:
    """What to ask the self-check."""
    longest = longest_sequence(data, recipe.objective)
    micro_batch = recipe.resources.micro_batch_tokens
    return Request(
        longest,
        recipe.data.packing,
        recipe.model.attention == "eager",
        DTYPES[precision],
        chunks_sequences=longest > (SHORTEST_CUT if micro_batch == "auto" else min(micro_batch, SHORTEST_CUT)),
        shards_vocabulary=any(table.height * table.width > SHARD_SIZE for table in layout.tables),
        transforms=transforms,
        shards_experts=bool(group_choices(layout)),
        fp8=precision == "fp8",
    )


def _announce_adapters(lora: Lora, source: ModelSource, layout: ModelLayout, report: Report) -> None:
    """Checks the recipe's patterns again, now that the self-check has shown what text passes through."""
    model = build_on_meta(source.config)
    lora.check(model, {name for unit in layout.units for tensor in unit.trained_tensors for name in tensor.names})
    for text in lora.notices(model):
        report(Notice(text))


def _set_up_sampling(
    recipe: Recipe, source: ModelSource, auxiliary_files: dict[str, bytes], data: Data, request: Request, report: Report
) -> Sampling:
    stop_tokens = StopTokens(source, auxiliary_files)
    column_names = {name for split in data.splits for name in split.summary.column_names}
    rewards = Rewards(recipe.objective.rewards, column_names, stop_tokens)
    rewards.check(split.prompt_row(index) for split in data.splits for index in range(len(split)))
    with timed(report, "Checking the model's sampling"):
        decode_config = choose_decoding(source.config, request)
    for text in decode_config.costs():
        report(Notice(text))
    return Sampling(decode_config, stop_tokens, rewards)


def native_precision(device: Device, report: Report) -> Precision:
    if device.is_gpu and not device.native_bf16:
        report(Notice(f"{device.name} has no native bf16, so the arithmetic is fp32."))
    return "bf16" if device.native_bf16 else "fp32"
