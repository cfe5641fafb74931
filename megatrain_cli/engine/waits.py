"""Makes the compute stream wait for transfers, and works out afterwards how long it stood idle and why."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager

from megatrain_cli.hardware.copy_engine import Transfer
from megatrain_cli.hardware.streams import Stream, StreamEvent


class WaitMeter:
    def __init__(self, compute: Stream, timed: bool = True) -> None:
        self._compute = compute
        self._timed = timed
        self._waits: list[tuple[StreamEvent, StreamEvent, list[Transfer]]] = []

    def wait_for(self, pending: Sequence[Future[Transfer]]) -> None:
        """The calling thread waits only until the copies are on their stream, and gets any error from them."""
        before = self._compute.mark()
        transfers = [future.result() for future in pending]
        for transfer in transfers:
            self._compute.wait_for(transfer.end)
        if self._timed:
            self._waits.append((before, self._compute.mark(), transfers))

    @contextmanager
    def untimed(self) -> Iterator[None]:
        before = self._timed
        self._timed = False
        yield
        self._timed = before

    def collect(self) -> dict[str, float]:
        """Idle seconds by cause since the last call. The compute stream must have caught up."""
        seconds = {"optimizer": 0.0, "upload": 0.0, "download": 0.0}
        for before, after, transfers in self._waits:
            idle = before.seconds_until(after)
            # Backwards from the end of the wait: first the copies themselves, then whatever held them up.
            for transfer in reversed(transfers):
                copying = min(idle, transfer.copy_seconds())
                seconds[transfer.direction] = seconds.get(transfer.direction, 0.0) + copying
                idle -= copying
                if transfer.paced_by_optimizer:
                    seconds["optimizer"] += idle
                    break
            else:
                seconds[transfers[0].direction] += idle
        self._waits.clear()
        return seconds
