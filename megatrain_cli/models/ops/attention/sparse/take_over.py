"""Makes a model's sparse attention hand ours a Selection, in place of a square mask."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from megatrain_cli.models import hf_patches
from megatrain_cli.models.ops.attention.sparse.compressed import CompressedAttention
from megatrain_cli.models.ops.attention.sparse.dynamic_mask import BiasedKeys, DynamicMaskAttention
from megatrain_cli.models.ops.attention.sparse.indexer import BlockwiseIndexer, EveryKey
from megatrain_cli.models.ops.attention.sparse.selection import Selection
from megatrain_cli.models.ops.attention.sparse.spec import compresses_keys, has_indexer, masks_dynamically
from megatrain_cli.models.ops.documents import Documents


def take_over_sparse_attention(layers: Iterable[nn.Module], config: Any, *, always: bool, holds: bool) -> None:
    """Changes whichever modules of these layers select keys. `always` and `holds` are as in BlockwiseIndexer."""
    for module in [module for layer in layers for module in layer.modules()]:
        if compresses_keys(module):
            hf_patches.skip_selection_masks(module)
            CompressedAttention.take_over(module, config)
        elif masks_dynamically(module):
            hf_patches.mix_in(module, DynamicMaskAttention)
        elif has_indexer(module) and not isinstance(indexer := module.get_submodule("indexer"), BlockwiseIndexer):
            hf_patches.skip_selection_masks(module)
            BlockwiseIndexer.take_over(indexer, config, always=always, holds=holds)


def selection_of(module: nn.Module, mask: Any, documents: Documents, others: dict[str, Any]) -> Selection | None:
    """The selection among the arguments that a module gave attention, or None if it sees every earlier key."""
    if isinstance(module, DynamicMaskAttention):
        return BiasedKeys(module, mask, documents)
    for given in (mask, others.get("selection"), others.get("block_indices")):
        if isinstance(given, Selection):
            return given
    assert mask is None or isinstance(mask, EveryKey), "the model makes a mask of its own"
    return None
