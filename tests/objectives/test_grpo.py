"""GRPO, against plain PyTorch on the completions that it sampled."""

import json
import os
import random
import signal
from dataclasses import replace

import numpy as np
import pytest
import torch

from megatrain_cli.errors import InputError, RunError, StoppedError
from megatrain_cli.events import Progress, StepFinished
from megatrain_cli.generation.sampler import Sampler
from megatrain_cli.objectives.rollouts import RolloutRunner
from megatrain_cli.objectives.rounds import advantages_of
from megatrain_cli.plan.buffer_list import REFERENCE
from megatrain_cli.plan.cost.step_time import step_time
from megatrain_cli.plan.generation.batches import plan_decode_batches
from megatrain_cli.plan.job import DecodeConfig, Decoder
from megatrain_cli.plan.planner import make_plan
from megatrain_cli.plan.report.wording import warn_of_decode_batches
from megatrain_cli.recipe.load import load_recipe
from megatrain_cli.train.run import run_training
from megatrain_cli.train.signals import StopRequest
from tests.objectives.test_dpo import Job
from tests.plan.test_plan import H200, budgets, job_of
from tests.support import families
from tests.support.data.chat_fixtures import write_jsonl
from tests.support.oracle import descend_plainly, grpo_loss
from tests.support.tiny import (
    OPTIMIZER,
    assert_identical,
    force_placement,
    in_steps,
    megatrain,
    names_in,
    optimizer_keys,
    read_metrics,
    save_model,
    train,
    write_recipe,
)

GROUP = 3
NEW = 9
STOP_IDS = list(range(2, 12))
ROWS = [{"input_ids": random.Random(row).choices(range(12, 90), k=2 + 2 * row), "parity": row % 2} for row in range(6)]
GENTLE = OPTIMIZER | {"lr": 3e-3, "eps": 1e-3}
REWARDS = """
def parity_of_ids(prompts, completions, parity):
    return [sum(int(word) % 2 == wanted for word in text.split()) for text, wanted in zip(completions, parity)]
"""


def settings_in(folder, **changes):
    """With no tokenizer, a completion's text is its ids."""
    (folder / "rewards.py").write_text(REWARDS)
    objective = {"name": "grpo", "rewards": [f"{folder / 'rewards.py'}:parity_of_ids"], "group_size": GROUP}
    objective |= {"max_new_tokens": NEW} | changes
    return (
        {f"objective.{key}": value for key, value in objective.items()}
        | optimizer_keys(GENTLE)
        | {"train.batch_size": 2}
    )


def stopping(model):
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": STOP_IDS}))
    return model


@pytest.fixture
def sampled(monkeypatch):
    sample = RolloutRunner._generate
    steps = []
    monkeypatch.setattr(RolloutRunner, "_generate", lambda *given: steps.append(sample(*given)) or steps[-1])
    return steps


def groups_of(rows, completions):
    def scored(row, tokens):
        words = [token for token in tokens if token not in STOP_IDS]
        labels = [-100] * len(row["input_ids"]) + tokens
        reward = sum(word % 2 == row["parity"] for word in words)
        return {"input_ids": row["input_ids"] + tokens, "labels": labels, "reward": reward}

    return [
        [scored(row, tokens) for tokens in group] for row, group in zip(rows, in_steps(completions, GROUP), strict=True)
    ]


def assert_drawn_from(plain, groups, step, temperature):
    """Each token must be the one that these weights give to its draw."""
    choice = Sampler(temperature, 1.0, (0, 2**32 - 2, step))
    for number, row in enumerate(row for group in groups for row in group):
        with torch.no_grad():
            logits = plain(input_ids=torch.tensor([row["input_ids"][:-1]])).logits[0]
        for position, label in zip(logits, row["labels"][1:], strict=True):
            assert label == -100 or choice(position[None], [number]).item() == label


