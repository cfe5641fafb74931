"""Puts a run and this machine to the planner."""

import re
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Literal

import psutil

from megatrain_cli.checkpoint.disk_io import bytes_under, free_bytes, nearest_existing, same_disk
from megatrain_cli.checkpoint.export_index import ExportIndex
from megatrain_cli.checkpoint.frozen_file import count_copies, has_hard_links
from megatrain_cli.checkpoint.tensors import DTYPE_OF_SETTING
from megatrain_cli.core.rates import Rates
from megatrain_cli.core.state_format import FORMATS
from megatrain_cli.data.history import most_encoded_bytes
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.errors import DoesNotFitError, InputError
from megatrain_cli.events import Notice, Report, timed
from megatrain_cli.hardware.compiler import Compiler
from megatrain_cli.hardware.device import Device
from megatrain_cli.hardware.memory.disk import DiskMemory
from megatrain_cli.models.config_settings import random_settings
from megatrain_cli.models.quantized.expected import bytes_saved
from megatrain_cli.models.source.cards import CARD_BYTES
from megatrain_cli.models.source.config import ModelSource
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.objectives.rounds import most_round_bytes
from megatrain_cli.plan import default_gpu
from megatrain_cli.plan.cost.unmodelled import without_guesses
from megatrain_cli.plan.disk_space import SPARE_DISK_BYTES, DiskJob, DiskPlan, least_bytes, plan_disk
from megatrain_cli.plan.job import Budgets, Job, Plan
from megatrain_cli.plan.placing import plan_of
from megatrain_cli.plan.planner import make_plan, may_read_files
from megatrain_cli.plan.report import wording
from megatrain_cli.plan.report.forecast import Planned, pace_of
from megatrain_cli.probes.disk import source_gb_per_s, state_disk_rates
from megatrain_cli.probes.layer import Meter
from megatrain_cli.probes.rates import measure_rates
from megatrain_cli.quantities import format_bytes
from megatrain_cli.recipe.schema import ResourceSettings
from megatrain_cli.run_files import step_in_name
from megatrain_cli.run_folder import kept_models
from megatrain_cli.run_folder.folder import RunFolder
from megatrain_cli.setup.huge_rows import find_shortages
from megatrain_cli.setup.layer_measuring import warn_of_guesses, with_layers_measured
from megatrain_cli.setup.resume import ResumeState, held_out_changes
from megatrain_cli.setup.run_setup import Setup
from megatrain_cli.system import host

_METRICS_BYTES_A_STEP = 600
_UNLIMITED = 2**62


def check_fit(
    setup: Setup, compiled: bool, disk: DiskPlan, export_index: ExportIndex, budgets: Budgets
) -> tuple[Job, Budgets, Plan]:
    """Refuses a run that does not fit. It allocates nothing, even for a probe.

    On a GPU, the job that it returns counts nothing yet for what is to be measured.
    """
    job = with_stored_sizes(job_of(setup, compiled, setup.device.is_gpu), export_index)
    budgets = _least(setup.ranks.main.gather(with_room_for_state(budgets, setup.recipe.resources.disk_dir, disk)))
    if budgets.on_gpu:
        job = without_guesses(job)
    return job, budgets, _fitting_plan(setup, job, budgets, disk)


def _fitting_plan(setup: Setup, job: Job, budgets: Budgets, disk: DiskPlan) -> Plan:
    plan = make_plan(job, budgets)
    if shortages := find_shortages(setup, job, budgets, plan, disk):
        raise DoesNotFitError("\n".join(map(wording.describe_shortage, shortages)))
    return plan


