"""Keeps libraries' warnings off the terminal. They are meant for programmers, and would break up the display."""

import logging
import os
import sys
import traceback
import warnings
from typing import Any

# Python and the libraries read these as they start, so they reach child processes too. The user's own value wins.
_QUIET = {
    "PYTHONWARNINGS": "ignore",
    "TORCH_LOGS": "-all",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
}
_REWARDS_PACKAGE = "megatrain_cli.objectives.rewards"


def silence_libraries() -> None:
    """Call this before any of them is imported. Errors still show, and so do the warnings of the user's rewards."""
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    for name in ("numba", "matplotlib"):  # which read no variable
        logging.getLogger(name).setLevel(logging.ERROR)
    show = warnings.showwarning

    def show_during_a_reward(*arguments: Any, **options: Any) -> None:
        # In any thread, since a reward may start its own.
        frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
        if any(frame.f_globals.get("__name__", "").startswith(_REWARDS_PACKAGE) for frame in frames):
            show(*arguments, **options)

    # Not a filter, which could not tell whose warning it is, and which a library could override with its own.
    if not sys.warnoptions:
        warnings.showwarning = show_during_a_reward
