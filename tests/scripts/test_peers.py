"""The peers that megatrain is timed against do the same training, and the comparison reports what happened."""

import json
import subprocess
import sys
from importlib.util import find_spec
from itertools import product

import pytest
import torch
from transformers import Qwen3Config

from scripts.benchmarks import chart_peers, compare_peers, peer
from scripts.benchmarks.shapes import SHAPES
from scripts.benchmarks.train import GIB, Watched, watch
from tests.support.paths import CHECKOUT

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
LR = 3e-3


def train_in_fp32(model, steps):
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR, weight_decay=0.0)
    for tokens in steps:
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item(), norm.item()


def assert_trains_as_adamw(train_peer, tied, folder):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 2048}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    Qwen3Config(**sizes, **heads, tie_word_embeddings=tied).save_pretrained(folder)
    steps = torch.randint(16, (6, 4, 16), generator=torch.Generator().manual_seed(0))
    reference = peer.build_model(folder, DEVICE, liger=False).float()
    losses, norms = zip(*train_in_fp32(reference, steps.to(DEVICE)), strict=True)
    assert min(norms) > 1 and losses[-1] < losses[0] - 1, "clipping and the updates must both matter"
    lines = list(train_peer(steps))
    assert [line["loss"] for line in lines] == pytest.approx(losses, rel=1e-3)
    assert [line["grad_norm"] for line in lines] == pytest.approx(norms, rel=1e-2)


