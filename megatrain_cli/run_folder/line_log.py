"""A file of lines, such as metrics.jsonl, that outlasts a full disk."""

import os
from contextlib import suppress
from pathlib import Path


class LineLog:
    """Lines that the disk refuses wait in memory, and go out with the next one that it takes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._waiting = bytearray()
        self._whole_bytes: int | None = None  # the file's size before a write that failed

    @property
    def is_behind(self) -> bool:
        return bool(self._waiting)

    def add(self, line: str) -> None:
        self._waiting += f"{line}\n".encode()

    def flush(self) -> None:
        """Raises OSError if the lines must go on waiting. No part of a line stays in the file."""
        if not self._waiting:
            return
        try:
            with self._path.open("ab") as file:
                if self._whole_bytes is None:
                    self._whole_bytes = file.tell()
                elif file.tell() > self._whole_bytes:
                    file.truncate(self._whole_bytes)
                file.write(self._waiting)
        except OSError:
            if self._whole_bytes is not None:
                with suppress(OSError):
                    os.truncate(self._path, self._whole_bytes)
            raise
        self._waiting.clear()
        self._whole_bytes = None
