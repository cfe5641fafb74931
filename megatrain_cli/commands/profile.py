"""`megatrain profile`: measures this machine, and plans a recipe on it or on another, as `train` would."""

import json
import math
from contextlib import ExitStack
from dataclasses import astuple, replace
from itertools import cycle, islice
from pathlib import Path

import psutil

from megatrain_cli.checkpoint.disk_io import free_bytes, nearest_existing
from megatrain_cli.checkpoint.export_index import ExportIndex
from megatrain_cli.core.rates import DiskRates, Rates
from megatrain_cli.core.state_format import DEFAULT_FORMAT, StateFormat
from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.errors import DiskError, DoesNotFitError, InputError, StepInterrupted
from megatrain_cli.events import Notice, Progress, Report
from megatrain_cli.hardware.compiler import Compiler
from megatrain_cli.hardware.device import Device, open_device
from megatrain_cli.plan.cards import DEFAULT_CARD
from megatrain_cli.plan.cost.compute import model_flops
from megatrain_cli.plan.disk_space import warn_of_no_best, warn_of_no_merge
from megatrain_cli.plan.job import Budgets, Job
from megatrain_cli.plan.other_machine import budgets_with_card
from megatrain_cli.plan.planner import make_plan, may_read_files
from megatrain_cli.plan.projection import USUAL_DISK_GB_PER_S, Projection
from megatrain_cli.plan.report.forecast import Assumed, Hardware, Outlook, pace_of
from megatrain_cli.plan.report.wording import warn_of_decode_batches
from megatrain_cli.probes.disk import disk_gb_per_s, source_gb_per_s, state_disk_rates
from megatrain_cli.probes.layer import Meter
from megatrain_cli.probes.rates import host_copy_gb_per_s, measure_rates, open_link_probe
from megatrain_cli.quantities import format_bytes
from megatrain_cli.recipe.schema import Recipe, ResourceSettings
from megatrain_cli.run_folder.folder import RunFolder
from megatrain_cli.setup.fp8 import check_card_has_fp8
from megatrain_cli.setup.huge_rows import find_shortages
from megatrain_cli.setup.kernel_check import check_for_training
from megatrain_cli.setup.layer_measuring import warn_of_guesses, with_layers_measured
from megatrain_cli.setup.model_weights import draw_weights
from megatrain_cli.setup.planning import (
    beside_state,
    budgets_of,
    disk_plan_of,
    folder_to_stream,
    job_of,
    warn_of_a_disk_in_ram,
    with_room_for_state,
    with_stored_sizes,
)
from megatrain_cli.setup.resume import ResumeState
from megatrain_cli.setup.run_setup import DTYPES, Precision, Setup, native_precision, set_up
from megatrain_cli.system import host
from megatrain_cli.system.survey import Survey, survey_machine
from megatrain_cli.train.faults import explaining_faults
from megatrain_cli.train.trainer import Trainer

_WARM_UP_STEPS = 2
_TRACED_STEPS = 3


def profile_machine(requested_device: str, report: Report) -> Hardware:
    device, why_no_gpu = open_device(requested_device)
    if why_no_gpu is not None:
        report(Notice(f"Measuring without a GPU: {why_no_gpu}."))
    with explaining_faults("Measuring stopped"):
        return _measure_machine(device, native_precision(device, report), Path.cwd(), report)[0]


