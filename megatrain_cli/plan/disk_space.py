"""How many checkpoints the disk can keep."""

from megatrain_cli.errors import DoesNotFitError
from megatrain_cli.quantities import counted, format_bytes
from megatrain_cli.recipe.schema import OutputSettings


def checkpoints_to_keep(
    settings: OutputSettings,
    *,
    steps: range,
    existing: int,
    checkpoint_bytes: int,
    export_bytes: int,
    held_bytes: int,
    room: int,
) -> int:
    """`steps` are those still to run. `room` is the free space, plus what the run's own files take now.

    `held_bytes` is an earlier export, which stays until the new one is begun.
    """
    every = settings.checkpoint_every
    if every is None or not steps:
        to_write = 0
    elif isinstance(every, int):
        to_write = 1 + (steps[-1] - 1) // every - (steps[0] - 1) // every
    else:
        to_write = len(steps)

    def left(keep: int) -> int:
        """Of those that exist. Unless saving is off, any beyond `keep` go at the start."""
        return existing if every is None else min(existing, keep)

    def most_at_once(keep: int) -> int:
        return (
            min(keep + 1, left(keep) + to_write) if to_write else left(keep)
        )  # a new one comes before an old one goes

    def needed(keep: int) -> int:
        at_the_end = min(keep, existing + to_write) if to_write else left(keep)
        return max(most_at_once(keep) * checkpoint_bytes + held_bytes, at_the_end * checkpoint_bytes + export_bytes)

    choices = (2, 1) if settings.keep == "auto" else (settings.keep,)
    for keep in choices:
        if needed(keep) <= room:
            return keep
    parts = [f"{counted(most_at_once(keep), 'checkpoint')} at once, of {format_bytes(checkpoint_bytes)} each"]
    parts = parts * bool(most_at_once(keep)) + [f"an export of {format_bytes(export_bytes)}"] * bool(export_bytes)
    raise DoesNotFitError(
        f"This run needs {format_bytes(needed(keep))} of disk, for {' and '.join(parts)}. The disk of {settings.dir} "
        f"has room for {format_bytes(room)}. Make room, or change output.dir, output.keep, output.checkpoint_every, "
        "output.dtype or output.export."
    )
