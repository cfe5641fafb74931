"""Distillation against plain PyTorch, and the teacher as part of a run."""

import json
import shutil
from collections import Counter
from functools import partial

import pytest
import torch
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from typer.testing import CliRunner

from megatrain_cli.cli.app import app
from megatrain_cli.core import expert_groups
from megatrain_cli.engine.divergence import PartOfDivergence, whole_divergence
from megatrain_cli.engine.layer_runner import LayerRunner
from megatrain_cli.engine.slots import Slot
from megatrain_cli.errors import InputError
from megatrain_cli.objectives.rollouts import RolloutRunner
from megatrain_cli.recipe.load import load_recipe
from megatrain_cli.setup.teacher import find_teacher
from tests.commands.test_evaluate import evaluate
from tests.engine.test_overlap import stall
from tests.support import families
from tests.support.graph_counts import GraphCounts, trace_only
from tests.support.oracle import descend_plainly, load_plainly
from tests.support.peft_oracle import descend_with_peft, train_lora
from tests.support.projects import measure_once, write_project
from tests.support.quantized_models import save_quantized
from tests.support.resuming import start
from tests.support.tiny import (
    OPTIMIZER,
    VOCABULARY,
    assert_identical,
    assert_matches,
    edit_config,
    edit_tensors,
    in_steps,
    megatrain,
    random_rows,
    read_metrics,
    read_outcome,
    save_model,
    tensors_in,
    train,
    write_recipe,
)

ROWS = random_rows(12)
PROMPTS = [{"input_ids": row["input_ids"][:6]} for row in ROWS]
SAMPLING = {"objective.rows": "prompts", "objective.max_new_tokens": 6, "objective.temperature": 1.5}
SHARDS = {"part_size": 32 * 40, "head_chunk_tokens": 20}  # of 40 rows, in both models
SMALL = {"num_hidden_layers": 2}


def save_teacher(folder, **changes):
    return save_model(folder, "qwen3", **{"hidden_size": 48, "num_hidden_layers": 4} | changes)


def taught_by(teacher):
    return {"objective.name": "distill", "objective.teacher": str(teacher)}


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("student"), tie_word_embeddings=True, attention_dropout=0.5, **SMALL)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(2, 14))}))
    return folder


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save_teacher(tmp_path_factory.mktemp("teacher"), attention_dropout=0.5)


@pytest.fixture
def sampled(monkeypatch):
    """The rows that each call of the sampler has made."""
    sample = RolloutRunner.sample
    steps = []

    def noting(runner, examples, rows, *arguments):
        completions = sample(runner, examples, rows, *arguments)
        prompts = [examples[row].input_ids.tolist() for row in rows]
        pairs = zip(prompts, completions, strict=True)
        steps.append([{"input_ids": ids + new, "labels": [-100] * len(ids) + new} for ids, new in pairs])
        return completions

    monkeypatch.setattr(RolloutRunner, "sample", noting)
    return steps


def mean_divergence(teacher, model, _reference, rows, *, reverse=False):
    terms = []
    for row in rows:
        ids = torch.tensor([row["input_ids"][:-1]], device=model.device)
        is_trained = torch.tensor(row["labels"][1:], device=model.device) != -100
        ours = model(input_ids=ids, use_cache=False).logits[0, is_trained]
        with torch.no_grad():
            theirs = teacher.to(model.device).eval()(input_ids=ids, use_cache=False).logits[0, is_trained]
        shared = min(ours.shape[1], theirs.shape[1])
        ours, theirs = (torch.distributions.Categorical(logits=each[:, :shared]) for each in (ours, theirs))
        terms.append(torch.distributions.kl_divergence(*((ours, theirs) if reverse else (theirs, ours))))
    return torch.cat(terms).mean()


def distil_plainly(student, teacher, steps, *, reverse=False, **options):
    loss_of = partial(mean_divergence, load_plainly(teacher), reverse=reverse)
    return descend_plainly(student, steps, loss_of, **OPTIMIZER | options)


