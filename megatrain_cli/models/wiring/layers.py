"""Finds the modules that may be a model's layers. A trace then shows which of them text passes through."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from megatrain_cli.errors import UnsupportedError

_TOWER = re.compile(r"vision|visual|image|audio")


def find_layers(model: Any) -> list[nn.Module]:
    """The members of the list of modules that has the most parameters, and of any other list of the same classes."""
    for root in (model.get_decoder(), model):
        named = {path: part for path, part in root.named_modules() if isinstance(part, nn.ModuleList) and len(part)}
        if lists := [part for path, part in named.items() if not _TOWER.search(path)] or list(named.values()):
            largest = max(lists, key=lambda layers: sum(weight.numel() for weight in layers.parameters()))
            classes = set(map(type, largest))
            stacks = [layers for layers in lists if set(map(type, layers)) == classes]
            return _without_partial_sharing(list(dict.fromkeys(layer for layers in stacks for layer in layers)))
    raise UnsupportedError("it has no list of layers. Check num_hidden_layers")


def _without_partial_sharing(layers: Sequence[nn.Module]) -> list[nn.Module]:
    """Puts its parts in place of each layer that shares only some weights with another, as Zamba's share attention.

    Layers with all their weights in common are one unit, which a pass comes to several times.
    """
    weights = {layer: frozenset(layer.parameters()) for layer in layers}
    holders: dict[Tensor, set[frozenset[Tensor]]] = defaultdict(set)
    for held in weights.values():
        for weight in held:
            holders[weight].add(held)
    result: list[nn.Module] = []
    for layer in layers:
        shares_some = any(len(holders[weight]) > 1 for weight in weights[layer])
        if shares_some and not list(layer.parameters(recurse=False)):
            result += [part for part in layer.children() if list(part.parameters())]
        else:
            result.append(layer)
    return result


def depths_of(model: nn.Module, layers: Sequence[nn.Module]) -> list[int | None]:
    """For each layer, its place in its list. None for a part with no attention, and for a module that is in no list."""
    paths = {module: path for path, module in model.named_modules()}
    depths: list[int | None] = []
    for layer in layers:
        *parents, name = paths.get(layer, "").split(".")
        if name.isdigit():
            depths.append(int(name))
        elif parents and parents[-1].isdigit() and any(re.search("att(entio)?n", part) for part in layer._modules):
            depths.append(int(parents[-1]))
        else:
            depths.append(None)
    return depths
