"""Measures all that `profile` shows of a machine."""

from dataclasses import astuple
from pathlib import Path

from megatrain_cli.checkpoint.io.writing import free_bytes, nearest_existing
from megatrain_cli.core.rates import Rates
from megatrain_cli.errors import DiskError
from megatrain_cli.events import Progress, Report
from megatrain_cli.hardware.device import Device
from megatrain_cli.plan.report.findings import Hardware
from megatrain_cli.probes.disk import disk_gb_per_s
from megatrain_cli.probes.host_copy import host_copy_gb_per_s
from megatrain_cli.probes.link import open_link_probe
from megatrain_cli.probes.rates import measure_rates
from megatrain_cli.setup.run_setup import DTYPES, Precision
from megatrain_cli.system.survey import survey_machine


def measure_machine(device: Device, precision: Precision, run_folder: Path, report: Report) -> tuple[Hardware, Rates]:
    def progress(done: int) -> None:
        report(Progress("Measuring this machine", done, 3, unit="parts"))

    progress(0)
    rates = measure_rates(device, DTYPES[precision], report)
    progress(1)
    pinned = pageable = (None, None, None)
    if rates.link is not None:
        with open_link_probe(device, report, pinned=False) as probe:
            pinned = astuple(rates.link)
            pageable = astuple(probe.rates())
    survey = survey_machine(device.memory.uuid if device.memory else None)
    warnings = list(survey.warnings)
    host_copy = host_copy_gb_per_s()
    progress(2)
    folder = nearest_existing(run_folder)
    writing = reading = None
    try:
        writing, reading = disk_gb_per_s(folder)
    except (OSError, DiskError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        warnings.append(f"The disk was not measured, and no time is counted for saving: {folder}: {reason}.")
    progress(3)
    hardware = Hardware(
        device=device.name,
        device_memory_bytes=device.memory.bytes_possible() if device.memory else None,
        precision=precision,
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
        processor=survey.processor,
        cores=survey.cores,
        ram_bytes=survey.ram_bytes,
        available_ram_bytes=survey.available_bytes,
        host_copy_gb_per_s=host_copy,
        optimizer_gparams_per_second=rates.optimizer_gparams_per_second,
        optimizer_gparams_per_second_link_busy=rates.optimizer_gparams_per_second_link_busy if device.is_gpu else None,
        disk_folder=str(folder),
        disk_free_bytes=free_bytes(folder),
        disk_write_gb_per_s=writing,
        disk_read_gb_per_s=reading,
        warnings=warnings,
    )
    return hardware, rates
