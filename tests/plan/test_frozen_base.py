"""Plans for a base that stays packed, or in its files, at the sizes of real models."""

from dataclasses import replace
from functools import cache
from itertools import count
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

from megatrain_cli.core.frozen import FrozenForms
from megatrain_cli.core.state_format import DEFAULT_FORMAT
from megatrain_cli.errors import DoesNotFitError
from megatrain_cli.generation.generator import DecodingModel
from megatrain_cli.hardware.device import Device
from megatrain_cli.models.execution import ExecutionConfig
from megatrain_cli.models.lora.transform import Lora
from megatrain_cli.models.quantized.expected import expected_packings
from megatrain_cli.models.quantized.schemes import parse_scheme
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.plan.cost.memory import bytes_in_files
from megatrain_cli.plan.cost.step_time import step_time
from megatrain_cli.plan.generation.placement import plan_generation
from megatrain_cli.plan.job import DecodeConfig, Decoder
from megatrain_cli.plan.planner import make_plan, may_read_files
from megatrain_cli.plan.report.wording import describe_placement
from megatrain_cli.probes import disk
from tests.plan.test_expert_groups import with_groups
from tests.plan.test_plan import GIB, H200, budgets
from tests.support.quantized_models import FORMATS

GPT_OSS = AutoConfig.for_model("gpt_oss")  # whose defaults are those of gpt-oss-120b
MXFP4 = parse_scheme(FORMATS["mxfp4"].config["quantization_config"], {})


def forms_of(streamed_model):
    layout = streamed_model.layout
    packings = expected_packings(streamed_model.model, layout, MXFP4)
    return FrozenForms(packings, is_base=True, has_files=True)


@cache
def lora_job():
    model = StreamedModel(GPT_OSS, torch.device("cpu"), ExecutionConfig(transforms=(Lora(32, 32.0),)))
    return with_groups(model.layout, state_format=replace(DEFAULT_FORMAT, frozen=forms_of(model)))


@pytest.mark.slow
def test_gpt_oss_120b_trains_on_24_gib_with_as_little_in_its_files_as_ram_allows():
    job = lora_job()
    rates = replace(H200, files_gb_per_s=3.0)
    assert 65e9 < sum(map(job.frozen_bytes, job.layout.units)) < 65.5e9  # as published
    roomy, short = (make_plan(job, budgets(24, host_gib), rates, roughly=True) for host_gib in (128, 64))
    assert roomy.fits and not roomy.placement.frozen_in_files and not job.splits_steps(roomy.placement)
    assert short.fits and not short.disk_bytes and 0 < short.placement.frozen_in_files < len(job.layout.layers)
    a_layer = job.frozen_bytes(job.layout.layers[0])
    assert short.host_bytes + a_layer > 0.95 * 64 * GIB
    assert "read from the model's files" in describe_placement(job, short)["state"]

    slow, slower = (step_time(job, short.placement, replace(H200, files_gb_per_s=rate)) for rate in (1.0, 0.5))
    assert slower.disk_wait - slow.disk_wait == pytest.approx(slow.disk_traffic.read / 1e9)
    assert slow.disk_traffic.read > 1.9 * bytes_in_files(job, short.placement) and not slow.disk_traffic.written
    without_files = replace(job.state_format, frozen=replace(job.state_format.frozen, has_files=False))
    assert not make_plan(replace(job, state_format=without_files), budgets(24, 64)).fits


@pytest.mark.slow
def test_a_base_that_only_just_fits_streams_if_its_files_are_fast_enough():
    job = lora_job()
    limits = budgets(24, 88)
    slow, fast = (make_plan(job, limits, replace(H200, files_gb_per_s=rate), roughly=True) for rate in (0.05, 12.0))
    assert may_read_files(job, limits, slow) and not may_read_files(job, budgets(24, 512), slow)
    assert slow.fits and not slow.placement.frozen_in_files and job.splits_steps(slow.placement)
    assert fast.fits and fast.placement.frozen_in_files and fast.placement.pass_tokens > slow.placement.pass_tokens


def test_the_files_rate_is_that_of_the_largest(tmp_path, monkeypatch):
    assert disk.source_gb_per_s(tmp_path) is None
    (tmp_path / "small.safetensors").write_bytes(bytes(10))
    (tmp_path / "large.safetensors").write_bytes(bytes(5000))
    clock = count()
    monkeypatch.setattr(disk, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    assert disk.source_gb_per_s(tmp_path) == 5000 / 1e9


@pytest.mark.slow
def test_generate_leaves_in_the_files_what_memory_has_no_room_for():
    way = DecodeConfig("eager", True, True, shards_experts=True)
    model = DecodingModel(GPT_OSS, way, Device())
    job = Decoder(model.layout, 2, way, 64, 4096, forms_of(model))
    assert not plan_generation(job, [100], budgets(24, 64)).in_files
    # With all of it on the device, each token still writes 229 GB of decoded experts, or takes their groups in turn.
    assert plan_generation(job, [100], budgets(139, 64)).seconds(100, H200) / 64 > 229 / 4800
    plan = plan_generation(job, [100], budgets(12, 32))
    in_ram = job.weight_bytes(set(job.layout.units) - {*plan.resident, *plan.in_files})
    assert plan.in_files and not plan.on_disk and 24 * GIB < in_ram < 30 * GIB
    on_device = job.weight_bytes(plan.resident) + sum(buffer.byte_count for buffer in plan.buffers)
    assert on_device + plan.decode_batches[0].device_bytes < 11 * GIB
    with pytest.raises(DoesNotFitError):
        plan_generation(replace(job, frozen=replace(job.frozen, has_files=False)), [100], budgets(12, 32))
