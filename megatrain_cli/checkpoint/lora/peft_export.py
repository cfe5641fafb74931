"""Writes an adapter as PEFT's files: see docs/reference/formats.md."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn
from transformers import Conv1D

from megatrain_cli.checkpoint.hf_export import write_index, write_safetensors
from megatrain_cli.checkpoint.lora.adapter import Adapter, Factors, rearranged, usual_factors
from megatrain_cli.checkpoint.tensors import Array, Tensor
from megatrain_cli.core.layout import ModelLayout
from megatrain_cli.events import Notice, Report, counter
from megatrain_cli.models.build import build_on_meta
from megatrain_cli.models.source.adapter_folder import WEIGHTS
from megatrain_cli.models.source.config import ModelSource

PREFIX = "base_model.model."
WRAPPED = ".base_layer"  # where PEFT keeps a module that it has adapted
WRAPPED_TABLE = ".token_adapter"
ROWS_KEY = f"{WRAPPED_TABLE}.trainable_tokens_delta"  # which holds the rows' whole values


class Place(NamedTuple):
    """One module's hold on a tensor."""

    path: str
    parameter: str

    @property
    def name(self) -> str:
        return f"{self.path}.{self.parameter}".lstrip(".")


class PlainModel:
    """The base as transformers builds it, which is what PEFT adapts."""

    def __init__(self, source: ModelSource, layout: ModelLayout) -> None:
        self.model = build_on_meta(source.config)
        self.layout = layout
        self.modules: dict[str, nn.Module] = dict(self.model.named_modules())
        self.tensors = {name: tensor for tensor in layout.base_tensors for name in tensor.names}
        # AutoModelForCausalLM builds only the text model of some that also read images, under shorter names.
        self.is_a_part = self.model.config.model_type != source.config.model_type

    def warn_of_short_names(self, report: Report) -> None:
        """No one set of names serves both classes in PEFT, so the user must know which the adapter has."""
        if self.is_a_part:
            text = (
                f"The adapter has the names of {type(self.model).__name__}, the class that AutoModelForCausalLM gives. "
                "A program that builds the class that also reads images may ignore it without an error. vLLM 0.36 "
                "knows these names, but older releases may not. If in doubt, serve the merged model."
            )
            report(Notice(text, warning=True))

    def places_of(self, name: str) -> list[Place]:
        """A tied weight has several."""
        places = (Place(*alias.rpartition(".")[::2]) for alias in self.tensors[name].names)
        return [place for place in places if place.path in self.modules]

    def is_transposed(self, place: Place) -> bool:
        """Whether PEFT takes the weight to have its inputs before its outputs."""
        module = self.modules[place.path]
        if getattr(module, place.parameter).ndim == 3:
            return bool(getattr(module, "is_transposed", False))
        return isinstance(module, Conv1D)


@dataclass(frozen=True)
class PeftFiles:
    """The contents of adapter_config.json, but for the base's name, and of the file of weights."""

    config: dict[str, Any]
    tensors: list[Tensor]

    def encode_config(self, base: str, revision: str | None) -> bytes:
        config = self.config | {"base_model_name_or_path": base, "revision": revision}
        return (json.dumps(config, indent=2, sort_keys=True) + "\n").encode()


def write_adapter(folder: Path, tensors: list[Tensor], files: dict[str, bytes], report: Report) -> dict[str, str]:
    """Writes the whole folder, and returns the checksum of each of its files."""
    advance = counter(report, "Writing the adapter", sum(tensor.byte_count for tensor in tensors))
    return write_index(folder, [write_safetensors(folder / WEIGHTS, tensors, advance)], files)


