"""Failures that the program expects. Each message names the cause and the fix, and is shown with no traceback."""

import errno
from typing import Any

_DISK_IS_FULL = (errno.ENOSPC, errno.EDQUOT)


class MegatrainError(Exception):
    """The base of them all. `exit_status` is the command's."""

    exit_status = 1

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles it for other ranks. The default would give a subclass's constructor the wrong arguments."""
        return Exception.__new__, (type(self),), {"args": self.args, **vars(self)}


class RunError(MegatrainError):
    """Something failed while running."""


class NotFiniteError(RunError):
    """The model computed a NaN or an infinity."""


class InputError(MegatrainError):
    """A bad recipe, data file, model or argument."""

    exit_status = 2


class UnsupportedError(InputError):
    """A model that would not train exactly. The `reason` is kept apart from the rest of the message."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"This model cannot be trained exactly, so it is refused: {reason}.")
        self.reason = reason


class DoesNotFitError(MegatrainError):
    """The job exceeds this machine, or the limits in `resources`."""

    exit_status = 3


class StoppedError(MegatrainError):
    """A signal asked the run to stop, and it has."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal


class LateFailureError(RunError):
    """The last step's save or evaluation failed. All ranks have trained every step, and can still export the model."""


class StepInterrupted(Exception):
    """Work was given up before it changed any weight, so the state can be saved. `failure` is None for a signal."""

    def __init__(self, failure: MegatrainError | None = None) -> None:
        super().__init__(failure)
        self.failure = failure


class DiskError(RunError):
    """The system refused a read or a write."""

    def __init__(self, what: str, error: OSError) -> None:
        where = f" ({error.filename})" if error.filename else ""
        fix = (
            "Make room on that disk" if error.errno in _DISK_IS_FULL else "Check the path, its permissions and its disk"
        )
        super().__init__(f"{what}: {error.strerror or error}{where}. {fix}.")


def raise_if_hub_cache_is_full(error: Exception, repository: str) -> None:
    if isinstance(error, OSError) and error.errno in _DISK_IS_FULL:
        raise DoesNotFitError(
            f"The disk of the hub's cache filled up while {repository} was downloading. Make room, or set HF_HOME to a "
            "folder on a larger disk."
        ) from error


def one_line(error: BaseException) -> str:
    """Another library's exception, to be quoted in a message."""
    text = " ".join(str(error).split())
    if len(text) > 300:
        text = f"{text[:300]}..."
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
