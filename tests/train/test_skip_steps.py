"""A step that is not finite, and train.skip_steps."""

import json
import math
import signal

import pytest
import torch

from megatrain_cli.data.records import Place
from megatrain_cli.errors import InputError, RunError, StoppedError
from megatrain_cli.events import StepFinished
from megatrain_cli.generation.sampler import Sampler
from megatrain_cli.objectives.dpo import PreferenceLoss
from megatrain_cli.recipe.load import load_recipe
from megatrain_cli.train import checkpointer, trainer
from megatrain_cli.train.faults import describe_places
from megatrain_cli.train.run import run_training
from megatrain_cli.train.signals import StopRequest
from megatrain_cli.ui.figures import scalars_of
from megatrain_cli.ui.report.curves import read_curves
from tests.objectives import test_dpo, test_grpo
from tests.objectives.test_dpo import Job
from tests.support.oracle import train_plainly
from tests.support.tiny import (
    OPTIMIZER,
    VOCABULARY,
    assert_identical,
    edit_tensors,
    force_placement,
    in_steps,
    names_in,
    random_rows,
    read_metrics,
    save_model,
)

POISON = VOCABULARY - 1
IN_ORDER = ("data.shuffle=false", "train.epochs=1", "output.checkpoint_every=auto")
ALL_ON_THE_DEVICE = {"resident_layers": 2, "resident_embedding": True, "resident_head": True}


def poisoned_job(folder):
    """Five steps of four rows. The third overflows, at a token whose embedding is huge."""
    model = save_model(folder / "model", num_hidden_layers=2)

    def poison(tensors):
        tensors["model.embed_tokens.weight"][POISON] = 3e38

    edit_tensors(model, poison)
    rows = random_rows(20, vocabulary=POISON)
    rows[9] = {"input_ids": [5, POISON, 6, 7]}
    return (
        Job(folder, model, rows, {"resources.disk_dir": str(folder), "resources.micro_batch_tokens": 24}),
        model,
        rows,
    )


def skipping_plainly(model, rows, skipped, monkeypatch, **optimizer):
    """As under GradScaler: the scheduler steps, and the optimizer does not."""
    step = torch.optim.AdamW.step
    calls = []

    def step_unless_skipped(self):
        calls.append(None)
        if len(calls) not in skipped:
            step(self)

    with monkeypatch.context() as patch:
        patch.setattr(torch.optim.AdamW, "step", step_unless_skipped)
        return train_plainly(model, in_steps(rows, 4), **OPTIMIZER | optimizer)


@pytest.mark.parametrize(
    ("clip", "placement", "is_saved"),
    [
        (0.5, {"resident_layers": 1}, True),
        (0.5, {"weights_on_disk": 2, "moments_on_disk": 9, "part_size": 1280, "pass_tokens": 30}, True),
        (None, ALL_ON_THE_DEVICE, True),
        (None, {}, False),
    ],
    ids=["clipped", "on-disk", "unclipped-on-the-device", "unclipped"],
)
def test_a_run_gets_past_a_step_that_is_not_finite(tmp_path, monkeypatch, clip, placement, is_saved):
    force_placement(monkeypatch, **placement)
    job, model, rows = poisoned_job(tmp_path)
    settings = (*IN_ORDER, f"optimizer.max_grad_norm={json.dumps(clip)}")
    with pytest.raises(RunError, match=r"(?s)at step 3.*rows\.jsonl, lines 9-12\..*train\.skip_steps=\[3\]"):
        job.start(*settings)
    assert [path.name for path in job.run.glob("checkpoints/*")] == (["step-000002"] if is_saved else [])
    outcome = job.start(*settings, "train.skip_steps=[3]")
    assert job.said("Resuming") == is_saved
    oracle = skipping_plainly(model, rows, {3}, monkeypatch, max_grad_norm=clip)
    assert outcome.losses.pop(2) is None and not math.isfinite(oracle.losses.pop(2) + oracle.norms[2])
    assert outcome.losses == pytest.approx(oracle.losses, rel=1e-5)
    assert outcome.rates == pytest.approx(oracle.rates, rel=1e-12)
    torch.testing.assert_close(outcome.weights, oracle.weights, rtol=1e-6, atol=3e-5)


def test_a_resume_goes_by_the_steps_that_were_skipped_and_not_by_the_list(tmp_path):
    job = Job(
        tmp_path, save_model(tmp_path / "model", num_hidden_layers=1), random_rows(14), {"data.eval_fraction": 0.1}
    )
    expected = job.start("train.skip_steps=[1,3,8]")
    *_, last_trained, last = read_metrics(job.run)
    assert (last["step"], last["skipped"], last["loss"], last["grad_norm"], last["tokens"]) == (8, True, None, None, 0)
    assert last["eval_loss"] > 0 and set(last) == {*last_trained, "skipped", "eval_loss"}
    summary = json.loads((job.run / "summary.json").read_text())
    assert (summary["steps"], summary["final_loss"]) == (8, last_trained["loss"])
    logged = scalars_of(last)
    assert logged["skipped"] == 1 and "loss" not in logged
    assert [math.isnan(loss) for loss in read_curves(job.run).columns["loss"]] == [1, 0, 1, 0, 0, 0, 0, 1]
    job.start("train.skip_steps=[1,3]", crash_after=5, restart=True)
    assert_identical(job.start("train.skip_steps=[2,8]"), expected)
    assert job.said("cannot undo step 2")
    with pytest.raises(InputError, match="lists every step"):
        job.start("train.skip_steps=[1,2]", "train.max_steps=2", restart=True)


