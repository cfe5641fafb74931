"""Tables that stay on the host, so that only their rows in use travel."""

import json
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from megatrain_cli.engine import host_tables
from megatrain_cli.errors import DoesNotFitError, RunError, UnsupportedError
from megatrain_cli.hardware.copy_engine import CopyEngine, Transfer
from megatrain_cli.hardware.streams import StreamEvent
from megatrain_cli.models import ngrams
from megatrain_cli.models.streamed import StreamedModel
from megatrain_cli.optim import apply_rule, host_updates
from megatrain_cli.optim.row_sums import RowSums
from megatrain_cli.plan.buffer_list import GRADIENTS, STATE
from megatrain_cli.plan.cost.compute import model_flops
from megatrain_cli.plan.cost.step_time import step_time
from megatrain_cli.plan.generation.placement import plan_generation
from megatrain_cli.plan.job import DecodeConfig, Decoder
from megatrain_cli.plan.planner import make_plan
from megatrain_cli.selfcheck.check import Request, choose_execution
from megatrain_cli.state import table_rows
from tests.commands.test_generate import with_stops
from tests.engine import test_bf16
from tests.engine.test_families import OPTIMIZER
from tests.engine.test_long_rows import was_cut
from tests.objectives import test_dpo, test_grpo
from tests.objectives.test_grpo import sampled  # noqa: F401
from tests.plan.test_plan import H200, budgets, job_of
from tests.support import families, generating, hashing_models, resuming, tiny
from tests.support.data.chat_fixtures import write_tiny_tokenizer
from tests.support.oracle import evaluate_plainly, load_plainly, train_plainly
from tests.support.ranks.launching import run_ranks
from tests.support.tiny import assert_matches, in_steps, optimizer_keys, random_rows, train
from tests.train.test_skip_steps import skipping_plainly

QWEN4 = "qwen4_moe_text"
TABLE = "model.layers.1.ple.ple_embedding.ngram_embedding.weight"
# With so few tokens, n-grams recur within a row, a pass and a step. The end token, where they restart, is among them.
ROWS = random_rows(12, 5, 24, vocabulary=6)
SETTINGS = optimizer_keys(OPTIMIZER) | {"resources.micro_batch_tokens": 40}
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def qwen4(tmp_path_factory):
    return hashing_models.save(QWEN4, tmp_path_factory.mktemp("qwen4"))


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(host_updates, "_TASK_SIZE", 1280)
    monkeypatch.setattr(table_rows, "_TASK_SIZE", 100)
    monkeypatch.setattr(table_rows, "DISK_PIECE_SIZE", 1000)


@pytest.mark.parametrize(("key", "count"), [("gemma3n", 1), ("gemma4", 1), ("llama", 0), ("gpt2", 0), ("opt", 0)])
def test_only_further_tables_of_tokens_stay_on_the_host(key, count):
    layout = StreamedModel(families.config_of(key), CPU).layout
    assert [table.unit.name for table in layout.host_tables] == count * ["model.embed_tokens_per_layer.weight"]


