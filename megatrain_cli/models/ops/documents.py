"""What the operations that mix tokens are told of a micro-batch, in place of a mask."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from megatrain_cli.core.capabilities import Kernel
from megatrain_cli.models.ops.attention.chunked import RowChunk
from megatrain_cli.models.ops.attention.flex import needs_small_blocks
from megatrain_cli.models.ops.attention.saved import AttentionBuffer


@dataclass(frozen=True)
class Documents:
    """How a micro-batch's tokens, read row by row, fall into documents."""

    boundaries: Tensor
    boundaries_on_host: Tensor  # as a list, each count of documents would be compiled apart
    starts: Tensor  # for each token, the boundary before it
    longest: Tensor  # empty, and as long as the longest document: a compiled graph takes a size as a variable
    whole_rows: bool
    widest_flash_head: int  # 0 where the device or the dtype has no flash kernel
    reference: bool  # use the model's own eager arithmetic
    chunk: RowChunk | None = None  # if the one document is part of a longer row
    kept: AttentionBuffer = field(default_factory=AttentionBuffer)
    small_blocks: bool = False  # flex attention must spare the device's shared memory
    kernels: frozenset[Kernel] = frozenset()  # those that may run in place of their twins
    picked_keys: dict[nn.Module, Any] = field(default_factory=dict)  # by indexer, where later layers share its picks


def describe_documents(
    lengths: list[int],
    whole_rows: bool,
    device: torch.device,
    *,
    widest_flash_head: int,
    reference: bool,
    chunk: RowChunk | None = None,
    kernels: frozenset[Kernel] = frozenset(),
) -> Documents:
    offsets = np.cumsum([0, *lengths], dtype=np.int32)
    on_host = torch.from_numpy(offsets)
    boundaries = torch.from_numpy(offsets).to(device, non_blocking=True)
    starts = torch.from_numpy(offsets[:-1].repeat(lengths)).to(device, non_blocking=True)
    longest = torch.empty(max(lengths), 0, device=device)
    small_blocks = needs_small_blocks(device)
    return Documents(
        boundaries,
        on_host,
        starts,
        longest,
        whole_rows,
        widest_flash_head,
        reference,
        chunk,
        small_blocks=small_blocks,
        kernels=kernels,
    )