@pytest.mark.parametrize(("name", "tied"), [*product(["recompute", "kept", "fsdp2"], [True, False])])
def test_a_peer_trains_as_adamw_does_on_whole_steps(name, tied, tmp_path, monkeypatch):
    for variable, value in (("RANK", "0"), ("LOCAL_RANK", "0"), ("WORLD_SIZE", "1")):
        monkeypatch.setenv(variable, value)  # so that they are unset afterwards

    def train_peer(steps):
        return peer.train(name, peer.build_model(tmp_path, DEVICE, liger=False), steps, rows=2, lr=LR)

    assert_trains_as_adamw(train_peer, tied, tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(find_spec("deepspeed") is None, reason="needs deepspeed")
@pytest.mark.parametrize("name", compare_peers.DEEPSPEED_PEERS)
def test_deepspeed_trains_as_adamw_does_on_whole_steps(name, tmp_path):
    """In a process of its own, since it keeps its first process group, and Reflow binds its thread to two cores."""
    if "reflow" in name and DEVICE.type == "cpu":
        pytest.skip("Reflow needs a GPU's events")

    def train_peer(steps):
        rows = steps.flatten(0, 1).tolist()
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
        options = ["--rows-a-step=4", "--rows=2", f"--lr={LR}", f"--gpu-bytes={4 * GIB}"]
        subprocess.run([sys.executable, peer.__file__, name, tmp_path, tmp_path / "metrics", *options], check=True)
        return map(json.loads, (tmp_path / "metrics").read_text().splitlines())

    assert_trains_as_adamw(train_peer, True, tmp_path)


@pytest.mark.slow
def test_with_a_rank_a_peer_trains_the_adapters_of_every_projection_and_nothing_else(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 64}
    Qwen3Config(**sizes, num_attention_heads=2, num_key_value_heads=1).save_pretrained(tmp_path)
    model = peer.build_model(tmp_path, torch.device("cpu"), liger=False)
    base = {weight: weight.clone() for weight in model.parameters()}
    list(peer.train("recompute", model, torch.arange(64).view(1, 4, 16), rows=2, lr=LR, rank=4))
    assert all(torch.equal(*pair) for pair in base.items())
    moved = [weight.abs().max().item() for name, weight in model.named_parameters() if "lora_B" in name]
    assert moved == pytest.approx([LR] * 14, rel=1e-3)


@pytest.mark.slow
def test_the_comparison_goes_on_after_a_trainer_fails(tmp_path):
    file = tmp_path / "results.json"
    options = ["tiny", "--tokens=2048", "--steps=1", "--trainers=megatrain:lots,megatrain:auto,kept", f"--json={file}"]
    if torch.cuda.is_available() and find_spec("liger_kernel") is None:
        pytest.skip("needs liger-kernel on a GPU")
    command = [sys.executable, "-m", "scripts.benchmarks.compare_peers", *options]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    comparison = json.loads(file.read_text())
    refused, ours, kept = comparison["results"]
    assert done.returncode == 1
    assert "resources.device_memory" in "".join(refused["last_lines"])
    assert len(ours["step_seconds"]) == len(kept["step_seconds"]) == 1
    assert kept["tflops"] == pytest.approx(2048 * SHAPES["tiny"].flops_a_token() / kept["step_seconds"][0] / 1e12)
    assert done.stdout.splitlines()[-1].endswith(f"| {kept['median_seconds'] / ours['median_seconds']:.2f}x |")
    panels = chart_peers.draw([comparison, comparison]).axes
    assert len(panels) == 2
    assert [bar.get_width() for bar in panels[0].patches] == sorted([0, ours["tflops"], kept["tflops"]])


@pytest.mark.parametrize(
    ("program", "timeout", "failure"),
    [
        ("import time; time.sleep(60)", 0.1, "ran out of time"),
        ("import os; os.kill(os.getpid(), 9)", 60, "was killed, probably for lack of RAM"),
        ("raise RuntimeError('CUDA out of memory.')", 60, "ran out of memory"),
        ("raise SystemExit(3)", 60, "failed with status 3"),
    ],
)
def test_a_failure_is_named(program, timeout, failure, tmp_path):
    with (tmp_path / "log").open("w") as log:
        watched = watch([sys.executable, "-c", program], tmp_path / "metrics.jsonl", log, timeout)
    assert compare_peers.failure(watched, (tmp_path / "log").read_text()) == failure


@pytest.mark.parametrize(
    ("name", "tokens", "card_gib", "rows"),
    [
        ("zero3", 131072, 80, [16]),
        ("zero3", 20 * 2048, 80, [10]),
        ("kept", 131072, 140, [8]),
        ("kept", 131072, 24, [1]),
        ("reflow-offload:16GiB", 32768, 140, [16, 8, 4, 2, 1]),
        ("reflow:16GiB", 32768, 140, [8, 4, 2, 1]),  # 7.5 GiB of weights, and 0.55 for each row
        ("reflow:4GiB", 32768, 140, [1]),
    ],
)
def test_micro_batches_divide_the_step_and_fit_the_card(name, tokens, card_gib, rows):
    trainer = compare_peers.Trainer.parse(name)
    assert compare_peers.micro_batch_rows(trainer, SHAPES["qwen3-4b"], tokens, 16, card_gib * GIB) == rows


@pytest.mark.parametrize(
    ("outcomes", "search", "chosen", "tried"),
    [
        ({16: "CUDA out of memory", 8: 3.0, 4: 2.0}, 1, 8, [16, 8]),
        ({16: "CUDA out of memory", 8: 3.0, 4: 2.0}, 2, 4, [16, 8, 4]),
        ({16: 2.0, 8: 3.0}, 2, 16, [16, 8]),
        ({16: 2.0, 8: "no compiler"}, 3, 16, [16, 8]),
        ({16: "no compiler"}, 1, 16, [16]),
        (dict.fromkeys([16, 8, 4, 2, 1], "CUDA out of memory"), 1, 1, [16, 8, 4, 2, 1]),
    ],
)
def test_a_peer_with_a_budget_gets_its_fastest_micro_batch_that_fits(
    outcomes, search, chosen, tried, tmp_path, monkeypatch
):
    """An outcome is the seconds of a step, or the error that ends the process."""
    started = []

    def pretend(command, metrics, log, timeout):
        assert f"--gpu-bytes={16 * GIB}" in command
        started.append(next(int(part.removeprefix("--rows=")) for part in command if part.startswith("--rows=")))
        outcome = outcomes[started[-1]]
        if isinstance(outcome, str):
            log.write(outcome + "\na warning on the way out" * 50)
            return Watched(1, False, [], 0, 0, 0)
        metrics.write_text('{"loss": 1.0, "grad_norm": 2.0}\n' * 3)
        return Watched(0, False, [0, outcome, 2 * outcome], 0, 0, 0)

    monkeypatch.setattr(compare_peers, "watch", pretend)
    comparison = compare_peers.Comparison(tmp_path, SHAPES["qwen3-4b"], 32768, 1, 16, [], 60, None, search)
    result = compare_peers.run_peer(compare_peers.Trainer.parse("reflow-offload:16GiB"), comparison)
    assert (result["micro_batch_rows"], started) == (chosen, tried)
    assert ("failure" in result) == isinstance(outcomes[chosen], str)
    assert len(result["other_attempts"]) == len(tried) - 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--trainers=reflow:16"], "'16' is not a size"),
        (["--trainers=megatrain"], "choose from megatrain:SIZE, reflow"),
        (["--trainers=reflow:16GiB", "--rank=8"], "no peer but recompute and kept"),
    ],
)
def test_wrong_trainers_are_refused(options, message, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["compare_peers.py", "tiny", *options])
    with pytest.raises(SystemExit):
        compare_peers.main()
    assert message in capsys.readouterr().err


def test_missing_packages_are_named_before_anything_runs(monkeypatch, capsys):
    monkeypatch.setattr(compare_peers, "find_spec", lambda _: None)
    monkeypatch.setattr(compare_peers, "card_bytes", lambda: 80 * GIB)
    monkeypatch.setattr(sys, "argv", ["compare_peers.py", "tiny"])
    with pytest.raises(SystemExit):
        compare_peers.main()
    assert "pip install liger-kernel deepspeed" in capsys.readouterr().err
    assert compare_peers.missing_packages({"megatrain"}, on_gpu=True, lora=True) == []
