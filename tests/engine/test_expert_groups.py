"""A layer whose experts travel in groups."""

import json
from collections import Counter, defaultdict
from functools import cache

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from transformers import AutoConfig

from megatrain_cli.core import expert_groups
from megatrain_cli.engine.experts.groups import ExpertGroups, _recompute_block
from megatrain_cli.engine.experts.phases import by_expert
from megatrain_cli.engine.slots import Slot
from megatrain_cli.models import hf_patches
from megatrain_cli.models.ops.experts.block import prepare_blocks, run_experts
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.selfcheck.check import Request, choose_execution
from megatrain_cli.selfcheck.decoding import choose_decoding
from tests.engine.test_bf16 import assert_as_close_as_autocast
from tests.engine.test_families import OPTIMIZER
from tests.engine.test_families import ROWS as FAMILY_ROWS
from tests.engine.test_keeping import compile_without_kernels
from tests.engine.test_overlap import stall
from tests.models.test_experts import block_of
from tests.objectives import test_grpo
from tests.objectives.test_grpo import sampled  # noqa: F401
from tests.support import families
from tests.support.generating import NEW, generate
from tests.support.graph_counts import GraphCounts
from tests.support.oracle import evaluate_plainly, generate_plainly, load_plainly, train_plainly
from tests.support.peft_oracle import train_lora
from tests.support.quantized_models import save_quantized, tensors_in
from tests.support.resuming import start
from tests.support.tiny import (
    assert_identical,
    assert_matches,
    edit_config,
    edit_tensors,
    force_placement,
    in_steps,
    optimizer_keys,
    random_rows,
    read_metrics,
    read_outcome,
    train,
    write_recipe,
)

pytestmark = pytest.mark.slow

ROWS = FAMILY_ROWS + random_rows(4)
GROUPS = {"experts_in_group": 5}  # of 12 experts: 5, 5 and 2
UNUSUAL = {
    "muse_spark": {"text_config": {"num_hidden_layers": 2}},
    "ergo": {"num_hidden_layers": 2},
    "nemotron_h": {"moe_latent_size": 1024},
    "longcat_flash": {"num_layers": 1, "num_hidden_layers": 2},
}
SETTINGS = optimizer_keys(OPTIMIZER) | {"resources.micro_batch_tokens": 48}


@pytest.fixture(autouse=True)
def small_groups(monkeypatch):
    """So that the self-check looks into groups, and a group's tokens come in several pieces."""
    monkeypatch.setattr(expert_groups, "GROUP_SIZES", (1,))
    monkeypatch.setattr(expert_groups, "_MOST_PAIRS", 50)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives a family's folder, and the oracle's outcome for it."""

    @cache
    def of(key, **changes):
        model = families.save(key, tmp_path_factory.mktemp(key))
        return model, train_plainly(model, in_steps(ROWS, 4), **OPTIMIZER | changes)

    return of


def take_every_phase(monkeypatch):
    """The self-check then does not look into groups, and so never finds that a layer only adds its experts' output."""
    monkeypatch.setattr(expert_groups, "GROUP_SIZES", ())


def checked(config):
    layout = StreamedModel(config, torch.device("cpu")).layout
    return choose_execution(config, layout, Request(40, True, False, torch.float32, shards_experts=True))


@pytest.mark.parametrize("key", [pytest.param("gpt_oss", marks=pytest.mark.gpu_tier), "deepseek_v3", "llama4"])
def test_training_equals_the_oracle(tmp_path, saved, device, key):
    model, oracle = saved(key)
    assert_matches(train(tmp_path, model, ROWS, SETTINGS | {"resources.device": device}, **GROUPS), oracle)


@pytest.mark.parametrize(
    ("key", "settings", "placement"),
    [
        ("gpt_oss", {}, {"pass_tokens": 48, "resident_layers": 1, "part_size": 64 * 50}),
        ("gemma4_moe", {}, {"kept_layers": 1, "layers_kept_on_host": 2, "saved_on_host": 3, "pass_tokens": 48}),
        ("gpt_oss", {"resources.micro_batch_tokens": 16}, {"keeps_attention": False, "layers_kept_on_host": 3}),
    ],
    ids=["passes", "normalized-and-kept", "chunks"],
)
def test_with_other_placements(tmp_path, saved, device, key, settings, placement):
    model, oracle = saved(key)
    settings = SETTINGS | settings | {"resources.device": device}
    assert_matches(train(tmp_path, model, ROWS, settings, **GROUPS, **placement), oracle)


