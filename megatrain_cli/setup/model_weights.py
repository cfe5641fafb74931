"""A model's weights, whatever its role: those in its files, what its config leads one to expect, or random ones."""

from contextlib import suppress

import torch
from transformers import PreTrainedConfig

from megatrain_cli.checkpoint.export_index import ExportIndex
from megatrain_cli.checkpoint.grown_tables import with_grown_tables
from megatrain_cli.checkpoint.load import fill_randomly, match_to_model
from megatrain_cli.checkpoint.native import open_checkpoint
from megatrain_cli.checkpoint.quantized.joining import decoded
from megatrain_cli.checkpoint.source_weights import SourceWeights, open_tensors
from megatrain_cli.checkpoint.tensors import TORCH_NAMES
from megatrain_cli.core.layout import ModelLayout
from megatrain_cli.errors import InputError
from megatrain_cli.events import Report
from megatrain_cli.models.build import deviation_of, small_tensors
from megatrain_cli.models.quantized.expected import expected_packings
from megatrain_cli.models.source.config import ModelSource
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.models.weight_map.matching import module_names, saved_names
from megatrain_cli.recipe.schema import ModelSettings
from megatrain_cli.state.unit_state import ModelState


def open_weights(
    source: ModelSource, model: StreamedModel, settings: ModelSettings, *, is_base: bool = False
) -> SourceWeights:
    """A base may be read again for each upload, so its files are not mapped."""
    tensors = decoded(open_tensors(source.folder, source.fetch_weights, mapped=not is_base), source.quantization)
    if source.stored_vocab_size is not None:
        tensors = with_grown_tables(tensors, model, source.stored_vocab_size)
    overridden = bool(source.overrides_under(settings.overrides))
    return match_to_model(tensors, model, source.folder, overridden=overridden, written_depth=source.written_depth)


def index_by_config(source: ModelSource, streamed_model: StreamedModel, settings: ModelSettings) -> ExportIndex:
    """What the model's files hold, going by config.json alone."""
    model = streamed_model.model
    layout = streamed_model.layout
    dtype = str(source.config.dtype or source.config.get_text_config(decoder=True).dtype)
    with suppress(InputError):  # most models are no checkpoint, and loading names any damage
        if open_checkpoint(source.folder).precision == "fp32":
            dtype = str(torch.float32)
    unnamed = "F32" if source.quantization is None else "BF16"  # gpt-oss's config names none
    stored_dtype = next((name for name, in_torch in TORCH_NAMES.items() if dtype == f"torch.{in_torch}"), unnamed)
    if settings.init == "random":
        shapes, weight_map = saved_names(model, layout, source.folder)
    else:  # only the sizes matter
        shapes, weight_map = module_names(model, layout)
    index = ExportIndex.of_new_model(layout, shapes, weight_map, stored_dtype)
    packings = expected_packings(model, layout, source.quantization)
    return index.with_packings(layout, weight_map, packings, has_files=settings.init != "random")


def draw_weights(
    config: PreTrainedConfig, layout: ModelLayout, seed: int, model_state: ModelState, report: Report
) -> None:
    fill_randomly(model_state, deviation_of(config), seed, small_tensors(config, layout, seed), report)
