"""The planner with several ranks, and what `profile` projects for them."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest

from megatrain_cli.core.topology import Topology
from megatrain_cli.data.steps import share_out
from megatrain_cli.distributed.launch import read_launch
from megatrain_cli.errors import InputError
from megatrain_cli.plan.buffer_list import STATE
from megatrain_cli.plan.cost.step_time import step_time
from megatrain_cli.plan.planner import make_plan
from megatrain_cli.plan.projection import Projection, read_projection
from megatrain_cli.plan.report.forecast import _with_steps_of
from tests.commands.test_profile import NO_GPU
from tests.plan.test_plan import GIB, H200, budgets, job_of, random_case
from tests.support.tiny import megatrain, random_rows, save_model, write_recipe


def test_more_gpus_add_no_state_and_more_machines_hold_a_larger_model():
    def plan(gpus, machines, ram_gib):
        return make_plan(job_of(tokens=8192, topology=Topology(gpus, machines)), budgets(10, ram_gib))

    assert plan(1, 1, 500).host_memory[STATE] == plan(8, 1, 500).host_memory[STATE]
    assert plan(8, 1, 500).host_bytes > plan(1, 1, 500).host_bytes + 7 * GIB
    assert [plan(1, machines, 50).fits for machines in (1, 2, 4)] == [False, False, True]


@pytest.mark.parametrize("seed", range(2))
def test_a_plan_for_ranks_keeps_to_its_budgets_and_more_memory_never_refuses(seed):
    rng, fitted = random.Random(seed), 0
    for _ in range(25):
        job, limits, rates = random_case(rng)
        topology = Topology(rng.choice([1, 2, 8]), rng.choice([1, 2, 5, 40]), over_gloo=not limits.on_gpu)
        job, rates = (
            replace(job, topology=topology),
            rates and Projection(topology, rng.uniform(1, 50)).rates_of_a_rank(rates, 40),
        )
        plan = make_plan(job, limits, rates)
        assert plan.fits == make_plan(job, limits).fits and plan.disk_bytes <= limits.disk_bytes
        assert not plan.fits or (plan.device_bytes <= limits.device_bytes and plan.host_bytes <= limits.host_bytes)
        more = plan.host_bytes + 2 ** rng.randint(0, 37)
        assert make_plan(job, replace(limits, device_bytes=plan.device_bytes, host_bytes=more)).fits
        fitted += plan.fits
    assert 5 < fitted < 25


def test_a_slow_network_shows_as_the_bottleneck_and_a_fast_one_hides():
    def step(network):
        job = job_of(topology=Topology(4, 2))
        rates = Projection(job.topology, network, 300).rates_of_a_rank(H200, 200)
        return step_time(job, make_plan(job, budgets(24, 1000), rates).placement, rates)

    slow, fast = step(1.25), step(50)
    # At the least, the fp32 gradient of every parameter crosses it once.
    assert slow.seconds > 4 * job_of().layout.trained_size / 1.25e9 and slow.rank_wait > slow.compute
    assert 0 < fast.rank_wait < 0.1 * fast.seconds


@pytest.mark.parametrize("seed", range(10))
def test_a_suggested_step_size_bounds_every_rank_s_share(seed):
    rng = np.random.default_rng(seed)
    lengths, ranks = rng.integers(1, 2049, rng.integers(1, 40)), int(rng.integers(1, 9))
    bound = _with_steps_of(job_of(topology=Topology(ranks)), int(lengths.sum())).workload.most_tokens
    assert max(lengths[share].sum() for share in share_out(lengths, ranks)) <= bound


@pytest.mark.parametrize(("text", "rate"), [("100Gbit/s", 12.5), ("12.5 GB/s", 12.5), ("400Gbps", 50), ("500MB", 0.5)])
def test_rates_as_people_type_them(text, rate):
    assert read_projection(1, 2, text, None).network_gb_per_s == pytest.approx(rate)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((1, 2, None, None), "--machines needs the rate"),
        ((2, 1, "1GB/s", None), "counts only with --machines"),
        *(((1, 2, text, None), "with its unit") for text in ("100", "100Gb/s", "0GB/s", "fast")),
    ],
)
def test_a_projection_that_makes_no_sense_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        read_projection(*arguments)


@pytest.mark.slow
def test_profile_projects_gpus_and_machines(tmp_path):
    rows = random_rows(64, 20, 20)
    recipe = write_recipe(tmp_path, save_model(tmp_path / "model"), rows, {"resources.device": "auto"})
    flags = "--gpus", 4, "--machines", 2, "--network", "10Gbit/s"
    result = megatrain("profile", recipe, "train.batch_size=64", *flags, "--json", env=NO_GPU)
    plan = json.loads(result.stdout)["plan"]
    assert (plan["ranks"], plan["machines"], plan["step_tokens"], plan["on_gpu"]) == (8, 2, 8 * 20, True)
    assert 0 < plan["exchange_seconds"] < plan["step_seconds"]


def test_a_scheduler_s_rank_alone_does_not_make_a_launch(monkeypatch):
    for name, value in {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    assert read_launch() is None
