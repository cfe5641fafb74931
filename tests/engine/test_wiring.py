"""Models whose layers loop, share weights, are skipped, or have work between them, against plain PyTorch."""

import json
from copy import deepcopy
from functools import cache

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from megatrain_cli.distributed.ranks import Ranks
from megatrain_cli.engine.engine import dropout_seeds
from megatrain_cli.errors import UnsupportedError
from megatrain_cli.hardware.device import Device
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.plan.cost.compute import model_flops
from megatrain_cli.recipe.load import load_recipe
from megatrain_cli.setup.run_setup import set_up
from tests.objectives import test_dpo, test_grpo
from tests.objectives.test_grpo import sampled  # noqa: F401
from tests.setup import test_layer_measuring as measuring
from tests.support.data.chat_fixtures import write_tiny_tokenizer
from tests.support.families import FULL, GQA, MHA, SLIDING, TOKENS, randomise, rope
from tests.support.generating import NEW, PROMPTS, generate
from tests.support.graph_counts import GraphCounts, trace_only
from tests.support.oracle import generate_plainly, load_plainly, train_plainly
from tests.support.ranks.launching import run_ranks
from tests.support.resuming import start
from tests.support.tiny import (
    OPTIMIZER,
    assert_matches,
    force_placement,
    in_steps,
    random_rows,
    read_outcome,
    tensors_in,
    train,
    write_recipe,
)

ROWS = random_rows(12)
# These tiny models magnify rounding more than a plain stack does.
STEADY = OPTIMIZER | {"eps": 1e-2}
SETTINGS = {"optimizer.eps": STEADY["eps"], "resources.micro_batch_tokens": 48}
MAMBA = TOKENS | {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 4}
MAMBA |= {"n_mamba_heads": 2, "mamba_d_state": 8}
INKLING2 = TOKENS | {
    "unpadded_vocab_size": 120,  # the stored head has rows that the model lacks
    "hidden_size": 32,
    "num_hidden_layers": 4,
    "layer_types": ["hybrid_sliding", "hybrid", "hybrid_sliding", "hybrid"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "swa_num_attention_heads": 2,
    "swa_num_key_value_heads": 1,
    "swa_head_dim": 16,
    "sliding_window_size": 8,
    "rel_extent": 8,
    "moe_intermediate_size": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
}
MODELS = {
    # Two stacks that take turns, with some turns under no_grad.
    "hrm_text": MHA | {"num_hidden_layers": 2, "head_dim": 16, "embedding_scale": 3.0, "L_cycles": 2},
    # A loop of four, so that its last layer and its first have the same slot.
    "dory": GQA
    | {
        "num_hidden_layers": 6,
        "head_dim": 16,
        "n_input_layers": 1,
        "n_output_layers": 1,
        "n_recurrent_loops": 3,
        "sliding_window": 8,
        "initializer_range": 0.5,
        "rope_parameters": {SLIDING: rope(), FULL: rope(theta=1000.0)},
    },
    "zamba": MAMBA | {"num_hidden_layers": 4, "layers_block_type": ["mamba", "hybrid"] * 2, "mamba_dt_rank": 4},
    # Two shared blocks, with an adapter for each use.
    "zamba2": MAMBA
    | {
        "num_hidden_layers": 4,
        "layers_block_type": ["mamba", "hybrid", "hybrid", "hybrid"],
        "num_mem_blocks": 2,
        "adapter_rank": 4,
        "chunk_size": 8,
    },
    # Each layer and the head attend to the outputs of earlier blocks.
    "inkling2_text": INKLING2 | {"n_layers_per_attn_res_block": 2},
    # So does a loop, with a module of its own before each layer of the later turns.
    "inkling2_loop_text": INKLING2
    | {"n_layers_per_attn_res_block": 1, "loop_layer_index_start": 1, "loop_layer_index_end": 3, "loop_gate_rank": 4},
    # Text skips the layer that attends to images.
    "mllama": {"text_config": GQA | {"num_hidden_layers": 4, "cross_attention_layers": [1]}},
}


def config_of(model_type, **changes):
    return AutoConfig.for_model(model_type, **deepcopy(MODELS[model_type]) | changes)


def layout_of(model_type, **changes):
    return StreamedModel(config_of(model_type, **changes), torch.device("cpu")).layout


def save(model_type, folder, **changes):
    torch.manual_seed(0)
    config = config_of(model_type, **changes)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    randomise(model)
    model.save_pretrained(folder)
    config.save_pretrained(folder)
    return folder


def shapes_in(folder):
    return {name: tensor.shape for name, tensor in tensors_in(folder).items()}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda model_type: save(model_type, tmp_path_factory.mktemp(model_type) / "model"))


