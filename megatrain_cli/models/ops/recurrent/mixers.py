"""Takes over the functions by which transformers' recurrent layers mix tokens, which know nothing of documents.

Each model's file has its own copy of them, under the same names. Ours get the call that is under way, and then the same
arguments as theirs, but only what a layer passes when it has no cache. What is not a recurrence is done here in plain
torch, for the compiler to fuse.
"""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus

from megatrain_cli.models import hf_patches
from megatrain_cli.models.ops.recurrent.call import MixerCall, announced_call

_NORM_EPSILON = 1e-6
# The two attributes of a mixer whose product is the size of its recurrent state: for the delta rule, KDA and Mamba.
_STATE_FACTORS = (("value_dim", "head_k_dim"), ("qkv_dim", "head_dim"), ("intermediate_size", "ssm_state_size"))


def _convolution(
    call: MixerCall,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    """Takes and returns [rows, channels, columns]."""
    rows, channels, columns = hidden_states.shape
    output = call.convolve(hidden_states.mT.flatten(0, 1), weight, bias, activation, dilation)
    return output.view(rows, columns, channels).mT


def _delta_rule(
    call: MixerCall,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes [rows, columns, heads, size], and returns such an output, and no state."""
    query = query.float()
    key = key.float()
    if use_qk_l2norm_in_kernel:
        query = _normalized(query)
        key = _normalized(key)
    query = query * query.shape[-1] ** -0.5
    output = call.recur("delta rule", [_operand(query), _operand(key), _operand(value), _in_fp32(g), _operand(beta)])
    return output.view(value.shape), None


def _mamba2_scan(
    call: MixerCall,
    hidden_states: Tensor,
    time_step: Tensor,
    rates: Tensor,
    key: Tensor,
    query: Tensor,
    *,
    D: Tensor,
    dt_bias: Tensor,
    dt_softplus: bool,
    dt_limit: tuple[float, float],
    **_: Any,
) -> Tensor:
    """Takes and returns [rows, columns, heads, size]. Mamba calls the rates, the key and the query A, B and C."""
    time_step = time_step.float() + dt_bias
    if dt_softplus:
        time_step = softplus(time_step)
    time_step = time_step.clamp(*dt_limit)
    value = hidden_states * time_step[..., None]
    operands = [_operand(query), _operand(key), _operand(value), _in_fp32(rates * time_step)]
    output = call.recur("decayed attention", operands)
    return output.view(value.shape) + D.float()[:, None] * hidden_states


def _mamba_scan(
    call: MixerCall,
    hidden_states: Tensor,
    time_step: Tensor,
    rates: Tensor,
    key: Tensor,
    query: Tensor,
    *,
    D: Tensor,
    z: Tensor,
    delta_bias: Tensor | None,
    delta_softplus: bool,
    **_: Any,
) -> Tensor:
    """Takes and returns [rows, channels, columns]. `D` scales a path around the scan, and `z` gates the sum."""
    value = hidden_states.mT
    time_step = time_step.mT.float()
    if delta_bias is not None:
        time_step = time_step + delta_bias
    if delta_softplus:
        time_step = softplus(time_step)
    operands = [_operand(query.mT), _operand(key.mT), _operand(value), _in_fp32(time_step), rates]
    output = call.recur("selective scan", operands)
    return ((output.view(value.shape) + D * value) * silu(z.mT.float())).mT


def _decline(*_: Any, **__: Any) -> None:
    """Stands for mamba-ssm's kernel of a whole mixer, where that is installed. The mixer then goes step by step."""


def _normalized(heads: Tensor) -> Tensor:
    return heads * (heads.square().sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt()


def _operand(in_rows: Tensor) -> Tensor:
    """The tokens end to end, in the arithmetic's dtype."""
    device = in_rows.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else in_rows.dtype
    return in_rows.to(dtype).flatten(0, 1).contiguous()


def _in_fp32(in_rows: Tensor) -> Tensor:
    """The tokens end to end."""
    return in_rows.float().flatten(0, 1).contiguous()


_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2_scan,
    "mamba2_split_conv1d_scan_combined": _decline,
    "mamba_selective_scan": _mamba_scan,
    "mamba_inner_fn": _decline,
}


def take_over_mixers(layers: Iterable[nn.Module]) -> None:
    """Has the layers run our functions, in the calls that are announced."""
    for mixer in chain.from_iterable(map(_mixers, layers)):
        for name, replacement in _REPLACEMENTS.items():
            hf_patches.divert(mixer, name, replacement, announced_call)


def decline_whole_mixers(layers: Iterable[nn.Module]) -> None:
    """Keeps mamba-ssm's kernels of a whole mixer from every call. They read the weights, and so pass adapters by.

    They run only on a GPU, where the self-check would not see that.
    """
    for mixer in chain.from_iterable(map(_mixers, layers)):
        for name, replacement in _REPLACEMENTS.items():
            if replacement is _decline:
                hf_patches.replace_function(mixer, name, _decline)


def is_recurrent(layer: nn.Module) -> bool:
    """Whether it has linear attention, a state space, an LSTM or a convolution along the sequence."""
    return any(
        isinstance(module, nn.Conv1d)
        or getattr(module, "layer_type", None) == "linear_attention"
        or "LSTM" in type(module).__name__
        for module in layer.modules()
        if module is not layer
    )


def carried_size(layer: nn.Module) -> int:
    """The values that our functions carry from one chunk of a row to the next. 0 if the layer calls none of them."""
    size = 0
    for mixer in _mixers(layer):
        for convolution in _convolutions(mixer):
            size += convolution.in_channels * (convolution.kernel_size[0] - 1) * convolution.dilation[0]
        factors = ([getattr(mixer, name, 0) for name in names] for names in _STATE_FACTORS)
        size += max(width * depth for width, depth in factors)
    return size


def _mixers(layer: nn.Module) -> list[nn.Module]:
    """The modules that call these functions. Every recurrence among them comes with a convolution."""
    modules = layer.modules()
    return [module for module in modules if _convolutions(module) and hf_patches.can_divert(module, "causal_conv1d_fn")]


def _convolutions(module: nn.Module) -> list[nn.Conv1d]:
    return [child for child in module.children() if isinstance(child, nn.Conv1d)]
