"""Matches the tensors in a model's files to the module's, by names and shapes alone."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from megatrain_cli.core.layout import ModelLayout, TensorLayout
from megatrain_cli.core.weight_map import BlockMapping, Header, Shape, WeightMap, whole
from megatrain_cli.errors import InputError
from megatrain_cli.models.hf_patches import Renamer, saved_shapes
from megatrain_cli.models.weight_map.traced_tensor import TracedTensor, UnfollowedError


class UnfollowedConversionError(InputError):
    """transformers does more to a stored tensor than move blocks of its values."""


def match_names(
    model: PreTrainedModel,
    layout: ModelLayout,
    headers: dict[str, Header],
    folder: Path,
    *,
    overridden: bool = False,
    written_depth: int = 0,
) -> WeightMap:
    """Finds each tensor of the layout in the files. `written_depth` is the number of layers before model.overrides."""
    fix = "Check model.overrides." if overridden else "The weights and config.json must come from the same model."
    renamer = Renamer(model, headers)
    wanted = {name: tensor for tensor in _tensors(layout) for name in tensor.names}
    copies: dict[str, list[tuple[BlockMapping, ...]]] = {tensor.names[0]: [] for tensor in wanted.values()}
    matcher = _Matcher(model, renamer, wanted, headers, folder, fix)
    for name, block_mappings in matcher.copies():
        copies[name].append(block_mappings)
    if missing := [name for name, found in copies.items() if not found]:
        raise matcher.lacking(next(iter(matcher.as_stored(missing[:1]))))
    return WeightMap(copies, _buffers(model, layout), _cut_off(model, layout, renamer, written_depth))


def module_names(model: PreTrainedModel, layout: ModelLayout) -> tuple[dict[str, Shape], WeightMap]:
    """The shapes and the map of files that hold each of the layout's tensors once, as the module does."""
    kept = _without_ties(model, layout)
    copies: dict[str, list[tuple[BlockMapping, ...]]] = {
        tensor.names[0]: [(whole(tensor.shape, name, tensor.names[0]),)] for name, tensor in kept.items()
    }
    return {name: tensor.shape for name, tensor in kept.items()}, WeightMap(copies, _buffers(model, layout))


def saved_names(model: PreTrainedModel, layout: ModelLayout, folder: Path) -> tuple[dict[str, Shape], WeightMap]:
    """The shapes and the map of files that hold the layout's tensors as save_pretrained would."""
    shapes = _as_saved(model, {name: tensor.shape for name, tensor in _without_ties(model, layout).items()})
    headers = {name: Header(shape, str(folder)) for name, shape in shapes.items()}
    return shapes, match_names(model, layout, headers, folder)


