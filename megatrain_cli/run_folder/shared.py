"""One run folder for all ranks. Rank 0 holds its lock and keeps its files; each machine adds its part of the state."""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from megatrain_cli.checkpoint.disk_io import write_small_file
from megatrain_cli.checkpoint.folder_lock import HeldFolder, anchored
from megatrain_cli.distributed.ranks import Channel, Ranks
from megatrain_cli.errors import InputError
from megatrain_cli.events import Report
from megatrain_cli.run_folder.folder import RunFolder, open_run_folder

_Part = TypeVar("_Part")


@contextmanager
def open_shared_folder(path: Path, report: Report, ranks: Ranks) -> Iterator[RunFolder]:
    """Opens the folder on every rank. Only rank 0 may change the run's records and logs through it."""
    with ExitStack() as stack:
        folder = stack.enter_context(open_run_folder(path, report)) if ranks.is_rank_zero else None
        if ranks.topology.size > 1:
            _check_shared(path, ranks)
        owner_file = ranks.main.of_first(folder.held.owner_file if folder and folder.held else "")
        if folder is None:
            folder = RunFolder(path, report, HeldFolder(path, stack.enter_context(anchored(path)), owner_file))
        yield folder


def _check_shared(path: Path, ranks: Ranks) -> None:
    """Each rank writes a file there, and must see all the others'."""
    prefix = f".rank-{ranks.main.of_first(uuid.uuid4().hex)}-"
    probe_file = path / f"{prefix}{ranks.rank}"

    def refusal(fault: str) -> InputError:
        return InputError(
            f"output.dir: {fault}. All machines must reach one folder, on storage that they share, such as NFS or "
            "Lustre."
        )

    def write() -> None:
        # An NFS client remembers that a folder was missing, until it opens the folder above.
        for folder in reversed(probe_file.absolute().parents):
            with suppress(OSError):
                os.scandir(folder).close()
        try:
            write_small_file(probe_file, b"")
        except OSError as error:
            raise refusal(f"{path} cannot be written to ({error.strerror})") from error

    def read() -> None:
        seen = {entry.name for entry in path.iterdir()}
        if unseen := [name for rank, name in enumerate(ranks.names) if f"{prefix}{rank}" not in seen]:
            raise refusal(f"a file that {unseen[0]} wrote does not appear in {path}")

    try:
        ranks.main.together(write)
        ranks.main.together(read)
    finally:
        with suppress(OSError):
            probe_file.unlink()
        ranks.main.barrier()


def write_together(
    ranks: Ranks,
    channel: Channel,
    folder: RunFolder,
    staged: Callable[[], AbstractContextManager[object]],
    write_part: Callable[[], _Part],
    complete: Callable[[list[_Part]], None],
) -> list[_Part]:
    """Rank 0 enters `staged`, and leaves it, which commits, only once every rank's part is on the disk."""

    def write() -> _Part:
        with folder.writing():
            os.listdir(folder.staging.parent)  # noqa: PTH208  or NFS may take the last staging folder for this one
            return write_part()

    def begin() -> None:
        if ranks.is_rank_zero:
            stack.enter_context(staged())

    def commit() -> None:
        if ranks.is_rank_zero:
            with folder.writing():
                complete(parts)
            stack.close()

    with ExitStack() as stack:
        channel.together(begin)
        parts = channel.together(write)
        channel.together(commit)
    return parts
