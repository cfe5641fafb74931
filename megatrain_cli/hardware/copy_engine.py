"""Copies between host and device. Each direction has a stream, and a thread that feeds it in order.

The threads do the waiting (for the optimizer, for a pool buffer), so that the thread which launches the arithmetic
does not have to.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from torch import Tensor

from megatrain_cli.errors import RunError
from megatrain_cli.hardware.device import Device
from megatrain_cli.hardware.memory.disk import HostTensor
from megatrain_cli.hardware.memory.host import HostMemory, PinnedPool, pinned_pieces
from megatrain_cli.hardware.memory.source_files import FileBytes
from megatrain_cli.hardware.streams import Stream, StreamEvent

Direction = Literal["upload", "download", "ranks"]


@dataclass
class Transfer:
    """Copies that are on their stream. They are complete once `end` is passed."""

    direction: Direction
    paced_by_optimizer: bool
    copies: list[tuple[StreamEvent, StreamEvent]] = field(default_factory=list)

    @property
    def end(self) -> StreamEvent:
        return self.copies[-1][1]


@dataclass(frozen=True)
class StagedPiece:
    """Part of a download, in a pool buffer. Wait for `landed` before reading it, and call `release` once."""

    start: int
    values: Tensor
    landed: StreamEvent
    release: Callable[[], None]


Prerequisite = StreamEvent | Future[Transfer]
Wait = Callable[[], None]
Uploaded = HostTensor | FileBytes


class _Lane:
    """One direction of the link."""

    def __init__(self, direction: Direction, stream: Stream, pool: PinnedPool) -> None:
        self.pool = pool
        self.bytes_moved = 0
        self.thread = ThreadPoolExecutor(1, thread_name_prefix=direction)
        self._direction = direction
        self._stream = stream
        self._failure: RunError | None = None

    def submit(
        self, job: Callable[[Transfer], None], after: Sequence[Prerequisite], paced_by_optimizer: bool = False
    ) -> Future[Transfer]:
        def run() -> Transfer:
            transfer = Transfer(self._direction, paced_by_optimizer)
            try:
                # A failed job may have lost a pool buffer, which a later one would wait for without end.
                if self._failure is None:
                    with self._stream.active():
                        for earlier in after:
                            self._stream.wait_for(earlier.result().end if isinstance(earlier, Future) else earlier)
                        job(transfer)
                    return transfer
            except RunError as error:
                self._failure = error
            except Exception as error:
                self._failure = RunError(f"A layer's {self._direction} failed: {error!r}")
            raise self._failure

        return self.thread.submit(run)

    def copy(self, target: Tensor, source: Tensor, transfer: Transfer) -> None:
        start = self._stream.record_event()
        target.copy_(source, non_blocking=True)
        transfer.copies.append((start, self._stream.record_event()))
        self.bytes_moved += source.nbytes


class CopyEngine:
    """Copies flat tensors. A call returns at once; its future resolves when the copies are on their stream."""

    def __init__(self, device: Device, memory: HostMemory) -> None:
        self._memory = memory
        self._up = _Lane("upload", device.upload, memory.upload_pool)
        self._down = _Lane("download", device.download, memory.download_pool)

    def bytes_moved(self) -> tuple[int, int]:
        """Up and down, since the start."""
        return self._up.bytes_moved, self._down.bytes_moved

    def upload(
        self, target: Tensor, source: Uploaded, after: Sequence[Prerequisite], wait_for_update: Wait | None = None
    ) -> Future[Transfer]:
        return self.upload_pieces([(target, source)], after, wait_for_update)

    def upload_pieces(
        self,
        pieces: Sequence[tuple[Tensor, Uploaded]],
        after: Sequence[Prerequisite],
        wait_for_update: Wait | None = None,
    ) -> Future[Transfer]:
        """Uploads to each of several targets from its source, as one transfer."""

        def job(transfer: Transfer) -> None:
            if wait_for_update is not None:
                wait_for_update()
            for target, source in pieces:
                self._copy_up(target, source, transfer)

        return self._up.submit(job, after, paced_by_optimizer=wait_for_update is not None)

    def _copy_up(self, target: Tensor, source: Uploaded, transfer: Transfer) -> None:
        if isinstance(source, Tensor) and self._memory.is_pinned(source):
            for span in pinned_pieces(source):
                self._up.copy(target[span], source[span], transfer)
            return
        for span, buffer, staged in _stage(target, self._up.pool):
            if isinstance(source, Tensor):
                staged.copy_(source[span])
            else:
                source[span].read_into(staged)
            self._up.copy(target[span], staged, transfer)
            self._up.pool.give_back(buffer, transfer.end)

    def download(
        self, target: HostTensor, source: Tensor, after: StreamEvent, wait_for_update: Wait | None = None
    ) -> Future[Transfer]:
        def unstage(piece: StagedPiece) -> None:
            piece.landed.wait()
            target[piece.start : piece.start + len(piece.values)].copy_(piece.values)
            piece.release()

        def job(transfer: Transfer) -> None:
            if wait_for_update is not None:
                wait_for_update()
            if isinstance(target, Tensor) and self._memory.is_pinned(target):
                for span in pinned_pieces(target):
                    self._down.copy(target[span], source[span], transfer)
                return
            # One piece behind, so that the next crosses the link while this one is copied out.
            pieces = self._pieces(source, transfer)
            previous = next(pieces)
            for piece in pieces:
                unstage(previous)
                previous = piece
            unstage(previous)

        return self._down.submit(job, [after], paced_by_optimizer=wait_for_update is not None)

    def download_to_optimizer(
        self, consume: Callable[[StagedPiece], None], source: Tensor, after: StreamEvent
    ) -> Future[Transfer]:
        """Downloads a gradient that has no buffer on the host, only as fast as its pieces are released."""

        def job(transfer: Transfer) -> None:
            for piece in self._pieces(source, transfer):
                consume(piece)

        return self._down.submit(job, [after], paced_by_optimizer=True)

    def _pieces(self, source: Tensor, transfer: Transfer) -> Iterator[StagedPiece]:
        pool = self._down.pool
        for span, buffer, staged in _stage(source, pool):
            self._down.copy(staged, source[span], transfer)
            yield StagedPiece(span.start, staged, transfer.end, partial(pool.give_back, buffer, transfer.end))

    def close(self) -> None:
        for wait in (False, True):
            for lane in (self._up, self._down):
                lane.thread.shutdown(wait=wait, cancel_futures=True)


def _stage(whole: Tensor, pool: PinnedPool) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """For each piece of a tensor: its span, a pool buffer, and the part of that buffer which matches it."""
    size = pool.piece_bytes // whole.itemsize
    for start in range(0, len(whole), size):
        buffer = pool.take()
        yield slice(start, start + size), buffer, buffer.view(whole.dtype)[: len(whole) - start]
