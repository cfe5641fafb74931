"""The run's side: starts each tracker's process and feeds it, without ever waiting for it during the steps."""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from importlib.util import find_spec
from queue import SimpleQueue
from typing import IO, Any

from megatrain_cli.checkpoint.io.folder_lock import FolderLostError
from megatrain_cli.errors import InputError
from megatrain_cli.events import Event, Notice, Report, StepFinished, TrainingStarted
from megatrain_cli.recipe.dump import recipe_to_dict
from megatrain_cli.recipe.schema import Recipe

_FINISH_SECONDS = 30.0
_WORTH_MENTIONING_SECONDS = 5.0
_MOST_STEPS_BEHIND = 50_000  # about 50 MB


@contextmanager
def open_trackers(recipe: Recipe, display: Report) -> Iterator[Report]:
    """Yields a `Report` that feeds the display and `output.loggers`. No tracker starts before the training does."""
    _check_installed(recipe.output.loggers)
    feeds: list[_Feed] = []

    def report(event: Event) -> None:
        display(event)
        if isinstance(event, TrainingStarted):
            opening = {"recipe": recipe_to_dict(recipe), "started": asdict(event), "finish_seconds": _FINISH_SECONDS}
            feeds.extend(_Feed(name, opening, display) for name in recipe.output.loggers)
        elif isinstance(event, StepFinished):
            for feed in feeds:
                feed.send(event)

    succeeded = False
    try:
        yield report
        succeeded = True
    except FolderLostError:
        for feed in feeds:
            feed.abandon()
        raise
    finally:
        for feed in feeds:
            feed.end(succeeded)
        deadline = time.monotonic() + _FINISH_SECONDS
        for feed in feeds:
            feed.wait(deadline)


def _check_installed(names: tuple[str, ...]) -> None:
    # A folder of logs that is named like its library is found too, as a package with no origin.
    if missing := [name for name in names if not getattr(find_spec(name), "origin", None)]:
        raise InputError(
            f"output.loggers: {' and '.join(missing)} {'is' if len(missing) == 1 else 'are'} not installed. "
            f"Run `pip install 'megatrain[{','.join(missing)}]'`, or change output.loggers."
        )


def _start_worker(name: str, folder: int) -> subprocess.Popen[bytes]:
    """Hands the descriptor `folder` over to the new process."""
    try:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", "megatrain_cli.ui.trackers.worker", name],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            pass_fds=[folder],
            start_new_session=True,  # so it has no terminal to prompt on, and Ctrl-C does not reach it
        )
    finally:
        os.close(folder)


class _Feed:
    """Speaks lines of JSON with `worker`. After the first failure, it warns and sends no more."""

    def __init__(self, name: str, opening: dict[str, Any], display: Report) -> None:
        self._name = name
        self._display = display
        self._unsent: SimpleQueue[StepFinished | dict[str, Any] | None] = SimpleQueue()
        self._failed = threading.Lock()  # taken once and for good
        self._over = threading.Event()
        self._process: subprocess.Popen[bytes] | None = None
        try:
            # The tracker writes by way of this, so never into another folder that is later given the same path.
            folder = os.open(opening["recipe"]["output"]["dir"], os.O_RDONLY | os.O_DIRECTORY)
            self._unsent.put(opening | {"folder_descriptor": folder})
            self._process = process = _start_worker(name, folder)
        except OSError as error:
            self._give_up(f"its process did not start: {error.strerror}")
            self._over.set()
            return
        threading.Thread(target=self._write, args=(process.stdin,), name=f"to {name}", daemon=True).start()
        threading.Thread(target=self._listen, args=(process,), name=f"from {name}", daemon=True).start()

    def send(self, step: StepFinished) -> None:
        if self._unsent.qsize() >= _MOST_STEPS_BEHIND:
            self._give_up(f"it fell {_MOST_STEPS_BEHIND:,} steps behind")
        if not self._failed.locked():
            self._unsent.put(step)

    def abandon(self) -> None:
        """Ends the tracker before it can write anything more."""
        if self._failed.acquire(blocking=False) and self._process is not None:
            self._process.kill()

    def end(self, succeeded: bool) -> None:
        self._unsent.put({"succeeded": succeeded})
        self._unsent.put(None)

    def wait(self, deadline: float) -> None:
        if self._over.wait(min(_WORTH_MENTIONING_SECONDS, deadline - time.monotonic())):
            return
        if (left := deadline - time.monotonic()) >= 1:
            self._display(Notice(f"Waiting up to {left:.0f}s for {self._name} to finish."))
        if not self._over.wait(left):
            self._give_up(f"it did not finish within {_FINISH_SECONDS:g}s, so it may lack steps")

    def _write(self, pipe: IO[bytes]) -> None:
        with suppress(OSError), pipe:  # the listener says why the process went
            for message in iter(self._unsent.get, None):
                values = {"metrics": message.fields()} if isinstance(message, StepFinished) else message
                pipe.write(json.dumps(values).encode() + b"\n")
                pipe.flush()

    def _listen(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdout is not None
        with process.stdout:
            for line in process.stdout:
                with suppress(ValueError):  # Python's start-up files may print
                    match json.loads(line):
                        case {"notice": text}:
                            self._display(Notice(text))
                        case {"failure": text}:
                            self._give_up(text)
        if status := process.wait():
            self._give_up(f"its process ended with status {status}")
        self._over.set()

    def _give_up(self, cause: str) -> None:
        if self._failed.acquire(blocking=False):
            text = f"Logging to {self._name} stopped: {cause.rstrip('.')}. The run is not affected"
            self._display(Notice(f"{text}, and metrics.jsonl has every step.", warning=True))
            if self._process is not None:
                self._process.kill()
