"""What a run writes, how many checkpoints the disk can keep, and how long saving takes."""

from dataclasses import dataclass, replace

from megatrain_cli.quantities import MIB, format_bytes
from megatrain_cli.recipe.schema import OutputSettings
from megatrain_cli.recipe.values import Seconds

# Beside the state on disk, for the padding of its arrays and the file system's own records.
SPARE_DISK_BYTES = 64 * MIB
ANY_ROOM = 2**62  # of a disk that is taken to be large enough
_SHORTEST_AUTO_SECONDS = 15 * 60
_MOST_AUTO_SHARE = 0.05


@dataclass(frozen=True)
class DiskJob:
    """What a run will write to its folder, and the room that there is."""

    settings: OutputSettings
    steps: range  # still to run
    checkpoint_bytes: int  # without the frozen weights that they share
    export_bytes: int  # if there is to be one. Under LoRA, that is the adapter
    download_bytes: int  # of weights that the hub's cache will keep on the same disk
    existing: int  # checkpoints
    held_bytes: int  # an earlier export, which stays until the new one is begun
    room: int  # the free space, plus what the run's own files take now
    frozen_bytes: int = 0
    frozen_copies: int = 1  # among all its checkpoints, at the most
    merged_bytes: int = 0  # of LoRA's merged model, at its widest. It is written only where there is room
    must_merge: bool = False  # the base is random, so an adapter alone is of no use
    epochs: int = 1  # that the steps reach into, if a checkpoint follows each
    best_bytes: int = 0  # of best/, where the run evaluates as it goes
    bests: int = 0  # the most that it may write, with those that it has
    former_bests: int = 0  # those of them that stay, since they were the best on other held-out rows
    existing_best_bytes: int = 0  # of those that it has, which stay if it writes no more
    periodic_exports: int = 0  # that output.export_every is still to write
    existing_exports_bytes: int = 0  # of those that earlier starts wrote, and that stay
    is_here: bool = True  # or else `profile` is sizing another machine's one disk

    def models_beside(self, checkpoints: int, keeps_best: bool, *, being_written: int = 0) -> dict[str, int]:
        """The models that are kept on the way. Each checkpoint may need the one that was best at its step."""
        bests = min(self.bests, self.former_bests + checkpoints + 1 + being_written)
        periodic = self.periodic_exports if self.settings.export_every else 0
        sizes = {
            "best weights": bests * self.best_bytes if keeps_best else self.existing_best_bytes,
            "exports": periodic * self.export_bytes + self.existing_exports_bytes,
        }
        return {purpose: size for purpose, size in sizes.items() if size}

    def bytes_of(self, checkpoints: int) -> int:
        return checkpoints * self.checkpoint_bytes + min(checkpoints, self.frozen_copies) * self.frozen_bytes


@dataclass(frozen=True)
class DiskPlan:
    """How many checkpoints to keep, and the room that takes."""

    job: DiskJob
    keep: int
    by_purpose: dict[str, int]  # when the most is on the disk
    merges: bool = False
    keeps_best: bool = False

    @property
    def byte_count(self) -> int:
        return sum(self.by_purpose.values())

    @property
    def fits(self) -> bool:
        return self.byte_count <= self.job.room


def plan_disk(job: DiskJob) -> DiskPlan:
    """Where room is short, the best weights come before a merged model, and that before a second checkpoint."""
    counts = (2, 1) if job.settings.keep == "auto" else (job.settings.keep,)
    merging = [False]
    if job.merged_bytes and job.settings.export:
        merging = [True] if job.must_merge else [True, False]
    wanted = job.settings.keep_best if job.bests else False
    keeping_best = (True, False) if wanted == "auto" else (wanted,)
    plans = [_keeping(job, keep, merges, best) for best in keeping_best for merges in merging for keep in counts]
    return next((plan for plan in plans if plan.fits), plans[-1])


def least_bytes(job: DiskJob) -> int:
    return plan_disk(replace(job, room=0)).byte_count


