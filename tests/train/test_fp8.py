"""Whole runs with train.precision=fp8."""

import json
from collections import Counter
from dataclasses import replace

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._functorch.partitioners import min_cut_rematerialization_partition

from megatrain_cli.core.capabilities import FP8_KERNELS
from megatrain_cli.errors import InputError, UnsupportedError
from megatrain_cli.events import Notice
from megatrain_cli.hardware.device import Device
from megatrain_cli.models.ops.fp8.matmuls import EmulatedMatmuls
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.plan import default_gpu
from megatrain_cli.selfcheck.check import Request, choose_execution
from tests.engine.test_bf16 import OPTIMIZER, WIDE, distances
from tests.objectives import test_dpo, test_grpo
from tests.support import families, fp8_oracle
from tests.support.oracle import train_plainly
from tests.support.peft_oracle import train_lora
from tests.support.tiny import (
    assert_identical,
    force_placement,
    in_steps,
    megatrain,
    optimizer_keys,
    random_rows,
    read_metrics,
    save_model,
    train,
    write_recipe,
)

FP8 = {"train.precision": "fp8"}
SHAPE = {"intermediate_size": 64, "num_hidden_layers": 2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), dtype=torch.bfloat16, **SHAPE)


def notices(events):
    return " ".join(event.text for event in events if isinstance(event, Notice))


def assert_as_close_as_the_oracle(folder, model, rows, device, variants):
    """A rounding that falls the other way changes the later ones, so runs agree only in how far they are from fp32."""
    steps = in_steps(rows, 2)
    exact = train_plainly(model, steps, **OPTIMIZER, device=device)
    oracle = distances(train_plainly(model, steps, **OPTIMIZER, device=device, before_example=fp8_oracle.in_fp8), exact)
    shared = FP8 | {"train.batch_size": 2, "resources.device": device} | optimizer_keys(OPTIMIZER)
    for number, (settings, placement) in enumerate(variants):
        events = []
        outcome = train(folder / str(number), model, rows, shared | settings, events=events, **placement)
        ratios = {name: round(distance / oracle[name], 2) for name, distance in distances(outcome, exact).items()}
        print(f"distance from fp32, over the oracle's: {ratios}")
        assert 0.5 < ratios["weights"] < 1.4 and ratios["losses"] < 3 and ratios["norms"] < 3, (settings, ratios)
        assert "failed its check" not in notices(events) and "could not be" not in notices(events)


@pytest.mark.slow
def test_training_is_as_close_to_fp32_as_the_oracle_s_fp8(tmp_path, model):
    variants = [
        ({"resources.micro_batch_tokens": 24}, {"kept_layers": 2, "pass_tokens": 24}),
        ({"resources.micro_batch_tokens": 8, "optimizer.state": "compact"}, {"resident_layers": 1}),
    ]
    assert_as_close_as_the_oracle(tmp_path, model, random_rows(24, shortest=16), "cpu", variants)


@pytest.mark.gpu_tier
@pytest.mark.gpu
def test_compiled_on_packed_rows_of_any_length(tmp_path):
    model = save_model(tmp_path / "model", "qwen2", dtype=torch.bfloat16, **WIDE, use_sliding_window=False)
    settings = {"resources.compile": True, "resources.micro_batch_tokens": 768}
    torch.compiler.reset()
    counters.clear()
    rows = random_rows(32, 40, 384, vocabulary=512)
    assert_as_close_as_the_oracle(tmp_path, model, rows, "cuda", [(settings, {"kept_layers": 5})])
    print(f"{counters['stats']['unique_graphs']} graphs, {sum(counters['graph_break'].values())} breaks")
    assert counters["stats"]["unique_graphs"] < 16, "each size must not be compiled"


@pytest.mark.slow
def test_a_layer_is_one_graph_that_casts_each_input_once(tmp_path, monkeypatch, model):
    graphs = []

    def noting(graph, _):
        names = Counter(str(node.target).split(".")[1] for node in graph.graph.nodes if "." in str(node.target))
        mutating = (node.args[0] for node in graph.graph.nodes if "auto_functionalized" in str(node.target))
        graphs.append(names + Counter(str(operator).split(".")[1] for operator in mutating))
        return make_boxed_func(graph.forward)

    backend = aot_autograd(
        fw_compiler=noting, partition_fn=min_cut_rematerialization_partition, keep_inference_input_mutations=True
    )
    compile_ = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, options: compile_(function, backend=backend))
    torch.compiler.reset()
    counters.clear()
    rows = random_rows(2, shortest=21, longest=21)
    train(tmp_path, model, rows, FP8 | {"resources.compile": True, "train.batch_size": 2})
    assert not counters["graph_break"]
    forward, *backward = [graph for graph in graphs if any(name.startswith("fp8") for name in graph)]
    backward = sum(backward, Counter())
    # Seven projections have four inputs between them. The recompute lacks the last projection.
    assert (forward["fp8_output"], forward["linalg_vector_norm"]) == (7, 4)
    counts = [backward[f"fp8_{name}"] for name in ("output", "transposed", "both_gradients", "input_gradient")]
    assert counts == [6, 4, 7, 0]