def test_chunks_of_a_hybrid(tmp_path, monkeypatch, saved):
    take_every_phase(monkeypatch)
    model, oracle = saved("qwen3_5_moe")
    assert_matches(train(tmp_path, model, ROWS, SETTINGS | {"resources.micro_batch_tokens": 16}, **GROUPS), oracle)


def test_unclipped_with_state_on_disk(tmp_path, saved):
    model, oracle = saved("gpt_oss", max_grad_norm=None)
    settings = SETTINGS | {"optimizer.max_grad_norm": None, "resources.disk_dir": str(tmp_path / "disk")}
    assert_matches(train(tmp_path, model, ROWS, settings, **GROUPS, weights_on_disk=3, moments_on_disk=9), oracle)


@pytest.mark.parametrize("frozen", [["*.experts.*"], ["*.experts.down_proj", "*embed*", "*router*"]])
def test_frozen_experts_and_evaluation(tmp_path, saved, frozen):
    model, oracle = saved("gpt_oss", freeze=tuple(frozen))
    held_out = random_rows(3, seed=1)
    (tmp_path / "held.jsonl").write_text("".join(json.dumps(row) + "\n" for row in held_out))
    settings = SETTINGS | {"model.freeze": frozen, "data.eval_path": str(tmp_path / "held.jsonl")}
    assert_matches(train(tmp_path, model, ROWS, settings, **GROUPS), oracle)
    expected = evaluate_plainly(load_plainly(tmp_path / "run/model"), held_out)
    assert read_metrics(tmp_path / "run")[-1]["eval_loss"] == pytest.approx(expected, rel=1e-5)


def count_uploads(monkeypatch):
    """Counts the uploads of each unit's weights, over all steps."""
    uploads = Counter()
    prefetch = Slot.prefetch

    def counting(slot, tag, *rest):
        if tag != slot._tag:
            uploads[str(tag).partition(" after step")[0]] += 1
        prefetch(slot, tag, *rest)

    monkeypatch.setattr(Slot, "prefetch", counting)
    return uploads


def test_experts_that_no_token_chooses_still_decay_and_are_not_uploaded_forward(tmp_path, monkeypatch):
    def shun(tensors):
        for name in (name for name in tensors if name.endswith("router.bias")):
            tensors[name][[1, 8, 9]] = -30  # one expert of the first group, and all of the fifth

    model = families.save("gpt_oss", tmp_path / "model")
    edit_tensors(model, shun)
    uploads = count_uploads(monkeypatch)
    outcome = train(tmp_path, model, ROWS, SETTINGS, experts_in_group=2)
    assert_matches(outcome, train_plainly(model, in_steps(ROWS, 4), **OPTIMIZER))
    steps = len(outcome.losses)
    assert (uploads["experts 8 to 10 of layer 1"], uploads["experts 6 to 8 of layer 1"]) == (steps, 2 * steps)


@pytest.mark.parametrize(("key", "most"), [("gpt_oss", 2), ("gemma4_moe", 3)])
def test_a_group_is_uploaded_as_often_for_any_number_of_micro_batches(tmp_path, monkeypatch, saved, key, most):
    uploads = count_uploads(monkeypatch)
    outcome = train(tmp_path, saved(key)[0], ROWS, SETTINGS | {"resources.micro_batch_tokens": 20}, experts_in_group=2)
    of_groups = [count for name, count in uploads.items() if name.startswith("experts") and "10 to" not in name]
    assert max(of_groups) == most * len(outcome.losses)


def test_the_self_check_finds_the_fewest_phases():
    assert checked(families.config_of("qwen3_moe")).adds_experts
    normalized = checked(families.config_of("gemma4_moe"))
    assert normalized.shards_experts and not normalized.adds_experts


def test_the_self_check_covers_generation(monkeypatch):
    config = families.config_of("qwen3_moe")
    request = Request(40, False, False, torch.float32, shards_experts=True)
    assert choose_decoding(config, request).shards_experts
    monkeypatch.setattr(ExpertGroups, "_add_outputs_of_those_in_use", lambda *_, **__: None)
    assert not choose_decoding(config, request).shards_experts


