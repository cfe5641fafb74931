"""The weight files of a Hugging Face model, matched to the parameters of its architecture."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from megatrain_cli.errors import InputError
from megatrain_cli.plan.layout import ModelLayout, TensorLayout
from megatrain_cli.store.safetensors_file import FLOAT_BYTES, StoredTensor, pieces, read_headers

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


@dataclass(frozen=True)
class SourceWeights:
    parameters: dict[TensorLayout, list[StoredTensor]]  # a tied weight may be stored under each of its names
    unused: list[StoredTensor]


def weight_file_names(folder: Path) -> list[str]:
    index = folder / INDEX_FILE
    if (folder / SINGLE_FILE).exists() or not index.exists():
        return [SINGLE_FILE]
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{index} is damaged ({error!r}). Copy or download it again.") from error
    for name in names:
        if not isinstance(name, str) or Path(name).name != name:
            raise InputError(f"{index} names the shard {name}, which is not a file in its own folder.")
    return names


def open_weights(
    folder: Path, layout: ModelLayout, fetch: Callable[[list[str]], None], overridden: bool
) -> SourceWeights:
    """Reads headers only, but for a tied weight that is stored twice."""
    file_names = weight_file_names(folder)
    fetch(file_names)
    if file_names == [SINGLE_FILE] and not (folder / SINGLE_FILE).exists():
        raise InputError(
            f"model.path: {folder} holds no {SINGLE_FILE} or {INDEX_FILE}. Save the model as safetensors, or set "
            "model.init=random to train from its config.json alone."
        )
    stored = {tensor.name: tensor for name in file_names for tensor in read_headers(folder / name)}
    fix = "Check model.overrides." if overridden else "The weights and config.json must come from the same model."
    parameters = {}
    for tensor in (tensor for unit in layout.units for tensor in unit.tensors):
        copies = [stored.pop(name) for name in tensor.names if name in stored]
        if not copies:
            raise InputError(f"The weights in {folder} lack the tensor {tensor.names[0]}. {fix}")
        _check(tensor, copies, fix)
        parameters[tensor] = copies
    # A layer that the config leaves out is no part of this model.
    unused = [tensor for tensor in stored.values() if _layer_number(tensor.name) < len(layout.layers)]
    return SourceWeights(parameters, unused)


def _layer_number(name: str) -> int:
    match = re.search(r"\blayers\.(\d+)\.", name)
    return int(match[1]) if match else -1


def _check(tensor: TensorLayout, copies: list[StoredTensor], fix: str) -> None:
    for copy in copies:
        if copy.dtype not in FLOAT_BYTES:
            raise InputError(f"{copy.path}: {copy.name} is {copy.dtype}. Use a model saved in bf16, fp16 or fp32.")
        if copy.shape != tensor.shape:
            raise InputError(
                f"{copy.path}: {copy.name} has shape {list(copy.shape)}, but the config gives "
                f"{list(tensor.shape)}. {fix}"
            )
    first, *others = copies
    for other in others:
        if not all(np.array_equal(first.read_floats(*span), other.read_floats(*span)) for span in pieces(tensor.size)):
            raise InputError(
                f"The config ties {first.name} to {other.name}, but {other.path} holds different values for them. "
                "Set model.overrides.tie_word_embeddings=false."
            )
