"""`megatrain generate`, against transformers' own."""

import json
import random
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from megatrain_cli.commands import generate as run
from megatrain_cli.commands.convert import convert_model
from megatrain_cli.commands.generate import Generation, GenerationOptions
from megatrain_cli.errors import DoesNotFitError, InputError, RunError
from megatrain_cli.generation.padded import PaddedLoop
from megatrain_cli.generation.padded_cache import KVCaches
from megatrain_cli.generation.paged_cache import PagedCache
from megatrain_cli.generation.sampler import Sampler
from megatrain_cli.hardware import copy_engine
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.plan.generation.padded import padded_batch_of
from megatrain_cli.plan.generation.paged import PagedBatch, paged_batch_of
from megatrain_cli.plan.generation.placement import plan_generation
from megatrain_cli.plan.job import DecodeConfig, Decoder
from megatrain_cli.recipe.load import load_generation
from megatrain_cli.selfcheck import decoding
from megatrain_cli.ui.text import printable
from tests.engine.test_overlap import fail_to_pin, stall
from tests.generation.test_sampler import in_fp64
from tests.plan.test_plan import GIB, budgets, layout_of
from tests.support import families
from tests.support.data.chat_fixtures import write_jsonl, write_tiny_tokenizer
from tests.support.data.data_loading import notices
from tests.support.generating import NEW, PROMPTS, generate, loaded
from tests.support.oracle import generate_plainly, load_plainly
from tests.support.tiny import edit_tensors, megatrain, random_rows, save_model, train

PLAIN = {"falcon", "falcon_new", "phi3_longrope"}  # those that the fast loop cannot serve


def with_stops(folder, **options):
    """Gives the model stop ids at which some sequences end early, and returns what transformers generates."""
    model = load_plainly(folder)
    free = [generate_plainly(model, prompt, NEW, eos_token_id=None, **options) for prompt in PROMPTS[:4]]
    stop_ids = [free[0][3], free[3][8]]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stop_ids}))
    return [generate_plainly(model, prompt, NEW, eos_token_id=stop_ids, **options) for prompt in PROMPTS]


@pytest.mark.slow
@pytest.mark.parametrize("key", families.FAMILIES)
def test_greedy_tokens_equal_transformers(tmp_path, monkeypatch, device, key):
    """The windows are 8 tokens, and prompts outnumber places. Then the cache is in RAM, for the plain loop."""
    stow = KVCaches._stow
    stowed = set()
    monkeypatch.setattr(KVCaches, "_stow", lambda caches, turn, *rest: stowed.add(turn[0]) or stow(caches, turn, *rest))
    model = families.save(key, tmp_path / "model")
    # Past longrope's original length, transformers drops its cache but goes on feeding one token at a time.
    expected = with_stops(model, use_cache=key != "phi3_longrope")
    assert len(set(map(len, expected))) > 1
    events = []
    settings = f"resources.device={device}", "resources.compile=false"
    assert generate(model, PROMPTS, *settings, streamed=False, events=events) == expected
    # A fault in the pages, the padding or the cache would only send the self-check on to a slower way.
    said = " ".join(notices(events))
    assert ("plain decoding loop" in said) == (key in PLAIN), said
    assert "Padding changes" not in said and ("cannot use a cache" in said) == (key == "phi3_longrope")
    stowed.clear()
    assert generate(model, PROMPTS, *settings, cache_on_host=True) == expected
    text = families.config_of(key).get_text_config()
    with_caches = text.num_hidden_layers - (getattr(text, "num_kv_shared_layers", 0) or 0)
    assert len(stowed) == with_caches or key == "phi3_longrope", "the plan must count each layer's cache"


@pytest.mark.gpu_tier
@pytest.mark.parametrize("part", ["upload", "download", "unpinned"])
def test_a_stall_changes_nothing_in_the_plain_loop(tmp_path, monkeypatch, device, part):
    model = save_model(tmp_path / "model", "qwen3", num_hidden_layers=4)
    expected = [tokens[:4] for tokens in with_stops(model)]
    fail_to_pin(monkeypatch) if part == "unpinned" else stall(monkeypatch, part, device)
    settings = f"resources.device={device}", "resources.micro_batch_tokens=30"
    assert generate(model, PROMPTS, *settings, cache_on_host=True, places=4, max_new_tokens=4) == expected