def test_the_self_check_keeps_experts_whole_if_a_layer_calls_them_twice(monkeypatch):
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

    def with_a_second_call(block, hidden):
        _, weights, choices = block.gate(hidden.flatten(0, 1))
        once = block.experts(hidden.flatten(0, 1), choices, weights)
        return block.experts(once, choices, weights).view(hidden.shape)

    monkeypatch.setattr(Qwen3MoeSparseMoeBlock, "forward", with_a_second_call)
    assert not checked(families.config_of("qwen3_moe")).shards_experts


def test_dropout_is_that_of_whole_layers(tmp_path):
    model = families.save("mixtral", tmp_path / "model")
    edit_config(model, attention_dropout=0.2, router_jitter_noise=0.1)
    whole = train(tmp_path / "whole", model, ROWS, SETTINGS)
    assert_matches(train(tmp_path / "groups", model, ROWS, SETTINGS, **GROUPS), whole)


def test_a_routing_weight_never_gets_another_experts_gradient():
    gradients = torch.tensor([[1.0, 2.0, 3.0]])
    assert by_expert(gradients, torch.tensor([[7, 4, 9]]), torch.tensor([[4, 7, 5]])).tolist() == [[2, 1, 0]]


@pytest.mark.gpu_tier
@pytest.mark.parametrize(
    ("max_grad_norm", "parts"),
    [(0.5, ("upload", "compute")), (None, ("download", "optimizer"))],
    ids=["clipped", "unclipped"],
)
def test_a_stall_changes_nothing(tmp_path, saved, device, max_grad_norm, parts):
    settings = SETTINGS | {"resources.device": device, "optimizer.max_grad_norm": max_grad_norm}
    settings["model.attention"] = "eager"  # the fused kernels add in no fixed order
    model = saved("gpt_oss")[0]
    expected = train(tmp_path / "unstalled", model, ROWS[:8], settings, **GROUPS, pass_tokens=48)
    for part in parts:
        with pytest.MonkeyPatch.context() as patch:
            stall(patch, part, device)
            assert_identical(train(tmp_path / part, model, ROWS[:8], settings, **GROUPS, pass_tokens=48), expected)


def test_a_run_resumes_under_other_plans(tmp_path, monkeypatch, saved):
    model, oracle = saved("gpt_oss")
    recipe = write_recipe(tmp_path, model, ROWS, SETTINGS | {"output.checkpoint_every": 1, "train.epochs": 1})
    force_placement(monkeypatch, **GROUPS)
    start(recipe, stop_after=2)
    force_placement(monkeypatch)
    assert "Resuming from step-000001" in start(recipe, stop_after=3)
    force_placement(monkeypatch, experts_in_group=3)
    assert "Resuming from step-000002" in start(recipe)
    assert_matches(read_outcome(tmp_path / "run"), oracle)


def count_expert_bytes(monkeypatch):
    """For each call of the last layer's experts, by generator: how many were chosen, and the bytes that came up."""
    calls = defaultdict(list)
    add_outputs = ExpertGroups._add_outputs_of_those_in_use

    def counting(groups, index, routing, *others):
        def bytes_so_far():
            copy_engine = groups._weights.slot_maker.copy_engine
            copy_engine._up.thread.submit(lambda: None).result()
            return copy_engine.bytes_moved()[0]

        before = bytes_so_far()
        add_outputs(groups, index, routing, *others)
        if index == max(groups.blocks):
            calls[groups].append((len(routing.choices.unique()), bytes_so_far() - before))

    monkeypatch.setattr(ExpertGroups, "_add_outputs_of_those_in_use", counting)
    return calls


@pytest.mark.parametrize("form", ["floats", "mxfp4", "block_fp8", "modelopt_nvfp4", "int4"])
def test_generation_uploads_only_the_experts_in_use(tmp_path, monkeypatch, device, form):
    if form == "floats":
        model = decoded = families.save("gpt_oss", tmp_path / "model")
    else:
        model, decoded = save_quantized(form, tmp_path)
    plain = load_plainly(decoded)
    prompts = [[11, 12, 13, 14, 15, 16, 17]]
    calls = count_expert_bytes(monkeypatch)
    answers = generate(model, prompts, f"resources.device={device}", experts_in_group=3)
    assert answers == [generate_plainly(plain, prompts[0], NEW)]
    last = f"layers.{plain.config.num_hidden_layers - 1}.mlp.experts."
    stored = {name: tensor for name, tensor in tensors_in(model).items() if last in name}
    count = len(plain.model.layers[-1].mlp.experts.down_proj)
    of_one = sum((tensor.float() if "bias" in name else tensor).nbytes for name, tensor in stored.items()) / count
    prompt, *steps = list(calls.values())[-1]
    assert prompt[0] > 3 and all(chosen < count for chosen, _ in steps)
    # A slot may still have them from the last token. The files have a few scales that are not needed.
    for chosen, crossed in (prompt, *steps):
        assert crossed <= chosen * of_one
    assert prompt[1] > 0.95 * prompt[0] * of_one and any(crossed for _, crossed in steps)


