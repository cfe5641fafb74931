"""A tracker's process. It reads what `feed` sends: an opening, each step's metrics, then how the run ended."""

import json
import os
import select
import sys
import textwrap
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol, TextIO

from megatrain_cli.events import TrainingStarted

_LONGEST_CAUSE = 300


class Tracker(Protocol):
    whereabouts: str

    def log(self, step: int, scalars: dict[str, float]) -> None: ...

    def finish(self, succeeded: bool) -> None: ...


def main(name: str) -> None:
    # Moved to descriptors that the library and its own processes know nothing of.
    messages = os.fdopen(os.dup(0))
    replies = os.fdopen(os.dup(1), "w")
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(nothing, 1)

    def reply(kind: str, text: str) -> None:
        # If the run was killed, its last steps are still to be logged.
        with suppress(BrokenPipeError):
            print(json.dumps({kind: text}), file=replies, flush=True)

    try:
        _follow(name, messages, reply)
    except BaseException as error:
        reply("failure", textwrap.shorten(f"{type(error).__name__}: {error}", _LONGEST_CAUSE, placeholder="..."))
        os._exit(1)


def _follow(name: str, messages: TextIO, reply: Callable[[str, str], None]) -> None:
    opening = json.loads(messages.readline())
    threading.Thread(target=_leave_after_the_run, args=(messages, opening["finish_seconds"]), daemon=True).start()
    anchor = Path(f"/proc/{os.getpid()}/fd/{opening['folder_descriptor']}")  # wandb's own process must reach it too
    tracker = _start(name, anchor, opening["recipe"], TrainingStarted(**opening["started"]))
    reply("notice", tracker.whereabouts)
    succeeded = False
    for message in (json.loads(line) for line in messages if line.endswith("\n")):
        if metrics := message.get("metrics"):
            tracker.log(metrics.pop("step"), dict(_scalars(metrics)))
        else:
            succeeded = message["succeeded"]
    tracker.finish(succeeded)


def _start(name: str, anchor: Path, recipe: dict[str, Any], started: TrainingStarted) -> Tracker:
    """`anchor` leads to the run's folder, wherever that lies by now."""
    run = Path(recipe["output"]["dir"])
    if name == "tensorboard":
        from megatrain_cli.ui.trackers.tensorboard import TensorBoard

        return TensorBoard(run, anchor, started)
    from megatrain_cli.ui.trackers.wandb import WeightsAndBiases

    return WeightsAndBiases(run, anchor, started, recipe)


def _scalars(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _scalars(value, f"{prefix}{name}/")
        elif isinstance(value, bool):
            yield prefix + name, int(value)
        elif isinstance(value, int | float):
            yield prefix + name, value


def _leave_after_the_run(messages: TextIO, finish_seconds: float) -> None:
    """A run that was killed cannot end a tracker that hangs."""
    hang_up = select.poll()
    hang_up.register(messages, select.POLLHUP)
    hang_up.poll()
    time.sleep(2 * finish_seconds)  # later than a run that is alive would, since that can say why
    os._exit(1)


if __name__ == "__main__":
    main(sys.argv[1])