def plan_run(
    setup: Setup, compiler: Compiler, disk: DiskPlan, export_index: ExportIndex, budgets: Budgets, report: Report
) -> Planned:
    """Measures the machine, chooses the plan and announces it. All ranks get rank 0's."""
    job, budgets, plan = check_fit(setup, compiler.enabled, disk, export_index, budgets)
    rates = None
    if budgets.on_gpu:
        with timed(report, "Measuring the machine"):
            rates = _measure_together(setup, job)
    if rates is not None and job.measured:
        job = with_layers_measured(setup, job, budgets, rates, compiler, report, Meter(setup.device))
        plan = _fitting_plan(setup, job, budgets, disk)
    if rates is not None:
        warn_of_guesses(job, report)
    pace = None
    resuming = disk.job.existing > 0
    disk_dir = setup.recipe.resources.disk_dir if plan.disk_bytes else None
    if disk_dir is not None:
        warn_of_a_disk_in_ram(disk_dir, report)
    if rates is not None:
        if disk_dir is not None:
            rates = replace(rates, disk=setup.ranks.on_rank_zero(lambda: state_disk_rates(nearest_existing(disk_dir))))
        if may_read_files(job, budgets, plan):
            reading = setup.ranks.on_rank_zero(partial(source_gb_per_s, folder_to_stream(setup, plan)))
            rates = replace(rates, files_gb_per_s=reading)
        plan = make_plan(job, budgets, rates)
        pace = pace_of(job, budgets, plan, rates, disk, disk_gb_per_s=None)
    longest = job.workload.longest_example
    if job.micro_batch_tokens is not None and job.micro_batch_tokens < longest and not job.chunks_sequences:
        text = f"resources.micro_batch_tokens is raised to the longest example, {longest:,}"
        report(Notice(f"{text}. A row cannot go through a layer in pieces, since {job.why_not_chunked}."))
    memory = format_bytes(plan.host_bytes)
    if budgets.on_gpu:
        memory = f"{format_bytes(plan.device_bytes)} of GPU memory and {memory}"
    speed = f"; about {pace.step.seconds:.3g} s a step, limited by {pace.bottleneck}" if pace else ""
    details = [f"{name}: {text}" for name, text in wording.describe_placement(job, plan).items()]
    report(Notice("\n  ".join([f"Plan: up to {memory} of RAM{speed}.", *details])))
    if pace and not resuming and (warning := wording.warn_of_small_steps(job, pace)):
        report(Notice(warning, warning=True))
    if warning := wording.warn_of_decode_batches(job, plan):
        report(Notice(warning, warning=True))
    # But not its job, whose units must be those of this rank's model, nor its pace, which refers to the job.
    return Planned(job, *setup.ranks.main.of_first((budgets, plan, beside_state(disk, disk_dir, plan), rates)), pace)


def folder_to_stream(setup: Setup, plan: Plan) -> Path:
    """That of the model whose files a pass may read. The teacher's weights leave RAM before the student's do."""
    if setup.teacher and plan.placement.teacher and plan.placement.teacher.frozen_in_files:
        return setup.teacher.source.folder
    return setup.source.folder


def _least(budgets: list[Budgets]) -> Budgets:
    """The least of the ranks' budgets. One plan serves them all."""
    device = min(budgets, key=lambda rank: rank.device_bytes - rank.device_bytes_in_use - rank.device_reserve)
    ram = min(budgets, key=lambda rank: rank.host_bytes - rank.host_bytes_in_use)
    disk = min(budgets, key=lambda rank: rank.disk_bytes)
    return replace(
        device,
        host_bytes=ram.host_bytes,
        host_bytes_in_use=ram.host_bytes_in_use,
        disk_bytes=disk.disk_bytes,
        disk_note=disk.disk_note,
    )


def _measure_together(setup: Setup, job: Job) -> Rates:
    """Measures on all ranks at once, as they will compete for the host's memory. The slowest sets the pace."""
    ranks = setup.ranks
    # Silently, since the run itself reports a failure to pin.
    rates = measure_rates(setup.device, setup.dtype, lambda _: None, job.state_format)
    machines = ranks.by_machine(rates)
    return replace(
        min(chain(*machines), key=lambda rank: rank.matmul_tflops),
        optimizer_gparams_per_second=min(
            sum(rank.optimizer_gparams_per_second for rank in machine) for machine in machines
        ),
        optimizer_gparams_per_second_link_busy=min(
            sum(rank.optimizer_gparams_per_second_link_busy for rank in machine) for machine in machines
        ),
        exchange=ranks.rates if ranks.topology.size > 1 else None,
    )


def fits_eagerly(setup: Setup, planned: Planned) -> bool:
    """Whether the plan's placement stays within its budgets without torch.compile."""
    eager = job_of(setup, compiled=False, on_gpu=planned.budgets.on_gpu)
    eager = replace(eager, state_format=planned.job.state_format, sampling=planned.job.sampling)
    return plan_of(eager, planned.budgets, planned.plan.placement).fits