def test_a_signal_after_only_skipped_steps_saves_a_checkpoint(tmp_path):
    job = Job(tmp_path, save_model(tmp_path / "model", num_hidden_layers=1), random_rows(12), {})
    recipe = load_recipe(str(job.recipe), [*IN_ORDER, "train.skip_steps=[1,2]"])
    stop = StopRequest()

    def signal_after_step_2(event):
        if isinstance(event, StepFinished) and event.step == 2:
            stop.signal = signal.SIGTERM

    with pytest.raises(StoppedError, match="after step 2"):
        run_training(recipe, signal_after_step_2, stop=stop)
    assert [path.name for path in job.run.glob("checkpoints/*")] == ["step-000002"]
    outcome = job.start(*IN_ORDER)
    assert job.said("Resuming from step-000002")
    assert [loss is None for loss in outcome.losses] == [True, True, False]


def test_the_state_of_a_diverging_run_displaces_no_checkpoint(tmp_path, monkeypatch):
    job, *_ = poisoned_job(tmp_path)
    settings = (*IN_ORDER, "output.keep=1")
    job.start(*settings, "output.checkpoint_every=1", crash_after=2)
    with pytest.raises(RunError, match="at step 3"):
        job.start(*settings)
    assert names_in(job.run / "checkpoints") == ["step-000001", "step-000002"]
    monkeypatch.setattr(trainer, "what_is_not_finite", lambda _: "The loss is nan")
    with pytest.raises(RunError, match="at step 4"):
        job.start(*IN_ORDER, "train.skip_steps=3")
    assert names_in(job.run / "checkpoints") == ["step-000001", "step-000002"]


def test_the_checkpoint_from_before_a_divergence_outlasts_resumes_until_a_sound_save(tmp_path, monkeypatch):
    job, *_ = poisoned_job(tmp_path)
    settings = (*IN_ORDER, "output.keep=1")
    job.start(*settings, "output.checkpoint_every=1", crash_after=2)
    for _ in range(2):  # a scheduler may start the same command again
        with pytest.raises(RunError, match="at step 3"):
            job.start(*settings)
        assert names_in(job.run / "checkpoints") == ["step-000001", "step-000002"]
    held_during_saves = []
    write_manifest = checkpointer.write_manifest

    def count_and_write(*given, **named):
        held_during_saves.append(len(names_in(job.run / "checkpoints")))
        write_manifest(*given, **named)

    monkeypatch.setattr(checkpointer, "write_manifest", count_and_write)
    problems = iter([None, "The loss is nan"])
    monkeypatch.setattr(trainer, "what_is_not_finite", lambda _: next(problems, None))
    with pytest.raises(RunError, match="at step 5"):
        job.start(*settings, "train.skip_steps=3")
    assert names_in(job.run / "checkpoints") == ["step-000001", "step-000004"]
    job.start(*settings, "train.skip_steps=3")
    assert names_in(job.run / "checkpoints") == ["step-000005"]
    assert held_during_saves == [1, 1]  # the disk was planned for one more than output.keep


def test_the_rows_of_pairs_are_named(tmp_path, monkeypatch):
    job = Job(tmp_path, test_dpo.chat_model(tmp_path, num_hidden_layers=1), test_dpo.PAIRS, test_dpo.SETTINGS)
    loss = PreferenceLoss.__call__
    monkeypatch.setattr(PreferenceLoss, "__call__", lambda *given, **named: loss(*given, **named) * math.nan)
    with pytest.raises(RunError, match=r"(?s)at step 2.*rows\.jsonl, lines 5-8\..*skip_steps=\[1,2\]"):
        job.start(*IN_ORDER, "train.skip_steps=1")


def test_logits_that_are_not_finite_while_sampling(tmp_path, monkeypatch):
    model = test_grpo.stopping(save_model(tmp_path / "model", num_hidden_layers=1))
    job = Job(tmp_path, model, test_grpo.ROWS, test_grpo.settings_in(tmp_path, max_new_tokens=3))
    choose = Sampler.__call__

    def failing_at_step_2(choice, logits, sequences):
        return choose(choice, logits * math.nan if choice.seed[-1] == 2 else logits, sequences)

    monkeypatch.setattr(Sampler, "__call__", failing_at_step_2)
    with pytest.raises(RunError, match=r"logits are not finite at step 2.*rows\.jsonl, lines 3-4\."):
        job.start(*IN_ORDER)
    assert names_in(job.run / "checkpoints") == ["step-000001"]
    job.start(*IN_ORDER, "train.skip_steps=2")
    assert [json.loads(line)["step"] for line in (job.run / "completions.jsonl").read_text().splitlines()] == [1, 3]


def test_rows_are_named_file_by_file():
    places = [Place("b.parquet", 2, "row"), *(Place("a.jsonl", line) for line in (7, 2, 1, 3, 3, 9, 10))]
    assert describe_places(places) == "a.jsonl, lines 1-3, 7, 9-10; b.parquet, row 2"
