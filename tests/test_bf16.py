"""bf16 arithmetic: as close to fp32 as autocast is, on weights that stay true fp32."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.oracle import train_plainly
from tests.tiny import in_steps, optimizer_keys, random_rows, read_metrics, save_model, train

WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.04, "vocab_size": 512}
# With so large an eps, an update is close to linear in the gradient, and shows the gradient's error.
OPTIMIZER = {"lr": 1e-3, "eps": 1e-2, "max_grad_norm": 0.5}


def distance(weights, others):
    return sum((weights[name] - others[name]).double().square().sum() for name in weights).sqrt().item()


def assert_as_close_as_autocast(tmp_path, model, rows, device, settings):
    steps = in_steps(rows, 4)
    exact = train_plainly(model, steps, **OPTIMIZER, device=device)
    autocast = train_plainly(model, steps, **OPTIMIZER, device=device, autocast=True)
    settings = {"train.precision": "bf16", "resources.device": device, "optimizer.weight_decay": 0.0, **settings}
    ours = train(tmp_path, model, rows, settings | optimizer_keys(OPTIMIZER), saved_on_host=3)
    ratio = distance(ours.weights, exact.weights) / distance(autocast.weights, exact.weights)
    print(f"distance from fp32, over autocast's: {ratio:.2f}")
    assert 0.1 < ratio < 2
    # A single number's error is too much a matter of luck for a ratio. These are a fraction of a bf16 step, 2**-8.
    assert ours.losses == pytest.approx(exact.losses, rel=1e-3)
    assert ours.norms == pytest.approx(exact.norms, rel=4e-3)


def test_eager_on_a_deep_model(tmp_path, device):
    model = save_model(tmp_path / "model", "qwen3", dtype=torch.bfloat16, num_hidden_layers=24, initializer_range=0.04)
    assert_as_close_as_autocast(tmp_path, model, random_rows(12, shortest=16), device, {})


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {"num_hidden_layers": 24}), ("qwen3", {"sliding_window": 100, "tie_word_embeddings": True})],
    ids=["llama", "qwen3-windowed-tied"],
)
def test_compiled_with_the_fast_attention_kernels(tmp_path, family, changes):
    """A step of whole rows, then packed steps, on rows longer than the window."""
    model = save_model(tmp_path / "model", family, dtype=torch.bfloat16, **WIDE, **changes)
    rows = random_rows(4, 384, 384, vocabulary=512) + random_rows(15, 40, 380, vocabulary=512)
    settings = {"resources.compile": True, "resources.micro_batch_tokens": 768}
    assert_as_close_as_autocast(tmp_path, model, rows, "cuda", settings)
    print([round(line["seconds"], 2) for line in read_metrics(tmp_path / "run")])


@pytest.mark.gpu
@pytest.mark.parametrize("packing", [True, False], ids=["packed", "padded"])
def test_the_flash_kernel_has_the_exact_window(tmp_path, packing):
    """With a window this short, one key too many or too few is far outside rounding."""
    model = save_model(tmp_path / "model", "mistral", dtype=torch.bfloat16, **WIDE, sliding_window=4)
    rows = random_rows(12, 40, 200, vocabulary=512)
    assert_as_close_as_autocast(tmp_path, model, rows, "cuda", {"data.packing": packing})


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
