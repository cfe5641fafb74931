"""The fixed buffers: the engine allocates them, and the planner counts them."""

from megatrain_cli.quantities import MIB

LAYER_SLOTS = 3  # one uploading, one computing, one downloading
PART_SLOTS = 2  # for an embedding or a head that travels in parts
PART_SIZE = 2**26
SAVED_SLOTS = 2  # for the layers' inputs on their way to the host and back, and as many for kept outputs
POOL_PIECE_BYTES = 16 * MIB
POOL_PIECES = 32
UPLOAD_POOL_PIECES = 4
LEAST_POOL_PIECES = 2  # each way, made before anything is pinned: one is copied out while the next crosses the link
# Each thread reads a piece of state, updates it and writes it back, so the disk always has a queue.
DISK_THREADS = 16
DISK_PIECE_SIZE = 2**19
WINDOW_BLOCK = 1024  # queries that share a mask, where no kernel applies a sliding window itself
KEY_BLOCK = 32768  # keys that a fused kernel gets at once, where a row is cut into pieces
SCORE_TILE = 512  # queries and keys at once, where no fused kernel takes such a row
SHORTEST_CUT = 2048  # the planner cuts no row into smaller pieces
EXCHANGE_PIECE_BYTES = 32 * MIB  # of new weights, on their way to other machines
UPDATE_PIECE_SIZE = 2**24  # parameters that the device updates at once, uncompiled

# Larger than any cache, so that the probes time the memory behind it.
PROBE_BYTES = 128 * MIB
PROBE_PARAMETERS = 2**26