def profile_recipe(
    recipe: Recipe,
    trace: Path | None,
    report: Report,
    projection: Projection,
    measured: tuple[Hardware, Rates] | None = None,
) -> tuple[Hardware, Outlook]:
    """Plan the recipe on this machine, or on the one described, and trace some steps if asked to.

    `measured` spares the probes. It must come from a recipe with the same device, precision, state and output.dir.
    """
    topology = projection.topology
    card = projection.card
    if card is not None:
        device, _ = open_device("cpu")  # a GPU that is here stays untouched
    else:
        device, imagined = _open_device(recipe.resources, report, several=topology.size > 1)
        card = DEFAULT_CARD if imagined else None
    imagined = card is not None
    measures_disk = not imagined and not projection.describes_a_disk
    disk_rate = None if measures_disk else projection.disk_gb_per_s or USUAL_DISK_GB_PER_S
    assumed = Assumed(card, from_peaks=projection.card is not None, disk_gb_per_s=disk_rate)
    if trace is not None and imagined:
        raise InputError(
            "--trace runs real steps, and there is no GPU here. To trace the CPU, set resources.device=cpu."
        )
    with explaining_faults("Profiling stopped"):
        settled_precision: Precision | None = "bf16" if imagined else None
        if recipe.provenance.resumed is not None:
            settled_precision = recipe.provenance.resumed.precision
        if card is not None and recipe.train.precision == "fp8":
            check_card_has_fp8(card)
        setup = set_up(recipe, device, report, settled_precision, Ranks(), topology)
        compiler = Compiler(device, not imagined and setup.compile, report)
        compiled = recipe.resources.compile is not False if imagined else compiler.enabled
        budgets = budgets_of(recipe.resources, device, _unsaid if imagined else report, setup.ranks, as_asked=True)
        if card is None:
            budgets = check_for_training(setup, compiled, budgets, report)
        else:
            budgets = budgets_with_card(budgets, recipe.resources, card, report, is_named=assumed.from_peaks)
        export_index = setup.expected_export_index()
        job = with_stored_sizes(job_of(setup, compiled, imagined or device.is_gpu), export_index)
        folder = recipe.output.dir
        if card is None:
            hardware, rates = measured or _measure_machine(
                device, setup.precision, folder, report, job.state_format, measures_disk=measures_disk
            )
        else:
            hardware = _unmeasured(device, native_precision(device, report), folder, survey_machine(None))
            rates = card.rates(job.element_bytes)
        if device.is_gpu:
            job = with_layers_measured(setup, job, budgets, rates, compiler, report, Meter(device))
        warn_of_guesses(job, report)
        if topology.size > 1:
            host_copy = card.host.copy_gb_per_s if card else hardware.host_copy_gb_per_s
            assert host_copy is not None
            budgets = replace(budgets, host_bytes_in_use=topology.per_machine * budgets.host_bytes_in_use)
            rates = projection.rates_of_a_rank(rates, host_copy)
        outlook = _forecast(setup, job, export_index, budgets, rates, hardware, assumed, projection.disk_room, report)
        if trace is not None:
            _trace_steps(setup, compiler, outlook, trace, report)
    return hardware, outlook


def _unsaid(_: object) -> None:
    """Drops what is said of this machine's memory."""


def _forecast(
    setup: Setup,
    job: Job,
    export_index: ExportIndex,
    budgets: Budgets,
    rates: Rates,
    hardware: Hardware,
    assumed: Assumed,
    room_elsewhere: int | None,
    report: Report,
) -> Outlook:
    """The plan of a fresh run, and its pace. Unlike `plan_run`, this also gives one that does not fit."""
    folder = RunFolder(setup.recipe.output.dir, report)
    disk = disk_plan_of(setup, folder, ResumeState(), export_index, room_elsewhere)
    disk_dir = setup.recipe.resources.disk_dir
    budgets = with_room_for_state(budgets, disk_dir, disk)
    given = assumed.disk_gb_per_s
    if disk_dir is not None and make_plan(job, budgets).disk_bytes:
        if disk.job.is_here:
            warn_of_a_disk_in_ram(disk_dir, report)
        rates = replace(rates, disk=DiskRates(given, given) if given else state_disk_rates(nearest_existing(disk_dir)))
    has_files = any(each.state_format.frozen.has_files for each in job.with_teacher)
    if has_files and may_read_files(job, budgets, unrated := make_plan(job, budgets)):
        # Weights that are not here yet are taken to land on a disk like the output's.
        reading = given or source_gb_per_s(folder_to_stream(setup, unrated)) or hardware.disk_read_gb_per_s
        rates = replace(rates, files_gb_per_s=reading)
    plan = make_plan(job, budgets, rates if budgets.on_gpu else None)
    disk = beside_state(disk, disk_dir, plan)
    if plan.fits and (warning := warn_of_decode_batches(job, plan)):
        report(Notice(warning, warning=True))
    if warning := warn_of_no_best(disk):
        report(Notice(warning, warning=True))
    if warning := warn_of_no_merge(disk):
        report(Notice(warning, warning=True))
    if assumed.card is not None and disk.job.is_here and not disk.fits:
        report(Notice("The disk that is too small is this machine's. For another's, give its free space with --disk."))
    pace = pace_of(job, budgets, plan, rates, disk, given or hardware.disk_write_gb_per_s)
    lengths = setup.lengths.ravel()
    of_an_epoch = sum(model_flops(each.layout, lengths.tolist()) for each in job.with_teacher)
    flops = of_an_epoch * job.workload.all_tokens / int(lengths.sum())
    return Outlook(
        model=setup.source.name,
        precision=setup.precision,
        job=job,
        budgets=budgets,
        plan=plan,
        disk=disk,
        rates=rates,
        pace=pace,
        tflops=flops / pace.step.seconds / 1e12,
        shortages=find_shortages(setup, job, budgets, plan, disk),
        assumed=assumed,
    )


