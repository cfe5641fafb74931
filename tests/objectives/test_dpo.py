"""DPO, against plain PyTorch."""

import json
import math
import random
import shutil

import pytest
import torch

from megatrain_cli.errors import InputError
from megatrain_cli.events import Notice, Progress, StepFinished
from megatrain_cli.objectives import dpo
from megatrain_cli.recipe.load import load_recipe
from megatrain_cli.train.run import run_training
from tests.support import families
from tests.support.data.chat_fixtures import write_jsonl, write_tiny_tokenizer
from tests.support.oracle import descend_plainly, dpo_margins, load_plainly
from tests.support.tiny import (
    OPTIMIZER,
    assert_identical,
    edit_config,
    flip_bit,
    force_placement,
    in_steps,
    megatrain,
    optimizer_keys,
    read_metrics,
    read_outcome,
    save_model,
    train,
    write_recipe,
)
from tests.train.test_checkpoints import Crash

BETA = 0.3
GENTLE = OPTIMIZER | {"lr": 1e-3, "eps": 1e-3}
SETTINGS = {"objective.name": "dpo", "objective.beta": BETA} | optimizer_keys(GENTLE)


def random_pairs(count, seed=0):
    def text(most):
        return "".join(rng.choices("abcdefgh ", k=rng.randint(2, most))).strip() + "z"

    rng = random.Random(seed)
    return [{"prompt": text(6), "chosen": text(20), "rejected": text(20)} for _ in range(count)]


PAIRS = random_pairs(10)


def chat_model(folder, **changes):
    return save_model(folder / "model", vocab_size=write_tiny_tokenizer(folder / "model"), **changes)


def tokens_of(folder, *options):
    """As the data command shows them."""
    return [
        json.loads(line) for line in megatrain("data", folder / "recipe.yaml", "--json", *options).stdout.splitlines()
    ]


def plain_dpo(model, pairs, optimizer=GENTLE):
    seen = []

    def loss_of(model, reference, step):
        seen.append(dpo_margins(model, reference, step, BETA))
        return -torch.nn.functional.logsigmoid(seen[-1]).mean()

    return descend_plainly(model, in_steps(pairs, 4), loss_of, **optimizer), seen


def assert_close(outcome, oracle):
    """A margin is a difference of sums near 100, so fp32 leaves it 1e-5 uncertain."""
    assert outcome.losses == pytest.approx(oracle.losses, abs=2e-5)
    assert outcome.norms == pytest.approx(oracle.norms, rel=5e-5)
    torch.testing.assert_close(outcome.weights, oracle.weights, rtol=0, atol=3e-6)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dpo")
    model = chat_model(folder, attention_dropout=0.2)
    write_recipe(folder, model, PAIRS, SETTINGS)
    pairs = tokens_of(folder)
    return model, max(len(pair["chosen"]["input_ids"]) + len(pair["rejected"]["input_ids"]) for pair in pairs), pairs


@pytest.mark.gpu_tier
@pytest.mark.parametrize(
    ("micro_batch", "packing", "placement"),
    [
        ("auto", True, {}),
        (7, True, {"head_chunk_tokens": 5, "kept_layers": 2}),
        (45, True, {"pass_tokens": 1, "saved_on_host": 4}),
        (60, False, {"pass_tokens": 2, "resident_layers": 2, "resident_embedding": True}),
        (100, True, {"part_size": 4096, "head_chunk_tokens": 9}),
    ],
)
def test_steps_equal_plain_pytorch(tmp_path, device, plain, micro_batch, packing, placement):
    """The model has dropout, which must be off. A pass is given in longest pairs."""
    model, longest_pair, pairs = plain
    placement = placement | (
        {"pass_tokens": placement["pass_tokens"] * longest_pair} if "pass_tokens" in placement else {}
    )
    settings = {"resources.device": device, "resources.micro_batch_tokens": micro_batch, "data.packing": packing}
    outcome = train(tmp_path, model, PAIRS, SETTINGS | settings, **placement)
    oracle, margins = plain_dpo(model, pairs)
    assert outcome.losses[0] == pytest.approx(math.log(2), abs=1e-5) and abs(outcome.losses[2] - math.log(2)) > 1e-3
    assert_close(outcome, oracle)
    lines = read_metrics(tmp_path / "run")
    assert [line["margin"] for line in lines] == pytest.approx([step.mean().item() for step in margins], abs=3e-5)
    assert [line["accuracy"] for line in lines[1:]] == [(step > 0).float().mean().item() for step in margins[1:]]
    assert json.loads((tmp_path / "run/model/config.json").read_text())["attention_dropout"] == 0.2


def test_a_mixture_has_no_balancing_loss(tmp_path, plain):
    config = families.config_of("mixtral")
    config.vocab_size = write_tiny_tokenizer(tmp_path / "model")
    torch.manual_seed(0)
    families.auto_class(config).from_config(config).save_pretrained(tmp_path / "model")
    assert_close(train(tmp_path, tmp_path / "model", PAIRS, SETTINGS), plain_dpo(tmp_path / "model", plain[2])[0])


def test_in_bf16_it_follows_fp32(tmp_path, device, plain):
    settings = SETTINGS | {"train.precision": "bf16", "resources.device": device, "resources.compile": device == "cuda"}
    outcome = train(tmp_path, plain[0], PAIRS, settings)
    oracle = plain_dpo(plain[0], plain[2])[0]
    assert outcome.losses == pytest.approx(oracle.losses, abs=0.02)
    assert outcome.norms == pytest.approx(oracle.norms, rel=0.05)


