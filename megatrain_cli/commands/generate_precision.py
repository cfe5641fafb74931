"""What `train.precision: auto` means when generating: the model answers as it was trained."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from megatrain_cli.checkpoint.reader import is_checkpoint, open_checkpoint
from megatrain_cli.checkpoint.source_weights import SourceWeights
from megatrain_cli.models.source.config import ModelSource
from megatrain_cli.run_folder.files import MODEL, RECORD


def needs_fp32(source: ModelSource) -> bool:
    """Whether bf16 arithmetic could round away what the model has learnt."""
    if is_checkpoint(source.folder) and (precision := open_checkpoint(source.folder).precision) is not None:
        return precision == "fp32"
    dtype = source.config.dtype or source.config.get_text_config(decoder=True).dtype
    return dtype == torch.float32 and not _is_export_of_a_bf16_run(source.folder)


def as_exported(weights: SourceWeights) -> SourceWeights:
    """A checkpoint's weights in the dtypes of its export. The loss of a bf16 run never saw their further bits."""
    return replace(weights, used={name: replace(each, array=each.rounded()) for name, each in weights.used.items()})


def _is_export_of_a_bf16_run(folder: Path) -> bool:
    with suppress(OSError, ValueError, LookupError, TypeError):
        record = json.loads((folder.parent / RECORD).read_bytes())
        return folder.name == MODEL and record["identity"]["train.precision"] == "bf16"
    return False