def _open_device(settings: ResourceSettings, report: Report, *, several: bool) -> tuple[Device, bool]:
    """The device, and whether a GPU is imagined: the recipe describes one, or a larger machine, and none is here."""
    more_ram = settings.host_memory != "auto" and settings.host_memory > psutil.virtual_memory().total
    describes_a_gpu = settings.device != "auto" or settings.device_memory != "auto" or more_ram or several
    device, why_no_gpu = open_device(settings.device, or_cpu=describes_a_gpu)
    imagined = why_no_gpu is not None and describes_a_gpu
    if imagined:
        text = f"Sizing for a GPU that is not here ({why_no_gpu}), at an H200's speed. Name your card with --gpu."
        report(Notice(f"{text} For a plan on the CPU, set resources.device=cpu."))
    elif why_no_gpu is not None:
        report(Notice(f"Planning for the CPU: {why_no_gpu}. To size for a GPU, name it with --gpu."))
    return device, imagined


def _unmeasured(device: Device, precision: Precision, run_folder: Path, survey: Survey) -> Hardware:
    """What is known of this machine without a probe."""
    folder = nearest_existing(run_folder)
    return Hardware(
        device=device.name,
        precision="bf16" if precision == "fp8" else precision,
        processor=survey.processor,
        cores=survey.cores,
        ram_bytes=survey.ram_bytes,
        available_ram_bytes=survey.available_bytes,
        disk_folder=str(folder),
        disk_free_bytes=free_bytes(folder),
        warnings=[],
    )


