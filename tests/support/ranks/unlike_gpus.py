"""The command on two ranks, of which the second has a faulty kernel and finds its layers larger.

Each measures its layers as it would on a GPU. Rank 0 prints what each has concluded.
"""

import json
import os

import pytest

from megatrain_cli.cli.app import main
from megatrain_cli.plan import default_gpu
from megatrain_cli.plan.job import Budgets
from megatrain_cli.probes.layer import Meter
from megatrain_cli.quantities import GIB
from megatrain_cli.setup.layer_measuring import with_layers_measured
from megatrain_cli.train import run
from tests.support import kernels


def plant(patch, rank):
    plan_run = run.plan_run

    def measure_and_plan(setup, compiler, *others):
        planned = plan_run(setup, compiler, *others)
        budgets = Budgets(True, 64 * GIB, GIB, 64 * GIB, GIB, cores=2)
        meter = Meter(setup.device, least_seconds=0)
        job = with_layers_measured(setup, planned.job, budgets, default_gpu.RATES[2], compiler, others[-1], meter)
        conclusions = setup.ranks.main.gather(
            {
                "replaced": [kernel.name for kernel in job.device.replaced],
                "measured_bytes": [excess.points[-1][1].backward_bytes for excess in job.measured.values()],
            }
        )
        if rank == 0:
            print(json.dumps(conclusions), flush=True)
        return planned

    kernels.claim(patch, kernels.Kernel.DELTA_RULE)
    kernels.plant(patch, kernels.wrong_gradient if rank else lambda rule, *arguments: rule(*arguments))
    patch.setattr(Meter, "peak_bytes", lambda *_: 2 * GIB if rank else 0)
    patch.setattr(run, "plan_run", measure_and_plan)


if __name__ == "__main__":
    plant(pytest.MonkeyPatch(), int(os.environ["RANK"]))
    main()
