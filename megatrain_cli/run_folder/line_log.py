"""A file of lines, such as metrics.jsonl, that outlasts a full disk."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class LineLog:
    """Lines that the disk refuses wait in memory, and go out with the next one that it takes."""

    path: Path
    waiting: bytearray = field(default_factory=bytearray)
    _whole_bytes: int | None = None  # the file's size before a write that failed

    def flush(self) -> None:
        """Raises OSError if the lines must go on waiting. No part of a line stays in the file."""
        if not self.waiting:
            return
        try:
            with self.path.open("ab") as file:
                if self._whole_bytes is None:
                    self._whole_bytes = file.tell()
                elif file.tell() > self._whole_bytes:
                    file.truncate(self._whole_bytes)
                file.write(self.waiting)
        except OSError:
            if self._whole_bytes is not None:
                with suppress(OSError):
                    os.truncate(self.path, self._whole_bytes)
            raise
        self.waiting.clear()
        self._whole_bytes = None