@pytest.mark.parametrize("reverse", [False, True], ids=["forward", "reverse"])
@pytest.mark.parametrize("seed", range(3))
def test_any_shards_give_the_divergence_and_its_gradient(seed, reverse):
    torch.manual_seed(seed)
    width = int(torch.randint(20, 60, ()))
    student = (4 * torch.randn(5, width + 3 * (seed == 1)) + 30).requires_grad_()
    teacher = 4 * torch.randn(5, width + 3 * (seed == 2)) - 30
    with torch.no_grad():
        student[:, 3] = teacher[:, 3] = -torch.inf  # as where a model rules a token out
    kept = [column for column in range(width) if column != 3]
    ours, theirs = (each.double()[:, kept].log_softmax(-1) for each in (student, teacher))
    first, second = (ours, theirs) if reverse else (theirs, ours)
    wanted = torch.nn.functional.kl_div(second, first, reduction="none", log_target=True).sum(1)
    weights = torch.randn(5)
    (wanted_gradient,) = torch.autograd.grad(wanted, student, weights.double())
    for size in (7, 100):
        pairs = zip(student.split(size, 1), teacher.split(size, 1), strict=False)
        parts = torch.stack([torch.stack(PartOfDivergence.apply(*pair, reverse)) for pair in pairs], 1)
        found = whole_divergence(parts, reverse=reverse)
        torch.testing.assert_close(found, wanted.float(), rtol=2e-5, atol=2e-5)
        torch.testing.assert_close(torch.autograd.grad(found, student, weights)[0], wanted_gradient, rtol=0, atol=5e-5)