def test_a_table_is_in_no_layer_and_earns_no_flops():
    small, large = (
        StreamedModel(hashing_models.config_of(QWEN4, ngram_vocab_size_base=base), CPU).layout for base in (50, 50_000)
    )
    assert [(table.unit.name, table.rows_per_token) for table in large.host_tables] == [(TABLE, 4)]
    assert large.layer_size == small.layer_size
    assert model_flops(large, [20]) == model_flops(small, [20])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_sums_of_slices_that_cut_rows_are_the_dense_gradient(dtype):
    height = 64
    width = 6
    rng = np.random.default_rng(0)
    passes = [np.sort(rng.choice(height, count, replace=False)) for count in (30, 40, 1, 64, 20)]
    gradients = [torch.from_numpy(rng.standard_normal((len(ids), width), np.float32)) for ids in passes]
    dense = torch.zeros(height, width)
    for ids, gradient in zip(passes, gradients, strict=True):
        dense[ids] += gradient
    landed = Future()
    landed.set_result(Transfer("download", False, [(StreamEvent(), StreamEvent())]))
    pieces = []
    squared_norm = 0.0
    with ThreadPoolExecutor(1) as merger:
        for start in (0, 128, 256):
            sums = RowSums(torch.empty(20 * width), width, slice(start, start + 128), dtype, merger)
            for ids, gradient in zip(passes, gradients, strict=True):
                kept = sums.overlapping(ids)
                sums.room_for(len(ids[kept])).copy_(gradient[kept].flatten())
                sums.add(ids[kept], landed)
                squared_norm += gradient[sums.counted(ids)].square().sum().item()
            squared_norm += sums.cross_terms()
            pieces += [sums[0:50], sums[50:128]]
    assert torch.equal(torch.from_numpy(np.concatenate(pieces)).view(dtype), dense.flatten().to(dtype))
    assert squared_norm == pytest.approx(dense.square().sum().item(), rel=1e-6)


PLACEMENTS = {
    "passes": ({}, {"pass_tokens": 40, "resident_layers": 1, "resident_embedding": True}),
    "unclipped-in-passes": ({"max_grad_norm": None}, {"pass_tokens": 40, "part_size": 48 * 40}),
    "on-disk": ({}, {"moments_on_disk": 9, "weights_on_disk": 9}),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.gpu_tier if "passes" in name else ()) for name in PLACEMENTS]
)
def test_training_equals_the_oracle(tmp_path, qwen4, device, small_pieces, name):
    changes, placement = PLACEMENTS[name]
    optimizer = OPTIMIZER | changes
    settings = SETTINGS | optimizer_keys(optimizer) | {"resources.device": device, "resources.disk_dir": str(tmp_path)}
    oracle = train_plainly(qwen4, in_steps(ROWS, 4), **optimizer)
    # A change in the last bit of this model's weights moves the oracle's own norms by up to 5e-5.
    assert_matches(train(tmp_path, qwen4, ROWS, settings, **placement), oracle, norm_tolerance=2e-4)
    # Most rows are never used, and still decay by far more than the tolerance.
    before = load_plainly(qwen4).get_parameter(TABLE).detach()
    decayed = before * np.prod([1 - rate * optimizer["weight_decay"] for rate in oracle.rates])
    unused = (oracle.weights[TABLE] - decayed).abs().amax(1) < 1e-6
    assert 0.5 < unused.float().mean() < 1 and (decayed - before).abs().max() > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [["*ngram_embedding*"], ["*[!g].weight", "*_proj", "*A_log", "*dt_bias"]])
