"""The planner and the FLOP count, on real shapes."""

import random
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig

from megatrain_cli.errors import DoesNotFitError
from megatrain_cli.models.skeleton import Skeleton
from megatrain_cli.plan.flops import model_flops
from megatrain_cli.plan.planner import Budgets, Job, make_plan
from scripts.benchmark import SHAPES

GIB = 2**30


def layout_of(shape, **changes):
    return Skeleton(AutoConfig.for_model(**vars(SHAPES[shape]) | changes), torch.device("cpu")).layout


@pytest.fixture(scope="module")
def job():
    return Job(layout_of("qwen2.5-7b"), 2, True, True, False, 65536, 2048, None)


def budgets(device_gib, host_gib):
    return Budgets(True, int(device_gib * GIB), GIB // 2, int(host_gib * GIB), GIB)


@pytest.mark.parametrize(
    ("shape", "parameters", "gflop"), [("qwen2.5-7b", 7_615_616_512, 43.65), ("qwen3-4b", 4_022_468_096, 25.95)]
)
def test_parameters_and_flops_of_known_models(shape, parameters, gflop):
    layout = layout_of(shape)
    assert layout.parameters == parameters
    assert model_flops(layout, [2048] * 3) == 3 * 2048 * SHAPES[shape].flops_a_token()
    assert SHAPES[shape].flops_a_token() / 1e9 == pytest.approx(gflop, abs=0.005)


def test_keys_outside_the_window_earn_nothing():
    windowed, full = (layout_of("tiny", model_type="mistral", sliding_window=window) for window in (30, None))
    assert model_flops(windowed, [30]) == model_flops(full, [30])
    assert model_flops(full, [100]) - model_flops(windowed, [100]) == 6 * 2 * 64 * 70**2


def test_saved_inputs_leave_the_gpu_as_its_budget_shrinks(job):
    roomy, tight, tighter = (make_plan(job, budgets(size, 500)) for size in (80, 24, 10))
    assert roomy.layers_saved_on_host == 0 < tight.layers_saved_on_host < tighter.layers_saved_on_host
    assert roomy.micro_batch_tokens == tight.micro_batch_tokens > tighter.micro_batch_tokens


def test_clipping_costs_two_bytes_a_parameter(job):
    clipped, unclipped = (make_plan(replace(job, clipping=on), budgets(80, 500)).host_bytes for on in (True, False))
    assert (clipped - unclipped) / job.layout.parameters == pytest.approx(2)


def test_a_refusal_names_the_need_and_the_keys(job):
    with pytest.raises(DoesNotFitError, match=r"needs 8\.\d GiB of device memory.*4\.0 GiB.*resources.device_memory"):
        make_plan(job, budgets(4, 500))
    with pytest.raises(
        DoesNotFitError, match=r"99\.3 GiB of it for the model's state.*max_grad_norm=null \(saves 14\.2"
    ):
        make_plan(job, budgets(24, 100))


def test_a_plan_keeps_to_its_budgets_and_more_memory_never_refuses(job):
    rng = random.Random(0)
    fitted = 0
    for _ in range(100):
        varied = replace(job, step_tokens=rng.randint(2048, 200_000), compiled=rng.random() < 0.5)
        device, host = rng.uniform(6, 40), rng.uniform(100, 140)
        try:
            plan = make_plan(varied, budgets(device, host))
        except DoesNotFitError:
            continue
        fitted += 1
        assert plan.device_bytes <= device * GIB and plan.host_bytes <= host * GIB
        roomier = make_plan(varied, budgets(device + rng.uniform(0, 9), host + rng.uniform(0, 9)))
        assert roomier.micro_batch_tokens >= plan.micro_batch_tokens
    assert 20 < fitted < 90
