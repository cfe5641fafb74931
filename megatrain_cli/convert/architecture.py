"""What tensors a model should have. Finding out takes seconds of importing, so another process does it meanwhile."""

import contextlib
import gc
import multiprocessing
import signal
from multiprocessing.connection import Connection
from pathlib import Path

from megatrain_cli.errors import MegatrainError, RunError
from megatrain_cli.plan.layout import ModelLayout


class Architecture:
    def __init__(self, folder: Path) -> None:
        context = multiprocessing.get_context("spawn")
        self._answer, sender = context.Pipe(duplex=False)
        self._process = context.Process(target=_describe, args=(folder, sender), daemon=True)
        self._process.start()
        sender.close()
        self._layout: ModelLayout | None = None

    def is_known(self) -> bool:
        return self._layout is not None or self._answer.poll()

    def layout(self) -> ModelLayout:
        """Waits for it. Raises if the model is refused."""
        if self._layout is None:
            try:
                answer = self._answer.recv()
            except EOFError:
                raise RunError("The process that reads the model's architecture ended with no answer.") from None
            if isinstance(answer, MegatrainError):
                raise answer
            self._layout = answer
        return self._layout

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def _describe(folder: Path, sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    gc.disable()  # a third of the time to import, in a process that lives for seconds
    import torch

    from megatrain_cli.models.skeleton import Skeleton
    from megatrain_cli.models.source import locate_model
    from megatrain_cli.recipe.schema import ModelSettings

    answer: ModelLayout | MegatrainError
    try:
        answer = Skeleton(locate_model(ModelSettings(path=str(folder))).config, torch.device("cpu")).layout
    except MegatrainError as error:
        answer = error
    with contextlib.suppress(BrokenPipeError):  # the parent was killed
        sender.send(answer)
