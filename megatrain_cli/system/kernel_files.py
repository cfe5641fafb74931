"""Reading /proc and /sys, where any file may be missing or refused (gVisor, WSL, locked-down containers)."""

import os
import re
from pathlib import Path


def read_text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""


def read_number(path: Path) -> int | None:
    """The file's number. None if it cannot be read, or says that there is none, with `max` or -1."""
    text = read_text(path)
    return int(text) if text.isdecimal() else None


def read_sizes(path: Path) -> dict[str, int]:
    """Sizes in bytes, from lines like `anon 4096` or `RssFile:  4 kB`."""
    lines = re.findall(r"^(\w+):?[ \t]+(\d+)( kB)?$", read_text(path), re.MULTILINE)
    return {name: int(count) * (1024 if unit else 1) for name, count, unit in lines}
