"""Makes a unit's new weights whole on every machine, once each rank has updated its slice."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from megatrain_cli.core.buffers import EXCHANGE_PIECE_BYTES
from megatrain_cli.distributed import heartbeat
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.optim.host_updates import Update
from megatrain_cli.state.unit_state import UnitState
from megatrain_cli.state.values import as_array


class WeightBroadcaster:
    """Sends new weights from a unit's owner. All ranks must broadcast the same units in the same order.

    No upload is still reading the old weights: an update needs every rank's gradient, which came after its upload.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="broadcast")

    def broadcast(self, update: Update) -> None:
        if self._ranks.topology.size > 1:
            update.broadcast = self._thread.submit(self._run, update)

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


def _pieces(state: UnitState, updated: slice) -> Iterator[slice]:
    """Where these parameters lie in `uploaded`, which has the vectors' remainders and then the working weights."""
    assert state.uploaded is not None
    remainders = len(state.uploaded) - state.unit.size
    runs = [(remainders + updated.start, remainders + updated.stop)]
    if remainders:
        first_vector = state.unit.vectors.start
        runs.append((max(0, updated.start - first_vector), updated.stop - first_vector))
    size = EXCHANGE_PIECE_BYTES // state.dtype.itemsize
    return (slice(first, min(first + size, stop)) for start, stop in runs for first in range(start, stop, size))
