"""Makes a unit's new weights whole on every machine, once each rank has updated its slice."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from megatrain_cli.core.buffers import EXCHANGE_PIECE_BYTES
from megatrain_cli.distributed import heartbeat
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.optim.host_updates import Update
from megatrain_cli.state.unit_state import UnitState, as_array


class WeightBroadcaster:
    """All ranks must publish the same units in the same order.

    No upload is still reading the old weights: an update needs every rank's gradient, which came after its upload.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="publish")

    def publish(self, update: Update) -> None:
        if self._ranks.topology.size > 1:
            update.published = self._thread.submit(self._run, update)

    def _run(self, update: Update) -> None:
        update.wait_for_slice()
        state = update.state
        ranks = self._ranks
        if ranks.topology.machines > 1:
            assert state.uploaded is not None
            values = as_array(state.uploaded)
            for span in _pieces(state, ranks.topology.slice_of(state.unit.trained_size, ranks.local_rank)):
                piece = values[span]
                ranks.sending.broadcast(piece, state.owner)
                if state.owner != ranks.machine:
                    values[span] = piece  # what came from the disk is a copy
                heartbeat.beat()
        ranks.updating.barrier()

    def close(self) -> None:
        self._thread.shutdown()


def _pieces(state: UnitState, own: slice) -> Iterator[slice]:
    """Of `uploaded`, which has the vectors' remainders and then the working weights."""
    assert state.uploaded is not None
    vectors = len(state.uploaded) - state.unit.size
    decayed = state.unit.decayed_size
    runs = [
        (vectors + own.start, vectors + own.stop),
        *[(max(0, own.start - decayed), own.stop - decayed)] * bool(vectors),
    ]
    size = EXCHANGE_PIECE_BYTES // state.dtype.itemsize
    return (slice(first, min(first + size, stop)) for start, stop in runs for first in range(start, stop, size))
