"""Integers among a model's weights, such as a hash's multipliers or a table of each token's experts."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedConfig

from megatrain_cli.errors import UnsupportedError
from megatrain_cli.models.ops.experts.spec import ExpertSpec

_DTYPE_NAMES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
}
_ROUTES_AT_ONCE = 4096


def integer_dtype_of(weight: Tensor) -> str | None:
    """The safetensors name of the weight's dtype, or None if it holds floats."""
    if weight.is_floating_point():
        return None
    if weight.dtype not in _DTYPE_NAMES:
        raise UnsupportedError(f"it has weights of {weight.dtype}")
    return _DTYPE_NAMES[weight.dtype]


def as_held(weight: Tensor) -> NDArray[np.float32]:
    """The weight as its unit's state takes it: flat and in fp32, with each integer as two values' worth of bits."""
    flat = weight.detach().flatten()
    return flat.float().numpy() if flat.is_floating_point() else flat.long().numpy().view(np.float32)


def draw_routes(weight: Tensor, config: PreTrainedConfig) -> None:
    """Gives each row distinct experts at random, if the weight is an empty table of routes.

    transformers leaves such a table at zero, which would send every token to the first expert alone.
    """
    experts = ExpertSpec.of(config.get_text_config(), [])
    if experts.count == 1 or weight.ndim != 2 or weight.shape[1] != experts.per_token or weight.any():
        return
    for routes in weight.split(_ROUTES_AT_ONCE):
        routes.copy_(torch.rand(len(routes), experts.count).topk(experts.per_token).indices)
