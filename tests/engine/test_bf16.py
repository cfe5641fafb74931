"""bf16 arithmetic: as close to fp32 as autocast is, on weights that stay true fp32."""

import math
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch._dynamo.utils import counters
from transformers.models.gemma4.modeling_gemma4 import Gemma4RMSNorm

from megatrain_cli.events import TrainingEnded, TrainingStarted
from megatrain_cli.hardware.compiler import TOKEN_BLOCK, Compiler, vary
from megatrain_cli.hardware.device import open_device
from tests.support import families
from tests.support.oracle import train_plainly
from tests.support.tiny import edit_tensors, in_steps, optimizer_keys, random_rows, save_model, train

WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.04, "vocab_size": 512}
# With so large an eps, an update is close to linear in the gradient, and shows the gradient's error.
OPTIMIZER = {"lr": 1e-3, "eps": 1e-2, "weight_decay": 0.0, "max_grad_norm": 0.5}


def distances(run, exact):
    weights = sum((run.weights[name] - weight).double().square().sum() for name, weight in exact.weights.items())
    return {
        "weights": weights.sqrt().item(),
        "losses": math.dist(run.losses, exact.losses),
        "norms": math.dist(run.norms, exact.norms),
    }


def assert_as_close_as_autocast(tmp_path, model, rows, device, settings, bounds=None, **placement):
    """Needs a few dozen steps: the error of a single loss is a matter of luck."""
    steps = in_steps(rows, 2)
    exact = train_plainly(model, steps, **OPTIMIZER, device=device)
    autocast = distances(train_plainly(model, steps, **OPTIMIZER, device=device, autocast=True), exact)
    settings |= {"train.precision": "bf16", "train.batch_size": 2, "resources.device": device}
    settings |= {"train.max_steps": len(steps)}
    outcome = train(tmp_path, model, rows, settings | optimizer_keys(OPTIMIZER), saved_on_host=3, **placement)
    ours = distances(outcome, exact)
    ratios = {name: round(ours[name] / autocast[name], 2) for name in ours}
    print(f"distance from fp32, over autocast's: {ratios}")
    assert all(0.1 < ratio < (bounds or {}).get(name, 2) for name, ratio in ratios.items()), ratios


@pytest.mark.slow
@pytest.mark.parametrize("kept", [{}, {"kept_layers": 12, "layers_kept_on_host": 12}], ids=["recomputed", "kept"])
def test_eager_on_a_deep_model(tmp_path, device, kept):
    model = save_model(tmp_path / "model", "qwen3", dtype=torch.bfloat16, num_hidden_layers=24, initializer_range=0.04)
    assert_as_close_as_autocast(tmp_path, model, random_rows(48, shortest=16), device, {}, **kept)


