"""What is settled before a run is planned: the model's shape, the data, the device and the precision."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray

from megatrain_cli.checkpoint.export_index import ExportIndex
from megatrain_cli.checkpoint.reader import open_checkpoint
from megatrain_cli.checkpoint.source_weights import SourceWeights, headers_of, match_weights, open_tensors
from megatrain_cli.checkpoint.tensors import TORCH_NAMES
from megatrain_cli.core.buffers import PART_SIZE, SHORTEST_CUT
from megatrain_cli.core.topology import Topology
from megatrain_cli.data.examples import Examples
from megatrain_cli.data.load import Data, load_data
from megatrain_cli.data.steps import step_indices
from megatrain_cli.data.tokenizer.export import with_faithful_tokenizer
from megatrain_cli.data.workload import item_lengths, longest_sequence, measure_steps
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.errors import InputError
from megatrain_cli.events import Notice, Report
from megatrain_cli.generation.stopping import StopTokens
from megatrain_cli.hardware.device import Device
from megatrain_cli.models.positions import reach_of
from megatrain_cli.models.shrink import without_dropout
from megatrain_cli.models.source.config import ModelSource
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.models.weight_map.matching import match_names, own_names, saved_names
from megatrain_cli.objectives.rewards.scoring import Rewards
from megatrain_cli.plan.generation.batches import group_tokens_of
from megatrain_cli.plan.job import DecodeConfig, Decoder, Workload
from megatrain_cli.quantities import counted
from megatrain_cli.recipe.schema import ModelSettings, Recipe
from megatrain_cli.selfcheck.check import Request, choose_execution
from megatrain_cli.selfcheck.decoding import choose_decoding
from megatrain_cli.setup.inputs import open_inputs
from megatrain_cli.setup.stop_ids import auxiliary_files_with_stop_ids

Precision = Literal["bf16", "fp32"]
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


_SAMPLED_TOO_LONG = "Keep data.max_length and objective.max_new_tokens within {} together"


@dataclass(frozen=True)
class Sampling:
    decode_config: DecodeConfig
    ending: StopTokens
    rewards: Rewards


@dataclass(frozen=True)
class Setup:
    recipe: Recipe
    source: ModelSource
    auxiliary_files: dict[str, bytes]  # the files beside the trained weights
    streamed_model: StreamedModel
    examples: Examples
    held_out: Examples | None
    device: Device
    precision: Precision
    total_steps: int
    workload: Workload
    ranks: Ranks
    topology: Topology  # that of the ranks, or the one that `profile` is to project
    sampling: Sampling | None = None
    commits: dict[str, str] = field(default_factory=dict, kw_only=True)  # of the hub's model and data

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        """As `item_lengths` gives them."""
        return item_lengths(self.examples, self.recipe.objective)

    def open_weights(self) -> SourceWeights:
        return open_weights(self.source, self.streamed_model, self.recipe.model)

    def step_order(self) -> Iterator[NDArray[np.int64]]:
        return step_indices(self.lengths.sum(1), self.recipe.train, self.recipe.data.shuffle)

    def decoder(self, on_gpu: bool) -> Decoder:
        assert self.sampling is not None
        new_tokens = self.recipe.objective.max_new_tokens
        asked = self.recipe.resources.micro_batch_tokens
        layout = self.streamed_model.layout
        e = DTYPES[self.precision].itemsize
        return Decoder(layout, e, self.sampling.decode_config, new_tokens, group_tokens_of(asked, on_gpu))

    def export_index_by_config(self) -> ExportIndex:
        """What the model's files hold, going by config.json alone."""
        config = self.source.config
        model = self.streamed_model.model
        layout = self.streamed_model.layout
        dtype = str(config.dtype or config.get_text_config(decoder=True).dtype)
        with suppress(InputError):  # most models are no checkpoint, and loading names any damage
            if open_checkpoint(self.source.folder).precision == "fp32":
                dtype = str(torch.float32)
        own = (name for name, in_torch in TORCH_NAMES.items() if dtype == f"torch.{in_torch}")
        # Unless the weights are drawn, only the sizes matter.
        drawn = self.recipe.model.init == "random"
        shapes, weight_map = saved_names(model, layout, self.source.folder) if drawn else own_names(model, layout)
        return ExportIndex.of_new_model(layout, shapes, weight_map, next(own, "F32"))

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
) -> Setup:
    """`settled_precision` is what `auto` stands for, where that is decided already."""
    with ranks.fetching():
        inputs = open_inputs(recipe, report)
    recipe, source, objective = inputs.recipe, inputs.source, recipe.objective
    if objective.name != "sft":  # the loss compares a sequence's scores from several calls. The export keeps its own
        source = replace(source, config=without_dropout(source.config))
    layout = StreamedModel(source.config, torch.device("cpu"), freeze=recipe.model.freeze).layout
    precision = recipe.train.precision
    if precision == "auto":
        precision = settled_precision or native_precision(device, report)
    with ranks.fetching():
        data = load_data(recipe, source.folder, layout.vocab_size, report, reach_of(source.config))
    longest = longest_sequence(data, objective)
    micro_batch = recipe.resources.micro_batch_tokens
    request = Request(
        longest,
        recipe.data.packing,
        recipe.model.attention == "eager",
        DTYPES[precision],
        chunks_sequences=longest > (SHORTEST_CUT if micro_batch == "auto" else min(micro_batch, SHORTEST_CUT)),
        shards_vocabulary=any(table.height * table.width > PART_SIZE for table in layout.tables),
    )
    sampling = None
    auxiliary_files = auxiliary_files_with_stop_ids(source, recipe, data.train, report)
    auxiliary_files = with_faithful_tokenizer(auxiliary_files, source.folder, recipe.model.trust_remote_code, report)
    if objective.name == "grpo":
        request = replace(request, how_to_shorten=_SAMPLED_TOO_LONG)
        sampling = _set_up_sampling(recipe, source, auxiliary_files, data, request, report)
    execution = choose_execution(source.config, layout, request)
    execution = replace(execution, balancing=execution.balancing and objective.name == "sft")
    for text in execution.costs(asked_for_packing=recipe.data.packing):
        report(Notice(text))
    streamed_model = StreamedModel(source.config, device.torch, execution, recipe.model.freeze)
    total_steps, workload = measure_steps(data, recipe, execution.packing, topology.size)
    if recipe.optimizer.warmup_steps >= total_steps:
        text = (
            f"optimizer.warmup_steps covers all {counted(total_steps, 'step')}, so the rate never reaches optimizer.lr."
        )
        report(Notice(text, warning=True))
    return Setup(
        recipe,
        source,
        auxiliary_files,
        streamed_model,
        data.train,
        data.held_out,
        device,
        precision,
        total_steps,
        workload,
        ranks,
        topology,
        sampling,
        commits=inputs.commits,
    )


