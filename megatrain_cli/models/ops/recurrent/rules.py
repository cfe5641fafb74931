"""The recurrences. Each runs a fast kernel where one may run, and otherwise its twin in plain torch.

Tensors are [tokens, heads, size], with the documents end to end, and every document starts from a state of zeros. A
chunk of a long row starts from `state` instead, which is fp32 and [1, value heads, key size, value size]. Each function
returns the output, in the value's dtype, and the final state if it was given a first.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from megatrain_cli.core.capabilities import Kernel
from megatrain_cli.models.ops.documents import Documents
from megatrain_cli.models.ops.recurrent import fla_kernels, scan_kernel
from megatrain_cli.models.ops.recurrent.twins import run_twin


def delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    documents: Documents,
    state: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The gated delta rule. For each token, S = exp(log_decay) S, then S += beta k^T (v - k S), and o = q S.

    A head of the query and key may serve several consecutive heads of the value. `beta` is [tokens, value heads].
    `log_decay` is fp32, and has that shape too, or one more axis with a decay for each of a key's channels.
    """
    if kernel_of("delta rule", log_decay) in documents.kernels:
        return fla_kernels.delta_rule(query, key, value, log_decay, beta, documents, state)
    shape = (1, value.shape[1], key.shape[2], value.shape[2])
    return run_twin("delta rule", [value, query, key, log_decay, beta], [], documents, state, shape)


def decayed_attention(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, documents: Documents, state: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Linear attention that forgets. For each token, S = exp(log_decay) S + k^T v, and o = q S.

    Heads are grouped as in `delta_rule`. `log_decay` is fp32, and [tokens, value heads].
    """
    if Kernel.DECAYED_ATTENTION in documents.kernels:
        return fla_kernels.decayed_attention(query, key, value, log_decay, documents, state)
    shape = (1, value.shape[1], key.shape[2], value.shape[2])
    return run_twin("decayed attention", [value, query, key, log_decay], [], documents, state, shape)


def selective_scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    time_step: Tensor,
    rates: Tensor,
    documents: Documents,
    state: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Mamba-1's scan, which has no heads. For each token, S = exp(time_step rates) S + (time_step v)^T k, and o = S q.

    The query and key are [tokens, key size], and the value and the fp32 `time_step` are [tokens, channels]. `rates`
    and `state` are fp32, and [channels, key size].
    """
    if Kernel.SELECTIVE_SCAN in documents.kernels:
        return scan_kernel.selective_scan(query, key, value, time_step, rates, documents, state)
    return run_twin("selective scan", [value, query, key, time_step], [rates], documents, state, tuple(rates.shape))


RULES: dict[str, Callable[..., tuple[Tensor, Tensor | None]]] = {
    "delta rule": delta_rule,
    "decayed attention": decayed_attention,
    "selective scan": selective_scan,
}


def state_shape(rule: str, operands: Sequence[Tensor]) -> tuple[int, ...]:
    """The shape of one document's state. `operands` are the function's arguments that come before the documents."""
    _, key, value, *others = operands
    if rule == "selective scan":
        return tuple(others[1].shape)
    return 1, value.shape[1], key.shape[2], value.shape[2]


def kernel_of(rule: str, decay: Tensor) -> Kernel:
    """The kernel of a rule. `decay` is its function's fourth argument."""
    if rule == "delta rule":
        return Kernel.DELTA_RULE if decay.ndim == 2 else Kernel.CHANNEL_DELTA_RULE
    return Kernel.DECAYED_ATTENTION if rule == "decayed attention" else Kernel.SELECTIVE_SCAN
