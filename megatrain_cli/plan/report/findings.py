"""What `profile` finds, as plain records."""

from dataclasses import asdict, dataclass
from typing import Any

from megatrain_cli.core.rates import DiskRates
from megatrain_cli.plan.disk_space import DiskPlan
from megatrain_cli.plan.job import Budgets, Job, Plan
from megatrain_cli.plan.report.forecast import Pace, Shortage, plan_fields


@dataclass(frozen=True)
class Hardware:
    """What was not measured is None."""

    device: str
    device_memory_bytes: int | None
    precision: str  # of the matmul and the optimizer's gradients
    matmul_tflops: float
    device_copy_gb_per_s: float | None
    pcie_generation: int | None
    pcie_width: int | None
    h2d_gb_per_s: float | None
    d2h_gb_per_s: float | None
    duplex_gb_per_s: float | None
    pageable_h2d_gb_per_s: float | None
    pageable_d2h_gb_per_s: float | None
    pageable_duplex_gb_per_s: float | None
    processor: str
    cores: int
    ram_bytes: int
    available_ram_bytes: int
    host_copy_gb_per_s: float
    optimizer_gparams_per_second: float
    optimizer_gparams_per_second_link_busy: float | None
    disk_folder: str
    disk_free_bytes: int
    disk_write_gb_per_s: float | None
    disk_read_gb_per_s: float | None
    warnings: list[str]


@dataclass(frozen=True)
class Outlook:
    """A recipe on a machine."""

    model: str
    precision: str
    job: Job
    budgets: Budgets
    plan: Plan
    disk: DiskPlan
    pace: Pace
    tflops: float
    shortages: list[Shortage]
    state_disk: DiskRates | None  # measured where state goes there
    stand_in: str | None  # the machine whose rates were used, if not this one

    def fields(self) -> dict[str, Any]:
        return {
            "fits": not self.shortages,
            "parameters": self.job.layout.parameters,
            **plan_fields(self.plan, self.disk, self.pace),
            "ranks": self.job.topology.size,
            "machines": self.job.topology.machines,
            "on_gpu": self.budgets.on_gpu,
            "precision": self.precision,
            "compiled": self.job.compiled,
            "steps": len(self.disk.job.steps),
            "run_seconds": self.pace.run_seconds,
            "tflops": self.tflops,
            "state_disk_write_gb_per_s": self.state_disk and self.state_disk.write_gb_per_s,
            "state_disk_read_gb_per_s": self.state_disk and self.state_disk.read_gb_per_s,
            "timed_on": self.stand_in or "this machine",
            "shortages": [asdict(shortage) for shortage in self.shortages],
        }
