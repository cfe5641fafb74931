"""Under torchrun: trains a list of recipes in one launch, which saves importing torch for each.

Ranks are slowed unevenly, so that one which does not wait for another reads or writes too early.
"""

import json
import random
import sys
import time
from pathlib import Path

import pytest

from megatrain_cli.checkpoint import native
from megatrain_cli.cli.common import show_failure
from megatrain_cli.distributed import device_collectives
from megatrain_cli.distributed.launch import read_launch
from megatrain_cli.distributed.launched import launched_ranks
from megatrain_cli.optim import apply_rule, host_updates
from megatrain_cli.plan import default_gpu
from megatrain_cli.recipe.load import load_recipe
from megatrain_cli.setup import planning, run_setup
from megatrain_cli.train import run
from megatrain_cli.train.run import run_training
from tests.support.remembering import remembering
from tests.support.tiny import force_placement


def slowed(function, seconds):
    return lambda *given, **named: time.sleep(seconds()) or function(*given, **named)


def lingering(function, seconds):
    return lambda *given: function(*given) or time.sleep(seconds)


def main(jobs):
    run_setup.choose_execution = remembering(run_setup.choose_execution, {})
    run_setup.choose_decoding = remembering(run_setup.choose_decoding, {})
    planning.measure_rates = lambda _, dtype, *_rest: default_gpu.RATES[dtype.itemsize]
    host_updates._TASK_SIZE, host_updates.DISK_PIECE_SIZE, host_updates.EXCHANGE_PIECE_BYTES = 3200, 1408, 6000
    with launched_ranks(read_launch(), show_failure) as ranks:
        if ranks.topology.size > 2:  # as under NCCL, which no test can run on several ranks
            device_collectives._scatters = lambda _: True
        rng = random.Random(ranks.rank)
        apply_rule.on_host = slowed(apply_rule.on_host, lambda: 0.05 * (rng.random() < 0.1))
        native._block = slowed(native._block, lambda: 0.02)
        if not ranks.is_rank_zero:  # so that rank 0 has left the run before they do
            run.export_model = lingering(run.export_model, 0.1)
        for recipe, placement in jobs:
            with pytest.MonkeyPatch.context() as patch:
                force_placement(patch, **placement)
                print(recipe, file=sys.stderr)
                run_training(load_recipe(recipe, []), lambda _: None, ranks=ranks)


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
