"""Where a run's report and trackers write. Each file bears a mark, which tells it from a user's file."""

import re
from contextlib import suppress
from pathlib import Path

from megatrain_cli.run_files import REPORT, TENSORBOARD, WANDB

REPORT_MARK = "megatrain report"  # the PNG's Software entry
EVENTS_NAME = "events.out.tfevents.{}.megatrain"
WANDB_ID_FILE = "megatrain-run-id"
WANDB_ID_PREFIX = "megatrain-"  # wandb puts the id in its folders' names

_WANDB_RUN = re.compile(f"(offline-)?run-[0-9_]+-{WANDB_ID_PREFIX}[0-9a-f]{{12}}")
_PNG_HEADER_BYTES = 256


def curve_files(run: Path) -> list[Path]:
    """What would mislead once the run has started again from its first step."""
    found = [*(run / WANDB).glob(WANDB_ID_FILE), *(run / TENSORBOARD).glob(EVENTS_NAME.format("*"))]
    for path in (run / WANDB).glob("*"):
        # The folders, and wandb's links into them, such as latest-run.
        if _WANDB_RUN.match(str(path.readlink()) if path.is_symlink() else path.name):
            found.append(path)
    with suppress(OSError), (run / REPORT).open("rb") as file:
        if REPORT_MARK.encode() in file.read(_PNG_HEADER_BYTES):
            found.append(run / REPORT)
    return found
