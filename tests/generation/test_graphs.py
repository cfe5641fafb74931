"""The fast loop under graphs: imitated ones on the CPU, and real ones on a GPU."""

import gc
import weakref
from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch._dynamo.utils import counters

from megatrain_cli.commands.generate import Generation
from megatrain_cli.events import Notice
from megatrain_cli.generation.paged_cache import PagedCache
from megatrain_cli.generation.runner import ModelRunner
from megatrain_cli.generation.sampler import Sampler
from megatrain_cli.generation.stages import Stage
from megatrain_cli.hardware.device import open_device
from megatrain_cli.hardware.graphs import open_graphs
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.recipe.load import load_recipe
from megatrain_cli.train.run import run_training
from tests.commands.test_generate import with_stops
from tests.engine.test_overlap import fail_to_pin, pause, stall
from tests.objectives import test_grpo
from tests.support import families
from tests.support.data.data_loading import notices
from tests.support.generating import NEW, PROMPTS, generate
from tests.support.graphs import FakeGraphs, Recording, fake_graphs
from tests.support.oracle import load_plainly
from tests.support.peft_oracle import LORA
from tests.support.tiny import force_placement, read_metrics, save_model, write_recipe

SLOW = pytest.mark.slow
# With the repeats, there are groups, and steps of two sizes.
MANY = [*PROMPTS, *[PROMPTS[1]] * 6, *PROMPTS]


def of_many(expected):
    return [expected[PROMPTS.index(prompt)] for prompt in MANY]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """It has more streamed layers than slots."""
    model = save_model(tmp_path_factory.mktemp("graphs") / "model", num_hidden_layers=6)
    return model, with_stops(model)


def complaints(events):
    return [text for text in notices(events) if "CUDA graph" in text]


def test_a_replayed_step_runs_none_of_the_models_python(llama, monkeypatch):
    model, expected = llama
    graphs = fake_graphs(monkeypatch)
    decode = ModelRunner.decode
    calls = []
    steps = []
    for name in ("prologue", "run_layer", "epilogue", "bound"):
        method = getattr(StreamedModel, name)
        monkeypatch.setattr(StreamedModel, name, lambda *a, method=method, **k: calls.append(1) or method(*a, **k))

    def counting(*arguments):
        before = len(calls), graphs.captures
        with Recording() as recording:
            queued = decode(*arguments)
        if graphs.replays and graphs.captures == before[1]:
            steps.append((len(calls) - before[0], recording.waits))
        return queued

    monkeypatch.setattr(ModelRunner, "decode", counting)
    assert generate(model, MANY, places=17, events=(events := [])) == of_many(expected)
    assert not complaints(events) and graphs.captures == 2 * 8 and graphs.releases == 1
    assert len(steps) >= NEW // 2 and set(steps) == {(0, 0)}


@pytest.mark.parametrize(
    "key", ["qwen3_5", *(pytest.param(key, marks=SLOW) for key in ("gemma3n", "gemma4", "llama4"))]
)
def test_states_and_shared_keys_under_graphs(tmp_path, monkeypatch, key):
    model = families.save(key, tmp_path / "model")
    expected = with_stops(model)
    graphs = fake_graphs(monkeypatch)
    assert generate(model, MANY, places=17) == of_many(expected)
    assert graphs.replays > 2 * graphs.captures > 0


def test_in_bf16_graphs_read_the_vectors_of_streamed_layers(llama, monkeypatch):
    """They are widened to fp32 at a new address for each token."""
    options = {"max_new_tokens": 4, "places": 1}
    expected = generate(llama[0], PROMPTS[:2], "train.precision=bf16", **options)
    graphs = fake_graphs(monkeypatch)
    assert generate(llama[0], PROMPTS[:2], "train.precision=bf16", **options) == expected and graphs.replays


@pytest.mark.gpu_tier
@pytest.mark.parametrize("part", ["upload", "compute", "unpinned"])
def test_a_stall_changes_nothing(llama, monkeypatch, device, part):
    """A slot must be full before its layer's replay, and that must be over before the slot is filled again."""
    model, expected = llama
    if device == "cpu":
        fake_graphs(monkeypatch)
    if part == "compute":
        run = Stage.run
        monkeypatch.setattr(Stage, "run", lambda *given: pause(device, 0.3) or run(*given))
    else:
        fail_to_pin(monkeypatch) if part == "unpinned" else stall(monkeypatch, part, device)
    settings = f"resources.device={device}", "resources.compile=false"
    found = generate(model, PROMPTS, *settings, max_new_tokens=5, events=(events := []))
    assert found == [tokens[:5] for tokens in expected] and not complaints(events)


