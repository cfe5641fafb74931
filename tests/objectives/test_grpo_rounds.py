"""Several updates from one round of sampling, and the options that shape the advantages, against plain PyTorch."""

import json
import random
import signal
import statistics
from dataclasses import replace

import numpy as np
import pytest
import torch

from megatrain_cli.errors import RunError, StoppedError
from megatrain_cli.events import StepFinished
from megatrain_cli.objectives.grpo import GrpoObjective
from megatrain_cli.objectives.rollouts import RolloutRunner
from megatrain_cli.objectives.rounds import advantages_of
from megatrain_cli.plan.cost.step_time import step_time
from megatrain_cli.plan.planner import make_plan
from megatrain_cli.recipe.load import load_recipe
from megatrain_cli.train.run import run_training
from megatrain_cli.train.signals import StopRequest
from tests.objectives.test_dpo import Job
from tests.objectives.test_grpo import (
    GENTLE,
    ROWS,
    STOP_IDS,
    assert_drawn_from,
    groups_of,
    grpo_job,
    sampled,  # noqa: F401
    settings_in,
    stopping,
)
from tests.objectives.test_rewards import forget_imports  # noqa: F401
from tests.plan.test_plan import H200, budgets
from tests.support.data.chat_fixtures import write_jsonl
from tests.support.oracle import descend_plainly, token_log_probabilities
from tests.support.peft_oracle import descend_with_peft, train_lora
from tests.support.tiny import assert_identical, in_steps, read_metrics, save_model, train

ROUNDS = {"updates": 3, "clip_ratio": 0.05, "clip_ratio_high": 0.1}
ABSTAINING = """
def length(completion_ids, **kwargs):
    return [len(ids) if ids[0] % 2 else None for ids in completion_ids]

async def first(completion_ids, **kwargs):
    return [ids[0] if ids[0] % 4 > 1 else None for ids in completion_ids]
"""
WEIGHTS = {"length": 0.5, "first": -0.125}


def weigh_plainly(row):
    """Gives the row the reward of ABSTAINING's functions."""
    ids = [label for label in row["labels"] if label != -100]
    parts = [WEIGHTS["length"] * len(ids)] if ids[0] % 2 else []
    parts += [WEIGHTS["first"] * ids[0]] if ids[0] % 4 > 1 else []
    row["reward"] = sum(parts) if parts else None


def plain_advantages(groups, scale):
    """Groups are lists of rewards, with None for no reward."""

    def deviation(rewards):
        return statistics.stdev(rewards) if len(rewards) > 1 else 0

    everything = [reward for group in groups for reward in group if reward is not None]
    advantages = []
    for group in groups:
        known = [reward for reward in group if reward is not None]
        divisor = 1 if scale == "none" else deviation(known if scale == "group" else everything) + 1e-4
        advantages.append([0 if each is None else (each - statistics.mean(known)) / divisor for each in group])
    return advantages


class PlainRounds:
    """The loss of each step, for `descend_plainly`. It notes the share of tokens that were clipped."""

    def __init__(self, rows, completions, updates, beta=0, scale_rewards="group", mask_cut_off=False, **clip):
        self.rounds = list(map(groups_of, in_steps(rows, 2 * updates), completions))
        self.steps = [(groups, start) for groups in self.rounds for start in range(0, len(groups), 2)]
        self.beta = beta
        self.scale = scale_rewards
        self.masks = mask_cut_off
        self.bounds = (1 - clip.get("clip_ratio", 0.2), 1 + clip.get("clip_ratio_high", 0.2))
        self.clipped = []

    def __call__(self, model, reference, step):
        groups, start = step
        if start == 0:
            assert_drawn_from(model, groups, len(self.clipped) + 1, temperature=1.0)
            rewards = [[row["reward"] for row in group] for group in groups]
            for group, advantages in zip(groups, plain_advantages(rewards, self.scale), strict=True):
                for row, advantage in zip(group, advantages, strict=True):
                    row |= {"advantage": advantage, "old": token_log_probabilities(model, row).detach()}
        terms = []
        clipped = []
        for row in (row for group in groups[start : start + 2] for row in group):
            if row["input_ids"][-1] in STOP_IDS or not self.masks:
                own = token_log_probabilities(model, row)
                ratio = torch.exp(own - row["old"])
                gain = torch.min(ratio * row["advantage"], ratio.clamp(*self.bounds) * row["advantage"])
                gap = token_log_probabilities(reference, row) - own
                terms.append(-gain + self.beta * (gap.exp() - gap - 1))
                clipped.append(gain != ratio * row["advantage"])
        self.clipped.append(torch.cat(clipped).float().mean().item())
        return torch.cat(terms).mean()