@pytest.mark.parametrize("room", [1, 2**30], ids=["streamed", "held"])
def test_grpo_samples_and_trains(tmp_path, sampled, room):  # noqa: F811
    model = test_grpo.stopping(families.save("gpt_oss", tmp_path / "model"))
    outcome = train(
        tmp_path, model, test_grpo.ROWS, test_grpo.settings_in(tmp_path, beta=0.5), **GROUPS, sampling_bytes=room
    )
    test_grpo.assert_equals_plain_pytorch(outcome, model, sampled, 0.5, 1.0)


@pytest.mark.parametrize("model_type", UNUSUAL)
def test_the_self_check_passes_unusual_blocks(model_type):
    """In turn: a norm that the experts share, one for each, a latent width, and experts that are the identity."""
    config = AutoConfig.for_model(model_type, **UNUSUAL[model_type])
    assert checked(config).shards_experts


def test_bf16(tmp_path, device):
    model = tmp_path / "model"
    families.build("gpt_oss").bfloat16().save_pretrained(model)
    assert_as_close_as_autocast(tmp_path, model, random_rows(48, shortest=16), device, {}, **GROUPS)


@pytest.mark.gpu
@pytest.mark.gpu_tier
def test_compiled(tmp_path):
    model = tmp_path / "model"
    families.build("qwen3_moe").bfloat16().save_pretrained(model)
    settings = {"resources.compile": True}
    assert_as_close_as_autocast(tmp_path, model, random_rows(48, 24), "cuda", settings, experts_in_group=4)


def test_a_groups_recompute_leaves_out_the_down_projection(monkeypatch):
    def note(graph, _inputs):
        operators.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    operators = []
    block = block_of("qwen3_moe")
    prepare_blocks(block, fast=False)
    monkeypatch.setattr(hf_patches, "call_real_forward", run_experts)
    recompute = torch.compile(_recompute_block, backend=aot_autograd(fw_compiler=note), fullgraph=True)
    assert recompute(block, torch.ones(5, 320), torch.arange(5)[:, None], torch.ones(5, 1)).requires_grad
    assert "megatrain.experts_multiply_through_gate.default" in operators
    assert "megatrain.experts_multiply.default" not in operators


def test_traced_and_not_again_after_the_second_step(tmp_path, monkeypatch):
    take_every_phase(monkeypatch)
    compile_without_kernels(monkeypatch)
    model = families.save("qwen3_moe", tmp_path / "model")
    rows = random_rows(16, shortest=12)
    counts = GraphCounts()
    settings = SETTINGS | {"resources.compile": True, "resources.micro_batch_tokens": 60}
    outcome = train(tmp_path, model, rows, settings, events=counts, experts_in_group=4, kept_layers=3)
    assert_matches(outcome, train_plainly(model, in_steps(rows, 4), **OPTIMIZER))
    assert not counters["graph_break"] and 0 < counts[1] == counts[-1], counts


@pytest.mark.parametrize("resident_adapters", [False, True])
def test_grpo_samples_with_the_adapters_of_the_experts_in_use(tmp_path, sampled, resident_adapters):  # noqa: F811
    model = test_grpo.stopping(families.save("qwen3_moe", tmp_path / "model"))
    settings = test_grpo.settings_in(tmp_path) | {"optimizer.lr": 0.1, "lora.targets": "*experts*"}
    for name, placement in (("whole", {}), ("groups", GROUPS | {"sampling_bytes": 1})):
        train_lora(tmp_path / name, model, test_grpo.ROWS, settings, resident_adapters=resident_adapters, **placement)
    assert len(sampled) == 6 and sampled[:3] == sampled[3:]
