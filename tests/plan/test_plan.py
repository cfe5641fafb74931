"""The planner and the FLOP count, on real shapes."""

import random
import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from megatrain_cli.core.capabilities import FP32_KERNELS, DeviceFeatures, Kernel
from megatrain_cli.core.placement import Placement
from megatrain_cli.core.rates import LinkRates
from megatrain_cli.core.state_format import FORMATS
from megatrain_cli.data.examples import Example
from megatrain_cli.data.packing import in_passes, pack
from megatrain_cli.hardware.device import open_device
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.plan import default_gpu
from megatrain_cli.plan.cost.compute import model_flops
from megatrain_cli.plan.disk_space import DiskJob, plan_disk
from megatrain_cli.plan.job import Budgets, Job, Workload
from megatrain_cli.plan.placing import plan_of
from megatrain_cli.plan.planner import make_plan
from megatrain_cli.plan.report import forecast
from megatrain_cli.plan.report.forecast import memory_shortage, pace_of, settings_that_fit, tokens_that_hide_streaming
from megatrain_cli.plan.report.wording import describe_placement, warn_of_small_steps
from megatrain_cli.recipe.schema import OutputSettings
from megatrain_cli.recipe.values import parse_size
from scripts.benchmarks.shapes import SHAPES

GIB = 2**30
H200 = default_gpu.RATES[2]


@cache
def layout_of(shape, **changes):
    return StreamedModel(AutoConfig.for_model(**vars(SHAPES[shape]) | changes), torch.device("cpu")).layout


def steps_of(tokens, row=2048):
    return Workload(tokens, 1, row, tokens, 10**9, 1.0, row, whole_rows=True)


def job_of(shape="qwen2.5-7b", tokens=65536, row=2048, **changes):
    job = Job(
        layout_of(shape), steps_of(tokens, row), 2, default_gpu.FEATURES, clipping=True, compiled=True, saves=True
    )
    return replace(job, **changes)


