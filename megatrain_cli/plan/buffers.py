"""The fixed buffers: the engine allocates them, and the planner counts them."""

from megatrain_cli.quantities import MIB

LAYER_SLOTS = 3  # one uploading, one computing, one downloading
SAVED_SLOTS = 2  # for the layers' inputs on their way to the host and back, and as many for kept outputs
POOL_PIECE_BYTES = 16 * MIB
POOL_PIECES = 32
WINDOW_BLOCK = 1024  # queries that share a mask, where no kernel applies a sliding window itself
UPDATE_PIECE_SIZE = 2**24  # parameters that the device updates at once, uncompiled

# Larger than any cache, so that the probes time the memory behind it.
PROBE_BYTES = 128 * MIB
PROBE_PARAMETERS = 2**26