@pytest.mark.slow
@pytest.mark.parametrize("query_channels", [[15, 47], [0, 1, 2, 32, 33, 34]], ids=["large-scores", "sharp"])
def test_kept_attention_with_a_large_key_bias(tmp_path, device, query_channels):
    """Such keys magnify any difference between what the forward attended with and what its backward is given."""

    def enlarge(tensors):
        tensors["model.layers.3.self_attn.q_proj.bias"][query_channels] = 10
        tensors["model.layers.3.self_attn.k_proj.bias"][query_channels[:-3]] = 30
        tensors["model.layers.3.self_attn.k_proj.bias"][15] = 400

    shape = {"hidden_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "use_sliding_window": False}
    slow_rotation = {"rope_type": "default", "rope_theta": 1e6}
    model = save_model(tmp_path / "model", "qwen2", dtype=torch.bfloat16, **shape, rope_parameters=slow_rotation)
    edit_tensors(model, enlarge)
    assert_as_close_as_autocast(tmp_path, model, random_rows(48, 48, 48), device, {}, ERRATIC, layers_kept_on_host=5)


@pytest.mark.parametrize(
    "placement",
    [{"pass_tokens": 24}, {"pass_tokens": 24, "resident_layers": 3, "resident_embedding": True}],
    ids=["passes", "residents"],
)
def test_a_placement_adds_no_rounding(tmp_path, device, placement):
    """A sum that crossed between passes in bf16, or a gradient that stayed unrounded, would show here."""
    model = save_model(tmp_path / "model", dtype=torch.bfloat16)
    settings = {"train.precision": "bf16", "resources.device": device, "resources.micro_batch_tokens": 24}
    settings |= {"train.batch_size": 16, "model.attention": "eager"}
    settings |= optimizer_keys(OPTIMIZER | {"max_grad_norm": 1e3})
    # A row to each micro-batch and to each of the head's chunks, however the step is split.
    rows = [{"input_ids": row["input_ids"]} for row in random_rows(16, shortest=24)]
    plain = train(tmp_path / "plain", model, rows, settings, head_chunk_tokens=23)
    placed = train(tmp_path / "placed", model, rows, settings, head_chunk_tokens=23, **placement)
    differences = torch.cat([(placed.weights[name] - weight).flatten() for name, weight in plain.weights.items()])
    assert (differences != 0).float().mean() < 0.02
    assert placed.norms == pytest.approx(plain.norms, rel=1e-6)


@pytest.mark.gpu_tier
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "changes", "shortest"),
    [
        ("llama", {"num_hidden_layers": 24}, 384),
        ("qwen2", {"num_hidden_layers": 24, "use_sliding_window": False}, 40),
        ("qwen3", {"sliding_window": 100, "max_window_layers": 0, "tie_word_embeddings": True}, 40),
    ],
    ids=["whole-rows", "packed", "packed-windowed-tied"],
)
def test_compiled_with_the_fast_attention_kernels(tmp_path, family, changes, shortest):
    model = save_model(tmp_path / "model", family, dtype=torch.bfloat16, **WIDE, **changes)
    rows = random_rows(48, shortest, 384, vocabulary=512)
    settings = {"resources.compile": True, "resources.micro_batch_tokens": 768}
    torch.compiler.reset()
    counters.clear()
    placement = {"resident_layers": 2, "kept_layers": 1, "layers_kept_on_host": 3, "keeps_attention": family != "qwen2"}
    assert_as_close_as_autocast(tmp_path, model, rows, "cuda", settings, **placement)
    # The probe, the head, the update, and a forward and a recompute for each way of keeping, whatever the lengths.
    assert counters["stats"]["unique_graphs"] == 9


# With routers, or attention as sharp as these have, one step's luck can decide the losses' and the norms' distance.
ERRATIC = {"weights": 1.6, "losses": 4, "norms": 4}
KINDS = {
    "soft-cap": "gemma2",
    "sinks-and-experts": "gpt_oss",
    "latent": "deepseek_v3",
    "chunked": "llama4",
    "linear": "qwen3_5",
    "convolution": "lfm2",
    "its-own": "falcon",
    "shared-keys": "gemma4",
    "streams": "gemma3n",
    "learned-positions": "gpt2",
    "experts": "qwen3_moe",
}


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_compiled_for_each_kind_of_attention(tmp_path, kind):
    """The windows are 8 tokens, and the rows reach over several of a kernel's blocks."""
    model = families.save(KINDS[kind], tmp_path / "model")
    rows = random_rows(48, 100, 300)
    if kind in ("latent", "soft-cap"):  # whole rows take another path, with graphs of its own
        rows[:12] = random_rows(12, 300, 300)
    settings = {"resources.compile": True, "resources.micro_batch_tokens": 600}
    torch.compiler.reset()
    counters.clear()
    assert_as_close_as_autocast(tmp_path, model, rows, "cuda", settings, ERRATIC, kept_layers=99)
    print(f"{kind}: {counters['stats']['unique_graphs']} graphs, {sum(counters['graph_break'].values())} breaks")
    assert counters["stats"]["unique_graphs"] < 24, "the rows come in 24 sizes, and must not each be compiled"


@pytest.mark.gpu_tier
@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [10_001, 10_000 + TOKEN_BLOCK])
def test_a_compiled_norm_reads_no_token_past_the_last(tokens):
    torch.manual_seed(0)
    norm, values = Gemma4RMSNorm(128).cuda(), torch.randn(1, tokens, 5, 128, device="cuda", requires_grad=True)
    grad_output, inputs = torch.randn_like(values), [values, norm.weight]
    expected = torch.autograd.grad(norm(values), inputs, grad_output)
    compiler, in_blocks = Compiler(open_device("cuda")[0], True, print), tokens % TOKEN_BLOCK == 0
    output = compiler.run(Gemma4RMSNorm.forward, lambda forward: forward(norm, vary(values, 1)), in_blocks=in_blocks)
    torch.testing.assert_close(torch.autograd.grad(output, inputs, grad_output), expected, rtol=1e-3, atol=1e-2)


