"""The start, the best and the last of a run's evaluations; best/, exports/ and train.patience."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peft import PeftModel

from megatrain_cli.errors import DoesNotFitError, InputError, RunError
from megatrain_cli.events import Notice
from megatrain_cli.plan.disk_space import DiskJob, disk_settings_that_fit, least_bytes, plan_disk
from megatrain_cli.recipe.load import load_recipe
from megatrain_cli.recipe.schema import OutputSettings
from megatrain_cli.run_files import result_of
from megatrain_cli.scoreboard import Scoreboard
from megatrain_cli.setup import planning
from megatrain_cli.train import results
from megatrain_cli.train.run import run_training
from megatrain_cli.train.trainer import Trainer
from tests.support.oracle import evaluate_plainly, load_plainly
from tests.support.tiny import names_in, random_rows, read_metrics, save_model, tensors_in, write_recipe

# A few of the model's tokens, so that it first learns which those are, and then learns its rows by heart.
ROWS = random_rows(8, 8, 12, vocabulary=12)
HELD_OUT = random_rows(9, 8, 12, seed=1, vocabulary=12)


class Killed(BaseException):
    """Like SIGKILL, it gives the run no chance to save."""


class Job:
    def __init__(self, folder, device="cpu", dtype=torch.float32, **settings):
        self.folder = folder
        self.run = folder / "run"
        self.model = save_model(folder / "source", num_hidden_layers=2, dtype=dtype)
        self.hold_out(HELD_OUT)
        self.settings = {"data.eval_path": str(folder / "eval.jsonl"), "train.eval_every": 2, "train.max_steps": 20}
        self.settings |= {"optimizer.schedule": "constant", "optimizer.lr": 0.02, "resources.device": device}
        self.settings |= {name.replace("__", "."): value for name, value in settings.items()}

    def hold_out(self, rows):
        (self.folder / "eval.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def train(self, *overrides, **options):
        recipe = load_recipe(str(write_recipe(self.folder, self.model, ROWS, self.settings)), overrides)
        self.events = []
        return run_training(recipe, self.events.append, **options)

    def kill_before(self, step, monkeypatch):
        train_step = Trainer.train_step

        def killing(trainer, number):
            if number == step:
                raise Killed
            train_step(trainer, number)

        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(Trainer, "train_step", killing)
            self.train()

    def script(self, monkeypatch, *losses):
        """Has the next evaluations give these losses."""
        upcoming = iter(losses)
        monkeypatch.setattr(Trainer, "evaluate", lambda _: {"loss": next(upcoming)})

    def losses(self):
        lines = read_metrics(self.run)
        later = {line["step"]: line["eval_loss"] for line in lines if "eval_loss" in line}
        return {0: lines[0]["initial_eval_loss"], **later}

    def summary(self):
        return json.loads((self.run / "summary.json").read_text())

    def best_step(self):
        return json.loads((self.run / "best/.megatrain.json").read_text())["step"]

    def warnings(self):
        return " ".join(event.text for event in self.events if isinstance(event, Notice) and event.warning)


def assert_same_weights(folder, other):
    torch.testing.assert_close(tensors_in(folder), tensors_in(other), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.gpu_tier
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_best_scores_its_loss_in_plain_transformers_also_after_a_kill(tmp_path, device, monkeypatch, lora):
    settings = {"lora__rank": 8, "lora__also_train": ["lm_head"]} if lora else {}
    job = Job(tmp_path, device, torch.bfloat16, output__dtype="bf16", output__checkpoint_every=3, **settings)
    job.settings["output.export_every"] = 8

    def score(folder):
        model = PeftModel.from_pretrained(load_plainly(job.model), folder) if lora else load_plainly(folder)
        return evaluate_plainly(model, HELD_OUT)

    job.kill_before(6, monkeypatch)
    assert score(job.run / "best") == pytest.approx(min(job.losses().values()), rel=1e-5)
    line = job.train()
    losses = job.losses()
    step = min(losses, key=losses.get)
    assert 0 < step < 20 and [each["step"] for each in read_metrics(job.run)] == list(range(1, 21))
    assert losses[0] == pytest.approx(evaluate_plainly(load_plainly(job.model), HELD_OUT), rel=1e-5)
    assert score(job.run / "best") == pytest.approx(losses[step], rel=1e-5)
    figures = {"initial_eval_loss": losses[0], "best_eval_loss": losses[step], "best_step": step}
    assert figures.items() <= job.summary().items() and not job.summary()["stopped_early"]
    assert "It beat its starting model" in line and f"The best weights are in {job.run / 'best'}." in line
    assert f"{losses[0]:.4f} at the start, {losses[step]:.4f} at best (step {step}), {losses[20]:.4f} at last" in line
    assert names_in(job.run / "exports") == ["step-000008", "step-000016"]
    assert score(job.run / "exports/step-000016") == pytest.approx(losses[16], rel=5e-3)  # rounded, as asked


@pytest.mark.slow
def test_after_bf16_arithmetic_best_is_rounded_as_its_evaluation_was(tmp_path):
    job = Job(tmp_path, train__precision="bf16", train__max_steps=2, output__dtype="auto")
    assert "The best weights are in" in job.train() and job.best_step() == 2
    last = tensors_in(job.run / "model")
    assert {tensor.dtype for tensor in last.values()} == {torch.float32}
    rounded = {name: tensor.bfloat16() for name, tensor in last.items()}
    torch.testing.assert_close(tensors_in(job.run / "best"), rounded, rtol=0, atol=0)
    assert load_plainly(job.run / "best", dtype="auto").dtype == torch.bfloat16


@pytest.mark.slow
def test_a_resume_takes_best_and_exports_back_to_its_checkpoint(tmp_path, monkeypatch):
    job = Job(tmp_path, train__eval_every=1, output__checkpoint_every=3, output__export_every=1, train__max_steps=9)
    job.script(monkeypatch, 9, 8, 7, 8, 8, 8, 5, 4, 3)  # the best at steps 3 and 6 are steps 2 and 6
    job.kill_before(9, monkeypatch)
    assert job.best_step() == 8 and names_in(job.run / "earlier-best") == ["step-000002"]
    (job.run / "best/notes.txt").write_text("mine")
    shutil.copytree(job.run, tmp_path / "killed")
    for checkpoint, best in ((6, 6), (3, 2)):
        if checkpoint == 3:
            shutil.rmtree(job.run)
            shutil.copytree(tmp_path / "killed", job.run)
            shutil.rmtree(job.run / "checkpoints/step-000006")
        job.script(monkeypatch, 10)  # as another device might have it
        job.train(f"train.max_steps={checkpoint + 1}")
        assert job.best_step() == job.summary()["best_step"] == best
        assert_same_weights(job.run / "best", job.run / f"exports/step-{best:06}")
        assert len(names_in(job.run / "exports")) == checkpoint + 1
        assert [path.read_text() for path in job.run.glob("beside-earlier-*/*")] == ["mine"]
    job.train(
        "train.max_steps=1", "train.eval_every=null", "data.eval_path=null", "output.export_every=null", restart=True
    )
    assert not {"best", "earlier-best", "exports"} & set(names_in(job.run))
    assert job.summary()["best_step"] is job.summary()["initial_eval_loss"] is None


@pytest.mark.slow
def test_a_kill_between_the_renames_or_a_failed_write_loses_nothing(tmp_path, monkeypatch):
    job = Job(tmp_path, train__eval_every=1, output__checkpoint_every=2, train__max_steps=4)
    rename = Path.rename

    def killing(path, target):
        if path.match("earlier-best/step-000003"):
            raise Killed
        return rename(path, target)

    def full(*_):
        raise OSError(28, "No space left on device")

    job.script(monkeypatch, 9, 8, 9, 7, 6, 9)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Path, "rename", killing)
        job.train()
    with monkeypatch.context() as patch, pytest.raises(RunError, match=r"step 3 were not written.*No space"):
        patch.setattr(results, "write_index", full)
        job.train()
    assert job.best_step() == 1 and "step-000003" in names_in(job.run / "checkpoints")
    job.train()
    assert job.best_step() == 3 and job.losses() == {0: 9, 1: 8, 2: 9, 3: 6, 4: 9}


@pytest.mark.slow
def test_patience_counts_across_a_resume_and_ends_the_run_for_good(tmp_path, monkeypatch):
    job = Job(tmp_path, train__patience=3, output__checkpoint_every=1, train__eval_every="epoch")
    job.script(monkeypatch, 5, 6, 5, 7, 4, 4, 4, 4, 4, 8, 9)
    job.kill_before(5, monkeypatch)
    line = job.train()
    assert line.startswith("Trained 6 steps") and "ended it, after 3 evaluations with no gain" in line
    assert "It did not beat its starting model" in line and "which are the starting ones, are in" in line
    assert_same_weights(job.run / "best", job.model)
    assert (job.summary()["best_step"], job.summary()["stopped_early"]) == (0, True)
    assert "already finished" in job.train("train.max_steps=30")
    (job.run / "summary.json").unlink()  # as if killed while exporting
    assert job.train() == line and len(read_metrics(job.run)) == 6
    job.settings["optimizer.lr"] = 0.01
    assert job.train(amend=True).startswith("Trained 14 steps") and job.best_step() == 8
    assert job.train("train.patience=4").startswith("Trained 16 steps")

    job.hold_out(HELD_OUT[1:])
    assert "The start was not evaluated on these rows" in job.train() and "have changed" in job.warnings()
    assert job.best_step() == job.summary()["best_step"] == 18 and job.summary()["initial_eval_loss"] is None


@pytest.mark.slow
def test_a_start_with_no_finite_loss_still_trains(tmp_path, monkeypatch):
    job = Job(tmp_path, train__max_steps=2)
    losses = iter([math.nan, 3.0])
    monkeypatch.setattr(Trainer, "_evaluate_share", lambda *_: {"loss": next(losses)})
    job.train()
    assert "no start to beat" in job.warnings() and job.summary()["initial_eval_loss"] is None and job.best_step() == 2

    job.settings["model.path"] = str(job.run / "best")
    with pytest.raises(InputError, match="would replace its own input"):
        job.train(restart=True)


@pytest.mark.slow
def test_a_disk_with_no_room_for_best_still_trains(tmp_path, monkeypatch):
    job = Job(tmp_path, train__max_steps=4)

    def with_least_room(disk):
        least = least_bytes(replace(disk, settings=replace(disk.settings, keep_best=False)))
        return plan_disk(replace(disk, room=least))

    monkeypatch.setattr(planning, "plan_disk", with_least_room)
    with pytest.raises(DoesNotFitError, match=r"(?s)for the best weights.*output\.keep_best=false"):
        job.train("output.keep_best=true")
    assert job.train().startswith("Trained 4 steps") and "so the run writes no best/" in job.warnings()
    assert not {"best", "earlier-best"} & set(names_in(job.run))


@pytest.mark.slow
def test_new_held_out_rows_lose_no_best_of_the_former_ones(tmp_path, monkeypatch):
    job = Job(tmp_path, output__checkpoint_every=4, output__keep=1)
    job.script(monkeypatch, 9, 8, 7, 6, 30, 20, 21, 19, 18, 17, 16)
    job.kill_before(7, monkeypatch)
    assert job.best_step() == 6
    job.hold_out(HELD_OUT[1:])
    job.kill_before(5, monkeypatch)
    assert job.best_step() == 4 and "Step 4 then moves" in job.warnings()
    shutil.copytree(job.run / "best", tmp_path / "former")
    job.kill_before(10, monkeypatch)
    planned = []
    monkeypatch.setattr(planning, "plan_disk", lambda disk: planned.append(disk.former_bests) or plan_disk(disk))
    job.train("train.max_steps=12")  # this start learns of the change from the metrics
    assert job.best_step() == 12 and names_in(job.run / "earlier-best") == ["step-000004"] and set(planned) == {1}
    assert_same_weights(job.run / "earlier-best/step-000004", tmp_path / "former")


@pytest.mark.slow
def test_a_start_with_no_checkpoint_warns_of_the_models_that_it_discards(tmp_path, monkeypatch):
    job = Job(tmp_path, output__export_every=2, output__checkpoint_every=10)
    job.kill_before(3, monkeypatch)
    job.kill_before(1, monkeypatch)
    assert f"that discards {job.run / 'best'} and 1 more." in job.warnings() and job.best_step() == 0


@pytest.mark.slow
def test_with_checkpoints_off_only_a_restart_discards_trained_models(tmp_path, monkeypatch):
    job = Job(tmp_path, output__export_every=2, train__max_steps=4)
    job.kill_before(3, monkeypatch)
    with pytest.raises(InputError, match=r"would delete .*best and 1 more.*--restart"):
        job.train()
    assert job.best_step() == 2 and names_in(job.run / "exports") == ["step-000002"]
    assert job.train(restart=True).startswith("Trained 4 steps")


def test_what_is_refused(tmp_path):
    job = Job(tmp_path)
    with pytest.raises(InputError, match=r"needs train\.eval_every"):
        job.train("train.eval_every=null", "train.patience=2")
    (job.run / "best").mkdir(parents=True)
    with pytest.raises(InputError, match="best was not written by a run"):
        job.train()


@pytest.mark.parametrize(
    ("best", "summary", "record", "said"),
    [
        (2, {"steps": 4, "dtype": "bf16", "best_step": 2}, {"source": {}}, "of step 2,"),
        (0, {}, {"source": {}, "identity": {"lora.rank": 2}}, "of the starting model,"),  # it has not finished
        (4, {}, {"source": {}}, None),
        (2, {"steps": 4, "dtype": "bf16", "best_step": 4}, {"source": {}}, None),  # best/ has fallen behind
        (2, {}, {"source": None, "identity": {"lora.rank": 2}}, None),  # nothing could load that adapter
    ],
)
def test_a_command_that_is_given_a_run_points_to_a_better_best(tmp_path, best, summary, record, said):
    for folder in ("best", "checkpoints/step-000004"):
        (tmp_path / folder).mkdir(parents=True)
    for name, content in {"best/.megatrain.json": {"step": best}, "summary.json": summary, "run.json": record}.items():
        (tmp_path / name).write_text(json.dumps(content))
    events = []
    assert result_of(tmp_path, "Converting", events.append) == tmp_path / "checkpoints/step-000004"
    warnings = [event.text for event in events if event.warning]
    assert [said in text and text.endswith(f"give {tmp_path / 'best'}.") for text in warnings] == [True] * bool(said)


def test_with_rewards_the_best_is_the_highest():
    first = {"step": 1, "initial_eval_loss": -0.25, "initial_eval_reward": 0.25, "eval_loss": -0.5, "eval_reward": 0.5}
    scores = Scoreboard.of([first, {"step": 2}, {"step": 3, "eval_loss": -0.0, "eval_reward": 0.0}])
    assert scores.verdict() == (
        "It beat its starting model for a time, but ended no better: eval reward 0.2500 at the start, 0.5000 at best "
        "(step 1), 0.0000 at last (step 3)."
    )


def test_the_plan_counts_a_best_for_each_checkpoint_and_every_export():
    settings = OutputSettings(dir=Path(), checkpoint_every=10, keep=2, keep_best=True, export_every=25)
    job = DiskJob(settings, range(1, 101), 600, 100, 0, 0, 0, 2499, best_bytes=100, bests=11, periodic_exports=4)
    assert plan_disk(job).by_purpose == {
        "checkpoints": 1800,
        "export": 0,
        "best weights": 300,
        "exports": 400,
        "download": 0,
    }
    assert plan_disk(replace(job, former_bests=2)).by_purpose["best weights"] == 500
    assert {"output.keep_best=false", "output.export_every=null"} <= set(disk_settings_that_fit(job))
    short = plan_disk(replace(job, settings=replace(settings, keep="auto", keep_best="auto")))
    assert (short.keep, short.keeps_best) == (1, True)


def test_a_merge_that_is_the_only_result_comes_before_the_best_weights():
    settings = OutputSettings(dir=Path(), checkpoint_every=None)
    job = DiskJob(settings, range(1, 11), 0, 10, 0, 0, 0, 110, merged_bytes=100, best_bytes=10, bests=3)
    optional, needed, short = map(
        plan_disk, (job, replace(job, must_merge=True), replace(job, must_merge=True, room=109))
    )
    assert (optional.merges, optional.keeps_best, needed.merges, needed.keeps_best) == (False, True, True, False)
    assert needed.fits and not short.fits
