"""What the planner expects of FP8."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from transformers import AutoConfig

from megatrain_cli.core.capabilities import Kernel
from megatrain_cli.core.placement import Placement
from megatrain_cli.models.execution import ExecutionConfig
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.plan.buffer_list import device_buffers
from megatrain_cli.plan.cost.unmodelled import expected_cost, unmodelled_kinds
from scripts.benchmarks.shapes import SHAPES
from tests.plan.test_plan import H200, job_of

TOKENS = 16384


@cache
def job_in_fp8():
    config = AutoConfig.for_model(**vars(SHAPES["qwen2.5-7b"]))
    return job_of(layout=StreamedModel(config, torch.device("cpu"), ExecutionConfig(fp8=True)).layout)


def seconds_of_a_layer(job, kept_layers=0):
    cost = expected_cost(job, Placement(TOKENS, TOKENS, kept_layers=kept_layers, keeps_attention=True), H200, 0, TOKENS)
    return cost.forward_seconds + cost.backward_seconds


@pytest.mark.parametrize(("kept_layers", "measured"), [(0, 708 / 464), (28, 948 / 628)])
def test_a_layer_gains_about_what_one_did_on_an_h200(kept_layers, measured):
    """The measurements are of a plain compiled layer of this shape, with one scale a tensor."""
    gain = seconds_of_a_layer(job_of(), kept_layers) / seconds_of_a_layer(job_in_fp8(), kept_layers)
    assert gain == pytest.approx(measured, rel=0.1)


def test_the_emulation_is_slower_than_bf16_and_either_is_measured():
    job = job_in_fp8()
    emulated = replace(job, device=job.device.without(Kernel.FP8_MATMUL))
    assert seconds_of_a_layer(emulated) > seconds_of_a_layer(job_of())
    assert list(unmodelled_kinds(job).values()) == ["matmuls in FP8"] and not unmodelled_kinds(job_of())


def test_the_casts_take_two_bytes_for_each_weight_of_one_layer():
    plain, with_casts = (
        sum(buffer.byte_count for buffer in device_buffers(job, Placement(TOKENS, TOKENS)))
        for job in (job_of(), job_in_fp8())
    )
    assert with_casts - plain == pytest.approx(2 * job_of().layout.layer_size, rel=1e-3)