@pytest.mark.gpu_tier
def test_an_experts_bias_sums_thousands_of_tokens(tmp_path, device):
    """In bf16, a sum stops growing once it is 256 times its terms. With few kinds of token, the terms do not cancel."""
    model, rows = families.save("gpt_oss", tmp_path / "model"), random_rows(200, 40, 40, vocabulary=4)
    settings = {"train.precision": "bf16", "train.batch_size": 200, "resources.micro_batch_tokens": 8000}
    ours = train(tmp_path, model, rows, settings | {"resources.device": device} | optimizer_keys(OPTIMIZER)).weights
    exact, before = train_plainly(model, [rows], **OPTIMIZER).weights, families.build("gpt_oss").state_dict()
    for name in (f"model.layers.{index}.mlp.experts.down_proj_bias" for index in range(3)):
        assert (ours[name] - exact[name]).norm() < 0.06 * (exact[name] - before[name]).norm()


@pytest.mark.gpu_tier
def test_experts_share_one_matmul(tmp_path, device):
    class ProfiledSteps(list):
        def append(self, event):
            if isinstance(event, TrainingStarted | TrainingEnded):
                (profiler.start if isinstance(event, TrainingStarted) else profiler.stop)()

    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    settings = {"train.precision": "bf16", "resources.device": device}
    model = families.save("qwen3_moe", tmp_path / "model")
    train(tmp_path, model, random_rows(4, 20, 20), settings, events=ProfiledSteps())
    calls = Counter(event.name for event in profiler.events())
    # In each of two layers: forward and the recompute, and the gradients of both stacks.
    assert calls["megatrain::route"] == calls["megatrain::experts_add_products"] == 2 * 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sinks-and-experts", "linear", "shared-keys", "streams"])
def test_eager_for_unusual_layers(tmp_path, device, kind):
    model = families.save(KINDS[kind], tmp_path / "model")
    assert_as_close_as_autocast(tmp_path, model, random_rows(48, shortest=16), device, {}, bounds=ERRATIC)


@pytest.mark.gpu_tier
@pytest.mark.gpu
@pytest.mark.parametrize("packing", [True, False], ids=["packed", "padded"])
@pytest.mark.parametrize("kept_layers", [0, 5])
def test_the_flash_kernel_has_the_exact_window(tmp_path, packing, kept_layers):
    """With a window this short, one key too many or too few is far outside rounding."""
    model = save_model(tmp_path / "model", "mistral", dtype=torch.bfloat16, **WIDE, sliding_window=4)
    rows = random_rows(48, 40, 200, vocabulary=512)
    assert_as_close_as_autocast(tmp_path, model, rows, "cuda", {"data.packing": packing}, kept_layers=kept_layers)


@pytest.mark.gpu_tier
@pytest.mark.parametrize("max_grad_norm", [1.0, None], ids=["clipped", "unclipped"])
def test_tiny_updates_move_a_weight_of_one(tmp_path, device, max_grad_norm):
    """In bf16 the next value after 1.0 is 1.0078, so a bf16 weight would never move."""
    model = save_model(tmp_path / "model", dtype=torch.bfloat16, num_hidden_layers=1)
    tensors = load_file(model / "model.safetensors")
    tensors["model.norm.weight"] = torch.ones_like(tensors["model.norm.weight"])
    save_file(tensors, model / "model.safetensors")
    rows = random_rows(4)
    optimizer = {"lr": 1e-5, "eps": 1e-8, "schedule": "constant", "max_grad_norm": max_grad_norm}
    settings = {"train.precision": "bf16", "train.epochs": 20, "resources.device": device}
    moved = train(tmp_path, model, rows, settings | optimizer_keys(optimizer)).weights["model.norm.weight"] - 1
    expected = train_plainly(model, 20 * [rows], **optimizer).weights["model.norm.weight"] - 1
    assert moved.abs().median().item() == pytest.approx(20e-5, rel=0.02)
    assert (moved - expected).abs().median() < 1e-6
