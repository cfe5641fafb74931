"""Where a run keeps its checkpoints."""

import re
from pathlib import Path

CHECKPOINTS = "checkpoints"


def checkpoint_path(run: Path, step: int) -> Path:
    return run / CHECKPOINTS / f"step-{step:06d}"


def list_checkpoints(run: Path) -> list[Path]:
    """The newest first. Whatever else a user keeps there is left alone."""
    found = [path for path in (run / CHECKPOINTS).glob("step-*") if re.fullmatch(r"step-[0-9]{6,}", path.name)]
    return sorted((path for path in found if path.is_dir()), key=lambda path: -int(path.name.removeprefix("step-")))
