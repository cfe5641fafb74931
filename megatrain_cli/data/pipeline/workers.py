"""Batches of rows, tokenised here while there are few and in other processes once there are many.

multiprocessing would either fork a process that has threads and perhaps CUDA, or import the whole program again.
"""

import fcntl
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress

from megatrain_cli.data.encoders.rows import EncoderConfig
from megatrain_cli.data.pipeline.row_tokenizer import RowJob, RowResult, RowTokenizer
from megatrain_cli.data.readers.spooled_text import has_spooled_text
from megatrain_cli.errors import InputError, RunError
from megatrain_cli.system.host import usable_cores

COUNT_VARIABLE = "MEGATRAIN_DATA_WORKERS"

# About as much as one process gets through while another starts.
_CHARACTERS_BEFORE_WORKERS = 2**22
# The parent, which reads the files, keeps no more than these busy.
_MOST_WORKERS = 8
_FEWER = f"Set {COUNT_VARIABLE} to fewer processes, or to 0 for none."


class Workers:
    def __init__(self, encoding: EncoderConfig) -> None:
        self.here = RowTokenizer(encoding)
        self._encoding = encoding
        self._count = _worker_count()
        self._started: list[_Worker] = []
        self._characters = self._sent = 0

    @property
    def batches_ahead(self) -> int:
        """Enough that each worker has its next batch at hand."""
        return 2 * self._count if self._started else 0

    def submit(self, jobs: list[RowJob], characters: int) -> Callable[[], list[RowResult]]:
        """Returns a function that waits for the outcomes. Call those in the order of their batches."""
        is_early = self._characters < _CHARACTERS_BEFORE_WORKERS
        self._characters += characters
        if is_early or not self._count or not jobs or any(has_spooled_text(row) for _, row in jobs):
            return lambda: self.here.run(jobs)
        if len(self._started) < self._count:
            self._started.append(_Worker())
            self._started[-1].send(self._encoding)
        worker = self._started[self._sent % self._count]
        self._sent += 1
        worker.send(jobs)
        return worker.receive

    def close(self) -> None:
        for worker in self._started:
            worker.stop()


class _Worker:
    def __init__(self) -> None:
        one_thread = {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        quiet = {"TRANSFORMERS_NO_ADVISORY_WARNINGS": "1"}
        try:
            self._errors = tempfile.TemporaryFile()  # noqa: SIM115  # a pipe that nobody reads could fill up
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "megatrain_cli.data.pipeline.worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                env=os.environ | one_thread | quiet | {"PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,  # Ctrl-C is for the parent to answer
            )
        except OSError as error:
            raise RunError(f"A process to tokenise the data cannot be started ({error.strerror}). {_FEWER}") from error
        assert self._process.stdin is not None and self._process.stdout is not None
        self._jobs = self._process.stdin
        self._answers = self._process.stdout
        for pipe in (self._jobs, self._answers):
            with suppress(OSError):  # a pipe that holds a whole batch only saves waiting
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 2**20)

    def send(self, message: object) -> None:
        with suppress(BrokenPipeError):  # `receive` says why, after the rows before these have had their turn
            pickle.dump(message, self._jobs)
            self._jobs.flush()

    def receive(self) -> list[RowResult]:
        try:
            outcomes: list[RowResult] = pickle.load(self._answers)
        except (EOFError, pickle.UnpicklingError):
            raise RunError(f"A process that tokenises the data {self._cause_of_death()}. {_FEWER}") from None
        return outcomes

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        for stream in (self._jobs, self._answers, self._errors):
            with suppress(OSError):
                stream.close()

    def _cause_of_death(self) -> str:
        status = self._process.wait()
        if status == -signal.SIGKILL:
            return "was killed, perhaps for lack of memory"
        if status < 0:
            return f"was ended by signal {-status} ({signal.strsignal(-status)})"
        self._errors.seek(0)
        last_line = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
        return f"failed ({last_line[:400] or f'exit status {status}'})"


def _worker_count() -> int:
    if not (typed := os.environ.get(COUNT_VARIABLE, "").strip()):
        cores = usable_cores()
        return min(cores, _MOST_WORKERS) if cores > 1 else 0
    if not typed.isdecimal() or len(typed) > 3:
        raise InputError(f"{COUNT_VARIABLE} must be a whole number from 0 to 999, not {typed}.")
    return int(typed)
