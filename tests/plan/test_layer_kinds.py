"""The cost model's kinds of layer: what is read off a model, and what follows for time, memory and the FLOP count."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, DynamicCache

from megatrain_cli.core.capabilities import Kernel
from megatrain_cli.core.layer_kind import Experts, Recurrence, Rule
from megatrain_cli.core.placement import Placement
from megatrain_cli.data.steps import short_lengths
from megatrain_cli.models.build import build
from megatrain_cli.models.execution import ExecutionConfig
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.plan import default_gpu
from megatrain_cli.plan.cost.compute import model_flops, work_of
from megatrain_cli.plan.cost.fp8 import cast_bytes
from megatrain_cli.plan.cost.layer_memory import layer_bytes
from megatrain_cli.plan.cost.layer_time import Speeds, experts_seconds, layer_seconds
from megatrain_cli.plan.cost.step_time import step_time
from megatrain_cli.plan.generation.padded import padded_batch_of
from megatrain_cli.plan.job import DecodeConfig, Decoder
from megatrain_cli.plan.planner import batch_sizes, make_plan
from scripts.benchmarks.shapes import Chats, draw_lengths, shape_of
from tests.plan.test_plan import H200, budgets, job_of, layout_of, steps_of
from tests.support import families

SMALL = families.TOKENS | {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
HYBRIDS = {
    "nemotron_h": SMALL
    | {
        "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
        "head_dim": 16,
        "intermediate_size": 96,
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 32,
        "n_groups": 2,
        "n_routed_experts": 12,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 24,
        "moe_shared_expert_intermediate_size": 48,
    },
    "jamba": SMALL
    | {
        "num_hidden_layers": 2,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "intermediate_size": 96,
        "num_experts": 1,
        "num_experts_per_tok": 1,
    },
    "falcon_h1": SMALL
    | {
        "num_hidden_layers": 2,
        "intermediate_size": 96,
        "mamba_d_ssm": 128,
        "mamba_n_heads": 8,
        "mamba_d_head": 16,
        "mamba_d_state": 32,
    },
    "kimi_linear": SMALL
    | {
        "num_hidden_layers": 2,
        "num_key_value_heads": 4,
        "layer_types": ["linear_attention", "full_attention"],
        "mlp_layer_types": ["dense", "dense"],
        "intermediate_size": 96,
        "linear_num_heads": 4,
        "linear_head_dim": 32,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 8,
        "v_head_dim": 16,
    },
}


def config_of(name):
    return AutoConfig.for_model(name, **HYBRIDS[name]) if name in HYBRIDS else families.config_of(name)


@cache
def tiny_layout(name):
    return StreamedModel(config_of(name), torch.device("cpu")).layout


@cache
def default_layout(model_type, **changes):
    return StreamedModel(AutoConfig.for_model(model_type, **changes), torch.device("cpu")).layout


def test_nemotron_h_has_layers_of_one_part():
    mamba, mixture, attention, dense = tiny_layout("nemotron_h").kinds
    assert mamba.recurrence == Recurrence(Rule.MAMBA2, heads=8, key_size=32, value_size=16, key_heads=2)
    assert mixture.experts == Experts(12, 3, True, outer=64, up=24, inner=24, size=2 * 64 * 24, trained_size=3072)
    assert [kind.window for kind in (mamba, mixture, attention, dense)] == [0, 0, None, 0]
    assert [kind.feed_forward for kind in (mamba, mixture, attention, dense)] == [0, 48, 0, 96]
    assert {(kind.blocks, kind.unknown) for kind in (mamba, mixture, attention, dense)} == {(1, None)}


@pytest.mark.parametrize(
    ("name", "first", "attending"),
    [
        ("qwen3_5_moe", "the delta rule and 3 of 12 experts", 1),
        ("kimi_linear", "the delta rule with a decay for each channel and a dense block", 1),
        ("jamba", "Mamba-1 and a dense block", 1),
        ("falcon_h1", "attention and Mamba-2 and a dense block", 2),
        ("lfm2", "a convolution and a dense block", 1),
        ("gpt_oss", "attention in a window of 8 and 3 of 12 experts", 3),
    ],
)
def test_the_kinds_of_each_family(name, first, attending):
    kinds = tiny_layout(name).kinds
    assert str(kinds[0]) == first
    assert sum(kind.attention is not None for kind in kinds) == attending
    assert not any(kind.unknown for kind in kinds)


@pytest.mark.parametrize("name", ["qwen3_5_moe", "nemotron_h", "jamba", "kimi_linear", "lfm2", "gpt_oss"])
def test_the_flop_count_has_the_matmuls_that_transformers_runs_on_weights(name):
    layout = tiny_layout(name)
    model = build(config_of(name))
    families.randomise(model)
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(5, 15)[None], use_cache=False)
    counts = counter.get_flop_counts()["Global"]
    # Attention and the recurrences multiply in batches.
    on_weights = counts[torch.ops.aten.mm] + counts.get(torch.ops.aten.addmm, 0)
    scores = sum(kind.attention.query for kind in layout.kinds if kind.attention)
    assert model_flops(layout, [1] * 10) - 6 * 10 * scores == 3 * on_weights
    assert scores == 64 * (3 if name == "gpt_oss" else 1)


def test_streams_that_lie_end_to_end_do_not_widen_the_head():
    layout = default_layout("qwen4_text", num_hidden_layers=1)
    (head,) = (table for table in layout.tables if table.is_head)
    assert head.width == layout.hidden_size < layout.widths.state
    assert layout.kinds[0].unknown == "a hidden state of several streams"


def test_what_has_no_heads_earns_nothing_for_attention():
    layout = default_layout("rwkv", num_hidden_layers=2)
    assert model_flops(layout, [100]) == model_flops(layout, [50, 50])


@pytest.mark.parametrize("name", ["qwen3.5-4b", "qwen3.5-35b-a3b", "gpt-oss-20b", "nemotron-h"])
def test_the_flop_count_is_the_benchmarks(name):
    shape = shape_of(name, 8)
    layout = StreamedModel(AutoConfig.for_model(**vars(shape)), torch.device("cpu")).layout
    assert model_flops(layout, [90, 2048]) == shape.flops([90, 2048])


@pytest.mark.parametrize("name", ["qwen3_5", "nemotron_h", "jamba", "falcon_h1", "kimi_linear", "lfm2"])
def test_the_planned_caches_hold_the_real_ones_with_little_to_spare(name):
    config = config_of(name)
    cache = DynamicCache(config=config)
    model = build(config).eval()
    families.randomise(model)
    with torch.no_grad():
        model(torch.full((8, 12), 7), cache=cache, use_cache=True)
    decoder = Decoder(tiny_layout(name), 4, DecodeConfig("sdpa", cached=True, padding=True), 2, group_tokens=4096)
    planned = padded_batch_of(decoder, [10] * 8, range(8), 2**40).cache_bytes
    for layer, kind, (size,) in zip(cache.layers, decoder.layout.kinds, planned, strict=True):
        holders = [vars(layer), *(value for value in vars(layer).values() if isinstance(value, dict))]
        real = sum(value.nbytes for holder in holders for value in holder.values() if torch.is_tensor(value))
        assert real <= size
        if kind.convolved:
            assert size <= 1.01 * real + 4096


@cache
def benchmark_job(name, chats):
    layout = StreamedModel(AutoConfig.for_model(**vars(shape_of(name, 4))), torch.device("cpu")).layout
    lengths = draw_lengths(np.random.default_rng(0), Chats() if chats else (2048, 2048), 65536)
    rows = {"example_length": np.square(lengths).sum() / lengths.sum(), "short_lengths": short_lengths(lengths)}
    return job_of(layout=layout, workload=replace(steps_of(65536), whole_rows=not chats, **rows))


@pytest.mark.parametrize(
    (
        "name",
        "chats",
        "layer",
        "micro_batch",
        "nanoseconds",
        "kib",
    ),  # for a token, on an H200, by the layers' benchmark
    [
        ("qwen3-30b-a3b", False, 0, 32768, 1051, 109),
        ("qwen3-30b-a3b", False, 0, 8192, 1416, 119),
        ("qwen3-30b-a3b", True, 0, 32768, 1082, 112),
        ("qwen3.5-35b-a3b", True, 0, 32768, 1399, 226),
        ("qwen3.5-35b-a3b", True, 0, 8192, 2105, 226),
        ("qwen3.5-35b-a3b", True, 3, 32768, 1152, 132),
        ("gpt-oss-20b", False, 0, 32768, 1957, 163),
        ("gpt-oss-20b", False, 1, 32768, 2074, 163),
        ("qwen3.5-4b", True, 0, 16384, 1858, 187),  # with 32 for the o_proj that was kept
        ("nemotron-h", True, 0, 16384, 2207, 427),
    ],
)
def test_the_model_agrees_with_measured_layers(name, chats, layer, micro_batch, nanoseconds, kib):
    job = benchmark_job(name, chats)
    kind = job.layout.kinds[layer]
    rates = replace(H200, launch_seconds=8e-6 if "35b" in name else 10.9e-6)  # as each of those runs found it
    seconds = layer_seconds(job, kind, rates, 8 * micro_batch, micro_batch)
    total = max(seconds.forward, seconds.forward_launches) + max(seconds.backward, seconds.backward_launches)
    assert total / (8 * micro_batch) == pytest.approx(nanoseconds / 1e9, rel=0.1)
    assert kib <= layer_bytes(job, kind, micro_batch).backward / micro_batch / 1024 < 1.15 * kib


def test_fp8_speeds_up_experts_only_with_their_kernel_and_its_casts_take_memory():
    plain = benchmark_job("qwen3-30b-a3b", False)
    config = AutoConfig.for_model(**vars(shape_of("qwen3-30b-a3b", 1)))
    in_fp8 = replace(plain, layout=StreamedModel(config, torch.device("cpu"), ExecutionConfig(fp8=True)).layout)
    emulated = replace(in_fp8, device=plain.device.without(Kernel.EXPERTS))
    kind = plain.layout.kinds[0]
    jobs = in_fp8, plain, emulated
    fast, usual, slow = (sum(experts_seconds(job, kind, kind.experts, Speeds.of(H200), 32768, 1)) for job in jobs)
    assert usual / 1.75 < fast < usual < slow
    added = layer_bytes(in_fp8, kind, 32768).backward - layer_bytes(plain, kind, 32768).backward
    assert added > cast_bytes(in_fp8, kind, 32768) + 8 * 32768 * 1024  # a row's gradient has codes too


def test_a_hybrids_time_is_the_sum_of_its_layers():
    def job_with(interval):
        return job_of(layout=default_layout("qwen3_5_text", num_hidden_layers=4, full_attention_interval=interval))

    hybrid, attending, linear = job_with(4), job_with(1), job_with(5)
    placement = Placement(65536, 16384, 1024)
    mixed, of_attention, of_linear = (work_of(job, placement, H200, 65536) for job in (hybrid, attending, linear))
    assert of_attention.backward != pytest.approx(of_linear.backward, rel=0.01)
    assert 4 * mixed.forward == pytest.approx(of_attention.forward + 3 * of_linear.forward)
    assert 4 * mixed.backward == pytest.approx(of_attention.backward + 3 * of_linear.backward)


def test_a_rule_without_its_kernel_is_slower_and_larger():
    fast = job_of(layout=default_layout("qwen3_5_text", num_hidden_layers=4, full_attention_interval=4))
    plain = replace(fast, device=replace(default_gpu.FEATURES, kernels=frozenset()))
    linear, _, _, attention = fast.layout.kinds
    assert layer_seconds(plain, linear, H200, 8192, 8192) > layer_seconds(fast, linear, H200, 8192, 8192)
    assert layer_bytes(plain, linear, 2048).backward > layer_bytes(fast, linear, 2048).backward
    assert layer_bytes(plain, attention, 8192) == layer_bytes(fast, attention, 8192)


def test_sinks_run_the_fused_kernels_only_where_the_device_has_them():
    fused = job_of(layout=default_layout("gpt_oss", num_hidden_layers=2), compiled=False)
    plain = replace(fused, element_bytes=4)
    assert fused.capabilities.can_keep_attention and not fused.keeps_attention_scores
    assert plain.keeps_attention_scores and not plain.capabilities.can_keep_attention


def test_short_examples_take_more_states():
    assert short_lengths(np.array([10] * 10 + [100]))[:3] == pytest.approx((200 / 11, 10, 10))
    job = job_of(layout=default_layout("qwen3_5_text", num_hidden_layers=4, full_attention_interval=4))
    short = replace(job, workload=replace(job.workload, short_lengths=(400.0, 200.0, 8.0)))
    linear = job.layout.kinds[0]
    assert layer_bytes(short, linear, 8192).backward > 1.2 * layer_bytes(job, linear, 8192).backward


def test_a_mixture_gets_larger_micro_batches_where_memory_allows():
    job = job_of(layout=layout_of("qwen3-30b-a3b", num_hidden_layers=4), workload=steps_of(131072))
    roomy, tight = (make_plan(job, budgets(size, 500), H200).placement for size in (60, 12))
    assert roomy.micro_batch_tokens == 65536 > tight.micro_batch_tokens
    assert batch_sizes(job_of(), budgets(60, 500), 65536, 0)[0] == (16384, 8192)


def test_no_tensor_of_a_mixture_passes_32_bit_indices():
    job = job_of(layout=default_layout("deepseek_v3", num_hidden_layers=4), workload=steps_of(131072))
    assert batch_sizes(job, budgets(139, 500), 131072, 0)[0][0] == 32768  # 8 experts of 7,168 values each


def test_a_last_small_micro_batch_costs_a_mixture_more_than_its_tokens():
    job = job_of(layout=layout_of("qwen3-30b-a3b", num_hidden_layers=4))
    full, one_more = (layer_seconds(job, job.layout.kinds[0], H200, tokens, 16384) for tokens in (16384, 16385))
    assert one_more.backward > 1.05 * full.backward


def test_resident_layers_save_the_update_of_their_own_size():
    job = job_of(layout=default_layout("deepseek_v3", num_hidden_layers=4), workload=steps_of(16384))
    streamed, dense_resident = (
        step_time(job, Placement(16384, 16384, 1024, resident_layers=count), H200).seconds for count in (0, 3)
    )
    share = job.layout.size_before[3] / job.layout.size
    assert 1 - dense_resident / streamed == pytest.approx(share, abs=0.05)