@dataclass(frozen=True)
class _Matcher:
    """Finds the stored copies of the wanted tensors, and words what is wrong with any."""

    model: PreTrainedModel
    renamer: Renamer
    wanted: dict[str, TensorLayout]
    headers: dict[str, Header]
    folder: Path
    fix: str

    def copies(self) -> Iterator[tuple[str, tuple[BlockMapping, ...]]]:
        groups: dict[str, dict[str, Shape]] = defaultdict(dict)
        for name, target in self.renamer.targets.items():
            if (tensor := self.wanted.get(target)) is None:
                continue
            if self.renamer.is_converted(name):
                groups[target][name] = self.headers[name].shape
            elif self.headers[name].shape != tensor.shape:
                raise self._misshapen(name, tensor.shape)
            else:
                yield tensor.names[0], (whole(tensor.shape, name, tensor.names[0]),)
        for target, shapes in groups.items():
            yield from self._converted(target, shapes)

    def as_stored(self, names: list[str]) -> dict[str, Shape]:
        """How these files would hold the module's tensors, though always with the base model's prefix."""
        return _as_saved(self.model, {name: self.wanted[name].shape for name in names}, self.renamer.used_rules())

    def lacking(self, name: str) -> InputError:
        return InputError(f"The weights in {self.folder} lack the tensor {name}. {self.fix}")

    def _converted(self, target: str, shapes: dict[str, Shape]) -> Iterator[tuple[str, tuple[BlockMapping, ...]]]:
        try:
            results = self.renamer.convert(target, {name: TracedTensor.of(name, shapes[name]) for name in shapes})
        except UnfollowedError as error:
            raise self._unfollowed(shapes, f"with `{error}`") from error
        except (ValueError, IndexError) as error:
            raise self._misfit([target], shapes) from error
        if results.keys() - self.wanted.keys():
            raise self._unfollowed(shapes, "into tensors of which the text model uses only some")
        if any(result.shape != self.wanted[name].shape for name, result in results.items()):
            raise self._misfit(list(results), shapes)
        for name, result in results.items():
            first = self.wanted[name].names[0]
            yield first, result.block_mappings(first)

    def _misfit(self, targets: list[str], shapes: dict[str, Shape]) -> InputError:
        """Finds the stored tensor at fault, by comparing with what the files should hold."""
        spare = dict(shapes)
        for expected, shape in self.as_stored(targets).items():
            name = next((name for name in spare if _differ_by_prefix(name, expected)), None)
            if name is None:
                return self.lacking(expected)
            if spare.pop(name) != shape:
                return self._misshapen(name, shape)
        name = next(iter(spare or shapes))
        return InputError(f"{self.headers[name].origin}: the config's {targets[0]} has no room for {name}. {self.fix}")

    def _misshapen(self, name: str, shape: Shape) -> InputError:
        header = self.headers[name]
        return InputError(
            f"{header.origin}: {name} has shape {list(header.shape)}, but the config gives {list(shape)}. {self.fix}"
        )

    def _unfollowed(self, shapes: dict[str, Shape], how: str) -> InputError:
        name = next(iter(shapes))
        return UnfollowedConversionError(
            f"{self.headers[name].origin}: transformers converts {name} {how}, which megatrain cannot do a piece at a "
            "time. Load the model in transformers, and use what save_pretrained(save_original_format=False) writes."
        )


def _as_saved(model: PreTrainedModel, shapes: dict[str, Shape], rules: list[Any] | None = None) -> dict[str, Shape]:
    try:
        return saved_shapes(model, shapes, rules)
    except ValueError as error:  # a rule that also needs a tensor which the text model does not use
        raise InputError(
            f"The files of {model.config.model_type} models mix the text model's tensors with others ({error}). Use "
            "pretrained weights, as save_pretrained(save_original_format=False) writes them."
        ) from error


def _differ_by_prefix(one: str, other: str) -> bool:
    return f".{one}".endswith(f".{other}") or other.endswith(f".{one}")


def _tensors(layout: ModelLayout) -> Iterator[TensorLayout]:
    return (tensor for unit in layout.units for tensor in unit.tensors)


def _without_ties(model: PreTrainedModel, layout: ModelLayout) -> dict[str, TensorLayout]:
    followers = getattr(model, "all_tied_weights_keys", {})
    return {min(tensor.names, key=lambda name: name in followers): tensor for tensor in _tensors(layout)}


def _buffers(model: PreTrainedModel, layout: ModelLayout) -> frozenset[str]:
    parameters = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    return frozenset(tensor.names[0] for tensor in _tensors(layout)) - parameters


def _cut_off(model: PreTrainedModel, layout: ModelLayout, renamer: Renamer, written_depth: int) -> frozenset[str]:
    """The stored tensors of the layers that an override removed: not a tower's, nor any for multi-token prediction."""
    numbered = re.compile(r"(.*?)\.(\d+)\.")
    names = (tensor.names[0] for layer in layout.layers for tensor in layer.tensors)
    lists = {match[1] for name in names if (match := numbered.match(name))}
    prefix = f"{model.base_model_prefix}."
    lists |= {path.removeprefix(prefix) for path in lists} | {prefix + path for path in lists}
    return frozenset(
        name
        for name, target in renamer.targets.items()
        for match in map(numbered.match, (target, name))
        if match and match[1] in lists and len(layout.layers) <= int(match[2]) < written_depth
    )
