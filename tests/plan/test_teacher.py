"""The plan for a teacher beside its student."""

import random
from dataclasses import replace
from functools import cache

import pytest
import torch
from transformers import AutoConfig

from megatrain_cli.core.frozen import FrozenForms
from megatrain_cli.core.placement import Placement, TeacherPlacement
from megatrain_cli.core.rates import DiskRates
from megatrain_cli.hardware.device import open_device
from megatrain_cli.models.execution import ExecutionConfig
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.models.transforms import choose_transforms
from megatrain_cli.plan.buffer_list import GRADIENTS, TEACHER
from megatrain_cli.plan.cost.compute import model_flops
from megatrain_cli.plan.cost.step_time import step_time
from megatrain_cli.plan.job import TeacherShape
from megatrain_cli.plan.placing import plan_of
from megatrain_cli.plan.planner import make_plan
from megatrain_cli.plan.report.wording import describe_placement
from megatrain_cli.recipe.schema import LoraSettings, ModelSettings
from scripts.benchmarks.shapes import SHAPES
from tests.plan.test_buffer_list import allocated_by, random_case
from tests.plan.test_plan import GIB, H200, budgets, job_of

RATES = replace(H200, files_gb_per_s=2.0, disk=DiskRates(2.0, 2.0))


@cache
def teacher_of(shape, *, has_files=True):
    config = AutoConfig.for_model(**vars(SHAPES[shape]))
    layout = StreamedModel(config, torch.device("cpu"), ExecutionConfig(only_generates=True)).layout
    return TeacherShape(layout, FrozenForms(is_base=True, has_files=has_files), shards_experts=layout.has_experts)


def taught_by(shape, tokens=65536, **options):
    return job_of("qwen3-1.7b", tokens, shards_vocabulary=True, teacher=teacher_of(shape, **options))


def test_a_large_teacher_streams_from_ram_behind_its_own_arithmetic():
    job = taught_by("qwen3-32b")
    plan = make_plan(job, budgets(24, 120), RATES)
    placement = plan.placement
    assert plan.fits and placement.teacher == TeacherPlacement()
    assert placement.pass_tokens == 65536 and placement.micro_batch_tokens >= 8192 and not placement.part_size
    assert plan.host_memory[TEACHER] == pytest.approx(2 * job.teacher.layout.parameters, rel=1e-4)
    # Two operations for each weight but the embedding's, and attention's for each of a row's triangle of pairs.
    a_token = 2 * (job.teacher.layout.parameters - 151936 * 5120) + 2 * 64 * 8192 * 2048
    assert model_flops(job.teacher.layout, [2048]) == pytest.approx(2048 * a_token, rel=1e-4)
    step = step_time(job, placement, RATES)
    alone = step_time(replace(job, teacher=None), placement, RATES)
    assert step.idle_share < 0.02
    assert 0.8 < 65536 * a_token / (step.compute - alone.compute) / (1e12 * RATES.matmul_tflops) < 1


def test_the_plan_is_just_above_a_peak_that_an_h100_showed():
    placement = Placement(
        65536, 16384, 8192, 28, resident_layers=1, resident_embedding=True, teacher=TeacherPlacement()
    )
    plan = plan_of(taught_by("qwen3-32b"), budgets(24, 120), placement)
    assert 1 < plan.device_bytes / (19.0 * GIB) < 1.1


@pytest.mark.slow
@pytest.mark.parametrize(("has_files", "said"), [(True, "read from the model's files"), (False, "of weights on disk")])
def test_only_what_ram_has_no_room_for_leaves_it(has_files, said):
    job = taught_by("qwen3-32b", has_files=has_files)
    limits = replace(budgets(24, 64), disk_bytes=500 * GIB)
    plan = make_plan(job, limits, RATES)
    assert plan.fits and 0.9 * limits.host_bytes < plan.host_bytes and not plan.placement.uses_disk
    assert said in describe_placement(job, plan)["teacher"]
    step = step_time(job, plan.placement, RATES)
    elsewhere = 2 * job.teacher.layout.parameters - plan.host_memory[TEACHER]
    assert step.disk_traffic.read == pytest.approx(elsewhere, rel=1e-3) and step.disk_wait > 0
    assert make_plan(job, budgets(24, 64)).fits == has_files


def test_the_teacher_leaves_ram_before_the_students_base_or_its_passes_do():
    config = AutoConfig.for_model(**vars(SHAPES["qwen3-1.7b"]))
    transforms = choose_transforms(ModelSettings(path="student"), config, LoraSettings(rank=8))
    layout = StreamedModel(config, torch.device("cpu"), ExecutionConfig(transforms=transforms)).layout
    job = taught_by("qwen3-4b", tokens=8192)
    job = replace(job, layout=layout, state_format=replace(job.state_format, frozen=job.teacher.frozen))
    roomy = make_plan(job, budgets(500, 500, on_gpu=False))
    for lacking in (1, 5):
        plan = make_plan(job, budgets(500, roomy.host_bytes / GIB - lacking, on_gpu=False))
        assert plan.fits and not plan.placement.frozen_in_files and plan.placement.pass_tokens == 8192


def test_small_steps_keep_the_teacher_on_a_gpu_that_has_room():
    plan = make_plan(taught_by("qwen3-32b", tokens=2048), budgets(139, 120), RATES)
    assert plan.fits and plan.placement.teacher.resident_layers == 64


@pytest.mark.parametrize("seed", range(8))
def test_the_teacher_is_allocated_as_planned(tmp_path, seed):
    device = open_device("cpu")[0]
    rng = random.Random(seed)
    _, job, placement = random_case(rng, device)
    other = random_case(rng, device)[0]
    model = StreamedModel(other.model.config, device.torch, replace(other.execution, only_generates=True))
    job = replace(job, teacher=TeacherShape(model.layout, FrozenForms(is_base=True)))
    place = TeacherPlacement(rng.randint(0, 2), rng.random() < 0.5, rng.choice([0, 5]), 0, rng.choice([0, 2]))
    plan = plan_of(job, budgets(80, 100), replace(placement, teacher=place))
    own = replace(plan, placement=job.teacher_placement(plan.placement))
    found = allocated_by(0, model, job.teacher_job, own, device, tmp_path)
    tiers = found["device"], found["host"] + found["shared"], found["disk"]
    planned = plan.device_memory, plan.host_memory, plan.disk_memory
    assert [tier.total() for tier in tiers] == [memory[TEACHER] for memory in planned]
    assert not any(tier[GRADIENTS] for tier in tiers)
