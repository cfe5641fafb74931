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
    """None also for the kernel's ways of saying that there is none: `max` and -1."""
    text = read_text(path)
    return int(text) if text.isdecimal() else None


def read_sizes(path: Path) -> dict[str, int]:
    """In bytes, from lines like `anon 4096` or `RssFile:  4 kB`."""
    lines = re.findall(r"^(\w+):?[ \t]+(\d+)( kB)?$", read_text(path), re.MULTILINE)
    return {name: int(count) * (1024 if unit else 1) for name, count, unit in lines}
