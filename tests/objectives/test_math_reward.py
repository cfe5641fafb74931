"""The `math` reward, and the completions that would hang math-verify."""

import os
import signal
from dataclasses import replace

import psutil
import pytest

from megatrain_cli.errors import InputError, RunError, StepInterrupted
from megatrain_cli.objectives.rewards import math_reward, math_worker
from megatrain_cli.objectives.rewards.context import ScoringContext
from tests.objectives.test_rewards import finished, rewards_of, rows_of

CASES = [  # an answer, a right completion and a wrong one
    (r"2\sqrt{3}", r"So it is $\sqrt{12}$.", "2"),
    (r"2\sqrt{3}", r"\frac{4\sqrt3}{2}.", r"2\sqrt{2}"),
    (2, "Answer: 2", r"2\sqrt{3}"),
    (r"\frac{1}{2}", r"\boxed{0.5}", r"\boxed{\frac{1}{3}}"),
    ("(x+1)^2", r"\boxed{x^2 + 2x + 1}", r"\boxed{x^2 + 1}"),
    ("1, 2", r"\boxed{2, 1}", r"\boxed{2}"),
    (r"[0, \infty)", r"\boxed{[0,\infty)}", r"\boxed{(0,\infty)}"),
    ("It costs $2 + $16 = $18\n#### 1,018", "The answer is 1018.", "The answer is 18."),
    (r"Since $a = 3$, we get $\boxed{\pi}$.", r"\boxed{\pi}", r"\boxed{3}"),
    ("The answer is 5", "5", "6"),
    ("$18.00", "18", "1800"),
    (r"\text{no solution}", r"\boxed{\text{no solution}}", r"\boxed{0}"),
    (r"3\text{ square cm}", r"\boxed{3}", r"\boxed{4}"),
    (2.5e20, r"\boxed{25 \cdot 10^{19}}", r"\boxed{2.5e + 20x}"),
    (r"2\sqrt{3} square units", r"\boxed{\sqrt{12}}", r"\boxed{2}"),
    (1.6e-19, r"\boxed{16 \times 10^{-20}}", r"\boxed{3 \times 10^{-19}}"),
    (r"x = \frac{1}{2^{99}}", r"\boxed{2^{-99}}", r"\boxed{2^{-100}}"),
    ("(1, 0.0000001)", r"\boxed{(1, 10^{-7})}", r"\boxed{(1, 0.0000003)}"),
    (r"\frac{1}{3}", "0.333333", "0.33"),
    (0, r"\boxed{\sqrt{2}\sqrt{3} - \sqrt{6}}", "0.0000001"),
    ([7, "B"], r"\boxed{B}", ""),
]


def workers():
    return [child for child in psutil.Process().children() if math_worker.__file__ in child.cmdline()]


@pytest.fixture
def rewards(monkeypatch):
    monkeypatch.setattr(math_reward, "_MOST_WORKERS", 1)
    return rewards_of(["math"], ["answer"])


def test_equal_expressions_are_paid_for(rewards):
    rows = rows_of(*({"answer": answer} for answer, _, _ in CASES))
    rewards.check(rows)
    groups = [
        [right, wrong, replace(right, is_cut_off=True)] for right, wrong in finished(*(case[1:] for case in CASES))
    ]
    scores = rewards.score(rows, groups)[0].tolist()
    assert [case for case, score in zip(CASES, scores, strict=True) if score != [1, 0, 0]] == []
    with pytest.raises(InputError, match=r"line 1: the reward math cannot use"):
        rewards.check(rows_of({"answer": "####"}))
    with pytest.raises(StepInterrupted):
        rewards.score(rows, groups, ScoringContext(stop_is_asked=lambda: True))


@pytest.mark.slow
def test_a_completion_that_never_ends_gets_0_and_harms_nothing(rewards, monkeypatch, tmp_path):
    monkeypatch.setattr(math_reward, "CPU_SECONDS", 1.0)
    monkeypatch.chdir(tmp_path)
    texts = [
        r"\boxed{9^{9^{9^{9^9}}}}",
        r"\boxed{(10^{10})!}",
        r"\boxed{\operatorname{ones}(99999, 99999)}",
        r"\boxed{" + "(" * 5000 + "1" + ")" * 5000 + "}",
        r"\boxed{\text{open('made', 'w')}}",
        "\ud800\n1\n0",
        r"\boxed{4}",
    ]
    assert rewards.score(rows_of({"answer": 4}), finished(texts)).ravel().tolist() == [0] * 6 + [1]
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_worker_that_is_killed_changes_no_reward(rewards):
    before = workers()
    call = (rows_of({"answer": 4}), finished(["4"]))
    rewards.score(*call)
    (worker,) = set(workers()) - set(before)
    os.kill(worker.pid, signal.SIGKILL)
    assert rewards.score(*call).item() == 1


def test_a_worker_that_cannot_start_stops_the_run(rewards, monkeypatch, tmp_path):
    monkeypatch.setattr(math_worker, "__file__", str(tmp_path / "gone.py"))
    with pytest.raises(RunError, match="ended twice"):
        rewards.score(rows_of({"answer": 4}), finished(["4"]))