@pytest.mark.parametrize("cache_on_host", [False, True])
def test_sequences_share_each_upload_and_drop_out(tmp_path, monkeypatch, cache_on_host):
    model = save_model(tmp_path / "model", num_hidden_layers=5)
    copy = copy_engine._Lane.copy
    choose = Sampler.__call__
    sizes = []
    rows = []
    expected = with_stops(model)
    monkeypatch.setattr(copy_engine._Lane, "copy", lambda lane, *ends: sizes.append(len(ends[0])) or copy(lane, *ends))
    monkeypatch.setattr(Sampler, "__call__", lambda *given: rows.append(len(given[1])) or choose(*given))
    assert (
        generate(model, PROMPTS, "resources.micro_batch_tokens=30", cache_on_host=cache_on_host, places=7) == expected
    )
    late = 0 if cache_on_host else 1  # the fast loop learns of a stop once the next token is under way
    assert rows == [sum(len(tokens) + late > step for tokens in expected) for step in range(NEW)]
    matrix_bytes = 4 * (2 * 1024 + 2 * 512 + 3 * 1792)  # of a layer
    assert NEW <= sizes.count(matrix_bytes) <= 4 * NEW + 3


def test_a_groups_prompt_is_read_once(tmp_path, monkeypatch):
    model = save_model(tmp_path / "model")
    expected = with_stops(model)
    prologue = StreamedModel.prologue
    read = []
    monkeypatch.setattr(
        StreamedModel, "prologue", lambda *given, **rest: read.append(given[1]) or prologue(*given, **rest)
    )
    assert generate(model, [PROMPTS[1]] * 3 + [PROMPTS[5]] * 3, places=6) == [expected[1]] * 3 + [expected[5]] * 3
    assert [ids.tolist() for ids in read if ids.shape[1] > 40] == [[PROMPTS[1] + PROMPTS[5]]]


