"""A process that tokenises for its parent. It is sent an Encoding and then lists of jobs, and answers each list."""

import os
import pickle
import queue
import sys
import threading
from typing import Any

from megatrain_cli.data.pipeline.row_tokenizer import RowTokenizer


def _receive(inbox: "queue.SimpleQueue[Any]") -> None:
    """Always reading, so that the parent never blocks on a full pipe, and its death is seen in the middle of a job."""
    try:
        while True:
            inbox.put(pickle.load(sys.stdin.buffer))
    except (EOFError, pickle.UnpicklingError):
        os._exit(0)
    except Exception as error:
        _fail(error)


def _fail(error: Exception) -> None:
    print(f"{type(error).__name__}: {' '.join(str(error).split())}", file=sys.stderr, flush=True)
    os._exit(1)


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a library's print would land among the answers
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    threading.Thread(target=_receive, args=[inbox], daemon=True).start()
    encoding = inbox.get()
    if not encoding.trust_remote_code:
        # transformers imports torch if it can, which triples a worker's memory and its time to start.
        sys.modules["torch"] = None  # type: ignore[assignment]
    tokeniser = RowTokenizer(encoding)
    while True:
        pickle.dump(tokeniser.run(inbox.get()), answers)
        answers.flush()


if __name__ == "__main__":
    try:
        _serve()
    except Exception as error:
        _fail(error)
