"""How often a run saves, and what that costs it."""

from megatrain_cli.plan.disk_space import DiskJob
from megatrain_cli.recipe.values import Seconds

_SHORTEST_AUTO_SECONDS = 15 * 60
_MOST_AUTO_SHARE = 0.05


def auto_interval(save_seconds: float) -> float:
    return max(_SHORTEST_AUTO_SECONDS, save_seconds / _MOST_AUTO_SHARE)


def saving_seconds(job: DiskJob, step_seconds: float, disk_gb_per_s: float) -> tuple[float, float]:
    """How long the steps wait for checkpoints in all, and how long the last checkpoint and the export take."""
    every = job.settings.checkpoint_every
    steps = len(job.steps)
    export = job.export_bytes / disk_gb_per_s / 1e9 if job.settings.export else 0.0
    if every is None:
        return 0.0, export
    save = job.checkpoint_bytes / disk_gb_per_s / 1e9
    if not isinstance(every, int):
        interval = every.count if isinstance(every, Seconds) else auto_interval(save)
        every = 1 + int(interval / step_seconds)
    # One step runs while the state is written.
    return (steps - 1) // every * max(0.0, save - step_seconds), save + export