def budgets(device_gib, host_gib, on_gpu=True):
    return Budgets(on_gpu, int(device_gib * GIB), GIB // 2 * on_gpu, int(host_gib * GIB), GIB, cores=16)


def pace(job, limits, rates=H200, every=None, disk_gb_per_s=2.0):
    disk = DiskJob(OutputSettings(dir="run", checkpoint_every=every), range(1, 1001), 10**11, 10**10, 0, 0, 0, 2**50)
    return pace_of(job, limits, make_plan(job, limits, rates), rates, plan_disk(disk), disk_gb_per_s)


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


def test_what_leaves_the_gpu_as_its_budget_shrinks():
    job = job_of()
    roomy, tight, tighter = (make_plan(job, budgets(size, 500), H200).placement for size in (500, 24, 9))
    assert roomy.layers_saved_on_host == 0 and roomy.kept_layers == len(job.layout.layers)
    assert 0 < tight.resident_size(job.layout) < job.layout.size / 4 and tight.layers_saved_on_host > 0
    assert tighter.resident_size(job.layout) == 0
    assert roomy.micro_batch_tokens == tight.micro_batch_tokens > tighter.micro_batch_tokens


@pytest.mark.parametrize(
    ("shape", "layers", "changes", "placement", "measured_mib"),  # on an H200, by NVML
    [
        ("qwen2.5-7b", 28, {"workload": steps_of(32768)}, (32768, 8192, 4096, 28), 8797),
        ("qwen2.5-3b", 6, {"workload": steps_of(131072, 1024), "compiled": False}, (32768, 8192, 1024, 6), 6005),
    ],
)
def test_the_hole_that_the_forward_pass_leaves_is_counted(shape, layers, changes, placement, measured_mib):
    device = default_gpu.FEATURES.without(Kernel.MIXED_MATMUL)
    job = job_of(layout=layout_of(shape, num_hidden_layers=layers), device=device, **changes)
    limits = replace(budgets(10, 125), device_bytes_in_use=682 * 2**20)
    plan = plan_of(job, limits, Placement(*placement, 0, False, False))
    assert 0.9 * plan.device_bytes < measured_mib * 2**20 < plan.device_bytes


@pytest.mark.parametrize(("shape", "tokens"), [("qwen2.5-7b", 65536), ("qwen3-4b", 32768), ("qwen3-4b", 131072)])
def test_a_whole_card_keeps_most_layers_activations(shape, tokens):
    job = job_of(shape, tokens)
    placement = make_plan(job, budgets(139, 124), H200).placement
    assert placement.kept_layers > len(job.layout.layers) / 2
    assert make_plan(job, budgets(139, 124, on_gpu=False)).placement.kept_layers == 0


@pytest.mark.parametrize("host_gib", [70, 80, 90])
def test_what_is_kept_in_ram_leaves_a_tenth_of_it(host_gib):
    job, limits = job_of("qwen3-4b", 65536, row=16384), budgets(16, host_gib)
    plan = make_plan(job, limits, H200)
    assert plan.fits and plan.placement.layers_kept_on_host and plan.host_bytes < 0.9 * limits.host_bytes
    assert "attention's output on the host for" in describe_placement(job, plan)["activations"]


def test_spare_ram_keeps_attention_on_long_rows_and_a_projection_on_short_ones():
    long, short, limits = job_of("qwen3-4b", 65536, row=16384), job_of("qwen3-4b", 131072), budgets(16, 500)
    for job, attention in ((long, True), (short, False)):
        placement = make_plan(job, limits, H200).placement
        assert (placement.layers_kept_on_host > 30, placement.keeps_attention) == (True, attention)
    for change in ({"attention_dropout": True}, {"element_bytes": 4}, {"model_masks": True}):
        assert not make_plan(replace(long, **change), budgets(40, 500), H200).placement.keeps_attention
    assert not make_plan(short, limits, replace(H200, link=LinkRates(6, 6, 5))).placement.layers_kept_on_host


@pytest.mark.parametrize(("widest", "has_flash"), [(256, True), (128, True), (64, False), (0, False)])
def test_the_plan_counts_on_flash_attention_only_where_the_device_has_it(widest, has_flash):
    job = job_of("qwen3-4b", 65536, row=65536, device=replace(default_gpu.FEATURES, widest_flash_head=widest))
    plan = plan_of(job, budgets(80, 500), Placement(65536, 8192, 1024, 0, 0, False, False, longest_cut_row=65536))
    assert ("slow attention" not in describe_placement(job, plan)["in parts"]) == has_flash
    assert job.capabilities.can_keep_attention == has_flash


@pytest.mark.gpu
def test_a_gpu_with_bf16_has_the_features_that_profile_imagines():
    features = open_device("cuda")[0].features
    assert features == (
        default_gpu.FEATURES if features.native_bf16 else DeviceFeatures(is_gpu=True, kernels=FP32_KERNELS)
    )


def test_state_that_ram_cannot_hold_goes_to_the_gpu():
    job = job_of("qwen2.5-14b")
    assert not make_plan(job, budgets(60, 120)).fits
    plan = make_plan(job, budgets(139, 120), H200)
    assert plan.fits and plan.device_memory["weights and moments"] > 60 * GIB


def test_a_step_is_split_where_its_activations_fit_nowhere_or_to_keep_them():
    job = job_of(tokens=2**20)
    assert not job.splits_steps(make_plan(job, budgets(80, 500)).placement)
    fastest = make_plan(job, budgets(80, 500), H200)
    assert job.splits_steps(fastest.placement) and fastest.placement.kept_layers
    plan = make_plan(job, budgets(24, 128), H200)
    assert plan.fits and job.splits_steps(plan.placement)


@pytest.mark.parametrize(("tokens", "host_gib", "unclipped", "clipped"), [(32768, 500, 12, 14), (2**21, 128, 16, 16)])
def test_bytes_of_ram_a_parameter(tokens, host_gib, unclipped, clipped):
    for clipping, expected in ((False, unclipped), (True, clipped)):
        job = job_of(tokens=tokens, clipping=clipping)
        ram = make_plan(job, budgets(10, host_gib), H200).host_memory
        assert (ram["weights and moments"] + ram["gradients"]) / job.layout.parameters == pytest.approx(expected)


def test_a_refusal_says_by_how_much_and_what_would_fit():
    def shortage(job, *limits):
        return memory_shortage(job, budgets(*limits), make_plan(job, budgets(*limits)))

    ram = shortage(job_of(), 12, 100)
    assert re.fullmatch(
        r"This run needs 11\d\.\d GiB of RAM.*may take 100\.0 GiB, which is 1\d\.\d GiB too little\.", ram.text
    )
    assert ram.fixes[0].startswith("resources.host_memory=11") and ram.fixes[1] == "optimizer.max_grad_norm=null"
    assert "of GPU memory and may take 4.0 GiB" in shortage(job_of(), 4, 500).text
    assert shortage(job_of(tokens=2**17, row=2**17), 24, 500).fixes[1:] == [
        "train.batch_tokens=65536 data.max_length=65536"
    ]
    assert shortage(job_of(), 24, 500) is None


def test_compact_state_is_offered_before_the_disk_and_only_where_it_fits():
    def fixes(host_gib, *, resuming=False, **changes):
        job = job_of("qwen3-4b", tokens=2048, **changes)
        limits = budgets(12, host_gib)
        return memory_shortage(job, limits, make_plan(job, limits), resuming=resuming).fixes[1:]

    compact, disk = fixes(32)
    assert compact.startswith("optimizer.state=compact, which") and "no longer exactly" in compact
    assert disk.startswith("resources.disk_dir=")
    assert fixes(32, resuming=True) == [disk]
    assert fixes(18)[0].startswith("optimizer.max_grad_norm=null optimizer.state=compact, which")
    assert not any("compact" in fix for fix in fixes(10) + fixes(18, state_format=FORMATS["compact"]))


def test_a_resumed_run_is_offered_only_settings_that_it_may_change():
    job, limits = job_of(micro_batch_tokens=65536), budgets(12, 500)
    fresh, resumed = (memory_shortage(job, limits, make_plan(job, limits), resuming=on).fixes for on in (False, True))
    assert fresh[-1].startswith("train.batch_tokens") and resumed == fresh[:-1]
    assert "resources.micro_batch_tokens=auto" in resumed


@pytest.mark.parametrize("device_gib", [12, 24, 80])
def test_spare_memory_is_spent_up_to_a_margin_and_the_reserve(device_gib):
    job, limits = job_of(tokens=8192), budgets(device_gib, 500)
    assert make_plan(job, limits, H200).device_bytes <= 0.97 * limits.device_bytes
    plan = make_plan(job, replace(limits, device_reserve=2 * GIB), H200)
    assert plan.fits and plan.device_bytes - plan.device_memory["reserve"] < limits.device_bytes - 2 * GIB


@pytest.mark.parametrize("longest", [700, 2000, 2048, 5000])
@pytest.mark.parametrize("device_gib", [11, 16])
def test_ragged_rows_fill_their_passes(longest, device_gib):
    lengths = np.random.default_rng(0).integers(20, longest, size=2**21 // longest)
    tokens = int(lengths.sum())
    placement = make_plan(job_of(tokens=tokens, row=longest), budgets(device_gib, 120), H200).placement
    examples = [Example(ids := np.ones(length, np.int32), ids) for length in lengths]
    passes = list(in_passes(pack(examples, placement.micro_batch_tokens, longest, True), placement.pass_tokens))
    assert 1 < len(passes) <= 1 + 1.03 * tokens / placement.pass_tokens


def random_case(rng):
    shape = rng.choice(["llama-3.2-1b", "qwen3-4b", "qwen2.5-7b", "tiny"])
    row = rng.choice([2, 300, 2048, 20_000])
    job = job_of(
        shape,
        row + rng.randint(0, rng.choice([row, 400_000])),
        row,
        element_bytes=rng.choice([2, 2, 4]),
        clipping=rng.random() < 0.7,
        compiled=rng.random() < 0.5,
        eager_attention=rng.random() < 0.1,
        micro_batch_tokens=rng.choice([None, None, None, rng.randint(1, 30_000)]),
        why_not_chunked=None if rng.random() < 0.3 else "of chance",
        shards_vocabulary=rng.random() < 0.3,
    )
    state_gib = 14 * job.layout.size / GIB
    limits = budgets(2 ** rng.uniform(0.5, 7), 3 + state_gib * rng.uniform(0.5, 1.6), on_gpu=rng.random() < 0.8)
    limits = replace(limits, disk_bytes=int(GIB * state_gib * rng.choice([0, 0, 0, 0, rng.random()])))
    link = LinkRates(*(rate * rng.uniform(0.05, 1) for rate in (50, 50)), duplex_gb_per_s=rng.uniform(2, 40))
    rates = replace(
        H200, link=link, matmul_tflops=rng.uniform(30, 900), optimizer_gparams_per_second=rng.uniform(0.5, 9)
    )
    return job, limits, rates if limits.on_gpu else None


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_plan_keeps_to_its_budgets_and_more_memory_never_refuses(seed):
    rng = random.Random(seed)
    fitted = 0
    for _ in range(40):
        job, limits, rates = random_case(rng)
        plan = make_plan(job, limits, rates)
        assert plan.fits == make_plan(job, limits).fits, "the rates must not decide it"
        assert not plan.fits or (plan.device_bytes <= limits.device_bytes and plan.host_bytes <= limits.host_bytes)
        placement, load = plan.placement, job.workload
        assert plan.disk_bytes <= limits.disk_bytes
        assert max(load.longest_example, placement.micro_batch_tokens) <= placement.pass_tokens <= load.most_tokens
        assert (
            (load.longest_example > placement.micro_batch_tokens)
            == bool(placement.longest_cut_row)
            <= job.chunks_sequences
        )
        fitted += plan.fits
        # From the very least that this plan needs, whether or not it fitted.
        least = replace(limits, device_bytes=plan.device_bytes, host_bytes=plan.host_bytes)
        for more_device, more_host in [(0, 0), *((2 ** rng.randint(0, 37), 2 ** rng.randint(0, 37)) for _ in range(2))]:
            assert make_plan(job, replace(least, device_bytes=least.device_bytes + more_device)).fits
            assert make_plan(job, replace(least, host_bytes=least.host_bytes + more_host)).fits
    assert 8 < fitted < 36


def test_no_placement_fits_where_the_planner_finds_none():
    rng = random.Random(0)
    refused = 0
    while refused < 15:
        job, limits, _ = random_case(rng)
        closest = make_plan(job, limits)
        if closest.fits:
            continue
        refused += 1
        depth = len(job.layout.layers)
        for _ in range(200):
            other = replace(
                closest.placement,
                layers_saved_on_host=rng.randint(0, depth),
                resident_layers=rng.randint(0, depth) * limits.on_gpu,
            )
            assert not plan_of(job, limits, other).fits


def with_settings(job, limits, settings):
    for key, value in (setting.split("=") for setting in settings.split()):
        if key in ("resources.device_memory", "resources.host_memory"):
            limits = replace(limits, **{key.removeprefix("resources.").replace("memory", "bytes"): parse_size(value)})
        elif key == "train.batch_tokens":
            job = replace(
                job, workload=steps_of(max(int(value), job.workload.longest_example), job.workload.longest_example)
            )
        elif key == "data.max_length":
            job = replace(job, workload=steps_of(int(value), int(value)))
        else:
            change = {
                "optimizer.max_grad_norm=null": {"clipping": False},
                "resources.micro_batch_tokens=auto": {"micro_batch_tokens": None},
                "model.attention=auto": {"eager_attention": False},
                "train.precision=bf16": {"element_bytes": 2},
            }
            job = replace(job, **change[f"{key}={value}"])
    return job, limits


def test_every_suggested_setting_fits():
    rng = random.Random(1)
    suggested = set()
    for _ in range(60):
        job, limits, _ = random_case(rng)
        closest = make_plan(job, limits)
        for settings in [] if closest.fits else settings_that_fit(job, limits, closest):
            assert make_plan(*with_settings(job, limits, settings)).fits, settings
            suggested |= {setting.partition("=")[0] for setting in settings.split()}
    assert len(suggested) >= 6


@pytest.mark.slow
def test_each_bottleneck():
    limits = budgets(12, 500)
    narrow = replace(H200, link=LinkRates(3, 3, 2.5))
    assert pace(job_of(tokens=131072), limits).bottleneck == "compute"
    assert pace(job_of(tokens=16384), limits).bottleneck == "host optimizer"
    assert pace(job_of(), limits, narrow).bottleneck == "link"
    assert pace(job_of(), limits, every=2).bottleneck == "disk"
    assert pace(job_of(), limits, narrow).link_headroom < 1 < pace(job_of(), limits).link_headroom


@pytest.mark.slow
def test_a_run_takes_its_steps_and_its_saving():
    job, limits = job_of(), budgets(24, 500)
    step = pace(job, limits).step.seconds
    assert pace(job, limits).run_seconds == pytest.approx(1000 * step + 5)
    assert pace(job, limits, every=250).run_seconds == pytest.approx(1000 * step + 3 * (50 - step) + 50 + 5)
    assert pace(job, limits, every="auto").disk_wait < 0.05 * step


@pytest.mark.slow
def test_the_step_size_in_the_warning_ends_it():
    job, limits = job_of(tokens=8192), budgets(12, 500)
    tokens = tokens_that_hide_streaming(job, limits, H200)
    assert f"train.batch_tokens={tokens} " in warn_of_small_steps(job, pace(job, limits))
    for size, warns in ((tokens, False), (tokens // 2, True)):
        assert bool(warn_of_small_steps(job_of(tokens=size), pace(job_of(tokens=size), limits))) == warns
    short = replace(job, workload=replace(job.workload, epoch_tokens=8192))
    assert "more than the data has" in warn_of_small_steps(short, pace(short, limits))
    slow = replace(H200, link=LinkRates(0.5, 0.5, 0.4))
    assert "No step that fits" in warn_of_small_steps(job, pace(job, limits, slow))


def test_a_run_that_hardly_waits_starts_without_searching_for_a_larger_step(monkeypatch):
    searches = []
    monkeypatch.setattr(forecast, "tokens_that_hide_streaming", lambda *_: searches.append(1) or 4096)
    job = job_of(tokens=2**18)
    found = pace(job, budgets(24, 200))
    assert warn_of_small_steps(job, found) is None and not searches
    assert found.hiding_tokens == found.hiding_tokens == 4096 and len(searches) == 1