@pytest.fixture(scope="module")
def oracle(saved):
    return cache(lambda model_type, **changes: train_plainly(saved(model_type), in_steps(ROWS, 4), **STEADY | changes))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", MODELS)
def test_training_matches(tmp_path, saved, oracle, device, model_type):
    outcome = train(tmp_path, saved(model_type), ROWS, SETTINGS | {"resources.device": device})
    assert_matches(outcome, oracle(model_type))
    assert shapes_in(tmp_path / "run/model") == shapes_in(saved(model_type))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "placement"),
    [
        pytest.param({}, {"pass_tokens": 24, "layers_saved_on_host": 9}, id="in passes", marks=pytest.mark.gpu_tier),
        pytest.param({"max_grad_norm": None}, {"kept_layers": 6}, id="unclipped", marks=pytest.mark.gpu_tier),
        pytest.param({}, {"resident_layers": 3, "part_size": 1280}, id="half of the loop resident"),
        pytest.param({}, {"moments_on_disk": 9, "weights_on_disk": 5}, id="on disk"),
        pytest.param({"freeze": ("*embed*", "*layers.[013].*")}, {}, id="frozen"),
    ],
)
def test_a_loop_sums_its_gradients_wherever_they_are(tmp_path, saved, oracle, device, changes, placement):
    settings = SETTINGS | {"resources.device": device, "resources.disk_dir": str(tmp_path)}
    settings |= {"resources.micro_batch_tokens": 24, "model.freeze": changes.get("freeze", [])}
    settings |= {"optimizer.max_grad_norm": (STEADY | changes)["max_grad_norm"]}
    assert_matches(train(tmp_path, saved("dory"), ROWS, settings, **placement), oracle("dory", **changes))


@pytest.mark.slow
def test_ranks_sum_the_gradients_of_a_loop_and_of_shared_blocks(tmp_path, saved, oracle):
    settings = SETTINGS | {"resources.micro_batch_tokens": 24}
    placements = {"dory": {"pass_tokens": 24}, "zamba2": {}}
    jobs = [(str(write_recipe(tmp_path / name, saved(name), ROWS, settings)), placements[name]) for name in placements]
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    run_ranks(tmp_path, 1, 2, tmp_path / "jobs.json", module="tests.support.ranks.rank_jobs")
    for name in placements:
        assert_matches(read_outcome(tmp_path / name / "run"), oracle(name))


@pytest.mark.slow
def test_experts_in_groups_and_a_resume_keep_what_is_carried(tmp_path, monkeypatch, saved, oracle):
    name = "inkling2_loop_text"
    recipe = write_recipe(tmp_path, saved(name), ROWS, SETTINGS | {"output.checkpoint_every": 1})
    force_placement(monkeypatch, experts_in_group=2)
    start(recipe, stop_after=3)
    assert "Resuming" in start(recipe)
    assert_matches(read_outcome(tmp_path / "run"), oracle(name))


@pytest.mark.slow
def test_a_compiled_loop_matches_and_compiles_nothing_late(tmp_path, monkeypatch, saved, oracle):
    trace_only(monkeypatch)
    counts = GraphCounts()
    outcome = train(tmp_path, saved("hrm_text"), ROWS, SETTINGS | {"resources.compile": True}, events=counts)
    assert_matches(outcome, oracle("hrm_text"))
    assert 0 < counts[1] == counts[2]


@pytest.mark.slow
def test_grpo_samples_from_a_loop_and_trains_it(tmp_path, sampled):  # noqa: F811
    model = test_grpo.stopping(save("dory", tmp_path / "model"))
    outcome = train(tmp_path, model, test_grpo.ROWS, test_grpo.settings_in(tmp_path, beta=0.5))
    test_grpo.assert_equals_plain_pytorch(outcome, model, sampled, 0.5, 1.0)


