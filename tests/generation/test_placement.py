"""Weights that are held, lent room, or looked up on the host change no result."""

from dataclasses import replace

import pytest
from torch.multiprocessing.reductions import StorageWeakRef

from megatrain_cli.commands import generate as run
from megatrain_cli.engine.slots import Slot
from megatrain_cli.engine.weights import Weights
from megatrain_cli.generation.generator import Generator
from megatrain_cli.generation.runner import ModelRunner
from megatrain_cli.objectives import rollouts
from megatrain_cli.plan.buffer_list import SAMPLING, WORKING
from megatrain_cli.plan.generation.placement import plan_generation
from megatrain_cli.plan.generation.sampling import plan_round
from megatrain_cli.state.allocate import Allocation
from tests.engine.test_expert_groups import count_uploads
from tests.engine.test_overlap import stall
from tests.objectives import test_grpo
from tests.objectives.test_grpo import sampled  # noqa: F401
from tests.support import families, generating
from tests.support.data.data_loading import notices
from tests.support.generating import NEW, PROMPTS, generate
from tests.support.oracle import generate_plainly, load_plainly
from tests.support.tiny import save_model, train

pytestmark = pytest.mark.slow


def plain_answers(model):
    plain = load_plainly(model)
    return [generate_plainly(plain, prompt, NEW) for prompt in PROMPTS[:3]]


@pytest.mark.parametrize("cache_on_host", [False, True], ids=["paged", "plain"])
def test_only_the_rows_in_use_of_an_embedding_travel(tmp_path, monkeypatch, device, cache_on_host):
    model = save_model(tmp_path / "model", tie_word_embeddings=False)
    monkeypatch.setattr(run, "_is_too_large", lambda *_: True)
    events = []
    answers = generate(model, PROMPTS[:3], f"resources.device={device}", cache_on_host=cache_on_host, events=events)
    assert answers == plain_answers(model)
    assert any("looked up in RAM" in text for text in notices(events))


def test_a_layer_stays_while_its_experts_travel(tmp_path, monkeypatch, device):
    def holding(job, *others):
        return replace(plan_generation(job, *others), held_less_experts=job.layout.layers[1:2])

    model = families.save("gpt_oss", tmp_path / "model")
    monkeypatch.setattr(generating, "plan_generation", holding)
    monkeypatch.setattr("megatrain_cli.plan.generation.placement._LAYER_SLOTS", 1)  # which two layers would share
    uploads = count_uploads(monkeypatch)
    opened = Generator.compile
    monkeypatch.setattr(Generator, "compile", lambda *given: uploads.clear() or opened(*given))  # after the self-check
    assert generate(model, PROMPTS[:3], f"resources.device={device}", experts_in_group=5) == plain_answers(model)
    assert uploads["layer 1"] == uploads["layer 2"] == 1 and uploads["head"] >= NEW


@pytest.mark.gpu_tier
@pytest.mark.parametrize(
    ("placement", "late"),
    [({"kept_layers": 1, "layers_saved_on_host": 3}, "upload"), ({"part_size": 1280}, "optimizer")],
    ids=["kept", "shards"],
)
def test_sampling_borrows_idle_buffers_whatever_falls_behind(tmp_path, monkeypatch, device, sampled, placement, late):  # noqa: F811
    lent_to_sampling = Allocation._lent_to_sampling
    holding = Weights.holding
    lent = []
    while_sampling = []

    def lending_all(allocation, plan, buffers):
        lent.extend(lent_to_sampling(allocation, replace(plan, device_memory={WORKING: 0, SAMPLING: 0}), buffers))
        return lent

    def noting(weights, whole, *others):
        if lent:
            while_sampling.append(sum(tensor.untyped_storage().nbytes() for tensor in lent))
            assert set(whole) >= {*weights.layout.layers, *(weights.layout.ends if "part_size" in placement else ())}
        return holding(weights, whole, *others)

    monkeypatch.setattr(Allocation, "_lent_to_sampling", lending_all)
    monkeypatch.setattr(Weights, "holding", noting)
    stall(monkeypatch, late, device)
    model = test_grpo.stopping(save_model(tmp_path / "model", "qwen3"))
    settings = test_grpo.settings_in(tmp_path) | {"resources.device": device}
    outcome = train(tmp_path, model, test_grpo.ROWS, settings, **placement, sampling_bytes=2**30)
    test_grpo.assert_equals_plain_pytorch(outcome, model, sampled, 0.0, 1.0)
    assert while_sampling == [0, 0, 0] and sum(tensor.untyped_storage().nbytes() for tensor in lent) > 0


