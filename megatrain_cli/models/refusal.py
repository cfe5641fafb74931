"""The error for a model that would not train exactly."""

from megatrain_cli.errors import InputError


class UnsupportedError(InputError):
    """A refusal of the model, for a reason that is kept apart from the rest of the message."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"This model cannot be trained exactly, so it is refused: {reason}.")
        self.reason = reason

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (self.reason,)
