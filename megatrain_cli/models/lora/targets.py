"""Finds the weights in a model's layers that could get an adapter."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn
from transformers import Conv1D

from megatrain_cli.models.wiring.layers import find_layers

_EXPERTS_CLASS = re.compile(r"Expert(?!.*Norm)")
_ROUTER_CLASS = re.compile(r"Router|Gating$|MoE\w*Gate$")
_ROUTER_NAME = re.compile(r"router|expert_gate")
# PEFT refuses to load an adapter on the `out_proj` of these.
_MAMBA_TYPES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def matches(name: str, pattern: str) -> bool:
    """Whether the glob matches the whole name, or as in PEFT its last parts."""
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")


@dataclass(frozen=True)
class Target:
    """A linear module, or a stack of experts' matrices."""

    name: str  # of the module, or of the stack
    path_in_layer: str
    module: nn.Module
    stack: str | None = None  # the module's name for it
    is_router: bool = False
    obstacle: str | None = None  # why it cannot have an adapter

    @property
    def weight(self) -> Tensor:
        weight: Tensor = getattr(self.module, self.stack or "weight")
        return weight

    @property
    def is_transposed(self) -> bool:
        """Whether the weight has its inputs before its outputs."""
        if type(self.module).__name__ == "Llama4TextExperts":
            return True
        return isinstance(self.module, Conv1D) or bool(getattr(self.module, "is_transposed", False))

    @property
    def prefix(self) -> str:
        """What the names of its adapter's parameters begin with, in the module."""
        return f"{self.stack}_" if self.stack else ""

    def is_named_by(self, pattern: str) -> bool:
        if self.stack is None:
            return matches(self.name, pattern) or matches(f"{self.name}.weight", pattern)
        path = self.name.rpartition(".")[0]
        # Before transformers stacked them, experts had these two apart, and lists of targets still do.
        parts = [f"{path}.gate_proj", f"{path}.up_proj"] if self.stack == "gate_up_proj" else []
        return any(matches(name, pattern) for name in (self.name, path, *parts))


def find_targets(model: nn.Module) -> list[Target]:
    paths = {module: path for path, module in model.named_modules()}
    is_mamba = getattr(model.config, "model_type", None) in _MAMBA_TYPES
    return [target for layer in find_layers(model) for target in _targets_in(layer, paths[layer], is_mamba)]


def _targets_in(layer: nn.Module, layer_path: str, is_mamba: bool) -> Iterator[Target]:
    routers = tuple(routers_in(layer))
    for path, module in layer.named_modules():
        name = f"{layer_path}.{path}".rstrip(".")
        if isinstance(module, nn.Linear | Conv1D):
            obstacle = None
            if is_mamba and path.endswith(".out_proj"):
                obstacle = "PEFT loads none there in a Mamba model"
            elif not _is_one_matmul(module):
                obstacle = "it is not a plain matmul"
            is_router = f"{path}.".startswith(routers)
            # In Zamba, a linear module is a layer by itself.
            yield Target(name, path or name.rpartition(".")[2], module, is_router=is_router, obstacle=obstacle)
        elif _EXPERTS_CLASS.search(type(module).__name__) or hasattr(module, "is_transposed"):
            for stack, weight in module.named_parameters(recurse=False):
                if weight.ndim >= 2 and not re.search("bias|norm|scale", stack):
                    obstacle = None if weight.ndim == 3 else "it holds all experts as one matrix"
                    yield Target(f"{name}.{stack}", f"{path}.{stack}", module, stack, obstacle=obstacle)


def routers_in(layer: nn.Module) -> Iterator[str]:
    """The paths of the modules that weigh experts, each with a dot after it."""
    for path, module in layer.named_modules():
        has_experts = any("expert" in name for name, _ in module.named_children())
        for name, child in module.named_children():
            is_gate = has_experts and name == "gate"
            if is_gate or _ROUTER_NAME.search(name) or _ROUTER_CLASS.search(type(child).__name__):
                yield f"{path}.{name}.".lstrip(".")


def _is_one_matmul(module: nn.Module) -> bool:
    """Whether it takes rows of inputs and gives rows of outputs. A subclass may be block-diagonal, or pick experts."""
    if not isinstance(module, nn.Linear) or type(module) is nn.Linear:
        return True
    try:
        with torch.no_grad():
            output = module(module.weight.new_zeros(2, 3, module.in_features))
    except Exception:  # the model's own code, given what it does not expect
        return False
    return isinstance(output, Tensor) and output.shape == (2, 3, module.out_features)
