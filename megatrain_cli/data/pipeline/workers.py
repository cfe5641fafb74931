"""Batches of rows, tokenized here while there are few and in other processes once there are many."""

import atexit
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import contextmanager

from megatrain_cli.data.encoders.rows import EncoderConfig
from megatrain_cli.data.pipeline.row_tokenizer import RowJob, RowResult, RowTokenizer
from megatrain_cli.data.readers.spooled_text import has_spooled_text
from megatrain_cli.errors import InputError, RunError
from megatrain_cli.system.host import usable_cores

COUNT_VARIABLE = "MEGATRAIN_DATA_WORKERS"
# Huge rows are tokenized one or two at a time, since each takes several times its size.
MOST_CHARACTERS_AHEAD = 2**23

# About as much as one process gets through while another starts.
_CHARACTERS_BEFORE_WORKERS = 2**22
# The parent, which reads the files, keeps no more than these busy.
_MOST_WORKERS = 8
_FEWER = f"Set {COUNT_VARIABLE} to fewer processes, or to 0 for none."
_WORKER_ENVIRONMENT = {
    "TOKENIZERS_PARALLELISM": "false",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONSAFEPATH": "1",  # or a random.py in the working directory would stand in for Python's
    "PYTHONWARNINGS": "ignore",  # or the semaphores of a killed parent would be reported as a leak
}

_worker_tokenizer: RowTokenizer  # set in each worker


class Workers:
    """Processes that start when there is enough to do, and take the batches in turn."""

    def __init__(self, config: EncoderConfig) -> None:
        self.in_process = RowTokenizer(config)
        self._config = config
        self._count = _worker_count()
        self._pools: deque[ProcessPoolExecutor] = deque()
        self._characters = 0

    def __enter__(self) -> "Workers":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        for pool in self._pools:
            pool.shutdown(cancel_futures=True)
        if isinstance(error, BrokenProcessPool):
            raise RunError(f"A process that tokenizes the data died, perhaps for lack of memory. {_FEWER}") from error

    @property
    def batches_ahead(self) -> int:
        """Enough that each worker has its next batch at hand."""
        return 2 * self._count if self._pools else 0

    def submit(self, jobs: list[RowJob], characters: int) -> Callable[[], list[RowResult]]:
        """Returns a function that waits for the jobs' results."""
        is_early = self._characters < _CHARACTERS_BEFORE_WORKERS
        self._characters += characters
        is_huge = characters > MOST_CHARACTERS_AHEAD or any(has_spooled_text(row) for _, row in jobs)
        if is_early or is_huge or not self._count or not jobs:
            return lambda: self.in_process.run(jobs)
        if len(self._pools) < self._count:
            self._pools.appendleft(_pool_of_one(self._config))
        self._pools.rotate(-1)
        return self._pools[-1].submit(_run_in_worker, jobs).result


def _pool_of_one(config: EncoderConfig) -> ProcessPoolExecutor:
    """A pool whose one worker has started.

    A pool waits for ever for a worker that is killed halfway through sending a result, unless that worker alone holds
    the pipe's writing end. So workers share no pool, and this process closes its own copy of that end.
    """
    try:
        with _inherited_by_workers():  # by multiprocessing's resource tracker, whose start unblocks Ctrl-C
            # A fork would inherit this process's threads, and perhaps CUDA.
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_worker, (config,))
        with _inherited_by_workers():
            pool.submit(int)
    except OSError as error:
        raise RunError(f"A process to tokenize the data cannot be started ({error.strerror}). {_FEWER}") from error
    pool._result_queue._writer.close()  # type: ignore[attr-defined]
    return pool


@contextmanager
def _inherited_by_workers() -> Iterator[None]:
    """Sets what must hold from a worker's first instruction. Ctrl-C is blocked there: it is the parent's to answer."""
    earlier = {name: os.environ[name] for name in _WORKER_ENVIRONMENT if name in os.environ}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    os.environ.update(_WORKER_ENVIRONMENT)
    try:
        yield
    finally:
        for name in _WORKER_ENVIRONMENT:
            del os.environ[name]
        os.environ.update(earlier)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _start_worker(config: EncoderConfig) -> None:
    global _worker_tokenizer
    threading.Thread(target=_end_with_parent, daemon=True).start()
    atexit.register(os._exit, 0)  # the parent waits for each worker in turn, and unloading transformers is slow
    os.setpgrp()  # no signal to the parent's group is meant for a worker
    for stream in (1, 2):  # a library's print would land in the command's output
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    if not config.trust_remote_code:
        # transformers imports torch if it can, which triples a worker's memory and its time to start.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    _worker_tokenizer = RowTokenizer(config)


def _end_with_parent() -> None:
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(0)


def _run_in_worker(jobs: list[RowJob]) -> list[RowResult]:
    return _worker_tokenizer.run(jobs)


def _worker_count() -> int:
    if not (typed := os.environ.get(COUNT_VARIABLE, "").strip()):
        cores = usable_cores()
        return min(cores, _MOST_WORKERS) if cores > 1 else 0
    if not typed.isdecimal() or len(typed) > 3:
        raise InputError(f"{COUNT_VARIABLE} must be a whole number from 0 to 999, not {typed}.")
    return int(typed)