def _keeping(job: DiskJob, keep: int, merges: bool, keeps_best: bool) -> DiskPlan:
    every = job.settings.checkpoint_every
    steps = job.steps
    if every is None or not steps:
        to_write = 0
    elif isinstance(every, int):
        to_write = 1 + (steps[-1] - 1) // every - (steps[0] - 1) // every
    elif every == "epoch":
        to_write = job.epochs
    else:
        to_write = len(steps)
    # Unless saving is off, any beyond `keep` go before the first save. A new one comes before an old one goes.
    left = job.existing if every is None else min(job.existing, keep)
    while_saving = min(keep + 1, left + to_write) if to_write else left
    at_the_end = min(keep, left + to_write) if to_write else left
    last = {"checkpoints": job.bytes_of(at_the_end), "export": job.export_bytes if job.settings.export else 0}
    if merges:
        last["merged model"] = job.merged_bytes
    held = {"export": job.held_bytes}
    peaks = (
        {"checkpoints": job.bytes_of(while_saving)} | held | job.models_beside(at_the_end, keeps_best),
        last | job.models_beside(at_the_end, keeps_best),
        {"checkpoints": job.bytes_of(at_the_end)} | held | job.models_beside(at_the_end, keeps_best, being_written=1),
    )
    by_purpose = max(peaks, key=lambda peak: sum(peak.values())) | {"download": job.download_bytes}
    return DiskPlan(job, keep, by_purpose, merges, keeps_best)


def warn_of_no_best(plan: DiskPlan) -> str | None:
    job = plan.job
    if plan.keeps_best or not (job.bests and job.settings.keep_best and plan.fits):
        return None
    lacking = least_bytes(replace(job, settings=replace(job.settings, keep_best=True))) - job.room
    outcome = "best/ is no longer kept up to date" if job.existing_best_bytes else "the run writes no best/"
    return f"The disk lacks {format_bytes(lacking)} for the best evaluation's weights, so {outcome}."


def warn_of_no_merge(plan: DiskPlan) -> str | None:
    job = plan.job
    if plan.merges or not (job.merged_bytes and job.settings.export and plan.fits):
        return None
    widest = " in fp32, which output.dtype=auto may need" if job.settings.dtype == "auto" else ""
    later = "`megatrain convert` can merge it later."
    size = f"{format_bytes(job.merged_bytes)}{widest}"
    return f"The disk has no room for the merged model ({size}), so the run writes only adapter/. {later}"


def disk_settings_that_fit(job: DiskJob) -> list[str]:
    """Overrides that each make the run fit its disk, and leave it an export or a checkpoint."""
    changes = {
        "output.keep=1": replace(job.settings, keep=1),
        "output.export=false": replace(job.settings, export=False),
        "output.checkpoint_every=null": replace(job.settings, checkpoint_every=None),
    }
    if job.bests and job.settings.keep_best is True:
        changes["output.keep_best=false"] = replace(job.settings, keep_best=False)
    if job.settings.export_every:
        changes["output.export_every=null"] = replace(job.settings, export_every=None)
    if not job.settings.export:
        export_alone = replace(job.settings, checkpoint_every=None, export=True)
        changes["output.checkpoint_every=null output.export=true"] = export_alone
    return [
        name
        for name, settings in changes.items()
        if (settings.export or settings.checkpoint_every is not None)
        and plan_disk(replace(job, settings=settings)).fits
    ]


def auto_interval(save_seconds: float) -> float:
    return max(_SHORTEST_AUTO_SECONDS, save_seconds / _MOST_AUTO_SHARE)


def saving_seconds(plan: DiskPlan, step_seconds: float, disk_gb_per_s: float) -> tuple[float, float]:
    """How long the steps wait for saves in all, and how long the last checkpoint and the export take."""
    job = plan.job
    every = job.settings.checkpoint_every
    steps = len(job.steps)
    export = job.export_bytes / disk_gb_per_s / 1e9 if job.settings.export else 0.0
    if plan.merges:
        export += job.merged_bytes / disk_gb_per_s / 1e9
    # The steps wait for each of these, and every evaluation may be a gain.
    bests = job.bests if plan.keeps_best else 0
    kept = (bests * job.best_bytes + job.periodic_exports * job.export_bytes) / disk_gb_per_s / 1e9
    if every is None:
        return kept, export
    save = job.checkpoint_bytes / disk_gb_per_s / 1e9
    if every == "epoch":
        every = max(1, -(-steps // max(1, job.epochs)))
    elif not isinstance(every, int):
        interval = every.count if isinstance(every, Seconds) else auto_interval(save)
        every = 1 + int(interval / step_seconds)
    frozen = job.frozen_bytes / disk_gb_per_s / 1e9 if steps <= every else 0.0  # or else steps run meanwhile
    # One step runs while the state is written.
    return kept + (steps - 1) // every * max(0.0, save - step_seconds), save + frozen + export