def assert_equals_plain_pytorch(outcome, model, sampled, beta, temperature):
    def loss_of(plain, reference, groups):
        assert_drawn_from(plain, groups, steps.index(groups) + 1, temperature)
        return grpo_loss(plain, reference, groups, beta, temperature)

    steps = [groups_of(rows, completions) for rows, completions in zip(in_steps(ROWS, 2), sampled, strict=True)]
    oracle = descend_plainly(model, steps, loss_of, **GENTLE)
    assert outcome.losses == pytest.approx(oracle.losses, abs=2e-6) and min(oracle.norms) > 0.1
    assert outcome.norms == pytest.approx(oracle.norms, rel=5e-5)
    torch.testing.assert_close(outcome.weights, oracle.weights, rtol=0, atol=1e-5)
    return steps


@pytest.mark.parametrize("beta", [0.0, 0.5], ids=["no-kl", "kl"])
@pytest.mark.parametrize(
    ("temperature", "micro_batch", "placement"),
    [
        (1.0, "auto", {}),
        (0.7, 5, {"sampling_bytes": 1, "head_chunk_tokens": 4}),
        (1.3, 30, {"pass_tokens": 30, "resident_layers": 2, "resident_embedding": True, "sampling_bytes": 90_000}),
        (0.7, 40, {"part_size": 1280, "weights_on_disk": 3, "moments_on_disk": 9}),
    ],
    ids=["held", "streamed", "passes", "parts-on-disk"],
)
def test_steps_equal_plain_pytorch(tmp_path, device, sampled, beta, temperature, micro_batch, placement):
    model = stopping(save_model(tmp_path / "model", "qwen3", attention_dropout=0.2))
    settings = settings_in(tmp_path, beta=beta, temperature=temperature) | {"resources.disk_dir": str(tmp_path)}
    settings |= {"resources.device": device, "resources.micro_batch_tokens": micro_batch}
    outcome = train(tmp_path, model, ROWS, settings, **placement)
    steps = assert_equals_plain_pytorch(outcome, model, sampled, beta, temperature)
    for line, groups, completions in zip(read_metrics(tmp_path / "run"), steps, sampled, strict=True):
        rewards = np.array([[row["reward"] for row in group] for group in groups])
        assert (line["reward"], line["equal_groups"]) == (rewards.mean(), (np.ptp(rewards, axis=1) == 0).mean())
        assert line["cut_off"] == np.mean([tokens[-1] not in STOP_IDS for tokens in completions])
        assert line["trained_tokens"] == sum(map(len, completions)) and ("kl" in line) == bool(beta)
        assert 0 < line["sampling_seconds"] + line["scoring_seconds"] + line["update_seconds"] <= line["seconds"]
    assert not beta or line["kl"] > 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("key", ["gemma4", "qwen3_5", "gpt_oss", "gpt2"])
def test_other_families(tmp_path, sampled, key):
    model = stopping(families.save(key, tmp_path / "model"))
    outcome = train(tmp_path, model, ROWS, settings_in(tmp_path, beta=0.5), sampling_bytes=1)
    assert_equals_plain_pytorch(outcome, model, sampled, 0.5, 1.0)


def test_equal_rewards_give_no_advantage():
    assert advantages_of(np.array([[0.1] * 3, [1e12 + 0.1] * 3])).tolist() == [[0] * 3] * 2


@pytest.mark.slow
@pytest.mark.parametrize("beta", [0.0, 0.5], ids=["no-kl", "kl"])
@pytest.mark.parametrize(
    "more", [{}, {"train.precision": "bf16", "optimizer.max_grad_norm": None}], ids=["fp32", "bf16"]
)
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, monkeypatch, beta, more):
    force_placement(monkeypatch, resident_layers=1)
    write_jsonl(tmp_path / "held.jsonl", [row | {"input_ids": [*row["input_ids"], 5]} for row in ROWS[:3]])
    settings = settings_in(tmp_path, beta=beta) | more | {"data.eval_path": str(tmp_path / "held.jsonl")}
    job = Job(tmp_path, stopping(save_model(tmp_path / "model", num_hidden_layers=3)), ROWS, settings)
    expected = job.start()
    shown = (job.run / "completions.jsonl").read_text()
    last = read_metrics(job.run)[-1]
    job.start(crash_after=3, restart=True)
    assert_identical(job.start(), expected)
    assert job.said("Resuming") and (job.run / "completions.jsonl").read_text() == shown
    assert [json.loads(line)["step"] for line in shown.splitlines()] == [1, 2, 3, 4, 5, 6]
    assert read_metrics(job.run)[-1]["eval_reward"] == last["eval_reward"] == -last["eval_loss"] > 0


