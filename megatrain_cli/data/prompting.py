"""The prompts of `megatrain generate`."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from megatrain_cli.data.examples import Examples
from megatrain_cli.events import Report


def encode_prompt(
    text: str, model_folder: Path, vocab_size: int, *, raw: bool, trust_remote_code: bool, report: Report
) -> NDArray[np.int32]:
    raise NotImplementedError


def load_prompts(
    path: Path, model_folder: Path, vocab_size: int, *, raw: bool, trust_remote_code: bool, report: Report
) -> Examples:
    raise NotImplementedError
