"""Weights that are held, lent room, or looked up on the host change no result."""

from dataclasses import replace

import pytest

from megatrain_cli.commands import generate as run
from megatrain_cli.engine.weights import Weights
from megatrain_cli.generation.generator import Generator
from megatrain_cli.plan.buffer_list import SAMPLING, WORKING
from megatrain_cli.plan.generation.placement import plan_generation
from megatrain_cli.state.allocate import Allocation
from tests.engine.test_expert_groups import count_uploads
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
    "placement", [{"kept_layers": 1, "layers_saved_on_host": 3}, {"part_size": 1280}], ids=["kept", "shards"]
)
def test_sampling_holds_weights_in_the_memory_of_idle_buffers(tmp_path, monkeypatch, device, sampled, placement):  # noqa: F811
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
    model = test_grpo.stopping(save_model(tmp_path / "model", "qwen3"))
    settings = test_grpo.settings_in(tmp_path) | {"resources.device": device}
    outcome = train(tmp_path, model, test_grpo.ROWS, settings, **placement, sampling_bytes=2**30)
    test_grpo.assert_equals_plain_pytorch(outcome, model, sampled, 0.0, 1.0)
    assert while_sampling == [0, 0, 0] and sum(tensor.untyped_storage().nbytes() for tensor in lent) > 0
