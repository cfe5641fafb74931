"""What a config says of a model's sparse attention."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from megatrain_cli.models.config_settings import setting


def indexer_reach(config: Any) -> int:
    """The length up to which an indexer has no more candidates than it may pick, and so picks them all."""
    if blocks := setting(config, "index_topk_blocks"):
        return int(blocks * config.index_block_size)
    tokens_a_key = (setting(config, "compress_rates") or {}).get("compressed_sparse_attention", 1)
    return int((setting(config, "index_topk", "indexer_budget") or 0) * tokens_a_key)


def indexer_heads(config: Any) -> int:
    return setting(config, "index_n_heads", "indexer_n_heads", "index_num_heads", "num_attention_heads") or 1


def has_indexer(module: nn.Module) -> bool:
    """Whether it has a part that scores the keys and picks the best for each query, as DeepSeek-V3.2's attention."""
    return isinstance(getattr(module, "indexer", None), nn.Module)


def compresses_keys(module: nn.Module) -> bool:
    """Whether it attends to a window, and in most layers to summaries of earlier tokens too, as DeepSeek-V4's does."""
    return hasattr(module, "compressor")


def masks_dynamically(module: nn.Module) -> bool:
    """Whether it adds a learned bias to each key's scores, and drops the keys that have the least, as Doge's does."""
    return hasattr(module, "prepare_dynamic_mask")


def dense_length(config: Any, layers: Iterable[nn.Module]) -> int | None:
    """The longest document on which these layers' attention is plain causal attention. None if it is on any."""
    modules = [module for layer in layers for module in layer.modules()]
    if any(compresses_keys(module) or masks_dynamically(module) for module in modules):
        return 0
    return indexer_reach(config) if any(map(has_indexer, modules)) else None