@pytest.mark.slow
def test_dpo_trains_shared_blocks(tmp_path):
    model = save("zamba2", tmp_path / "model", vocab_size=write_tiny_tokenizer(tmp_path / "model"))
    outcome = train(tmp_path, model, test_dpo.PAIRS, test_dpo.SETTINGS)
    expected, _ = test_dpo.plain_dpo(model, test_dpo.tokens_of(tmp_path))
    test_dpo.assert_close(outcome, expected)


@pytest.mark.slow
def test_each_turn_of_a_loop_has_its_own_dropout(tmp_path):
    model = save("dory", tmp_path / "model", attention_dropout=0.3)
    rows = random_rows(8, shortest=12, longest=12)

    def seed_each_call(plain, step, number):
        seeds = (of_call[number] for of_call in dropout_seeds((0, step), len(layout_of("dory").layers), 4))
        for layer in plain.model.layers:
            layer._forward_pre_hooks.clear()
            layer.register_forward_pre_hook(lambda *_: torch.manual_seed(next(seeds)) and None)

    expected = train_plainly(model, in_steps(rows, 4), **STEADY, before_example=seed_each_call)
    settings = SETTINGS | {"resources.micro_batch_tokens": 12, "model.attention": "eager"}
    assert_matches(train(tmp_path, model, rows, settings), expected)
    assert expected.losses[0] != pytest.approx(train_plainly(model, in_steps(rows, 4), **STEADY).losses[0], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["hrm_text", "zamba", "zamba2", "mllama"])
def test_generation_matches_with_a_cache(saved, device, model_type):
    plain = load_plainly(saved(model_type))
    expected = [generate_plainly(plain, prompt, NEW) for prompt in PROMPTS[:4]]
    events = []
    assert generate(saved(model_type), PROMPTS[:4], f"resources.device={device}", events=events) == expected
    assert not any("use a cache" in getattr(event, "text", "") for event in events)


@pytest.mark.slow
def test_the_planner_measures_the_work_between_layers_apart(tmp_path, saved):
    recipe = load_recipe(str(write_recipe(tmp_path, saved("dory"), measuring.ROWS, measuring.SETTINGS)), [])
    setup = set_up(recipe, Device(), lambda _: None, None, Ranks(), Ranks().topology)
    job = measuring.measured_job(setup, measuring.Meter(setup.device, least_seconds=0))
    assert set(job.measured) == set(job.layout.kinds)
    assert job.layout.kinds[1] != job.layout.kinds[2]  # alike, but the first starts the loop


def test_a_loop_counts_its_weights_once_and_its_arithmetic_for_each_turn():
    once, twice, thrice = (layout_of("dory", n_recurrent_loops=loops) for loops in (1, 2, 3))
    assert [len(layout.layers) for layout in (once, twice, thrice)] == [6, 10, 14]
    assert thrice.size == once.size and thrice.size_before[-1] == once.size_before[-1]
    assert thrice.repeated == set(thrice.layers[1:5])
    assert thrice.widths.state == 2 * thrice.hidden_size
    flops = [model_flops(layout, [20]) for layout in (once, twice, thrice)]
    assert flops[2] - flops[1] == flops[1] - flops[0] > flops[0] / 2


def test_a_turn_without_autograd_earns_only_its_forward():
    truncated, whole = (layout_of("hrm_text", L_bp_cycles=[first, 2]) for first in (1, 2))
    assert (truncated.detached_layers, whole.detached_layers) == ({0, 1}, set())
    assert model_flops(truncated, [20]) < model_flops(whole, [20])


def test_a_layer_that_is_dropped_at_random_is_not_taken_for_one_that_text_skips():
    config = AutoConfig.for_model("opt", hidden_size=16, num_attention_heads=2, layerdrop=0.9)
    with pytest.raises(UnsupportedError, match="skips layers at random"):
        torch.manual_seed(0)
        StreamedModel(config, torch.device("cpu"))
