"""The fast loop under graphs: imitated ones on the CPU, and real ones on a GPU."""

import pytest
import torch
from torch._dynamo.utils import counters

from megatrain_cli.generation.runner import ModelRunner
from megatrain_cli.generation.sampler import Sampler
from megatrain_cli.generation.stages import Capturer
from megatrain_cli.hardware.graphs import open_graphs
from megatrain_cli.models.streamed import StreamedModel
from tests.commands.test_generate import with_stops
from tests.support import families
from tests.support.data.data_loading import notices
from tests.support.generating import NEW, PROMPTS, generate
from tests.support.graphs import FakeGraphs, Recording, fake_graphs
from tests.support.oracle import load_plainly
from tests.support.tiny import save_model

SLOW = pytest.mark.slow
# With the repeats, there are groups, and steps of two sizes.
MANY = [*PROMPTS, *[PROMPTS[1]] * 6, *PROMPTS]


def of_many(expected):
    return [expected[PROMPTS.index(prompt)] for prompt in MANY]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """It has more streamed layers than slots."""
    model = save_model(tmp_path_factory.mktemp("graphs") / "model", num_hidden_layers=5)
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
    assert not complaints(events) and graphs.captures == 2 * 7 and graphs.releases == 1
    assert len(steps) >= NEW and set(steps) == {(0, 0)}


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
@pytest.mark.parametrize("key", ["qwen3_5"])
def test_each_kind_of_layer_is_compiled_once(tmp_path, monkeypatch, key):
    model = families.save(key, tmp_path / "model")
    expected = with_stops(model)
    monkeypatch.setattr("megatrain_cli.plan.generation.paged._BUCKETS", (4, 16))
    torch._dynamo.reset()
    counters.clear()
    assert generate(model, MANY, "resources.compile=true", places=17) == of_many(expected)
    assert counters["stats"]["unique_graphs"] == 1 + 2  # the compiler's own probe, and the two kinds


@pytest.mark.gpu
@pytest.mark.gpu_tier
def test_a_real_graph_tells_a_wait_and_survives_a_failed_capture():
    from megatrain_cli.hardware.device import open_device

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
@pytest.mark.parametrize("key", ["qwen2", "gemma4", "qwen3_5", "gpt_oss"])
def test_on_a_gpu_no_token_waits_or_compiles_and_logits_are_as_near_as_plain_bf16(tmp_path, monkeypatch, key):
    model = families.save(key, tmp_path / "model")
    choose = Sampler.__call__
    decode = ModelRunner.decode
    seen = {}
    captures = []
    steps = []

    def noting(sampler, logits, sequences):
        if logits.is_cuda:
            for sequence, row in zip(sequences, logits.float().clone(), strict=True):
                seen.setdefault(sequence, []).append(row)
        return choose(sampler, logits, sequences)

    def watching(runner, sequences, chooser):
        rows = runner.batch.rows_for(len(sequences), captured=True)
        if runner._capturer is None or rows not in captures:
            captures.extend([rows] if runner._capturer else [])
            return decode(runner, sequences, chooser)
        queued = []
        with monkeypatch.context() as patch:
            patch.setattr(Capturer, "run_and_capture", None)
            waited = runner._capturer.graphs.waits_for_device(lambda: queued.append(decode(runner, sequences, chooser)))
        steps.append((waited, counters["stats"]["unique_graphs"]))
        return queued[0]

    monkeypatch.setattr(Sampler, "__call__", noting)
    monkeypatch.setattr(ModelRunner, "decode", watching)
    settings = "resources.device=cuda", "train.precision=bf16"
    completions = generate(model, MANY, *settings, places=17, page_size=16, temperature=1.0, events=(events := []))
    assert not complaints(events) and len(steps) >= NEW and set(steps) == {(False, steps[0][1])}
    exact, rounded = load_plainly(model).eval().cuda(), load_plainly(model).eval().cuda().bfloat16()
    errors = torch.zeros(2)
    for number, (prompt, tokens) in enumerate(zip(MANY, completions, strict=True)):
        ids = torch.tensor([prompt + tokens[:-1]], device="cuda")
        with torch.no_grad():
            truth, plain = (each(input_ids=ids).logits[0, len(prompt) - 1 :].float() for each in (exact, rounded))
        ours = torch.stack(seen[number][: len(tokens)])
        errors += torch.stack([(each - truth).norm(dim=-1).sum() for each in (ours, plain)]).cpu()
    assert errors[0] <= 1.1 * errors[1]