def scoring_progress(events):
    return [event for event in events if isinstance(event, Progress) and event.unit == "pairs"]


def test_evaluation_is_against_the_starting_weights(tmp_path, plain):
    write_jsonl(tmp_path / "held.jsonl", random_pairs(5, seed=1))
    events = []
    settings = SETTINGS | {"data.eval_path": str(tmp_path / "held.jsonl")}
    train(tmp_path, plain[0], PAIRS, settings, events=events)
    trained, start = (load_plainly(folder).eval() for folder in (tmp_path / "run/model", plain[0]))
    margins = dpo_margins(trained, start, tokens_of(tmp_path, "--held-out"), BETA)
    line = read_metrics(tmp_path / "run")[-1]
    expected = -torch.nn.functional.logsigmoid(margins).mean(), margins.mean(), (margins > 0).float().mean()
    logged = line["eval_loss"], line["eval_margin"], line["eval_accuracy"]
    assert logged == pytest.approx([value.item() for value in expected], abs=3e-5)
    scored = [(event.task, event.done) for event in scoring_progress(events)]
    assert ("Scoring pairs", 10) in scored and scored[-1] == ("Scoring held-out pairs", 5)


class Job:
    def __init__(self, folder, model, rows, settings):
        settings = settings | {"data.shuffle": True, "train.epochs": 2, "output.checkpoint_every": 2}
        self.recipe = write_recipe(folder, model, rows, settings)
        self.run = folder / "run"

    def start(self, *overrides, crash_after=None, restart=False):
        def report(event):
            self.events.append(event)
            if isinstance(event, StepFinished) and event.step == crash_after:
                raise Crash

        self.events = []
        try:
            run_training(load_recipe(str(self.recipe), overrides), report, restart=restart)
        except Crash:
            return None
        return read_outcome(self.run)

    def said(self, text):
        return any(text in event.text for event in self.events if isinstance(event, Notice))

    @property
    def scored(self):
        return {event.task for event in self.events if isinstance(event, Progress) and event.unit == "pairs"}


@pytest.mark.slow
@pytest.mark.parametrize("mishap", ["none", "deleted", "damaged"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_resumed_run_never_scores_with_trained_weights(tmp_path, monkeypatch, mishap, precision):
    """Two layers fit the slots, so the starting weights are still there when the checkpoint has loaded."""
    force_placement(monkeypatch)
    model = chat_model(tmp_path, num_hidden_layers=2, tie_word_embeddings=True)
    job = Job(tmp_path, model, PAIRS, SETTINGS | {"train.precision": precision})
    expected = job.start()
    scores = job.run / "reference-scores.bin"
    job.start(crash_after=3, restart=True)
    {"none": lambda: None, "deleted": scores.unlink, "damaged": lambda: flip_bit(scores, 8 * 200)}[mishap]()
    assert_identical(job.start(), expected)
    assert (
        job.said("Resuming") and bool(job.scored) == (mishap != "none") and job.said("damaged") == (mishap == "damaged")
    )


def test_scoring_that_is_cut_short_goes_on_where_it_was(tmp_path, monkeypatch):
    monkeypatch.setattr(dpo, "_SAVING_SECONDS", 0)
    job = Job(tmp_path, chat_model(tmp_path, num_hidden_layers=1), PAIRS, SETTINGS | {"train.batch_size": 2})
    expected = job.start()
    reached = []
    shutil.rmtree(job.run)

    def report(event):
        if isinstance(event, Progress) and event.unit == "pairs" and event.done >= 5:
            reached.append(event.done)
            raise Crash

    with pytest.raises(Crash):
        run_training(load_recipe(str(job.recipe), []), report)
    assert_identical(job.start(), expected)
    assert scoring_progress(job.events)[0].done == reached[0] < 10


def test_what_is_scored_again_and_what_is_refused(tmp_path):
    model = chat_model(tmp_path, num_hidden_layers=1)
    job = Job(tmp_path, model, PAIRS, SETTINGS)
    held = f"data.eval_path={tmp_path / 'held.jsonl'}"
    job.start(crash_after=3)
    with pytest.raises(InputError, match=r"objective\.beta"):
        job.start("objective.beta=0.5")
    write_jsonl(tmp_path / "held.jsonl", random_pairs(3, seed=1))
    (model / "model.safetensors").rename(tmp_path / "away")
    with pytest.raises(InputError, match=r"no score under the starting weights.*Put them back"):
        job.start(held)
    job.start(crash_after=5)
    (tmp_path / "away").rename(model / "model.safetensors")
    job.start(held)
    assert job.scored == {"Scoring held-out pairs"}
    edit_config(model, rms_norm_eps=0.01)
    job.start(restart=True)
    assert job.scored == {"Scoring pairs"}


@pytest.mark.slow
def test_profile_counts_a_step_of_pairs(tmp_path, plain):
    recipe = write_recipe(tmp_path, plain[0], PAIRS, SETTINGS | {"train.batch_size": 10})
    plan = json.loads(megatrain("profile", recipe, "--json", "--trace", tmp_path / "trace.json").stdout)["plan"]
    assert (plan["steps"], plan["step_tokens"]) == (
        1,
        sum(len(row["input_ids"]) for pair in plain[2] for row in pair.values()),
    )
    assert (tmp_path / "trace.json").exists()
