"""Cuts fla's autotuning short. Left alone, it compiles and times every variant of each kernel, which takes minutes."""

import logging
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

# By kernel, the variant that was fastest on an H200 with heads of 128.
_FASTEST_ON_HOPPER: dict[str, dict[str, int]] = {
    "chunk_local_cumsum_scalar_kernel": {"num_warps": 4},
    "chunk_gated_delta_rule_fwd_kernel_intra_sub_chunk": {"BK": 64, "num_stages": 2},
    "chunk_gated_delta_rule_fwd_kernel_inter_solve": {"BK": 64, "BV": 64, "num_warps": 2, "num_stages": 3},
    "chunk_gated_delta_rule_fwd_kernel_h_blockdim64": {"BV": 64, "num_warps": 4, "num_stages": 2},
    "chunk_gated_delta_rule_fwd_kernel_wy": {"num_warps": 4, "num_stages": 3},
    "chunk_fwd_kernel_o": {"BK": 64, "BV": 64},
    "chunk_bwd_kernel_dv_local": {"num_warps": 2, "num_stages": 3},
    "chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64": {"BV": 32, "num_warps": 4, "num_stages": 2},
    "chunk_gated_delta_rule_bwd_kernel_wy_dqkg": {"BK": 64, "BV": 128, "num_warps": 4, "num_stages": 2},
}
# For any other kernel or GPU. Triton keeps the timings on disk, so these are tried once on a machine.
_VARIANTS_TRIED = 3


@cache
def load_fla() -> None:
    """Imports fla, and narrows each kernel's choice to a few of the variants that fla itself offers on this GPU."""
    logging.getLogger("fla").setLevel(logging.ERROR)  # it advises a newer Triton, which only torch's version decides
    import fla.ops  # noqa: F401
    from triton.runtime import Autotuner, KernelInterface

    known = _FASTEST_ON_HOPPER if torch.cuda.get_device_capability()[0] == 9 else {}
    modules = [module for name, module in sys.modules.items() if name.startswith("fla.ops.")]
    for kernel in {
        value for module in modules for value in vars(module).values() if isinstance(value, KernelInterface)
    }:
        while not isinstance(kernel, Autotuner) and hasattr(kernel, "fn"):  # it may lie under Triton's heuristics
            kernel = kernel.fn
        if isinstance(kernel, Autotuner):
            kernel.prune_configs = partial(_few_variants, kernel.prune_configs, known.get(kernel.base_fn.__name__))


def _few_variants(offer: Callable[[Any], list[Any]], fastest: dict[str, int] | None, arguments: Any) -> list[Any]:
    """The fastest variant if it is on offer. Otherwise some from the first on, which needs the least shared memory."""
    offered = offer(arguments)
    matching = [variant for variant in offered if fastest and fastest.items() <= variant.all_kwargs().items()]
    return matching[:1] or offered[:: -(-len(offered) // _VARIANTS_TRIED)]