def _measure_machine(
    device: Device,
    precision: Precision,
    run_folder: Path,
    report: Report,
    state_format: StateFormat = DEFAULT_FORMAT,
    *,
    measures_disk: bool = True,
) -> tuple[Hardware, Rates]:
    def progress(done: int) -> None:
        report(Progress("Measuring this machine", done, 3, unit="parts"))

    progress(0)
    rates = measure_rates(device, DTYPES[precision], report, state_format)
    progress(1)
    pinned = astuple(rates.link) if rates.link else (None, None, None)
    pageable = (None, None, None)
    if rates.link is not None:
        with open_link_probe(device, report, pinned=False) as probe:
            pageable = astuple(probe.rates())
    survey = survey_machine(device.memory.uuid if device.memory else None)
    warnings = list(survey.warnings)
    host_copy = host_copy_gb_per_s()
    progress(2)
    folder = nearest_existing(run_folder)
    writing = None
    reading = None
    try:
        if measures_disk:
            writing, reading = disk_gb_per_s(folder)
    except (OSError, DiskError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        warnings.append(f"The disk was not measured, and no time is counted for saving: {folder}: {reason}.")
    progress(3)
    hardware = replace(
        _unmeasured(device, precision, folder, survey),
        device_memory_bytes=device.memory.bytes_possible() if device.memory else None,
        matmul_tflops=rates.matmul_tflops,
        device_copy_gb_per_s=rates.device_copy_gb_per_s if device.is_gpu else None,
        pcie_generation=survey.pcie.generation if survey.pcie else None,
        pcie_width=survey.pcie.width if survey.pcie else None,
        h2d_gb_per_s=pinned[0],
        d2h_gb_per_s=pinned[1],
        duplex_gb_per_s=pinned[2],
        pageable_h2d_gb_per_s=pageable[0],
        pageable_d2h_gb_per_s=pageable[1],
        pageable_duplex_gb_per_s=pageable[2],
        host_copy_gb_per_s=host_copy,
        optimizer_gparams_per_second=rates.optimizer_gparams_per_second,
        optimizer_gparams_per_second_link_busy=rates.optimizer_gparams_per_second_link_busy if device.is_gpu else None,
        disk_write_gb_per_s=writing,
        disk_read_gb_per_s=reading,
        warnings=warnings,
    )
    return hardware, rates


def _trace_steps(setup: Setup, compiler: Compiler, outlook: Outlook, path: Path, report: Report) -> None:
    """`--trace`: a few real steps, on random weights, with the timeline recording."""
    if not outlook.plan.fits:
        report(Notice("No trace is written, since the run does not fit.", warning=True))
        return
    if outlook.plan.placement.reads_files:
        report(Notice("No trace is written, since its random weights have no files to stream from.", warning=True))
        return
    # Whole rounds, so that sampling has its true share of the trace.
    round_steps = setup.workload.round_steps
    warm_up, traced = (math.ceil(steps / round_steps) * round_steps for steps in (_WARM_UP_STEPS, _TRACED_STEPS))
    count = warm_up + traced
    _check_this_machine(setup, outlook)
    setup = replace(setup, total_steps=max(setup.total_steps, count))
    seconds = []
    with ExitStack() as cleanup:
        trainer = Trainer(setup, outlook, compiler, report, cleanup)
        draw_weights(
            setup.source.config, setup.streamed_model.layout, setup.recipe.train.seed, trainer.model_state, report
        )
        if setup.teacher is not None:
            draw_weights(setup.teacher.source.config, setup.teacher.layout, 0, trainer.teacher_state, report)
        report(Progress("Tracing", 0, count, unit="steps"))
        # A shorter run's steps are repeated: a further epoch might hold a larger one than was planned for.
        trainer.begin(islice(cycle(setup.order.steps()), count))
        for step in range(1, count + 1):
            try:
                trainer.train_step(step)
            except StepInterrupted as interruption:
                raise interruption.failure or interruption from None
            seconds.append(trainer.meter.finish().seconds)
            if step == warm_up:
                setup.device.timeline.start()
            report(Progress("Tracing", step, count, unit="steps"))
        trainer.optimizer.wait()
    path.write_text(json.dumps(setup.device.timeline.trace()))
    mean = sum(seconds[warm_up:]) / traced
    report(Notice(f"Wrote {traced} steps, of {mean:.3g} s on average, to {path}. Open it at ui.perfetto.dev."))


def _check_this_machine(setup: Setup, outlook: Outlook) -> None:
    """Refuse a plan that this machine cannot run. `profile` takes the recipe's limits at their word."""
    needs = [("RAM", "host_memory", outlook.plan.host_bytes, host.bytes_possible())]
    if setup.device.memory is not None:
        needs.append(("GPU memory", "device_memory", outlook.plan.device_bytes, setup.device.memory.bytes_possible()))
    for name, key, need, possible in needs:
        if need > possible:
            raise DoesNotFitError(
                f"--trace runs the plan, which takes {format_bytes(need)} of {name}, and this machine has "
                f"{format_bytes(possible)} free. Lower resources.{key}, or leave out --trace."
            )