def test_a_weight_is_cast_once_a_visit_and_never_to_evaluate(tmp_path, monkeypatch, model):
    layouts = []
    cast_weight = EmulatedMatmuls.cast_weight

    def noting(matmuls, weight, into, *others):
        if weight.shape == (64, 32):  # the self-check's are others
            layouts.append(1 if into.transposed is None else 2)
        cast_weight(matmuls, weight, into, *others)

    monkeypatch.setattr(EmulatedMatmuls, "cast_weight", noting)
    (tmp_path / "held-out.jsonl").write_text(json.dumps(random_rows(1, shortest=20, seed=1)[0]))
    settings = {"resources.micro_batch_tokens": 24, "data.eval_path": str(tmp_path / "held-out.jsonl")}
    settings |= {"optimizer.lr": 0.0}
    lines = {}
    for precision in ("fp8", "bf16"):
        train(tmp_path / precision, model, random_rows(4, shortest=20), settings | {"train.precision": precision})
        lines[precision] = read_metrics(tmp_path / precision / "run")[-1]
    assert layouts == [1] * 4 + [2] * 4  # of two matrices in two layers, whatever the four micro-batches
    assert lines["fp8"]["eval_loss"] == lines["bf16"]["eval_loss"]
    assert 1e-5 < abs(lines["fp8"]["loss"] / lines["bf16"]["loss"] - 1) < 0.02


def test_weights_that_stand_still_round_another_way_at_each_step_and_the_same_after_a_resume(tmp_path, model):
    job = test_dpo.Job(tmp_path, model, random_rows(1, shortest=20), FP8 | {"optimizer.lr": 0.0, "train.max_steps": 4})
    expected = job.start()
    assert len(set(expected.losses)) == 4
    job.start(crash_after=3, restart=True)
    assert_identical(job.start(), expected)
    assert job.said("Resuming")


@pytest.mark.slow
def test_adapters_learn_as_in_bf16(tmp_path, model):
    rows = random_rows(16, shortest=16)
    runs = [
        train_lora(tmp_path / name, model, rows, {"train.precision": name} | optimizer_keys(OPTIMIZER), kept_layers=1)
        for name in ("fp8", "bf16")
    ]
    ours, plain = (
        torch.cat([(run.outcome.weights[key] - run.start[key]).flatten() for key in run.start]) for run in runs
    )
    assert 0.02 < (ours - plain).norm() / plain.norm() < 0.25


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["dpo", "grpo"])
def test_the_reference_rounds_as_the_policy_does_and_a_run_resumes_exactly(tmp_path, monkeypatch, objective):
    force_placement(monkeypatch)
    if objective == "dpo":
        job = test_dpo.Job(tmp_path, test_dpo.chat_model(tmp_path, **SHAPE), test_dpo.PAIRS, test_dpo.SETTINGS | FP8)
    else:
        settings = test_grpo.settings_in(tmp_path, beta=0.5, max_new_tokens=3) | {"train.max_steps": 5}
        model = test_grpo.stopping(save_model(tmp_path / "model", **SHAPE))
        job = test_dpo.Job(tmp_path, model, test_grpo.ROWS, settings | FP8)
    expected = job.start()
    assert abs(read_metrics(job.run)[0]["margin" if objective == "dpo" else "kl"]) < 1e-6
    job.start(crash_after=4, restart=True)
    assert_identical(job.start(), expected)
    assert job.said("Resuming")


@pytest.mark.parametrize(("then", "now"), [("fp8", "bf16"), ("fp8", "auto"), ("bf16", "fp8")])
def test_a_resume_can_neither_leave_fp8_nor_take_it_up(tmp_path, model, then, now):
    settings = {"train.max_steps": 1, "output.checkpoint_every": 1}
    train(tmp_path, model, random_rows(8), settings | {"train.precision": then})
    with pytest.raises(InputError, match=rf'train.precision \("{then}", now "{now.replace("auto", "(bf16|fp32)")}"\)'):
        train(tmp_path, model, random_rows(8), settings | {"train.precision": now})


def test_a_gpu_without_fp8_is_refused(tmp_path, monkeypatch, model):
    features = replace(default_gpu.FEATURES, kernels=default_gpu.FEATURES.kernels - FP8_KERNELS)
    monkeypatch.setattr(Device, "features", features)
    with pytest.raises(InputError, match=r"has no FP8 arithmetic.*Set train.precision=auto"):
        train(tmp_path, model, random_rows(4), FP8)


@pytest.mark.slow
def test_profile_knows_which_cards_have_fp8(tmp_path, model):
    recipe = write_recipe(tmp_path, model, random_rows(4), FP8)
    refused = megatrain("profile", recipe, "--gpu", "A100")
    assert refused.returncode == 2 and "the A100 has no FP8" in " ".join(refused.stderr.split())
    sized = megatrain("profile", recipe, "--gpu", "4090")
    assert sized.returncode == 0 and "fp8 on a GPU" in sized.stdout


def test_widths_that_fp8_cannot_take_are_named(tmp_path):
    events = []
    train(tmp_path, save_model(tmp_path / "some", num_hidden_layers=1), random_rows(4), FP8, events=events)
    assert "multiples of 16, which are 36% of this model's layers" in notices(events)
    with pytest.raises(InputError, match="multiples of 16, and this model has none"):
        train(
            tmp_path / "other", save_model(tmp_path / "none", num_hidden_layers=1, hidden_size=40), random_rows(4), FP8
        )


def test_the_self_check_runs_fp8_on_widths_of_its_own(monkeypatch):
    def not_finite(_matmuls, total, gradient):
        if total.shape[0] % 16:
            total.fill_(torch.nan)

    config = families.config_of("llama")
    layout = StreamedModel(config, torch.device("cpu")).layout
    monkeypatch.setattr(EmulatedMatmuls, "_add", not_finite)
    with pytest.raises(UnsupportedError, match="in fp8 it is far from plain transformers"):
        choose_execution(config, layout, Request(40, True, False, torch.bfloat16, fp8=True))