@pytest.mark.gpu_tier
@pytest.mark.parametrize(
    ("settings", "placement"),
    [
        pytest.param({}, {"head_chunk_tokens": 9}, id="whole"),
        pytest.param(
            {"resources.micro_batch_tokens": 7},
            SHARDS | {"pass_tokens": 30, "teacher": {"resident_layers": 1, "frozen_in_files": 3}},
            id="in shards, chunks and passes, from the files",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            {"data.packing": False},
            {"teacher": {"resident_ends": True, "weights_on_disk": 2}, "kept_layers": 1},
            id="padded, from the disk",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_examples_equal_plain_pytorch(tmp_path, device, student, teacher, settings, placement):
    settings = taught_by(teacher) | settings | {"resources.device": device, "resources.disk_dir": str(tmp_path)}
    outcome = train(tmp_path, student, ROWS, settings, **placement)
    assert_matches(outcome, distil_plainly(student, teacher, in_steps(ROWS, 4), device=device))


@pytest.mark.gpu_tier
@pytest.mark.parametrize("placement", [{}, pytest.param(SHARDS, marks=pytest.mark.slow)], ids=["whole", "in shards"])
def test_prompts_equal_plain_pytorch(tmp_path, device, student, teacher, sampled, placement):
    settings = taught_by(teacher) | SAMPLING | {"resources.device": device}
    outcome = train(tmp_path, student, PROMPTS, settings, **placement)
    assert len({len(row["input_ids"]) for rows in sampled for row in rows}) > 2
    assert_matches(outcome, distil_plainly(student, teacher, sampled, reverse=True, device=device))
    lengths = [sum(label != -100 for row in rows for label in row["labels"]) / 4 for rows in sampled]
    assert [line["completion_tokens"] for line in read_metrics(tmp_path / "run")] == lengths


@pytest.mark.parametrize("reverse", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["examples", "prompts"])
def test_lora_equals_peft(tmp_path, student, teacher, sampled, reverse):
    settings = taught_by(teacher) | (SAMPLING if reverse else {})
    run = train_lora(tmp_path, student, PROMPTS if reverse else ROWS, settings)
    loss_of = partial(mean_divergence, load_plainly(teacher), reverse=reverse)
    steps = sampled if reverse else in_steps(ROWS, 4)
    assert_matches(run.outcome, descend_with_peft(student, steps, loss_of, run.start, **OPTIMIZER))


@pytest.mark.slow
@pytest.mark.parametrize(("ours", "theirs", "placement"), [(128, 97, SHARDS), (97, 128, SHARDS), (104, 97, {})])
def test_padding_is_left_out(tmp_path, ours, theirs, placement):
    student = save_model(tmp_path / "student", vocab_size=ours, **SMALL)
    teacher = save_teacher(tmp_path / "teacher", vocab_size=theirs, tie_word_embeddings=True)
    outcome = train(tmp_path, student, ROWS, taught_by(teacher), **placement)
    assert_matches(outcome, distil_plainly(student, teacher, in_steps(ROWS, 4)))


@pytest.mark.slow
def test_a_completion_ends_at_the_students_padding(tmp_path, teacher, sampled):
    student = save_model(tmp_path / "student", vocab_size=128, **SMALL)
    outcome = train(tmp_path, student, PROMPTS, taught_by(teacher) | SAMPLING)

    def cut(row):
        end = next((index + 1 for index, token in enumerate(row["input_ids"]) if token >= VOCABULARY), None)
        return {name: values[:end] for name, values in row.items()}

    steps = [list(map(cut, rows)) for rows in sampled]
    assert steps != sampled
    assert_matches(outcome, distil_plainly(student, teacher, steps, reverse=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ours", "theirs", "placement"),
    [
        ("granite", "gemma2", {"part_size": 64 * 50}),  # scaled logits, and soft-capped ones
        ("gemma2", "qwen3_5", {}),
        ("granite", "qwen3_moe", {"teacher": {"experts_in_group": 5}}),
    ],
)
def test_other_families(tmp_path, monkeypatch, ours, theirs, placement):
    monkeypatch.setattr(expert_groups, "GROUP_SIZES", (1,))
    student, teacher = (families.save(key, tmp_path / key) for key in (ours, theirs))
    outcome = train(tmp_path, student, ROWS, taught_by(teacher) | {"optimizer.eps": 1e-3}, **placement)
    assert_matches(outcome, distil_plainly(student, teacher, in_steps(ROWS, 4), eps=1e-3), norm_tolerance=1e-4)


@pytest.mark.slow
def test_a_quantised_teacher_is_its_decoded_copy(tmp_path, student):
    packed, decoded = save_quantized("qwen3_fp8", tmp_path)
    outcome = train(tmp_path, student, ROWS, taught_by(packed))
    assert_matches(outcome, distil_plainly(student, decoded, in_steps(ROWS, 4)))


@pytest.mark.slow
def test_a_store_teaches_from_its_files(tmp_path, student, teacher):
    megatrain("convert", teacher, tmp_path / "store", check=True)
    outcome = train(tmp_path, student, ROWS, taught_by(tmp_path / "store"), teacher={"frozen_in_files": 9})
    assert_matches(outcome, distil_plainly(student, teacher, in_steps(ROWS, 4)))


@pytest.mark.slow
def test_an_adapter_teaches_as_its_merged_model(tmp_path, student):
    base = save_teacher(tmp_path / "base")
    train(tmp_path / "first", base, ROWS, {"lora.rank": 4})
    first = tmp_path / "first" / "run"
    outcome = train(tmp_path, student, ROWS, taught_by(first / "adapter"), teacher={"frozen_in_files": 9})
    assert_matches(outcome, distil_plainly(student, first / "model", in_steps(ROWS, 4)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sampling", "placement"),
    [pytest.param({}, {}, marks=pytest.mark.gpu_tier), (SAMPLING, SHARDS)],
    ids=["examples", "prompts"],
)
def test_compiled_bf16_is_near_plain_pytorch(tmp_path, sampled, sampling, placement):
    student = save_model(tmp_path / "student", **SMALL)
    teacher = save_model(tmp_path / "teacher", hidden_size=64)
    fast = {"resources.device": "cuda", "resources.compile": True, "train.precision": "bf16"}
    outcome = train(tmp_path, student, PROMPTS if sampling else ROWS, taught_by(teacher) | sampling | fast, **placement)
    oracle = distil_plainly(student, teacher, sampled or in_steps(ROWS, 4), reverse=bool(sampling))
    assert outcome.losses == pytest.approx(oracle.losses, rel=0.02)
    assert outcome.norms == pytest.approx(oracle.norms, rel=0.03)


@pytest.mark.slow
def test_both_models_are_compiled_once(tmp_path, monkeypatch):
    trace_only(monkeypatch)
    student = save_model(tmp_path / "student", num_hidden_layers=1)
    teacher = save_model(tmp_path / "teacher", num_hidden_layers=2, hidden_size=64, vocab_size=104)
    rows = [row for count in range(2, 6) for row in random_rows(12, 96 // count - 5, 96 // count, seed=count)]
    settings = {"resources.compile": True, "train.batch_size": 12, "resources.micro_batch_tokens": 96}
    outcome = train(tmp_path, student, rows, taught_by(teacher) | settings, events=(counts := GraphCounts()))
    assert_matches(outcome, distil_plainly(student, teacher, in_steps(rows, 12)))
    assert 0 < counts[1] == counts[-1], counts


@pytest.mark.slow
@pytest.mark.gpu_tier
def test_a_stall_changes_nothing(tmp_path, device, student, teacher):
    """The teacher's slots are used again in each pass and evaluation, and its shards in turn with the student's."""
    settings = taught_by(teacher) | {"resources.device": device, "model.attention": "eager"}
    settings |= {"data.eval_fraction": 0.25, "train.eval_every": 1, "resources.micro_batch_tokens": 40}
    placement = SHARDS | {"pass_tokens": 40, "teacher": {"frozen_in_files": 2}}
    expected = train(tmp_path / "plain", student, ROWS[:8], settings, **placement)
    for part in ("upload", "compute"):
        with pytest.MonkeyPatch.context() as patch:
            stall(patch, part, device)
            assert_identical(train(tmp_path / part, student, ROWS[:8], settings, **placement), expected)


def test_a_step_uploads_each_layer_once_and_makes_logits_in_chunks(tmp_path, monkeypatch, student, teacher):
    uploads, heights = Counter(), []
    prefetch, logits = Slot.prefetch, LayerRunner.logits

    def counting(slot, tag, source, wait=None, frozen=None):
        if tag != slot._tag and frozen is not None:  # only the teacher has frozen matrices
            uploads[str(tag)] += 1
        prefetch(slot, tag, source, wait, frozen)

    monkeypatch.setattr(Slot, "prefetch", counting)
    monkeypatch.setattr(LayerRunner, "logits", lambda runner, rows: heights.append(len(rows)) or logits(runner, rows))
    settings = taught_by(teacher) | {"resources.micro_batch_tokens": 24, "train.batch_size": 12}
    train(tmp_path, student, ROWS, settings, head_chunk_tokens=10)
    assert len(uploads) == 6 and set(uploads.values()) == {1}
    assert max(heights) <= 10 and sum(heights) == read_metrics(tmp_path / "run")[0]["trained_tokens"]


@pytest.mark.parametrize("reverse", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["examples", "prompts"])
def test_evaluations_measure_the_divergence(tmp_path, student, teacher, sampled, reverse):
    rows = PROMPTS if reverse else ROWS
    held_out = tmp_path / "held-out.jsonl"
    held_out.write_text("".join(json.dumps(row) + "\n" for row in rows[8:]))
    settings = taught_by(teacher) | (SAMPLING if reverse else {}) | {"data.eval_path": str(held_out)}
    train(tmp_path, student, rows[:8], settings | {"train.eval_every": 1})
    run = tmp_path / "run"
    model = load_plainly(run / "model").eval()
    wanted = mean_divergence(load_plainly(teacher), model, None, sampled[-1] if reverse else rows[8:], reverse=reverse)
    assert read_metrics(run)[-1]["eval_loss"] == pytest.approx(wanted.item(), rel=1e-5)
    card = (run / "best" / "README.md").read_text()
    assert "distillation from a local `qwen3` model" in card and str(teacher) not in card
    if not reverse:
        result = evaluate(run / "model", held_out, f"objective.teacher={teacher}")
        assert result.divergence == pytest.approx(wanted.item(), rel=1e-5)
        with pytest.raises(InputError, match="teacher_base does nothing without"):
            evaluate(run / "model", held_out, f"objective.teacher_base={teacher}")


@pytest.mark.slow
def test_a_moved_teacher_resumes_and_a_changed_one_is_refused(tmp_path, student, teacher):
    settings = taught_by(teacher) | SAMPLING | {"output.checkpoint_every": 1}
    start(write_recipe(tmp_path / "unbroken", student, PROMPTS, settings))
    recipe = write_recipe(tmp_path, student, PROMPTS, settings)
    start(recipe, stop_after=3)
    moved, retrained, edited = (shutil.copytree(teacher, tmp_path / name) for name in ("moved", "retrained", "edited"))
    edit_tensors(retrained, lambda tensors: tensors["model.norm.weight"].add_(1e-3))
    edit_config(edited, rms_norm_eps=1e-3)
    for changed, said in ((retrained, "the teacher's weights"), (edited, "the teacher's config.json")):
        with pytest.raises(InputError, match=f"differs in: {said}"):
            start(recipe, f"objective.teacher={changed}")
    with pytest.raises(InputError, match="needs its teacher to go on"):
        start(recipe, f"objective.teacher={tmp_path / 'gone' / teacher.name}")
    assert "Resuming from step" in start(recipe, f"objective.teacher={moved}")
    assert_identical(read_outcome(tmp_path / "run"), read_outcome(tmp_path / "unbroken" / "run"))


def test_a_teacher_is_not_at_the_mercy_of_a_run(tmp_path, student):
    settings = {"output.checkpoint_every": 1}
    start(write_recipe(tmp_path, student, ROWS, settings), stop_after=2)
    run = tmp_path / "run"
    copy = shutil.copytree(student, tmp_path / "copy")
    for teacher, folder in ((run, run), (run / "checkpoints" / "step-000001", run), (copy, copy)):
        recipe = write_recipe(tmp_path, student, ROWS, taught_by(teacher) | {"output.dir": str(folder)})
        with pytest.raises(InputError, match="would replace its own input"):
            start(recipe, restart=True)
    events = []
    find_teacher(load_recipe(str(recipe), [f"objective.teacher={run}"]), events.append)
    assert "belongs to an unfinished run" in events[-1].text


def with_words(model, folder, words):
    shutil.copytree(model, folder)
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "a"))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("words", "settings", "said"),
    [
        ("acb", {}, 'differ in 2 tokens: "b" is id 1 to the student, and id 2 to the teacher. Choose'),
        pytest.param(["a", "b", "c", *map(str, range(50000))], {}, '50,000 tokens: "0" is unknown', id="a real size"),
        ("abcd", {}, '"d" is unknown to the student, and id 3 to the teacher. Give the student'),
        ("abc", {"model.add_tokens": ["<x>"]}, '"<x>" is id 3 to the student, and unknown to the teacher. The teacher'),
    ],
)
def test_tokenizers_that_differ_name_a_token(tmp_path, student, teacher, words, settings, said):
    student, teacher = with_words(student, tmp_path / "ours", "abc"), with_words(teacher, tmp_path / "theirs", words)
    with pytest.raises(InputError, match=said):
        train(tmp_path, student, ROWS, taught_by(teacher) | settings)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"objective.teacher": None}, "distill needs a teacher"),
        ({"objective.teacher_overrides": {"max_position_embeddings": 16}}, r"line \d+: .*teacher has 16 positions"),
        ({"objective.teacher_overrides": {"vocab_size": 90}}, r"line \d+: the id 9\d is outside the teacher's"),
        ({"objective.teacher_overrides": {"hidden_size": 64}}, "^objective.teacher: .*objective.teacher_overrides"),
        ({"objective.teacher_revision": "v1"}, "objective.teacher_revision applies to hub ids"),
        ({"data.format": "prompt", "data.train_on": "all"}, "data.train_on=all trains prompts"),
        ({"objective.rows": "prompts", "data.format": "text"}, "does not read. Set objective.rows to examples"),
        ({"objective.rows": "prompts"}, r"labels: .*objective\.rows=examples"),
    ],
)
def test_a_teacher_that_cannot_serve_is_refused(tmp_path, student, teacher, settings, said):
    with pytest.raises(InputError, match=said):
        train(tmp_path, student, ROWS, taught_by(teacher) | settings)