def test_what_is_captured_before_the_first_prompt_serves_it(llama, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    graphs = fake_graphs(monkeypatch)
    completions = Generation.completions
    captured = []
    monkeypatch.setattr(Generation, "completions", lambda *a: captured.append(graphs.captures) or completions(*a))
    assert generate(llama[0], PROMPTS, "resources.compile=true", places=1) == llama[1]
    assert captured == [graphs.captures] == [8]


def test_the_cache_and_the_graphs_go_without_the_garbage_collector(llama, monkeypatch):
    """In training, the next pass needs their memory at once."""
    fake_graphs(monkeypatch)
    made = weakref.WeakSet()
    for kind in (PagedCache, Stage):
        init = kind.__init__
        monkeypatch.setattr(kind, "__init__", lambda new, *rest, init=init: made.add(new) or init(new, *rest))
    gc.disable()
    try:
        assert generate(llama[0], PROMPTS[:1]) == llama[1][:1]
        assert not list(made)
    finally:
        gc.enable()


@SLOW
def test_in_training_each_round_samples_from_the_latest_weights(llama, tmp_path, monkeypatch):
    settings = test_grpo.settings_in(tmp_path) | LORA | {"train.precision": "bf16", "output.export": False}

    def metrics(name):
        (tmp_path / name).mkdir()
        recipe = load_recipe(str(write_recipe(tmp_path / name, llama[0], test_grpo.ROWS, settings)), [])
        run_training(recipe, lambda _: None)
        return [(line["reward"], line["grad_norm"]) for line in read_metrics(tmp_path / name / "run")]

    force_placement(monkeypatch, resident_layers=1)
    monkeypatch.setattr("megatrain_cli.plan.generation.paged._BUCKETS", ())  # so that both runs round alike
    expected = metrics("plain")
    graphs = fake_graphs(monkeypatch)
    assert metrics("graphs") == expected and graphs.releases == 3 and graphs.replays > 2 * graphs.captures


class Refusing(FakeGraphs):
    def capture(self, function):
        raise RuntimeError("operation not permitted when stream is capturing")


class Idle(FakeGraphs):
    def capture(self, function):
        return lambda: None


class Waiting(FakeGraphs):
    def waits_for_device(self, function):
        super().waits_for_device(function)
        return True


@pytest.mark.parametrize(("kind", "why"), [(Refusing, "not permitted"), (Idle, "other results"), (Waiting, "waits")])
def test_graphs_that_fail_are_done_without(llama, monkeypatch, kind, why):
    model, expected = llama
    fake_graphs(monkeypatch, kind)
    events = []
    assert generate(model, PROMPTS[:2], events=events) == expected[:2]
    (said,) = complaints(events)
    assert why in said


@SLOW
def test_each_kind_of_layer_is_compiled_once(tmp_path, monkeypatch):
    model = families.save("qwen3_5", tmp_path / "model")
    expected = with_stops(model)
    monkeypatch.setattr("megatrain_cli.plan.generation.paged._BUCKETS", (4, 16))
    torch._dynamo.reset()
    counters.clear()
    assert generate(model, MANY, "resources.compile=true", places=17) == of_many(expected)
    assert counters["stats"]["unique_graphs"] == 1 + 2  # the compiler's own probe, and the two kinds


@pytest.mark.gpu
@pytest.mark.gpu_tier
def test_a_real_graph_tells_a_wait_and_survives_a_failed_capture():
    device, _ = open_device("cuda")
    graphs = open_graphs(device)
    values = torch.ones(8, device="cuda")

    def failing():
        raise RuntimeError("planted")

    assert graphs.waits_for_device(lambda: values.sum().item()) and not graphs.waits_for_device(lambda: values + 1)
    with pytest.raises(RuntimeError, match="planted"):
        graphs.capture(failing)
    for _ in range(2):
        replay = graphs.capture(lambda: values.copy_(2 * values))
        replay()
        graphs.release()
    assert values.tolist() == [4] * 8


@pytest.mark.gpu
@pytest.mark.gpu_tier
def test_a_real_graph_takes_cached_memory_at_the_cap_and_gives_it_back():
    device, _ = open_device("cuda")
    graphs = open_graphs(device)
    total = torch.zeros((), device="cuda")
    gc.collect()
    device.free_cache()
    before = torch.cuda.memory_reserved()

    def add_up():
        total.copy_(torch.ones(2**26, device="cuda").sum())

    device.memory.cap(before + 3 * 2**27)  # room for its 256 MiB once
    add_up()
    total.zero_()
    graphs.capture(add_up)()
    assert total.item() == 2**26
    graphs.release()
    assert torch.cuda.memory_reserved() <= before + 2**26


# Each has one layer that stays on the device, and more that are streamed than there are slots.
DEEP = {
    "dense": ("llama", {}),
    "hybrid": ("qwen3_5", {"layer_types": [families.LINEAR, families.FULL, families.LINEAR] * 2}),
    "mixture": ("qwen3_moe", {"mlp_only_layers": []}),
    "sinks": ("gpt_oss", {"layer_types": [families.SLIDING] * 6}),
}


def errors_of(model, completions, logits, device):
    """For each token, how far these logits are from those of transformers in fp32, and how far its own in bf16 are."""
    exact, rounded = (load_plainly(model, dtype=dtype).eval().to(device) for dtype in (torch.float32, torch.bfloat16))
    errors = []
    for prompt, tokens, ours in zip(MANY, completions, logits, strict=True):
        ids = torch.tensor([prompt + tokens[:-1]], device=device)
        with torch.no_grad():
            truth, plain = (each(input_ids=ids).logits[0, len(prompt) - 1 :].float() for each in (exact, rounded))
        found = torch.stack([torch.stack(ours[: len(tokens)]), plain])
        errors.append((found - truth).norm(dim=-1) / truth.norm(dim=-1))
    return torch.cat(errors, 1)


@SLOW
@pytest.mark.gpu_tier
@pytest.mark.parametrize("kind", DEEP)
def test_no_token_waits_or_compiles_and_logits_are_as_near_as_plain_bf16(tmp_path, monkeypatch, device, kind):
    key, changes = DEEP[kind]
    family = families.FAMILIES[key]
    deep = replace(family, settings=family.settings | changes | {"num_hidden_layers": 6})
    monkeypatch.setitem(families.FAMILIES, key, deep)
    model = families.save(key, tmp_path / "model")
    if device == "cpu":
        fake_graphs(monkeypatch)
    decode = ModelRunner.decode
    logits = [[] for _ in MANY]
    uncaptured = set()
    steps = []

    class Noting(Sampler):
        def __call__(self, rows, sequences):
            for sequence, row in zip(sequences, rows.to(torch.float32, copy=True), strict=True):
                logits[sequence].append(row)
            return super().__call__(rows, sequences)

    def watching(runner, sequences, chooser):
        if runner._capturer is None:  # the self-check's
            return decode(runner, sequences, chooser)
        stages = runner._bucket_for(len(sequences))._stages.values()
        queued = []

        def step():
            queued.append(decode(runner, sequences, chooser))

        if any(stage.replay for stage in stages):
            steps.append((runner._capturer.graphs.waits_for_device(step), counters["stats"]["unique_graphs"]))
        else:
            step()
        uncaptured.update(stage.name for stage in stages if stage.replay is None)
        return queued[0]

    monkeypatch.setattr("megatrain_cli.commands.generate.Sampler", Noting)
    monkeypatch.setattr(ModelRunner, "decode", watching)
    settings = f"resources.device={device}", "train.precision=bf16"
    completions = generate(model, MANY, *settings, places=17, page_size=16, temperature=1.0, events=(events := []))
    ours, plain = errors_of(model, completions, logits, device)
    print(*notices(events), sep="\n")
    for name, errors in (("ours", ours), ("plain bf16", plain)):
        print(f"{kind}, {name}: lower quartile of errors {errors.quantile(0.25):.5f}, mean {errors.mean():.5f}")
    print(f"Steps by (waited, graphs compiled so far): {Counter(steps)}")
    # Where rounding changes a router's choice, later tokens' errors are large, so a mixture's mean is partly luck.
    assert ours.quantile(0.25) <= 1.1 * plain.quantile(0.25)
    assert ours.mean() <= (1.1 if kind in ("dense", "hybrid") else 1.6) * plain.mean()
    assert not uncaptured and len(steps) >= NEW // 2 and set(steps) == {(False, steps[0][1])}
    assert not [event for event in events if isinstance(event, Notice) and (event.warning or "slower," in event.text)]
