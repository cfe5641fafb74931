"""Finds a model's tensors, in any of the forms it comes in, and matches them to its architecture's parameters."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from megatrain_cli.errors import InputError
from megatrain_cli.plan.layout import ModelLayout, TensorLayout
from megatrain_cli.store.archive import is_archive, open_archive
from megatrain_cli.store.safetensors_file import read_safetensors
from megatrain_cli.store.tensors import FLOAT_BYTES, Tensor, spans

SAFETENSORS = "model.safetensors"
_PICKLE = "pytorch_model.bin"


@dataclass(frozen=True)
class SourceWeights:
    parameters: dict[TensorLayout, list[Tensor]]  # a tied weight may be stored under each of its names
    unused: list[Tensor]


def index_name(single_file: str) -> str:
    return f"{single_file}.index.json"


def open_tensors(folder: Path, fetch: Callable[[list[str]], None]) -> list[Tensor]:
    """Reads no values. `fetch` brings the named files into the folder, where there is a hub to get them from."""
    if is_archive(folder):
        return open_archive(folder).tensors
    for single in (SAFETENSORS, _PICKLE):
        sharded = (folder / index_name(single)).exists() and not (folder / single).exists()
        names = _shard_names(folder / index_name(single)) if sharded else [single]
        fetch(names)
        if sharded or (folder / single).exists():
            return _each_once(tensor for name in names for tensor in _read_file(folder / name, single == _PICKLE))
    raise InputError(
        f"{folder} holds no {SAFETENSORS} or {_PICKLE}, and no index of shards. Copy the model's weights there. "
        "To train from config.json alone, set model.init=random."
    )


def _shard_names(index: Path) -> list[str]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{index} is damaged ({error!r}). Copy or download it again.") from error
    for name in names:
        if not isinstance(name, str) or Path(name).name != name or name in ("", "..") or "\0" in name:
            raise InputError(f"{index} names the shard {name}, which is not a file in its own folder. Correct it.")
    return names


def _read_file(path: Path, pickled: bool) -> list[Tensor]:
    try:
        with path.open("rb") as file:
            if file.read(16) == b"version https://":
                raise InputError(f"{path} is a git-lfs pointer, not the weights. Run `git lfs pull` in its folder.")
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Copy or download it again.") from error
    if not pickled:
        return read_safetensors(path)
    from megatrain_cli.store.pickle_file import read_pickle  # only pickles need torch

    return read_pickle(path)


def _each_once(tensors: Iterable[Tensor]) -> list[Tensor]:
    by_name: dict[str, Tensor] = {}
    for tensor in tensors:
        if (first := by_name.setdefault(tensor.name, tensor)) is not tensor:
            raise InputError(
                f"{tensor.name} is in both {first.array.origin} and {tensor.array.origin}. "
                "The shards must all come from one save of the model."
            )
    return list(by_name.values())


def match_weights(tensors: list[Tensor], layout: ModelLayout, folder: Path, overridden: bool) -> SourceWeights:
    """Reads values only for a tied weight that is stored twice."""
    stored = {tensor.name: tensor for tensor in tensors}
    fix = "Check model.overrides." if overridden else "The weights and config.json must come from the same model."
    parameters = {}
    for parameter in (parameter for unit in layout.units for parameter in unit.tensors):
        # A model that was saved without its head lacks the prefix.
        names = (*parameter.names, *(name.removeprefix("model.") for name in parameter.names))
        copies = [stored.pop(name) for name in names if name in stored]
        if not copies:
            raise InputError(f"The weights in {folder} lack the tensor {parameter.names[0]}. {fix}")
        _check(parameter, copies, fix)
        parameters[parameter] = copies
    # A layer that the overrides cut off is no part of this model.
    unused = [tensor for tensor in stored.values() if not overridden or _layer_number(tensor.name) < len(layout.layers)]
    return SourceWeights(parameters, unused)


def _layer_number(name: str) -> int:
    match = re.search(r"\blayers\.(\d+)\.", name)
    return int(match[1]) if match else -1


def _check(parameter: TensorLayout, copies: list[Tensor], fix: str) -> None:
    for copy in copies:
        if copy.dtype not in FLOAT_BYTES:
            raise InputError(
                f"{copy.array.origin}: {copy.name} is {copy.dtype}. Use the unquantised model, in bf16, fp16 or fp32."
            )
        if copy.array.shape != parameter.shape:
            raise InputError(
                f"{copy.array.origin}: {copy.name} has shape {list(copy.array.shape)}, but the config gives "
                f"{list(parameter.shape)}. {fix}"
            )
    first, *others = copies
    for other in (other for other in others if other.array is not first.array):
        pairs = ((first.array.read_floats(*span), other.array.read_floats(*span)) for span in spans(parameter.size))
        if not all(np.array_equal(*pair, equal_nan=True) for pair in pairs):
            raise InputError(
                f"The config ties {first.name} to {other.name}, but {other.array.origin} holds different values for "
                "them. Set tie_word_embeddings=false, in config.json or under model.overrides."
            )