def assert_close(outcome, oracle):
    assert outcome.losses == pytest.approx(oracle.losses, abs=1e-5) and max(oracle.norms) > 0.1
    assert outcome.norms == pytest.approx(oracle.norms, rel=1e-4)
    torch.testing.assert_close(outcome.weights, oracle.weights, rtol=0, atol=3e-5)


@pytest.mark.parametrize(
    ("objective", "micro_batch", "placement"),
    [
        (ROUNDS, "auto", {}),
        pytest.param(ROUNDS | {"beta": 0.5, "scale_rewards": "batch"}, 7, {"pass_tokens": 30}, marks=pytest.mark.slow),
        (ROUNDS | {"updates": 2, "scale_rewards": "none", "mask_cut_off": True}, 30, {"resident_layers": 1}),
    ],
    ids=["clipped", "kl-in-chunks", "masked"],
)
def test_rounds_equal_plain_pytorch(tmp_path, device, sampled, objective, micro_batch, placement):  # noqa: F811
    model = stopping(save_model(tmp_path / "model", "qwen3", num_hidden_layers=2))
    rows = ROWS + ROWS[:4]  # the last round is short
    settings = settings_in(tmp_path, **objective)
    settings |= {"resources.device": device, "resources.micro_batch_tokens": micro_batch}
    outcome = train(tmp_path, model, rows, settings, **placement)
    plain = PlainRounds(rows, sampled, **objective)
    assert_close(outcome, descend_plainly(model, plain.steps, plain, **GENTLE))
    lines = read_metrics(tmp_path / "run")
    assert [line["clipped"] for line in lines] == pytest.approx(plain.clipped) and max(plain.clipped) > 0.05
    for line, (groups, start) in zip(lines, plain.steps, strict=True):
        assert line["reward"] == np.mean([row["reward"] for group in groups[start : start + 2] for row in group])
        assert (line["sampling_seconds"] > 0) == (start == 0)
    assert 0 < np.mean([line["cut_off"] for line in lines]) < 1


def test_weighted_rewards_that_abstain_equal_plain_pytorch(tmp_path, sampled):  # noqa: F811
    model = stopping(save_model(tmp_path / "model", "qwen3", num_hidden_layers=1))
    (tmp_path / "mine.py").write_text(ABSTAINING)
    entries = [{"function": f"mine.py:{name}", "style": "trl", "weight": weight} for name, weight in WEIGHTS.items()]
    objective = ROUNDS | {"scale_rewards": "batch", "mask_cut_off": True}
    outcome = train(tmp_path, model, ROWS, settings_in(tmp_path, rewards=entries, **objective))
    plain = PlainRounds(ROWS, sampled, **objective)
    for row in (row for groups in plain.rounds for group in groups for row in group):
        weigh_plainly(row)
    assert_close(outcome, descend_plainly(model, plain.steps, plain, **GENTLE))
    assert max(line["unscored"] for line in read_metrics(tmp_path / "run")) > 0 and max(plain.clipped) > 0.05


@pytest.mark.slow
def test_rounds_with_adapters_equal_peft(tmp_path, sampled):  # noqa: F811
    model = stopping(save_model(tmp_path / "model", "qwen3", num_hidden_layers=2))
    settings = settings_in(tmp_path, beta=0.5, **ROUNDS) | {"optimizer.lr": 2e-2}
    run = train_lora(tmp_path, model, ROWS, settings, resident_adapters=True)
    plain = PlainRounds(ROWS, sampled, beta=0.5, **ROUNDS)
    assert_close(run.outcome, descend_with_peft(model, plain.steps, plain, run.start, **GENTLE | {"lr": 2e-2}))
    assert max(plain.clipped) > 0.05


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
def test_advantages_leave_out_what_has_no_reward(scale):
    rng = random.Random(0)
    for _ in range(100):
        size = rng.randint(2, 4)
        groups = [rng.choices([None, None, 0.1, 0.1, -3, 7.5], k=size) for _ in range(rng.randint(1, 3))]
        found = advantages_of(np.array(groups, dtype=float), scale)
        np.testing.assert_allclose(found, plain_advantages(groups, scale), atol=0)


