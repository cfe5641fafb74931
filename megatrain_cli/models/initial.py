"""Starting values for `model.init: random`."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedConfig

from megatrain_cli.core.layout import ModelLayout
from megatrain_cli.models import hf_patches
from megatrain_cli.models.build import build_on_meta


def deviation_of(config: PreTrainedConfig) -> float:
    """The standard deviation of the matrices' starting values."""
    configs = (config.get_text_config(decoder=True), config)
    values = (getattr(part, name, None) for part in configs for name in ("initializer_range", "init_std"))
    return float(next(filter(None, values), 0.02))


def small_tensors(config: PreTrainedConfig, layout: ModelLayout, seed: int) -> dict[str, NDArray[np.float32]]:
    """Vectors and buffers as transformers starts them. No rule would do: Gemma's norms start at 0, and others' at 1."""
    model = build_on_meta(config)
    made = {}
    for tensor in (tensor for unit in layout.units for tensor in unit.tensors):
        owner, _, attribute = tensor.names[0].rpartition(".")
        module = model.get_submodule(owner)
        is_parameter = isinstance(getattr(module, attribute), torch.nn.Parameter)
        if len(tensor.shape) < 2 or not is_parameter:
            blank = torch.full(tensor.shape, math.nan)
            setattr(module, attribute, torch.nn.Parameter(blank) if is_parameter else blank)
            made[tensor.names[0]] = module, attribute
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        hf_patches.initialize_again(model)
    values = {name: getattr(*place).detach().float().flatten().numpy() for name, place in made.items()}
    return {name: flat for name, flat in values.items() if not np.isnan(flat).any()}