@pytest.mark.parametrize(
    ("ours", "stops", "warns"),
    [("llama-base", ["</s>", "<|im_end|>"], True), ("llama-chat", ["<|im_end|>"], False)],
)
def test_the_student_stops_where_its_teacher_does(tmp_path, ours, stops, warns):
    models = write_project(tmp_path) / "models"
    ids = AutoTokenizer.from_pretrained(models / "llama-chat").get_vocab()
    for name, eos in (("llama-base", "</s>"), ("llama-chat", "<|im_end|>")):
        (models / name / "generation_config.json").write_text(json.dumps({"eos_token_id": [ids[eos]]}))
    rows = [{"prompt": "Why?", "completion": "So."}]
    said = start(write_recipe(tmp_path, models / ours, rows, taught_by(models / "llama-chat")))
    exported = json.loads((tmp_path / "run" / "model" / "generation_config.json").read_text())
    assert exported["eos_token_id"] == [ids[token] for token in stops]
    assert (f"set data.chat_template={models / 'llama-chat'}." in said) == warns


def test_the_length_that_is_advised_leaves_room_for_the_completion(tmp_path, student, teacher):
    settings = taught_by(teacher) | SAMPLING | {"objective.teacher_overrides": {"max_position_embeddings": 10}}
    with pytest.raises(InputError, match=r"data\.max_length to at most 4\."):
        train(tmp_path, student, PROMPTS, settings)