@pytest.mark.parametrize("fault", ["raise ValueError('planted')", "return []", "return [float('nan')] * len(parity)"])
def test_a_failing_reward_stops_the_run_and_can_be_mended(tmp_path, fault):
    job = Job(tmp_path, stopping(save_model(tmp_path / "model", num_hidden_layers=1)), ROWS, settings_in(tmp_path))
    expected = job.start()
    late = f"    CALLS.append(1)\n    if len(CALLS) > 2: {fault}\n    return ["
    (tmp_path / "rewards.py").write_text("CALLS = []" + REWARDS.replace("    return [", late))
    overrides = ["output.checkpoint_every=auto"] if "raise" in fault else []
    with pytest.raises(RunError, match=r"(?s)(?=.*parity_of_ids)(?=.*rows\.jsonl, line \d)"):
        job.start(*overrides, restart=True)
    assert names_in(job.run / "checkpoints") == ["step-000002"]
    (tmp_path / "rewards.py").write_text(REWARDS)
    with pytest.raises(InputError, match=r"objective\.temperature"):
        job.start("objective.temperature=0.5")
    assert_identical(job.start(), expected)


def grpo_job(**changes):
    job = job_of(tokens=512 * 384, row=384)
    job = replace(job, workload=replace(job.workload, prompts=(128,) * 512))
    return replace(job, sampling=Decoder(job.layout, 2, DecodeConfig("sdpa", True, True), 256, 16384), **changes)


@pytest.mark.slow
def test_the_plan_counts_the_starting_weights_and_leaves_room_to_sample():
    limits = budgets(24, 500)
    without, with_copy = (make_plan(grpo_job(reference_copy=copy), limits, H200) for copy in (False, True))
    layout = grpo_job().layout
    in_fp32 = sum(tensor.shape[0] for tensor in layout.tensors if len(tensor.shape) == 1)  # norms and biases
    assert with_copy.host_memory[REFERENCE] + with_copy.device_memory[REFERENCE] == 2 * (layout.size + in_fp32)
    assert without.fits and not without.host_memory[REFERENCE] and without.placement.sampling_bytes > 8 * 2**30
    slow, fast = (
        step_time(job := grpo_job(), make_plan(job, budgets(size, 500), H200).placement, H200) for size in (12, 80)
    )
    assert slow.sampling > 2 * fast.sampling > 0


@pytest.mark.slow
def test_profile_times_the_sampling(tmp_path):
    recipe = write_recipe(tmp_path, stopping(save_model(tmp_path / "model")), ROWS, settings_in(tmp_path, beta=0.1))
    plan = json.loads(megatrain("profile", recipe, "--json", "--trace", tmp_path / "trace.json").stdout)["plan"]
    assert plan["step_tokens"] == GROUP * (10 + 12 + 2 * NEW) and 0 < plan["sampling_seconds"] < plan["step_seconds"]
    assert "sampling of layer 0" in (tmp_path / "trace.json").read_text()


def test_a_reward_may_terminate_a_process_that_it_forks(tmp_path):
    recipe = write_recipe(tmp_path, save_model(tmp_path / "model", num_hidden_layers=1), ROWS, settings_in(tmp_path))
    forking = (
        "    child = multiprocessing.get_context('fork').Process(target=time.sleep, args=[60])\n"
        "    child.start(); child.terminate(); child.join(); assert child.exitcode == -15\n    return ["
    )
    (tmp_path / "rewards.py").write_text("import multiprocessing, time" + REWARDS.replace("    return [", forking))
    result = megatrain("train", recipe)
    assert result.returncode == 0 and "Trained 3 steps to a reward of" in result.stdout, result.stderr


