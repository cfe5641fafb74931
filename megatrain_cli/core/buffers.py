"""What a fixed buffer is, and the constants that size them. plan/buffer_list.py lists those of a run."""

from typing import Literal, NamedTuple

from megatrain_cli.core.state_format import DTYPE_BYTES
from megatrain_cli.quantities import MIB

Tier = Literal["device", "host", "disk", "files"]  # the last are the source's own, for frozen matrices


class Tiers(NamedTuple):
    """Where each part of a unit's state lies."""

    weights: Tier  # with their gradient, but without the frozen matrices
    moments: Tier
    frozen: Tier


class Buffer(NamedTuple):
    """Flat tensors that are all alike, and last for the whole run."""

    name: str  # by which the engine finds them
    purpose: str  # under which the plan reports them
    tier: Tier
    size: int  # the values in each
    dtype: str
    copies: int = 1

    @property
    def bytes_each(self) -> int:
        return self.size * DTYPE_BYTES[self.dtype]

    @property
    def byte_count(self) -> int:
        return self.copies * self.size * DTYPE_BYTES[self.dtype]


LAYER_SLOTS = 3  # one uploading, one computing, one downloading
SHARD_SLOTS = 2  # for the vocabulary shards of an embedding or a head
SHARD_SIZE = 2**26  # the values in such a shard
SAVED_SLOTS = 2  # for the layers' inputs on their way to the host and back, and as many for kept outputs
REARRANGED_STACKS = 3  # the adapters of experts that the host keeps whole, between our layout and PEFT's
POOL_PIECE_BYTES = 16 * MIB
POOL_PIECES = 32
UPLOAD_POOL_PIECES = 4
LEAST_POOL_PIECES = 2  # each way, made before anything is pinned: one is copied out while the next crosses the link
# Each thread reads a piece of state, updates it and writes it back, so the disk always has a queue.
DISK_THREADS = 16
DISK_PIECE_SIZE = 2**19
FILE_PIECE_BYTES = 4 * MIB  # what such a thread reads at once of the source's files
WINDOW_BLOCK = 1024  # queries that share a mask, where no kernel applies a sliding window itself
SELECTION_PAIRS = 2**26  # scores, or entries of a mask, for one block of queries in sparse attention
KEY_BLOCK = 32768  # keys that a fused kernel gets at once, under sequence chunking
SCORE_TILE = 512  # queries and keys at once, where no fused kernel takes such a row
EXPERT_TILE = 128  # rows, to a multiple of which each expert's tokens are padded for the grouped matmuls
FEW_TOKENS_TILE = 16  # the same in generation, while the average expert has no more tokens than that
PAGE_TOKENS = 16  # in a page of generation's cache
SHORTEST_CUT = 2048  # the planner cuts no row into smaller chunks
EXCHANGE_PIECE_BYTES = 32 * MIB  # of new weights, on their way to other machines
UPDATE_PIECE_SIZE = 2**24  # parameters that the device updates at once, uncompiled

# Larger than any cache, so that the probes time the memory behind it.
PROBE_BYTES = 128 * MIB
PROBE_PARAMETERS = 2**26