def _set_up_sampling(
    recipe: Recipe, source: ModelSource, auxiliary_files: dict[str, bytes], data: Data, request: Request, report: Report
) -> Sampling:
    parts = [part for part in (data.train, data.held_out) if part is not None]
    rewards = Rewards(recipe.objective.rewards, {name for part in parts for name in part.column_names})
    rewards.check(part.prompt_row(index) for part in parts for index in range(len(part)))
    decode_config = choose_decoding(source.config, request)
    for text in decode_config.costs():
        report(Notice(text))
    return Sampling(decode_config, StopTokens(source, auxiliary_files, recipe.model.trust_remote_code), rewards)


def open_weights(source: ModelSource, streamed_model: StreamedModel, settings: ModelSettings) -> SourceWeights:
    tensors = open_tensors(source.folder, source.fetch_weights)
    weight_map = match_names(
        streamed_model.model,
        streamed_model.layout,
        headers_of(tensors),
        source.folder,
        overridden=bool(settings.overrides),
        written_depth=source.written_depth,
    )
    return match_weights(tensors, streamed_model.layout, weight_map)


def native_precision(device: Device, report: Report) -> Precision:
    if device.is_gpu and not device.native_bf16:
        report(Notice(f"{device.name} has no native bf16, so the arithmetic is fp32."))
    return "bf16" if device.native_bf16 else "fp32"
