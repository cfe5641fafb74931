"""resources.disk_dir: how much state it has room for, beside what else the run writes to that disk."""

from dataclasses import replace
from pathlib import Path

import psutil

from megatrain_cli.checkpoint.io.writing import free_bytes, nearest_existing, same_disk
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.errors import InputError
from megatrain_cli.events import Notice, Report
from megatrain_cli.hardware.memory.disk import DiskMemory
from megatrain_cli.plan.disk_space import SPARE_DISK_BYTES, DiskPlan, least_bytes, plan_disk
from megatrain_cli.plan.job import Budgets, Plan
from megatrain_cli.quantities import format_bytes


def with_room_for_state(budgets: Budgets, folder: Path | None, output: DiskPlan) -> Budgets:
    if folder is None:
        return budgets
    free = free_bytes(folder)  # an earlier run's files go only after the state has its place
    room = free
    if same_disk(folder, output.job.settings.dir):
        room = max(0, min(free, output.job.room - least_bytes(output.job)))
    note = f"{folder} (resources.disk_dir) has {format_bytes(free)} free"
    if room < free:
        note += f", and the run's own files need {format_bytes(free - room)} of that"
    return replace(budgets, disk_bytes=max(0, room - SPARE_DISK_BYTES), disk_note=note)


def beside_state(output: DiskPlan, folder: Path | None, plan: Plan) -> DiskPlan:
    """Plans the output again, where the state shares its disk. The state comes before a second checkpoint."""
    if folder is None or not plan.disk_bytes or not same_disk(folder, output.job.settings.dir):
        return output
    return plan_disk(replace(output.job, room=output.job.room - plan.disk_bytes - SPARE_DISK_BYTES))


def warn_of_a_disk_in_ram(folder: Path, report: Report) -> None:
    place = nearest_existing(folder).resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if place.is_relative_to(mount.mountpoint)]
    kind = max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else None
    if kind in ("tmpfs", "ramfs"):
        text = f"resources.disk_dir is on a {kind}, so its state takes RAM that the plan does not count."
        report(Notice(f"{text} Choose a folder on a real disk.", warning=True))


def open_state_disk(folder: Path, ranks: Ranks) -> DiskMemory:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"resources.disk_dir: {folder} cannot be made ({error.strerror}). Choose another.") from error
    return DiskMemory(folder, ranks.share_file if ranks.topology.per_machine > 1 else None)