@pytest.mark.gpu_tier
@pytest.mark.parametrize("key", ["llama", "gemma4"])
def test_in_bf16_each_token_is_about_the_likeliest(tmp_path, device, key):
    model = families.save(key, tmp_path / "model")
    settings = "train.precision=bf16", f"resources.device={device}", "resources.compile=false"
    completions = generate(model, PROMPTS, *settings, cache_on_host=key == "llama")
    plain = load_plainly(model).eval()
    shortfalls = []
    for prompt, tokens in zip(PROMPTS, completions, strict=True):
        logits = plain(input_ids=torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
        shortfalls += ((logits.max(-1).values - logits[range(len(tokens)), tokens]) / logits.std(-1)).tolist()
    assert sum(shortfalls) / len(shortfalls) < 0.05


def test_a_prompts_draws_depend_only_on_the_seed_and_its_place(tmp_path):
    """Whatever the loop, the places, the groups and the order of finishing, they are those of plain transformers."""
    model = save_model(tmp_path / "model", "qwen3", num_hidden_layers=3)
    plain = load_plainly(model).eval()
    rng = random.Random(0)

    def check(prompts, completions, temperature, top_p, seed):
        for place, (prompt, tokens) in enumerate(zip(prompts, completions, strict=True)):
            with torch.no_grad():
                logits = plain(input_ids=torch.tensor([[*prompt, *tokens[:-1]]])).logits[0, len(prompt) - 1 :]
            draws = ((np.random.PCG64([seed, place]).random_raw(len(tokens)) >> 11) + 1) / 2**53
            assert tokens == in_fp64(logits, temperature, top_p, torch.from_numpy(draws)).tolist()

    with loaded(model, temperature=0.8, top_p=0.9, seed=5) as generation:
        check(PROMPTS, [answer.token_ids for answer in generation.completions(lambda *_: None)], 0.8, 0.9, 5)
        job = generation._plan.decoder
        for case in range(8):
            prompts = [np.array(prompt, np.int32) for prompt in PROMPTS[:5] for _ in range(rng.choice([0, 1, 1, 4]))]
            lengths = list(map(len, prompts))
            batch = paged_batch_of(job, lengths, rng.randint(1, 9), rng.choice([1, 4, 16]))
            if case % 4 == 0:
                batch = padded_batch_of(job, lengths, range(len(prompts)), 2**60)
            stop_ids = set(rng.sample(range(job.layout.vocab_size), job.layout.vocab_size // 8))
            sampling = rng.choice([0.7, 1.0]), rng.choice([0.8, 1.0])
            found = list(generation._generator.completions(prompts, [batch], Sampler(*sampling, [case]), stop_ids))
            check(prompts, found, *sampling, case)
            assert all(stop_ids.isdisjoint(tokens[:-1]) for tokens in found)
            assert all(tokens[-1] in stop_ids or len(tokens) == NEW for tokens in found)


def test_a_finished_prompts_random_stream_is_freed(tmp_path, monkeypatch):
    choose = Sampler.__call__
    held = []
    monkeypatch.setattr(Sampler, "__call__", lambda *given: held.append(len(given[0]._streams)) or choose(*given))
    generate(save_model(tmp_path / "model"), PROMPTS * 3, places=2, max_new_tokens=2, temperature=1.0)
    assert 0 < max(held) <= 2


def test_in_the_plain_loop_a_windows_cache_takes_no_more_than_the_window(tmp_path, monkeypatch):
    forward_pass = PaddedLoop._forward_pass
    held = []

    def noting(generator, groups, caches):
        hidden = forward_pass(generator, groups, caches)
        held.append(groups[0].cache.layers[0].keys.untyped_storage().nbytes())
        return hidden

    monkeypatch.setattr(PaddedLoop, "_forward_pass", noting)
    monkeypatch.setattr(decoding, "_why_not_paged", lambda *_: "the test says so")
    generate(save_model(tmp_path / "model", "mistral", sliding_window=40), [list(range(10, 80))], max_new_tokens=1)
    assert held[-1] <= 40 * 2 * 16 * 4


def test_logits_that_are_not_finite_stop_it(tmp_path):
    model = save_model(tmp_path / "model")
    edit_tensors(model, lambda tensors: tensors["lm_head.weight"].fill_(3e38))
    with pytest.raises(RunError, match="not finite"):
        generate(model)


def test_a_model_that_no_way_generates_exactly_is_refused(tmp_path, monkeypatch):
    logits = PaddedLoop._logits
    monkeypatch.setattr(PaddedLoop, "_logits", lambda self, hidden: 1.1 * logits(self, hidden))
    with pytest.raises(InputError, match="cannot generate exactly"):
        generate(save_model(tmp_path / "model"))


def test_a_fault_that_shows_only_in_bf16_and_after_a_step_is_found(tmp_path, monkeypatch):
    logits = PaddedLoop._logits

    def faulty(loop, hidden):
        has_one_ended = len(hidden) < 5
        return logits(loop, hidden) * (-1 if has_one_ended and loop._dtype == torch.bfloat16 else 1)

    monkeypatch.setattr(PaddedLoop, "_logits", faulty)
    with pytest.raises(InputError, match="in bf16 it is far"):
        generate(save_model(tmp_path / "model"), PROMPTS, "train.precision=bf16")


@pytest.mark.parametrize("fault", ["copy", "window"])
def test_a_model_that_pages_would_change_takes_the_plain_loop(tmp_path, monkeypatch, fault):
    model = save_model(tmp_path / "model", "mistral", sliding_window=8)
    expected = with_stops(model)
    if fault == "copy":
        monkeypatch.setattr(PagedCache, "copy", lambda *_: None)
    else:
        monkeypatch.setattr(PagedBatch, "ring_of", lambda _, keys: keys.window // 4)
    assert generate(model, events=(events := [])) == expected
    assert any("plain decoding loop, since a paged cache would change" in text for text in notices(events))


def test_more_tokens_than_positions_are_refused(tmp_path):
    with pytest.raises(InputError, match="--max-new-tokens within"):
        generate(families.save("gpt2", tmp_path / "model"), max_new_tokens=5000)


def test_weights_on_disk(tmp_path, monkeypatch):
    model = save_model(tmp_path / "model")
    expected = with_stops(model)
    plan = run.plan_generation
    write_jsonl(tmp_path / "prompts.jsonl", [{"input_ids": prompt} for prompt in PROMPTS])
    monkeypatch.setattr(
        run, "plan_generation", lambda job, *rest: replace(plan(job, *rest), resident=[], on_disk=job.layout.units[2:])
    )
    settings = load_generation(str(model), ["train.precision=fp32", f"resources.disk_dir={tmp_path / 'state'}"])
    with ExitStack() as cleanup:
        generation = Generation(
            settings, GenerationOptions(tmp_path / "prompts.jsonl", True, NEW, 0, 1, 0), print, cleanup
        )
        assert [answer.token_ids for answer in generation.completions(lambda *_: None)] == expected
    assert (tmp_path / "state").is_dir()


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat") / "model"
    return save_model(folder, vocab_size=write_tiny_tokenizer(folder))


def answer_of(folder, text, *, raw=False):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": text}]
    ids = (tokenizer(text) if raw else tokenizer.apply_chat_template(chat, add_generation_prompt=True))["input_ids"]
    tokens = generate_plainly(load_plainly(folder), ids, NEW)
    return tokenizer.decode(tokens, skip_special_tokens=True), tokens


def command(model, *arguments):
    result = megatrain("generate", model, "train.precision=fp32", "--max-new-tokens", NEW, *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_command_shows_text_with_no_control_characters(chat_model):
    text, _ = answer_of(chat_model, "Hello [b]there")
    shown = command(chat_model, "--prompt", "Hello [b]there")
    assert shown == printable(text) + "\n"


def test_a_file_of_prompts_gives_a_line_each(chat_model, tmp_path):
    (tmp_path / "prompts.txt").write_text("One\n\nA longer second one\n")
    lines = map(json.loads, command(chat_model, "--prompts", tmp_path / "prompts.txt", "--raw").splitlines())
    expected = [answer_of(chat_model, text, raw=True) for text in ("One", "A longer second one")]
    assert [(line["text"], line["token_ids"]) for line in lines] == expected


@pytest.mark.slow
def test_from_a_run_a_checkpoint_and_a_store(chat_model, tmp_path):
    train(tmp_path, chat_model, random_rows(8), {"output.checkpoint_every": 5})
    expected = answer_of(tmp_path / "run/model", "Hi")[1]
    assert expected != answer_of(chat_model, "Hi")[1]
    assert json.loads(command(tmp_path / "run", "--prompt", "Hi", "--json"))["token_ids"] == expected
    convert_model(str(tmp_path / "run/model"), tmp_path / "store", None, None, None, lambda _: None)
    for folder in (tmp_path / "store", tmp_path / "run/checkpoints/step-000002"):
        with ExitStack() as cleanup:
            settings = load_generation(str(folder), ["train.precision=fp32"])
            generation = Generation(settings, GenerationOptions("Hi", False, NEW, 0, 1, 0), lambda _: None, cleanup)
            assert next(generation.completions(lambda *_: None)).token_ids == expected


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "either --prompt TEXT or --prompts FILE"),
        (["--prompt", "a", "--prompts", "b"], 2, "either --prompt"),
        (["--prompt", "a", "--temperature", "nan"], 2, "--temperature must be"),
        (["--prompt", "a", "--top-p", "0.5"], 2, "no effect on greedy"),
        (["--prompt", "a", "optimizer.lr=1"], 2, "optimizer.lr"),
        (["--prompt", "a", "resources.host_memory=100MB"], 3, "resources.host_memory"),
    ],
)
def test_bad_arguments(chat_model, arguments, status, message):
    result = megatrain("generate", chat_model, *arguments)
    assert result.returncode == status and message in result.stderr and "Traceback" not in result.stderr


def decoder_of(shape, new=256, element_bytes=2, way=DecodeConfig("sdpa", True, True)):  # noqa: B008
    return Decoder(layout_of(shape), element_bytes, way, new, 16384)


def test_what_leaves_the_gpu_as_it_shrinks():
    job = decoder_of("qwen2.5-7b")
    lengths = [128] * 512
    roomy, tight, tighter = (plan_generation(job, lengths, budgets(size, 64)) for size in (80, 24, 12))
    assert len(roomy.resident) == len(job.layout.units) > len(tight.resident) > len(tighter.resident)
    assert [(len(plan.decode_batches), plan.decode_batches[0].layers_on_host > 0) for plan in (tight, tighter)] == [
        (1, False),
        (1, True),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_plan_keeps_to_its_budgets_and_has_every_sequence_once(seed):
    rng = random.Random(seed)
    fitted = 0
    for _ in range(30):
        way = DecodeConfig(rng.choice(["sdpa", "eager"]), rng.random() < 0.9, rng.random() < 0.8)
        job = decoder_of(rng.choice(["llama-3.2-1b", "qwen2.5-7b"]), rng.randint(1, 999), rng.choice([2, 4]), way)
        lengths = [rng.randint(1, rng.choice([50, 3000])) for _ in range(rng.choice([1, 30, 300]))]
        limits = budgets(2 ** rng.uniform(1.5, 6), 2 ** rng.uniform(2, 6), on_gpu=rng.random() < 0.8)
        limits = replace(limits, disk_bytes=rng.choice([0, 0, 100 * GIB]))
        try:
            plan = plan_generation(job, lengths, limits)
        except DoesNotFitError:
            continue
        fitted += 1
        assert sorted(
            index for decode_batch in plan.decode_batches for group in decode_batch.groups for index in group
        ) == list(range(len(lengths)))
        resident, on_disk = (job.weight_bytes(units) for units in (plan.resident, plan.on_disk))
        device = resident + max(decode_batch.device_bytes for decode_batch in plan.decode_batches)
        host = job.weight_bytes(job.layout.units) - resident - on_disk
        host += max(decode_batch.host_bytes for decode_batch in plan.decode_batches)
        if not limits.on_gpu:
            host += device
        assert host < limits.host_bytes - GIB and on_disk <= limits.disk_bytes
        assert device < limits.device_bytes - GIB // 2 or not limits.on_gpu
        plan_generation(job, lengths, replace(limits, device_bytes=2 * limits.device_bytes))
        plan_generation(job, lengths, replace(limits, host_bytes=2 * limits.host_bytes))
    assert 10 < fitted < 30
