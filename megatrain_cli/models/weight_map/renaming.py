"""transformers' own rules for names and shapes on disk. They are internal to it, so only this file imports them."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from megatrain_cli.core.weight_map import Shape
from megatrain_cli.errors import InputError
from megatrain_cli.models.weight_map.traced_tensor import TracedTensor


class Renamer:
    """Does to the names of stored tensors what from_pretrained does."""

    def __init__(self, model: PreTrainedModel, stored: Iterable[str]) -> None:
        self._model = model
        self._rules = get_model_conversion_mapping(model)
        renamings = [rule for rule in self._rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in self._rules if isinstance(rule, WeightConverter)]
        self._converters = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        self._patterns: dict[str, str] = {}
        # The module's name for each stored tensor. In natural order, or expert 10 would land before expert 2.
        self.targets: dict[str, str] = {}
        own = model.state_dict()
        prefix = model.base_model_prefix
        for name in sorted(stored, key=dot_natural_key):
            target, pattern = rename_source_key(name, renamings, converters, prefix, own)
            if target not in own and name in own:
                target, pattern = rename_source_key(name, [], [], prefix, own)
            self.targets[name] = target
            if pattern is not None:
                self._patterns[name] = pattern

    def is_converted(self, name: str) -> bool:
        """Whether more than its name changes."""
        return name in self._patterns

    def convert(self, target: str, shapes: dict[str, Shape]) -> dict[str, TracedTensor]:
        """`shapes` has the converted tensors of one target, in order. They may make up other tensors too."""
        converter = copy.deepcopy(self._converters[self._patterns[next(iter(shapes))]])
        for name, shape in shapes.items():
            stand_in: Any = TracedTensor.of(name, shape)
            converter.add_tensor(target, name, self._patterns[name], stand_in)
        results = converter.convert(target, model=self._model, config=self._model.config)
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}

    def as_stored(self, shapes: dict[str, Shape]) -> dict[str, Shape]:
        """How these files would hold the module's tensors, though always with the base model's prefix."""
        return as_saved(self._model, shapes, [rule for rule in self._rules if rule.was_used()])


def as_saved(model: PreTrainedModel, shapes: dict[str, Shape], rules: list[Any] | None = None) -> dict[str, Shape]:
    """What save_pretrained writes for the module's tensors."""
    model = copy.copy(model)
    vars(model)["_weight_conversions"] = rules
    tensors = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    try:
        saved = revert_weight_conversion(model, tensors)
    except ValueError as error:  # a rule that also needs a tensor which the text model does not use
        raise InputError(
            f"The files of {model.config.model_type} models mix the text model's tensors with others ({error}). Use "
            "pretrained weights, as save_pretrained(save_original_format=False) writes them."
        ) from error
    return {name: tuple(tensor.shape) for name, tensor in saved.items()}