def test_a_random_teacher_needs_only_its_config(tmp_path, student, teacher):
    (tmp_path / "shape").mkdir()
    shutil.copy(teacher / "config.json", tmp_path / "shape")
    with pytest.raises(InputError, match=r"set objective\.teacher_init=random"):
        train(tmp_path, student, ROWS[:4], taught_by(tmp_path / "shape"))
    settings = taught_by(tmp_path / "shape") | {"objective.teacher_init": "random", "train.epochs": 2}
    losses = train(tmp_path, student, ROWS[:4], settings).losses
    assert 0 < losses[1] < losses[0]


@pytest.mark.slow
def test_profile_plans_and_traces_both_models(tmp_path, monkeypatch, student, teacher):
    measure_once(monkeypatch)
    recipe = write_recipe(tmp_path, student, ROWS, taught_by(teacher))
    done = CliRunner().invoke(app, ["profile", str(recipe), "--json", "--trace", str(tmp_path / "trace.json")])
    plan = json.loads(done.stdout)["plan"]
    stored = sum(tensor.nbytes for tensor in tensors_in(teacher).values())
    assert plan["fits"] and stored <= plan["host_bytes_by_purpose"]["the teacher"] < 1.05 * stored
    assert "forward of layer 3" in (tmp_path / "trace.json").read_text()  # the student has two