@pytest.mark.parametrize("step", [1, 2, 3])
def test_a_signal_cuts_the_sampling_short_and_saves_the_step_before(tmp_path, step):
    job = Job(tmp_path, stopping(save_model(tmp_path / "model", num_hidden_layers=1)), ROWS, settings_in(tmp_path))
    expected = job.start()
    stop = StopRequest()
    finished = []

    def report(event):
        if isinstance(event, StepFinished):
            finished.append(event)
        if isinstance(event, Progress) and event.task == "Sampling" and len(finished) == step - 1:
            stop.signal = signal.SIGTERM

    with pytest.raises(StoppedError, match="before the first step" if step == 1 else f"after step {step - 1}"):
        run_training(load_recipe(str(job.recipe), []), report, restart=True, stop=stop)
    assert [path.name for path in job.run.glob("checkpoints/*")] == ([f"step-{step - 1:06d}"] if step > 1 else [])
    assert_identical(job.start(), expected)


# Its second call has the run and its subprocess signalled together, as Ctrl-C and schedulers do.
RUNNING_A_PROGRAM = """
import os, subprocess
CALLS = []

def parity_of_ids(completions):
    CALLS.append(1)
    signalling = len(CALLS) == 2 and "SIGNAL" in os.environ
    passed = not subprocess.run(f"kill {{os.getpid()}} $$" if signalling else "true", shell=True, check={}).returncode
    return [passed * len(text) for text in completions]
"""


@pytest.mark.parametrize("raises", [False, True])
@pytest.mark.slow
def test_a_signal_that_kills_a_rewards_subprocess_drops_the_step(tmp_path, raises):
    job = Job(tmp_path, stopping(save_model(tmp_path / "model", num_hidden_layers=1)), ROWS, settings_in(tmp_path))
    (tmp_path / "rewards.py").write_text(RUNNING_A_PROGRAM.format(raises))
    expected = job.start()
    result = megatrain("train", job.recipe, "--restart", env=os.environ | {"SIGNAL": "1"})
    assert result.returncode == 143 and "after step 1" in result.stderr, result.stderr
    assert_identical(job.start(), expected)


def test_a_run_does_not_go_on_with_other_stop_ids(tmp_path):
    job = Job(tmp_path, stopping(save_model(tmp_path / "model", num_hidden_layers=1)), ROWS, settings_in(tmp_path))
    job.start(crash_after=3)
    (tmp_path / "model" / "generation_config.json").write_text('{"eos_token_id": 2}')
    with pytest.raises(InputError, match="the model's stop ids"):
        job.start()


def test_completions_that_may_switch_the_rope_are_refused(tmp_path):
    model = families.save("phi3_longrope", tmp_path / "model")
    with pytest.raises(InputError, match=r"line 1: .*longrope.*past 16 tokens"):
        train(tmp_path, model, ROWS[:1], settings_in(tmp_path, max_new_tokens=15))
    assert len(train(tmp_path, model, ROWS[:1], settings_in(tmp_path, max_new_tokens=14)).losses) == 1


def test_completions_that_may_outgrow_a_dynamic_rope_are_refused(tmp_path):
    rope = families.rope("dynamic", factor=2.0)
    model = save_model(tmp_path / "model", max_position_embeddings=16, rope_parameters=rope)
    with pytest.raises(InputError, match=r"16 positions.*Shorten either"):
        train(tmp_path, model, ROWS[:1], settings_in(tmp_path, max_new_tokens=15))
    assert len(train(tmp_path, model, ROWS[:1], settings_in(tmp_path, max_new_tokens=14)).losses) == 1


def test_steps_of_unequal_prompts_take_the_decode_batches_that_were_planned():
    rng = np.random.default_rng(0)
    job = grpo_job()
    steps = [tuple(rng.lognormal(4.7, 0.5, 64).astype(int).repeat(8).tolist()) for _ in range(20)]
    longest = max(map(max, steps)) + 256
    job = replace(job, workload=replace(job.workload, prompts=max(steps, key=sum), longest_example=longest))
    placement = make_plan(job, budgets(24, 200), H200).placement
    rooms = placement.sampling_bytes, placement.sampling_host_bytes
    assert {len(plan_decode_batches(job.sampling, step, *rooms)) for step in steps} == {1}


def test_a_plan_with_hardly_any_room_to_sample_is_warned_of():
    job = grpo_job()
    plan = make_plan(job, budgets(24, 200), H200)
    cramped = replace(plan, placement=replace(plan.placement, sampling_bytes=2**30, sampling_host_bytes=0))
    assert warn_of_decode_batches(job, plan) is None and "waves" in warn_of_decode_batches(job, cramped)