@pytest.fixture
def job(tmp_path):
    write_jsonl(tmp_path / "held.jsonl", [row | {"input_ids": [*row["input_ids"], 5]} for row in ROWS[:2]])
    settings = settings_in(tmp_path, max_new_tokens=4, beta=0.1, **ROUNDS | {"updates": 4})
    settings |= {"data.eval_path": str(tmp_path / "held.jsonl"), "train.eval_every": 3}
    return Job(tmp_path, stopping(save_model(tmp_path / "model", num_hidden_layers=1)), ROWS, settings)


def logged(job):
    fields = ("reward", "clipped", "kl", "eval_reward")
    lines = [[line.get(field) for field in fields] for line in read_metrics(job.run)]
    return lines, (job.run / "completions.jsonl").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_crash_at_every_step_changes_nothing(job, precision):
    """The first round crosses an epoch's end."""
    overrides = ("output.checkpoint_every=1", "output.keep=9", f"train.precision={precision}")
    expected = job.start(*overrides)
    lines = logged(job)
    assert sorted(path.parent.name[-1] for path in job.run.glob("checkpoints/*/round.npz")) == ["1", "2", "3", "5"]
    assert not list(job.run.glob("[mb]*/round.npz"))
    for step in range(2, 7):
        job.start(*overrides, crash_after=step, restart=step == 2)
    assert_identical(job.start(*overrides), expected)
    assert job.said("Resuming from step-000005") and logged(job) == lines


@pytest.mark.slow
def test_a_stop_while_a_round_is_scored_saves_the_step_before(job, monkeypatch):
    expected = job.start("objective.updates=3")
    stop = StopRequest()
    score = GrpoObjective._log_probabilities

    def stopping_in_step_4(objective, packed):
        if objective.steps_done == 3:
            stop.signal = signal.SIGTERM
        return score(objective, packed)

    with monkeypatch.context() as patch, pytest.raises(StoppedError, match="after step 3"):
        patch.setattr(GrpoObjective, "_log_probabilities", stopping_in_step_4)
        run_training(load_recipe(str(job.recipe), ["objective.updates=3"]), lambda _: None, restart=True, stop=stop)
    assert_identical(job.start("objective.updates=3"), expected)


def steps_that_sampled(events):
    steps = (event for event in events if isinstance(event, StepFinished))
    return [step.step for step in steps if step.results.get("sampling_seconds")]


@pytest.mark.parametrize(("change", "sampling"), [("optimizer.lr=1e-3", [5]), ("data.path=new.jsonl", [3, 5])])
def test_an_amendment_keeps_the_round_unless_it_changes_the_prompts(job, tmp_path, monkeypatch, change, sampling):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "new.jsonl", [row | {"parity": 1 - row["parity"]} for row in ROWS])
    job.start(crash_after=3)
    events = []
    run_training(load_recipe(str(job.recipe), [change]), events.append, amend=True)
    assert steps_that_sampled(events) == sampling and len(read_metrics(job.run)) == 6


def test_a_skipped_first_step_leaves_the_round_to_the_next(job):
    job.start("train.skip_steps=[1,3]")
    assert steps_that_sampled(job.events) == [2, 5]


def test_a_run_whose_completions_are_all_masked_is_stopped(job, monkeypatch):
    monkeypatch.setattr(RolloutRunner, "_generate", lambda _, prompts, *__: [[20 + n] for n in range(len(prompts))])
    with pytest.raises(RunError, match=r"100% of the completions were cut off.*mask_cut_off leaves those out"):
        job.start("objective.mask_cut_off=true", "train.max_steps=2")
    assert [(line["grad_norm"], line["trained_tokens"]) for line in read_metrics(job.run)] == [(0, 0)] * 2
    assert len(set(json.loads((job.run / "completions.jsonl").read_text().splitlines()[0])["rewards"])) == 2


@pytest.mark.slow
def test_the_forecast_spreads_a_rounds_sampling_over_its_steps():
    job = grpo_job()
    single = replace(job, workload=replace(job.workload, prompts=job.workload.prompts * 4))
    spread = replace(single, workload=replace(single.workload, round_steps=4))
    placement = make_plan(job, budgets(80, 500), H200).placement
    one, four = (step_time(each, placement, H200) for each in (single, spread))
    with_reference = step_time(replace(single, reference_copy=True), placement, H200)
    assert four.sampling == pytest.approx(one.sampling / 4)
    assert four.compute - one.compute == pytest.approx(0.75 * (with_reference.compute - one.compute))