def test_frozen_or_trained_alone_and_evaluated(tmp_path, qwen4, frozen):
    (tmp_path / "held.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS[8:]))
    settings = SETTINGS | {"model.freeze": frozen, "data.eval_path": str(tmp_path / "held.jsonl")}
    outcome = train(tmp_path, qwen4, ROWS[:8], settings)
    assert_matches(outcome, train_plainly(qwen4, in_steps(ROWS[:8], 4), **OPTIMIZER, freeze=frozen))
    expected = evaluate_plainly(load_plainly(tmp_path / "run/model"), ROWS[8:])
    assert tiny.read_metrics(tmp_path / "run")[-1]["eval_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_in_bf16_the_table_moves_as_under_autocast(tmp_path, qwen4, device):
    steps = in_steps(ROWS[:8], 4)
    exact, autocast = (
        train_plainly(qwen4, steps, **test_bf16.OPTIMIZER, device=device, autocast=on).weights[TABLE]
        for on in (False, True)
    )
    settings = SETTINGS | optimizer_keys(test_bf16.OPTIMIZER) | {"train.precision": "bf16", "resources.device": device}
    error = (train(tmp_path, qwen4, ROWS[:8], settings).weights[TABLE] - exact).norm()
    moved = (exact - load_plainly(qwen4).get_parameter(TABLE)).norm()
    assert 0 < error < min(2 * (autocast - exact).norm(), 0.5 * moved)


@pytest.mark.slow
def test_ranks_on_two_machines_equal_the_oracle(tmp_path):
    """A row's six values straddle the ranks' slices, and in the last step most ranks have no example."""
    model = hashing_models.save(QWEN4, tmp_path / "model", ple_embed_dim=24, ngram_vocab_size_base=20)
    rows = ROWS[:9]
    optimizers = {"clipped": OPTIMIZER, "unclipped": OPTIMIZER | {"max_grad_norm": None}}
    placement = {"pass_tokens": 24, "experts_in_group": 3}
    jobs = []
    for name, optimizer in optimizers.items():
        settings = optimizer_keys(optimizer) | {"train.batch_size": 8, "resources.micro_batch_tokens": 24}
        jobs.append((str(tiny.write_recipe(tmp_path / name, model, rows, settings)), placement))
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    run_ranks(tmp_path, 2, 2, tmp_path / "jobs.json", module="tests.support.ranks.rank_jobs")
    for name, optimizer in optimizers.items():
        assert_matches(tiny.read_outcome(tmp_path / name / "run"), train_plainly(model, in_steps(rows, 8), **optimizer))


@pytest.mark.slow
def test_only_the_rows_in_use_cross_the_link(tmp_path, monkeypatch):
    def bytes_moved(base, rows):
        engines = []
        close = CopyEngine.close
        model = hashing_models.save(QWEN4, tmp_path / f"model {base}", ngram_vocab_size_base=base)
        with monkeypatch.context() as patch:
            patch.setattr(CopyEngine, "close", lambda engine: engines.append(engine) or close(engine))
            train(tmp_path / f"{base} {rows[0]['input_ids'][0]}", model, rows)
        return np.array(engines[-1].bytes_moved())

    # With 4 heads: 3 distinct trigrams and 2 bigrams in one token said again and again, and 10 of each in ten tokens.
    repeated = 4 * [{"input_ids": 10 * [7]}]
    varied = 4 * [{"input_ids": list(range(10, 20))}]
    row_bytes = 8 * 4
    least = bytes_moved(5000, repeated)
    assert (bytes_moved(20_000, repeated) == least).all()
    assert (bytes_moved(5000, varied) - least == 2 * (20 - 5) * row_bytes).all()


@pytest.mark.slow
def test_the_rows_wait_for_their_update(tmp_path, qwen4, monkeypatch):
    """The table's update is held back until the next step asks for it."""
    asked = Future()
    on_host = apply_rule.on_host
    wait = host_updates.Update.wait_for_weights

    def held_back(state, *arguments, **parts):
        if state.unit.stays_on_host:
            asked.result()
        on_host(state, *arguments, **parts)

    def asking(update):
        if update.state.unit.stays_on_host and not asked.done():
            asked.set_result(None)
        wait(update)

    def gather(*arguments):
        gathered.append(asked.done())
        if len(gathered) > 1 and not asked.done():
            asked.set_result(None)
        table_rows.gather_rows(*arguments)

    gathered = []
    train(tmp_path / "checked", qwen4, ROWS[:8], SETTINGS)  # the self-check gathers too, and is then remembered
    monkeypatch.setattr(apply_rule, "on_host", held_back)
    monkeypatch.setattr(host_updates.Update, "wait_for_weights", asking)
    monkeypatch.setattr(host_tables, "gather_rows", gather)
    train(tmp_path, qwen4, ROWS[:8], SETTINGS)
    assert gathered == [False, True]


@pytest.mark.slow
def test_a_resume_is_bit_for_bit(tmp_path, qwen4):
    settings = SETTINGS | {"train.precision": "bf16", "output.checkpoint_every": 1}
    with pytest.MonkeyPatch.context() as patch:
        tiny.force_placement(patch, pass_tokens=40)
        resuming.start(tiny.write_recipe(tmp_path / "whole", qwen4, ROWS, settings))
        recipe = tiny.write_recipe(tmp_path / "stopped", qwen4, ROWS, settings)
        resuming.start(recipe, stop_after=2)
        assert "Resuming" in resuming.start(recipe)
    tiny.assert_identical(*(tiny.read_outcome(tmp_path / name / "run") for name in ("whole", "stopped")))


@pytest.mark.slow
def test_ngrams_restart_at_a_document_and_go_on_over_chunks(qwen4):
    layers = load_plainly(qwen4).model.layers
    first = torch.arange(10, 19)[None]
    second = torch.arange(30, 35)[None]
    alone = torch.cat([layers[1].ple.ple_embedding(ids, None) for ids in (first, second)], 1)
    lookups = ngrams.NGramLookups(layers)

    @torch.compile(backend="eager", fullgraph=True)
    def in_the_layer(ids, kwargs):
        return layers[1].ple.ple_embedding(ids, None, **kwargs)

    def embeddings(ids, positions, earlier_ids=None):
        calls = [ngrams.LayerCall((), {}) for _ in layers]
        lookups.add_to(calls, ids, torch.tensor([positions]), earlier_ids)
        return in_the_layer(ids, calls[1].kwargs)

    assert torch.equal(embeddings(torch.cat([first, second], 1), [*range(9), *range(5)]), alone)
    for start in (1, 2, 6):
        assert torch.equal(embeddings(first[:, start:], range(start, 9), first[:, :start]), alone[:, start:9])
    # A prompt of one token, padded on the left.
    assert torch.equal(embeddings(first[:, 1:2], [1], first[:, :1].expand(1, 3)), alone[:, 1:2])


@pytest.mark.slow
def test_packed_rows_and_chunks_of_long_ones(tmp_path, device):
    linear = {"num_hidden_layers": 1, "layer_types": [families.LINEAR], "ple_layer_ids": [1]}
    model = hashing_models.save(QWEN4, tmp_path / "model", **linear)
    rows = [random_rows(1, length, length, seed=length, vocabulary=9)[0] for length in (37, 2, 3, 7, 27, 5, 6, 23)]
    settings = SETTINGS | {"resources.device": device, "resources.micro_batch_tokens": 16}
    outcome = train(tmp_path, model, rows, settings)
    assert json.loads((tmp_path / "run/summary.json").read_text())["method"]["rows"] == "packed" and was_cut(tmp_path)
    assert_matches(outcome, train_plainly(model, in_steps(rows, 4), **OPTIMIZER))


@pytest.mark.slow
def test_grpo_samples_with_the_new_rows_and_scores_with_the_old(tmp_path, device, sampled):  # noqa: F811
    model = test_grpo.stopping(hashing_models.save(QWEN4, tmp_path / "model"))
    settings = test_grpo.settings_in(tmp_path, beta=0.5) | {"resources.device": device}
    events = []
    outcome = train(tmp_path, model, test_grpo.ROWS, settings, events=events)
    test_grpo.assert_equals_plain_pytorch(outcome, model, sampled, beta=0.5, temperature=1.0)
    assert not any("cannot use a cache" in str(event) or "Padding changes" in str(event) for event in events)


@pytest.mark.slow
def test_dpo_with_a_table_and_groups_of_experts(tmp_path, device):
    model = hashing_models.save(QWEN4, tmp_path / "model", vocab_size=write_tiny_tokenizer(tmp_path / "model"))
    settings = test_dpo.SETTINGS | {"resources.device": device, "resources.micro_batch_tokens": 60}
    outcome = train(tmp_path, model, test_dpo.PAIRS[:8], settings, experts_in_group=3, pass_tokens=120)
    test_dpo.assert_close(outcome, test_dpo.plain_dpo(model, test_dpo.tokens_of(tmp_path))[0])


@pytest.mark.slow
def test_a_step_that_is_not_finite_leaves_the_table_as_it_was(tmp_path, monkeypatch):
    def poison(tensors):
        tensors["model.embed_tokens.weight"][9] = 3e38

    model = hashing_models.save(QWEN4, tmp_path / "model")
    tiny.edit_tensors(model, poison)
    rows = [*ROWS[:7], {"input_ids": [5, 9, 4, 5]}, *ROWS[8:]]
    tiny.force_placement(monkeypatch, pass_tokens=40, experts_in_group=3)
    recipe = tiny.write_recipe(tmp_path, model, rows, SETTINGS | {"output.checkpoint_every": "auto"})
    with pytest.raises(RunError, match="at step 2"):
        resuming.start(recipe)
    assert "Resuming from step-000001" in resuming.start(recipe, "train.skip_steps=[2]")
    oracle = skipping_plainly(model, rows, {2}, monkeypatch, **OPTIMIZER)
    torch.testing.assert_close(tiny.read_outcome(tmp_path / "run").weights, oracle.weights, rtol=1e-6, atol=3e-5)


@pytest.mark.slow
def test_generate_with_the_table_on_disk(tmp_path, qwen4, monkeypatch):
    model = shutil.copytree(qwen4, tmp_path / "model")
    expected = with_stops(model)
    plan = generating.plan_generation
    monkeypatch.setattr(
        generating, "plan_generation", lambda job, *rest: replace(plan(job, *rest), on_disk=job.layout.host_units)
    )
    disk = f"resources.disk_dir={tmp_path / 'state'}"
    assert generating.generate(model, generating.PROMPTS, disk, cache_on_host=True) == expected


@pytest.mark.slow
def test_a_table_of_ten_billion_parameters_in_the_plan():
    config = hashing_models.config_of(QWEN4, ple_embed_dim=4096, ngram_vocab_size_base=2_500_000)
    layout = StreamedModel(config, CPU).layout
    job = replace(job_of("tiny", tokens=8192), layout=layout)
    plan = make_plan(job, budgets(8, 128), H200)
    assert plan.fits and layout.parameters > 10**10
    # No dense gradient is kept, but every row is updated.
    assert (plan.host_memory[STATE] + plan.host_memory[GRADIENTS]) / layout.parameters == pytest.approx(12, abs=0.02)
    assert step_time(job, plan.placement, H200).optimizer_wait > 10 / H200.optimizer_gparams_per_second

    decoder = Decoder(layout, 2, DecodeConfig("sdpa", True, True), 16, 4096)
    assert not plan_generation(decoder, [9], replace(budgets(80, 32), disk_bytes=2**40)).on_disk
    assert plan_generation(decoder, [9], replace(budgets(80, 16), disk_bytes=2**40)).on_disk == [*layout.host_units]
    with pytest.raises(DoesNotFitError, match="lookup tables alone take 19"):
        plan_generation(decoder, [9], budgets(80, 16))


@pytest.mark.slow
def test_the_self_check_finds_a_fault_in_the_rows_gradients(monkeypatch):
    add = host_tables.RowsInUse.add_gradient
    monkeypatch.setattr(host_tables.RowsInUse, "add_gradient", lambda rows, ids, given: add(rows, ids.flip(0), given))
    config = families.config_of("gemma4")
    request = Request(40, packing=False, reference=True, dtype=torch.float32)
    with pytest.raises(UnsupportedError, match=r"gradient of model\.embed_tokens_per_layer"):
        choose_execution(config, StreamedModel(config, CPU).layout, request)


@pytest.mark.slow
def test_a_hash_beyond_the_table_is_named(tmp_path):
    def shift(tensors):
        tensors[TABLE.replace("ngram_embedding.weight", "ngram_heads_offsets")] += 10**6

    model = hashing_models.save(QWEN4, tmp_path / "model")
    tiny.edit_tensors(model, shift)
    with pytest.raises(RunError, match=f"a row that {TABLE} does not have"):
        train(tmp_path, model, ROWS, SETTINGS)
