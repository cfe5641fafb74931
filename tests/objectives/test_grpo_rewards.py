"""What GRPO's rewards are shown of a sampled completion, and the stop of a run whose rewards are always equal."""

import json

import numpy as np
import pytest

from megatrain_cli.data.tokenizer.load import load_tokenizer
from megatrain_cli.errors import RunError
from megatrain_cli.objectives.grpo import EqualRewardsWatch, GrpoObjective
from megatrain_cli.objectives.rewards.builtin import read_completion
from megatrain_cli.objectives.rollouts import RolloutRunner
from tests.objectives.test_dpo import Job
from tests.objectives.test_grpo import ROWS, settings_in, stopping
from tests.support.data.chat_fixtures import CHATML, write_tiny_tokenizer
from tests.support.tiny import read_metrics, save_model, train

NOTING = """
import json, pathlib
def noting(completions):
    pathlib.Path(__file__).with_name("seen.json").write_text(json.dumps(completions))
    return [0] * len(completions)
"""


@pytest.mark.parametrize("special", [False, True], ids=["plain tags", "special tags"])
@pytest.mark.parametrize("opened", [False, True], ids=["the model opens", "the prompt opens"])
def test_what_each_reward_pays_for(tmp_path, monkeypatch, special, opened):
    model = tmp_path / "model"
    template = CHATML + ("{% if add_generation_prompt %}<think>{% endif %}" if opened else "")
    size = write_tiny_tokenizer(model, template, more_special=["<think>", "</think>"] if special else [])
    tokenizer = load_tokenizer(model)
    save_model(model, vocab_size=size, num_hidden_layers=1, eos_token_id=tokenizer.eos_token_id)
    opening = "" if opened else "<think>"
    turns = ["3</think>4<|im_end|>", "3</think>4", "so 4</think>no idea<|im_end|>", "4<|im_end|>"]
    sampled = [tokenizer.encode(opening + turn, add_special_tokens=False) for turn in turns]
    monkeypatch.setattr(RolloutRunner, "_generate", lambda *_: sampled)
    (tmp_path / "noting.py").write_text(NOTING)
    rewards = ["final_number", "exact_match", "pattern:(?s)<think>.+</think>", f"{tmp_path / 'noting.py'}:noting"]
    settings = {"objective.name": "grpo", "objective.group_size": 4, "objective.rewards": rewards}
    train(tmp_path, model, [{"prompt": "Two and two?", "answer": "4"}], settings)
    # The second is cut off, the third has its 4 only in the reasoning, and the last never closes that.
    unclosed = 2 if opened or special else 1  # a tag that is plain text is part of what exact_match compares
    assert json.loads((tmp_path / "run/completions.jsonl").read_text())["rewards"] == [3, 1, 1, unclosed]
    assert read_metrics(tmp_path / "run")[0]["reward/pattern"] == 0.75
    seen = json.loads((tmp_path / "seen.json").read_text())
    assert seen[0] == ("34" if special else f"{opening}3</think>4")


class Characters:
    def __init__(self):
        self.stop_ids = frozenset([0])
        self.special_tokens = {}
        self.tokenizer = None

    def decode(self, tokens, *, keep_special):
        return "".join(map(chr, tokens))


@pytest.mark.parametrize(
    ("prompt", "opening", "written"),
    [
        ("Assistant: Let me see.\n<think>\n", "<think>\n", "1</think>2"),
        ("[/INST][THINK]", "[THINK]", "1[/THINK]2"),
        ("<seed:think>", "<seed:think>", "1</seed:think>2"),
        ("<|start|>assistant", "", "<|channel|>analysis<|message|>1<|end|><|channel|>final<|message|>2"),
        ("<think>\n\n</think>\n\n", "", "2"),
        ("Use <think> tags.", "", "2"),
    ],
)
def test_other_ways_to_mark_reasoning(prompt, opening, written):
    completion = read_completion(np.array(list(map(ord, prompt))), [*map(ord, written), 0], Characters())
    assert (completion.whole_turn, completion.answer) == (opening + written, "2")


EQUAL = "def parity_of_ids(completions): return [0.5] * len(completions)"
UNEQUAL = "def parity_of_ids(completions): return list(range(len(completions)))"


@pytest.fixture
def job(tmp_path):
    model = stopping(save_model(tmp_path / "model", num_hidden_layers=1))
    job = Job(tmp_path, model, ROWS, settings_in(tmp_path, max_new_tokens=1) | {"train.max_steps": 12})
    (tmp_path / "rewards.py").write_text(EQUAL)
    return job


def test_equal_rewards_stop_a_run_after_ten_steps_counted_across_a_resume(job):
    job.start(crash_after=7)
    with pytest.raises(RunError, match=r"(?s)unequal rewards in 10 steps.*was 0\.5.*cut off.*max_new_tokens") as caught:
        job.start()
    assert caught.value.exit_status == 1 and job.said("Resuming") and len(read_metrics(job.run)) == 10
    assert not (job.run / "model").exists()


def test_a_shorter_run_stops_at_its_end_and_a_resume_does_not_export_it(job):
    job.start(crash_after=3)
    with pytest.raises(RunError, match="unequal rewards in 2 steps"):
        job.start("train.max_steps=2")  # which leaves no step to train
    with pytest.raises(RunError, match="unequal rewards in 4 steps"):
        job.start("train.max_steps=4")
    assert not (job.run / "model").exists() and not (job.run / "summary.json").exists()


def test_a_failed_last_evaluation_does_not_export_such_a_run(job, monkeypatch):
    monkeypatch.setattr(GrpoObjective, "evaluate", lambda *_: {"reward": np.nan, "scored": 1})
    with pytest.raises(RunError, match="unequal rewards in 2 steps"):
        job.start("train.max_steps=2", "data.eval_fraction=0.2")
    assert not (job.run / "model").exists()


def test_such_a_run_that_an_earlier_release_finished_can_still_be_exported_again(job, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(EqualRewardsWatch, "check", lambda *_, **__: None)
        job.start("train.max_steps=2")
    job.start("train.max_steps=2", "output.dtype=bf16")
    assert json.loads((job.run / "summary.json").read_text())["dtype"] == "bf16"


def test_unequal_rewards_before_a_resume_are_remembered(job, tmp_path):
    (tmp_path / "rewards.py").write_text(UNEQUAL)
    job.start(crash_after=3)
    (tmp_path / "rewards.py").write_text(EQUAL)
    job.start()
    assert [line["equal_groups"] for line in read_metrics(job.run)] == [0] * 2 + [1] * 10