@pytest.mark.parametrize("lora", [{}, {"lora.rank": 4, "train.precision": "bf16"}], ids=["full", "lora"])
def test_a_round_uploads_and_takes_what_its_plan_says_and_gives_it_back(tmp_path, monkeypatch, lora):
    """It has room for one end and three layers of eight. The other end has the ends' slot to itself."""
    generate_round = rollouts.RolloutRunner._generate
    prefetch = Slot.prefetch
    close = ModelRunner.close
    plans, uploads, borrowed, runners = [], [], [], []

    def cramped(job, lengths, placement):
        (batch,) = plan_round(job, lengths, replace(placement, sampling_bytes=2**40)).batches
        room = job.weight_bytes([min(job.layout.ends, key=lambda end: end.size), *job.layout.layers[:3]])
        plans.append((room, plan_round(job, lengths, replace(placement, sampling_bytes=batch.device_bytes + room))))
        return plans[-1][1]

    def noting_upload(slot, tag, *others):
        is_new = tag != slot._tag
        prefetch(slot, tag, *others)
        if is_new:
            uploads.append((str(tag).partition(" after step")[0], slot._content.nbytes))

    def noting_memory(runner):
        weights = runner._weights
        slots = [weights.slot_of(unit)._buffer for unit in weights.streamed if not weights.takes_turns(unit)]
        assert 0.9 * plans[-1][0] < sum(slot.nbytes for slot in slots) <= plans[-1][0]
        pages = [tensor for pair in runner._cache._pages.values() for tensor in pair]
        borrowed.extend(StorageWeakRef(tensor.untyped_storage()) for tensor in slots + pages)
        runners.append(runner)  # as the frames of an exception would, which some library has kept
        close(runner)

    def checking(*arguments):
        uploads.clear()
        completions = generate_round(*arguments)
        plan = plans[-1][1]
        held = [unit.name for unit in plan.holding.whole]
        streamed = [unit.name for unit in plan.traffic.streamed]
        assert held[1:] == ["layer 0", "layer 2", "layer 5"] and len(streamed) == 4  # one has a slot to itself
        names = [name for name, _ in uploads]
        assert all(names.count(name) == 1 for name in {*names, *held} - set(streamed))
        in_turn = [upload for upload in uploads if upload[0] in streamed]
        assert [name for name, _ in in_turn] == (streamed * (test_grpo.NEW + 1))[: len(in_turn)]
        assert 4 * test_grpo.NEW < len(in_turn) <= 4 * test_grpo.NEW + 2  # with the next token's first
        assert sum(size for _, size in in_turn[:4]) == plan.traffic.bytes_a_token(plan.batches[0])
        assert borrowed and all(storage.expired() for storage in borrowed)
        return completions

    monkeypatch.setattr(rollouts, "plan_round", cramped)
    monkeypatch.setattr(rollouts.RolloutRunner, "_generate", checking)
    monkeypatch.setattr(Slot, "prefetch", noting_upload)
    monkeypatch.setattr(ModelRunner, "close", lambda runner: noting_memory(runner) if plans else close(runner))
    model = save_model(tmp_path / "model", num_hidden_layers=8, tie_word_embeddings=False, eos_token_id=None)
    train(tmp_path, model, test_grpo.ROWS[:4], test_grpo.settings_in(tmp_path) | lora)
    assert len(plans) == len(runners) == 2