def job_of(setup: Setup, compiled: bool, on_gpu: bool) -> Job:
    recipe = setup.recipe
    execution = setup.streamed_model.execution
    micro_batch = recipe.resources.micro_batch_tokens
    eager_attention = execution.reference or execution.attention == "eager"
    dropout = any(re.search("att(entio)?n", name) for name in random_settings(setup.source.config))
    return Job(
        layout=setup.layout,
        workload=setup.workload,
        element_bytes=setup.dtype.itemsize,
        device=setup.device.features if on_gpu == setup.device.is_gpu else default_gpu.FEATURES,
        clipping=recipe.optimizer.max_grad_norm is not None,
        compiled=compiled,
        eager_attention=eager_attention,
        unfused_dropout=dropout and (eager_attention or not on_gpu or setup.layout.edits_scores),
        micro_batch_tokens=None if micro_batch == "auto" else micro_batch,
        saves=setup.saves,
        model_masks=execution.attention != "megatrain",
        attention_dropout=dropout,
        balancing=execution.balancing,
        why_not_chunked=execution.why_not_chunked,
        shards_vocabulary=execution.shards_vocabulary,
        shards_experts=execution.shards_experts and (not setup.sampling or setup.sampling.decode_config.shards_experts),
        adds_experts=execution.adds_experts,
        scores_first=recipe.objective.spec.scores_first,
        reference_copy=recipe.objective.spec.reference == "weights" and recipe.objective.effective_beta > 0,
        sampling=setup.decoder(on_gpu) if setup.sampling else None,
        topology=setup.topology,
        state_format=FORMATS[recipe.optimizer.state],
        eager_experts=execution.reference,
        teacher=setup.teacher.shape() if setup.teacher else None,
    )


def with_stored_sizes(job: Job, export_index: ExportIndex) -> Job:
    """Adds what depends on the model's files: the tensors that it does not use, and the frozen weights' forms."""
    frozen = export_index.frozen_forms(is_base=any(tensor.is_adapter for tensor in job.layout.tensors))
    return replace(
        job,
        passed_through_bytes=export_index.unused_bytes(),
        state_format=replace(job.state_format, frozen=frozen),
        sampling=job.sampling and replace(job.sampling, frozen=frozen),
    )


def budgets_of(
    settings: ResourceSettings, device: Device, report: Report, ranks: Ranks, *, as_asked: bool = False
) -> Budgets:
    """The memory that a run may use. With `as_asked`, a limit in the recipe counts even where this machine has less."""

    def within(key: str, asked: int | Literal["auto"], possible: int) -> int:
        if asked == "auto":
            return possible
        if asked > possible:
            report(Notice(f"resources.{key} is {format_bytes(asked)}, but only {format_bytes(possible)} is free here."))
        return asked if as_asked else min(asked, possible)

    memory = device.memory
    on_device = 0
    free = _UNLIMITED
    here = ranks.by_machine((host.bytes_in_use(), host.bytes_held()))[ranks.machine]
    if memory is not None:
        on_device = memory.bytes_in_use()
        free = (memory.bytes_possible() - on_device) // ranks.sharing_the_gpu
        if memory.is_unified:
            report(Notice(f"{device.name} shares the machine's RAM, so the figures for RAM include the GPU's memory."))
    others = sum(held for place, (_, held) in enumerate(here) if place != ranks.local_rank)
    return Budgets(
        on_gpu=device.is_gpu,
        device_bytes=within("device_memory", settings.device_memory, on_device + free),
        device_bytes_in_use=on_device,
        host_bytes=within("host_memory", settings.host_memory, host.bytes_possible(others)),
        host_bytes_in_use=sum(in_use for in_use, _ in here),
        cores=host.usable_cores(),
        device_reserve=settings.device_reserve or 0,
        unified=memory is not None and memory.is_unified,
    )


def _download_bytes(source: ModelSource, model: StreamedModel, index: ExportIndex, run: Path | None) -> int:
    """About what a model's files will still take of the run's disk. With no `run`, that disk is another machine's."""
    if source.hub_id is None or (run is not None and not same_disk(source.folder, run)):
        return 0
    size = index.export_bytes(None)
    if source.quantization is not None:  # the index has its tensors as floats
        size -= index.unused_bytes() + bytes_saved(model.model, model.layout, source.quantization)
    return max(0, size - (0 if run is None else source.weight_bytes()))


