"""A fixed device buffer, and the ordering between the three streams that use it."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial

import torch

from megatrain_cli.hardware.copy_engine import CopyEngine, Prerequisite, Transfer, Uploaded
from megatrain_cli.hardware.device import Device
from megatrain_cli.hardware.memory.disk import HostTensor
from megatrain_cli.hardware.streams import Stream, StreamEvent


class SlotMisuse(RuntimeError):
    """A fault in the engine, which would otherwise be a silent race."""


class WaitMeter:
    """Makes the compute stream wait for transfers, and works out afterwards how long it stood idle and why."""

    def __init__(self, compute: Stream, timed: bool) -> None:
        self._compute = compute
        self._timed = timed
        self._waits: list[tuple[StreamEvent, StreamEvent, list[Transfer]]] = []

    def wait_for(self, pending: Sequence[Future[Transfer]]) -> None:
        """The calling thread waits only until the copies are on their stream, and gets any error from them."""
        before = self._compute.record_event()
        transfers = [future.result() for future in pending]
        for transfer in transfers:
            self._compute.wait_for(transfer.end)
        if self._timed:
            self._waits.append((before, self._compute.record_event(), transfers))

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
                copying = min(idle, sum(start.seconds_until(end) for start, end in transfer.copies))
                seconds[transfer.direction] = seconds.get(transfer.direction, 0.0) + copying
                idle -= copying
                if transfer.paced_by_optimizer:
                    seconds["optimizer"] += idle
                    break
            else:
                seconds[transfers[0].direction] += idle
        self._waits.clear()
        return seconds


class Slot:
    """A buffer that the compute stream holds from `acquire` or `claim` to `release`. A tag says what is in it."""

    def __init__(self, buffer: torch.Tensor, maker: "SlotMaker") -> None:
        self._buffer = buffer
        self._maker = maker
        self._compute = maker.device.compute
        self._tag: Hashable = None
        self._content = self._buffer
        self._held = False
        self._transfers: list[Future[Transfer]] = []  # those that the compute stream has not yet waited for
        self._released = self._compute.record_event()

    def prefetch(
        self,
        tag: Hashable,
        source: HostTensor | None,
        wait_for_update: Callable[[], None] | None = None,
        appended: Uploaded | None = None,
    ) -> None:
        """Start an upload, behind every earlier use. Does nothing if the slot has this content already.

        `appended` are bytes that lie after the source's values. They wait for no update, and so travel first.
        """
        if tag == self._tag:
            return
        self._expect(held=False)
        self._tag = tag
        size = 0 if source is None else len(source)
        self._content = self._buffer[: size if appended is None else size + len(appended) // self._buffer.itemsize]
        after: list[Prerequisite] = [self._released, *self._transfers]
        if appended is not None:
            self._begin(self._maker.copy_engine.upload(self._content[size:].view(torch.uint8), appended, after))
        if source is not None and size:
            self._begin(self._maker.copy_engine.upload(self._content[:size], source, after, wait_for_update))

    def gather(self, tag: Hashable, size: int, pieces: Sequence[tuple[int, Uploaded]]) -> None:
        """As `prefetch`, for content of `size` values, of which only some runs of bytes come, each to its offset."""
        if tag == self._tag:
            return
        self._expect(held=False)
        self._tag = tag
        self._content = self._buffer[:size]
        as_bytes = self._content.view(torch.uint8)
        copies = [(as_bytes[offset : offset + len(source)], source) for offset, source in pieces]
        self._begin(self._maker.copy_engine.upload_pieces(copies, [self._released, *self._transfers]))

    def acquire(self, tag: Hashable) -> torch.Tensor:
        if tag != self._tag:
            raise SlotMisuse(f"wanted {tag} from a slot that holds {self._tag}")
        self._expect(held=False)
        if self._transfers:
            self._maker.waits.wait_for(self._transfers)
        self._transfers = []
        self._held = True
        return self._content

    def claim(self, tag: Hashable, size: int) -> torch.Tensor:
        """Acquire the slot in order to write new content."""
        self._tag = tag
        self._content = self._buffer[:size]
        return self.acquire(tag)

    def send(self, download: Callable[[torch.Tensor, StreamEvent], Future[Transfer]]) -> None:
        """Start a download of what the compute stream has written so far. It may go on reading."""
        self._expect(held=True)
        self._begin(download(self._content, self._compute.record_event()))

    def release(self, *, keep: bool) -> None:
        """With `keep`, a later prefetch of the same tag is free."""
        self._expect(held=True)
        self._released = self._compute.record_event()
        self._held = False
        if not keep:
            self._tag = None

    def drain(self) -> None:
        """Call before the slot is dropped: the compute stream may then use its memory."""
        self._tag = None
        self.acquire(None)

    def _begin(self, transfer: Future[Transfer]) -> None:
        self._transfers.append(transfer)
        if self._maker.device.timeline.recording:
            transfer.add_done_callback(partial(self._record, str(self._tag)))

    def _record(self, name: str, transfer: Future[Transfer]) -> None:
        if not transfer.cancelled() and transfer.exception() is None:
            for copy in transfer.result().copies:
                self._maker.device.timeline.add(transfer.result().direction, name, *copy)

    def _expect(self, held: bool) -> None:
        if self._held != held:
            raise SlotMisuse(f"the slot of {self._tag} is {'still' if self._held else 'not'} held")


class SlotMaker:
    """Makes slots that share one meter of waits. With `timed`, `waits` must be collected now and then."""

    def __init__(self, dtype: torch.dtype, device: Device, copy_engine: CopyEngine, *, timed: bool = True) -> None:
        self.dtype = dtype
        self.device = device
        self.copy_engine = copy_engine
        self.waits = WaitMeter(device.compute, timed)

    def __call__(self, size: int, dtype: torch.dtype | None = None) -> Slot:
        """A slot for a while, outside the list of buffers. It has the arithmetic's dtype unless told."""
        return Slot(torch.empty(size, dtype=dtype or self.dtype, device=self.device.torch), self)
