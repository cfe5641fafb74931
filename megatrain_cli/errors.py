"""Failures that the program expects. Each message names the cause and the fix, and is shown with no traceback."""


class MegatrainError(Exception):
    exit_status = 1


class RunError(MegatrainError):
    """Something failed while running."""


class InputError(MegatrainError):
    """A bad recipe, data file, model or argument."""

    exit_status = 2


class DoesNotFitError(MegatrainError):
    """The job exceeds this machine, or the limits in `resources`."""

    exit_status = 3
