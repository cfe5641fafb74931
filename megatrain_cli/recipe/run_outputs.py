"""The files that a run writes into its folder. They are never taken for data, so a run may lie beside its data."""

import re
from pathlib import Path

RECORD = "run.json"
RECIPE = "recipe.yaml"

_OUTPUT_NAME = re.compile(
    r"run\.json|recipe\.yaml|summary\.json|metrics\.jsonl|completions\.jsonl|reference-scores\.bin|report\.png"
    r"|checkpoints|model|tensorboard|wandb|beside-earlier-.+"
)


def is_output_name(name: str) -> bool:
    """Whether a run may write a file or folder of this name at the top of its folder."""
    return _OUTPUT_NAME.fullmatch(name) is not None


def is_run_output(path: Path) -> bool:
    """Whether the path is, or lies in, something that a run wrote."""
    return any(is_output_name(part.name) and (part.parent / RECORD).is_file() for part in (path, *path.parents))