def disk_plan_of(
    setup: Setup, folder: RunFolder, resume: ResumeState, export_index: ExportIndex, room_elsewhere: int | None = None
) -> DiskPlan:
    """`room_elsewhere` is the free space of another machine's disk, which has nothing of the model or the run yet."""
    is_here = room_elsewhere is None
    output = setup.recipe.output
    small_files = sum(map(len, setup.auxiliary_files.values())) + CARD_BYTES
    metrics = _METRICS_BYTES_A_STEP * min(setup.total_steps, 10**5)
    examples = most_encoded_bytes(setup.data.history, setup.data.splits)
    reads_source = setup.recipe.model.init == "pretrained" and (setup.is_lora or not resume.checkpoints)
    run = folder.path if is_here else None
    download_bytes = _download_bytes(setup.source, setup.streamed_model, export_index, run) if reads_source else 0
    if (teacher := setup.teacher) is not None and setup.recipe.objective.teacher_init == "pretrained":
        download_bytes += _download_bytes(teacher.source, teacher.streamed_model, teacher.index, run)
    room = free_bytes(folder.path) + folder.replaceable_bytes() if room_elsewhere is None else room_elsewhere
    saved = setup.checkpoint_index(export_index)
    # What a merge needs under `auto` is known only once the run has ended.
    dtype = DTYPE_OF_SETTING.get(setup.export_dtype, "F32" if setup.is_lora else None)
    model_bytes = export_index.export_bytes(dtype) + small_files
    frozen_bytes = saved.frozen_bytes()
    changing_bytes = saved.checkpoint_bytes(FORMATS[setup.recipe.optimizer.state]) - frozen_bytes
    frozen_copies = _UNLIMITED
    if frozen_bytes and (not is_here or has_hard_links(nearest_existing(folder.path))):
        frozen_copies = count_copies([checkpoint.folder for checkpoint in resume.checkpoints], setup.topology.machines)
    steps = range(resume.step + 1, setup.total_steps + 1)
    export_bytes = saved.adapter_bytes() + small_files if setup.is_lora else model_bytes
    best_bytes = export_index.export_bytes(setup.best_dtype(export_index)) + small_files
    earlier_bests = kept_models.list_bests(folder.path) if resume.checkpoints else []
    staying = [path for path in kept_models.list_exports(folder.path) if is_here and step_in_name(path) <= resume.step]
    bests = 0
    if setup.recipe.wants_best and (eval_every := setup.recipe.train.eval_every):
        # One more for the weights that this start begins with.
        bests = len(earlier_bests) + setup.order.times_due(eval_every, steps) + 1
    changes = held_out_changes(resume.checkpoints[0], setup) if earlier_bests else []
    former_bests = kept_models.former_bests([kept_models.step_of(path) or 0 for path in earlier_bests], changes)
    exports = 0
    if steps and (export_every := output.export_every):
        exports = setup.order.times_due(export_every, steps)
        if not setup.exports_after(steps[-1]):  # which that counts in any case
            exports -= 1
    job = DiskJob(
        settings=output,
        steps=steps,
        epochs=setup.order.times_due("epoch", steps) if output.checkpoint_every == "epoch" else 1,
        checkpoint_bytes=changing_bytes + small_files + metrics + examples + most_round_bytes(setup.workload),
        export_bytes=export_bytes,
        download_bytes=download_bytes,
        existing=len(resume.checkpoints),
        held_bytes=folder.model_bytes() if resume.checkpoints else 0,
        room=max(0, room - metrics),
        frozen_bytes=frozen_bytes,
        frozen_copies=frozen_copies,
        merged_bytes=model_bytes if setup.is_lora else 0,
        must_merge=setup.recipe.model.init == "random",
        best_bytes=export_bytes if setup.is_lora else best_bytes,
        bests=bests,
        former_bests=len(former_bests),
        existing_best_bytes=bytes_under(*earlier_bests),
        periodic_exports=exports,
        existing_exports_bytes=bytes_under(*staying),
        is_here=is_here,
    )
    return plan_disk(job)


def with_room_for_state(budgets: Budgets, folder: Path | None, output: DiskPlan) -> Budgets:
    if folder is None:
        return budgets
    # An earlier run's files go only after the state has its place.
    free = free_bytes(folder) if output.job.is_here else output.job.room
    room = free
    if _shares_the_disk(folder, output):
        room = max(0, min(free, output.job.room - least_bytes(output.job)))
    note = f"{folder} (resources.disk_dir) has {format_bytes(free)} free"
    if room < free:
        note += f", and the run's own files need {format_bytes(free - room)} of that"
    return replace(budgets, disk_bytes=max(0, room - SPARE_DISK_BYTES), disk_note=note)


def beside_state(output: DiskPlan, folder: Path | None, plan: Plan) -> DiskPlan:
    """Plans the output again, where the state shares its disk. The state comes before a second checkpoint."""
    if folder is None or not plan.disk_bytes or not _shares_the_disk(folder, output):
        return output
    return plan_disk(replace(output.job, room=output.job.room - plan.disk_bytes - SPARE_DISK_BYTES))


def _shares_the_disk(folder: Path, output: DiskPlan) -> bool:
    return not output.job.is_here or same_disk(folder, output.job.settings.dir)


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