def as_peft_files(adapter: Adapter, plain: PlainModel, dropout: float = 0.0) -> PeftFiles:
    """No values are read."""
    factors = {place: each for name, each in adapter.factors.items() for place in plain.places_of(name)}
    by_module: dict[str, list[Place]] = defaultdict(list)
    for path, module in plain.modules.items():
        for parameter, _ in module.named_parameters(recurse=False):
            if Place(path, parameter) in factors:
                by_module[path].append(Place(path, parameter))
    arrays: dict[str, Array] = {}
    for path, places in by_module.items():
        # Each stack of a module gets a wrapper, around those of the stacks before it.
        for depth, place in enumerate(reversed(places)):
            a, b = _as_matrices(factors[place].seen_as(plain.is_transposed(place)))
            arrays[f"{path}{WRAPPED * depth}.lora_A.weight"] = a
            arrays[f"{path}{WRAPPED * depth}.lora_B.weight"] = b
    wrappers = {path: WRAPPED * len(places) for path, places in by_module.items()}
    row_ids = {}
    for name, rows in adapter.rows.items():
        paths = [place.path for place in plain.places_of(name)]
        embeddings = [path for path in paths if plain.modules[path] is plain.model.get_input_embeddings()]
        path = (embeddings or paths)[0]  # PEFT ties the head's rows to the embedding's
        row_ids[path] = list(rows.ids)
        arrays[f"{path}{ROWS_KEY}"] = rows.values
        wrappers |= dict.fromkeys(paths, WRAPPED_TABLE + WRAPPED)
    saved, ties = _modules_to_save(adapter, plain, wrappers)
    for name, array in adapter.replaced.items():
        for place in plain.places_of(name):
            arrays[_within_wrappers(place.name, wrappers)] = array

    stacks = [place for place, each in factors.items() if len(each.a.shape) == 3]
    linears = [place.path for place, each in factors.items() if len(each.a.shape) == 2]
    parameters = [name for name, _ in plain.model.named_parameters()]
    # Beside stacked experts, PEFT takes a bare `gate_proj` for an older name of theirs.
    least = 2 if any(weight.ndim == 3 for weight in plain.model.parameters()) else 1
    usual = usual_factors(factors.values())
    by_target = {place.name if place in stacks else place.path: each for place, each in factors.items()}
    stack_names = [place.name for place in stacks]
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "inference_mode": True,
        "r": usual.rank,
        "lora_alpha": _whole_if_it_is(usual.alpha),
        "lora_dropout": 0.0 if stacks else dropout,  # PEFT refuses any beside experts
        "bias": "none",
        "fan_in_fan_out": any(isinstance(plain.modules[path], Conv1D) for path in linears),
        # With suffixes, PEFT would adapt the class that also reads images, and then load nothing into it.
        "target_modules": linears if plain.is_a_part else _suffixes(linears, plain.modules, least),
        "modules_to_save": _suffixes(saved, plain.modules, 1) or None,
    }
    # Only where they are needed, since an older PEFT warns of keys that it does not know.
    newer = {
        "target_parameters": stack_names if plain.is_a_part else _suffixes(stack_names, parameters, 2),
        "rank_pattern": _exceptions({name: each.rank for name, each in by_target.items()}, usual.rank),
        "alpha_pattern": _exceptions({name: each.alpha for name, each in by_target.items()}, usual.alpha),
        "trainable_token_indices": row_ids,
        "ensure_weight_tying": ties,
    }
    config |= {name: value for name, value in newer.items() if value}
    return PeftFiles(config, [Tensor(PREFIX + name, "F32", array) for name, array in arrays.items()])


def _whole_if_it_is(number: float) -> float:
    return int(number) if float(number).is_integer() else number


def _exceptions(by_target: dict[str, float], usual: float) -> dict[str, float]:
    """The values that are not the usual one, under regular expressions for the ends of their targets' names."""
    patterns: dict[str, float] = {}
    for value in set(by_target.values()) - {usual}:
        names = [name for name in by_target if by_target[name] == value]
        patterns |= dict.fromkeys(map(re.escape, _suffixes(names, by_target, 1)), _whole_if_it_is(value))
    return patterns


def _as_matrices(factors: Factors) -> tuple[Array, Array]:
    if len(factors.a.shape) == 2:
        return factors.a, factors.b
    experts, rank, inputs = factors.a.shape
    outputs = factors.b.shape[1]
    return (
        replace(factors.a, shape=(experts * rank, inputs)),
        rearranged(factors.b, factors.b.shape, (1, 2, 0), (outputs, rank * experts)),
    )


def _modules_to_save(adapter: Adapter, plain: PlainModel, wrappers: Collection[str]) -> tuple[list[str], bool]:
    """The modules that are trained whole, and whether PEFT can tie those of them that are tied.

    Any other trained tensor is saved under its plain name, and PEFT loads it over the base's, as it does biases.
    """
    names = {place.name for name in adapter.replaced for place in plain.places_of(name)}

    def is_whole(path: str) -> bool:
        is_wrapped = any(f"{path}.".startswith(f"{wrapped}.") for wrapped in wrappers)
        held = list(plain.modules[path].state_dict())
        return bool(path) and not is_wrapped and all(f"{path}.{key}" in names and "." not in key for key in held)

    owners = ([place.path for place in plain.places_of(name)] for name in adapter.replaced)
    whole = [paths for paths in owners if all(map(is_whole, paths))]
    tied = [path for paths in whole if len(paths) > 1 for path in paths]
    has_embedding = any(plain.modules[path] is plain.model.get_input_embeddings() for path in tied)
    can_tie = has_embedding and all(list(plain.modules[path].state_dict()) == ["weight"] for path in tied)
    return list(dict.fromkeys(path for paths in whole for path in paths)), can_tie


def _within_wrappers(name: str, wrappers: dict[str, str]) -> str:
    for path in sorted(wrappers, key=len, reverse=True):
        if name.startswith(f"{path}."):
            name = path + wrappers[path] + name.removeprefix(path)
    return name


def _suffixes(chosen: Collection[str], names: Iterable[str], least_parts: int) -> list[str]:
    """The shortest endings that pick out these among the names."""

    def endings(name: str) -> Iterator[str]:
        parts = name.split(".")
        return (".".join(parts[-count:]) for count in range(least_parts, len(parts) + 1))

    taken = {ending for name in set(names).difference(chosen) for ending in endings(name)}
    return sorted({next((ending for ending in endings(name) if ending not in taken), name) for name in chosen})
