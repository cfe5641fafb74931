"""What tensors a model should have. Finding out takes seconds of importing, so another process does it meanwhile."""

import contextlib
import gc
import multiprocessing
import signal
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from megatrain_cli.core.layout import ModelLayout
from megatrain_cli.core.weight_map import Header, WeightMap
from megatrain_cli.errors import MegatrainError, RunError


class Architecture:
    """Its futures raise if the model is refused."""

    def __init__(self, folder: Path, trust_remote_code: bool) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(folder, trust_remote_code, theirs), daemon=True)
        self._process.start()
        theirs.close()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="architecture")
        self.layout: Future[ModelLayout] = self._thread.submit(self._ask, None)

    def match(self, headers: dict[str, Header]) -> Future[WeightMap]:
        def ask() -> Any:
            self.layout.result()  # if that failed, no one is listening
            return self._ask(headers)

        return self._thread.submit(ask)

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._thread.shutdown()

    def _ask(self, question: object) -> Any:
        try:
            if question is not None:
                self._pipe.send(question)
            answer = self._pipe.recv()
        except (EOFError, OSError):
            raise RunError("The process that reads the model's architecture ended with no answer.") from None
        if isinstance(answer, MegatrainError):
            raise answer
        return answer


def describe(folder: Path, trust_remote_code: bool) -> tuple[ModelLayout, Callable[[dict[str, Header]], WeightMap]]:
    import torch

    from megatrain_cli.models.source.config import locate_model
    from megatrain_cli.models.streamed import StreamedModel
    from megatrain_cli.models.weight_map.matching import match_names
    from megatrain_cli.recipe.schema import ModelSettings

    settings = ModelSettings(path=str(folder), trust_remote_code=trust_remote_code)
    streamed_model = StreamedModel(locate_model(settings, "add --trust-remote-code").config, torch.device("cpu"))
    return streamed_model.layout, lambda headers: match_names(
        streamed_model.model, streamed_model.layout, headers, folder
    )


def _serve(folder: Path, trust_remote_code: bool, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    gc.disable()  # a third of the time to import, in a process that lives for seconds
    with contextlib.suppress(ConnectionError, EOFError):  # the parent was killed
        try:
            layout, match = describe(folder, trust_remote_code)
            pipe.send(layout)
            pipe.send(match(pipe.recv()))
        except MegatrainError as error:
            pipe.send(error)
