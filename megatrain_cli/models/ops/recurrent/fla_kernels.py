"""The rules of rules.py by flash-linear-attention's (fla's) Triton kernels.

fla's public functions break a compiled graph and wait for the device, so this calls the functions behind them, each
inside an operator that the compiler takes whole. fla is imported only on first use: it needs Triton, and takes seconds.
"""

from typing import Any

import torch
from torch import Tensor

from megatrain_cli.models.ops.documents import Documents
from megatrain_cli.models.ops.recurrent.fla_tuning import load_fla

_CHUNK = 64  # tokens
# A power of two, so that scaling by it rounds nothing.
_VANISHING = 2.0**-40


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    documents: Documents,
    state: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """The output, and the final state if a first one is given."""
    inputs = [part.to(torch.bfloat16) for part in (query, key, value)] + [log_decay.float(), beta.float()]
    output, final_state = _DeltaRule.apply(*inputs, state, documents.boundaries, documents.boundaries_on_host)
    return output, None if state is None else final_state


def decayed_attention(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, documents: Documents, state: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The delta rule with a vanishing beta, which writes values that are larger in proportion and erases nothing.

    fla has a kernel for this rule too, but it takes no grouped keys, and refuses Hopper under Triton 3.6.
    """
    beta = torch.full_like(log_decay, _VANISHING)
    return delta_rule(query, key, value / _VANISHING, log_decay, beta, documents, state)


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        query, key, value, _, beta, state, boundaries, boundaries_on_host = inputs
        output, final_state, *by_products = _forward(*inputs)
        context.save_for_backward(query, key, value, beta, state, boundaries, boundaries_on_host, *by_products)
        return output, final_state

    @staticmethod
    def backward(context: Any, grad_output: Tensor, grad_final_state: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, state, boundaries, boundaries_on_host = context.saved_tensors[:7]
        by_products = list(context.saved_tensors[7:])
        *gradients, grad_state = _backward(
            grad_output, grad_final_state, inputs, state, boundaries, boundaries_on_host, by_products
        )
        return *gradients, None if state is None else grad_state, None, None


@torch.library.custom_op("megatrain::fla_delta_rule", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    state: Tensor | None,
    boundaries: Tensor,
    boundaries_on_host: Tensor,
) -> list[Tensor]:
    """The output and the final state, which may be empty. Then what backward reads: summed decays, and matrices."""
    load_fla()
    from fla.ops.gated_delta_rule.chunk_fwd import chunk_gated_delta_rule_fwd
    from fla.ops.kda.chunk_fwd import chunk_kda_fwd

    inputs = map(_as_one_row, (query, key, value, log_decay, beta))
    options = _options(state, boundaries, boundaries_on_host) | {"output_final_state": state is not None}
    if log_decay.ndim == 2:
        decays, output, solved, final_state, *_ = chunk_gated_delta_rule_fwd(*inputs, **options)
        matrices = [solved]
    else:
        output, final_state, decays, scores, solved, *_ = chunk_kda_fwd(*inputs, **options)
        matrices = [scores, solved]
    final_state = log_decay.new_empty(0) if state is None else final_state
    return [output[0], final_state, decays[0], *(matrix[0] for matrix in matrices)]


@_forward.register_fake
def _shapes_of_forward(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor | None, *_: Tensor
) -> list[Tensor]:
    matrices = [value.new_empty(*beta.shape, _CHUNK) for _ in range(log_decay.ndim - 1)]
    final_state = log_decay.new_empty(0 if state is None else state.shape)
    return [value.new_empty(value.shape), final_state, log_decay.new_empty(log_decay.shape), *matrices]


@torch.library.custom_op("megatrain::fla_delta_rule_gradients", mutates_args=())
def _backward(
    grad_output: Tensor,
    grad_final_state: Tensor,
    inputs: list[Tensor],
    state: Tensor | None,
    boundaries: Tensor,
    boundaries_on_host: Tensor,
    by_products: list[Tensor],
) -> list[Tensor]:
    """The gradients of query, key, value, decay, beta and state. `inputs` lacks the decay."""
    from fla.ops.gated_delta_rule.chunk_bwd import chunk_gated_delta_rule_bwd
    from fla.ops.kda.chunk_bwd import chunk_kda_bwd

    query, key, value, beta = map(_as_one_row, inputs)
    decays, *matrices = map(_as_one_row, by_products)
    options = _options(state, boundaries, boundaries_on_host) | {"g": decays, "beta": beta}
    options |= {"do": _as_one_row(grad_output), "dht": None if state is None else grad_final_state.contiguous()}
    if len(matrices) == 1:
        results = chunk_gated_delta_rule_bwd(query, key, value, A=matrices[0], **options)
    else:
        results = chunk_kda_bwd(query, key, value, Aqk=matrices[0], Akk=matrices[1], output_dtype=key.dtype, **options)
    *grad_inputs, grad_beta, grad_decay, grad_state = results[:6]
    grad_inputs = [gradient[0].to(key.dtype) for gradient in grad_inputs]
    return [*grad_inputs, grad_decay[0], grad_beta[0], beta.new_empty(0) if state is None else grad_state]


@_backward.register_fake
def _shapes_of_gradients(
    grad_output: Tensor,
    grad_final_state: Tensor,
    inputs: list[Tensor],
    state: Tensor | None,
    boundaries: Tensor,
    boundaries_on_host: Tensor,
    by_products: list[Tensor],
) -> list[Tensor]:
    return [like.new_empty(like.shape) for like in (*inputs[:3], by_products[0], inputs[3], grad_final_state)]


def _as_one_row(tensor: Tensor) -> Tensor:
    return tensor.contiguous()[None]


def _options(state: Tensor | None, boundaries: Tensor, boundaries_on_host: Tensor) -> dict[str, Any]:
    """The arguments that forward and backward share. The host counts the chunks, and the device lists them."""
    from fla.ops.utils.index import prepare_chunk_indices_static

    count = int((-(-boundaries_on_host.diff().numpy() // _CHUNK)).sum())
    chunks, _ = prepare_chunk_indices_static(boundaries, _CHUNK, count)
    initial_state = None if state is None else state.contiguous()
    return {"scale": 1.0, "initial_state": initial_state, "cu_seqlens": boundaries, "chunk_indices": chunks}
