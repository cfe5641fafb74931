"""GRPO's rewards: the built-in ones, and the user's own functions."""

import math
import os
import sys
import textwrap

import numpy as np
import pytest

from megatrain_cli.data.examples import PromptRow
from megatrain_cli.errors import InputError, RunError
from megatrain_cli.objectives.rewards.builtin import CompletionText
from megatrain_cli.objectives.rewards.scoring import Rewards
from megatrain_cli.recipe.rewards import RewardEntry


def rewards_of(entries, columns, vocabulary=None):
    return Rewards([RewardEntry(entry) if isinstance(entry, str) else entry for entry in entries], columns, vocabulary)


def finished(*groups):
    return [[CompletionText(text, text, text, is_cut_off=False) for text in group] for group in groups]


TEXTS = [["a", "bb"], ["ccc", "{0} [/b] %s"], ["e", ""]]
GROUPS = finished(*TEXTS)


def rows_of(*columns):
    return [PromptRow(f"rows.jsonl, line {n}", f"prompt {n}", each) for n, each in enumerate(columns, 1)]


ROWS = rows_of({}, {}, {})


@pytest.fixture(autouse=True)
def forget_imports(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def write(tmp_path):
    def write(source, name="mine.py"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(textwrap.dedent(source).lstrip())
        return f"{path}:judge"

    return write


@pytest.mark.parametrize(
    ("spec", "answer", "right", "wrong"),
    [
        ("exact_match", "Paris\n", " Paris ", "paris"),
        ("exact_match", "007", "007", "7"),
        ("exact_match", 0, "0", "0.0"),
        ("exact_match", 42.0, "42", "42."),
        ("exact_match", ["no", 2.5], "2.5", "no, 2.5"),
        ("final_number", "2 + 16 = 18\n#### 18", "It is $18.00.", "18 + 2"),
        ("final_number", 0.1, "1/10", "0.11"),
        ("final_number", 1e-7, "0.0000001", "-7"),
        ("final_number", [0, "-1"], "0", "none"),
        (r"pattern:a\.py:\d+$", None, "see a.py:12", "see a.py:12 too"),
    ],
)
def test_a_built_in_pays_for_the_right_completion(spec, answer, right, wrong):
    rewards = rewards_of([spec], ["answer"])
    rows = rows_of({"answer": answer})
    rewards.check(rows)
    assert rewards.score(rows, finished([wrong, right])).tolist() == [[[0, 1]]]


def test_scores_go_by_reward_then_row_then_completion(write):
    spec = write("def judge(completions): return [len(text) for text in completions]")
    rewards = rewards_of(["exact_match", spec, "pattern:c", "pattern:^$"], {"answer"})
    scores = rewards.score(rows_of({"answer": "bb"}, {"answer": "a"}, {"answer": "e"}), GROUPS)
    assert rewards.names == ["exact_match", "judge", "pattern_1", "pattern_2"] and scores.dtype == np.float64
    assert scores.tolist() == [
        [[0, 1], [0, 0], [1, 0]],
        [[1, 2], [3, 11], [1, 0]],
        [[0, 0], [1, 0], [0, 0]],
        [[0, 0], [0, 0], [0, 1]],
    ]


@pytest.mark.parametrize(
    ("spec", "columns", "problem"),
    [
        ("final_number", {"answer": "many"}, '"many" has no final number'),
        ("final_number", {"answer": math.nan}, "found NaN"),
        ("exact_match", {}, "found nothing"),
        ("exact_match", {"answer": " "}, 'found " "'),
        ("exact_match", {"answer": []}, "found an empty list"),
        ("exact_match", {"answer": True}, "found true"),
        ("exact_match", {"answer": ["1", {"text": "1"}]}, "found an object"),
    ],
)
def test_an_answer_that_cannot_be_used_is_found_early(spec, columns, problem):
    with pytest.raises(InputError, match=f"rows.jsonl, line 2: the reward {spec} .*{problem}"):
        rewards_of(["pattern:x", spec], ["answer"]).check(iter(rows_of({"answer": "1"}, columns)))


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        (["final_number"], "needs an `answer` column.*has `solution`.*data.columns"),
        (["gone/mine.py:judge"], "mine.py cannot be read: No such file"),
    ],
)
def test_a_bad_spec(specs, message):
    with pytest.raises(InputError, match=message):
        rewards_of(specs, ["solution"])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("from os.path import join\ndef other(): ...", "has no function `judge`. Name one that it has: other.$"),
        ("judge = 3", "has no function `judge`. Add"),
        ("x = 1\nimport not_there", r"ModuleNotFoundError.*mine.py, line 2\)\nInstall"),
        ("x = 1\ndef judge(:", r"SyntaxError.*mine.py, line 2"),
        ("raise SystemExit", r"raised SystemExit \(.*line 1"),
        ("def judge(completions, answer): ...", "missing a required argument: 'answer'.*has `level`. Rename"),
        ("def judge(completions, /): ...", "must take `completions` by keyword"),
        ("def judge(*texts, level): ...", "unexpected keyword argument 'completions'"),
        ("async def judge(completions): ...", "is async"),
    ],
)
def test_a_function_that_cannot_be_called(write, source, message):
    with pytest.raises(InputError, match=message):
        rewards_of([write(source)], ["level"])


@pytest.mark.parametrize("column", ["prompts", "completions"])
def test_a_column_may_not_take_an_arguments_name(write, column):
    with pytest.raises(InputError, match=f"as `{column}`, and the data has a column of that name"):
        rewards_of([write("def judge(**columns): ...")], [column])


def test_a_function_gets_copies_of_the_columns_that_it_takes(write):
    spec = write("""
        calls = []
        def judge(**arguments):
            calls.append(repr(arguments))
            arguments["completions"].clear()
            return [len(tests.pop()) for tests in arguments["tests"]]
        def picky(completions, *, level, scale=10):
            return [scale * (each or len(text)) for each, text in zip(level, completions)]
        """)
    rows = rows_of({"tests": ["x"], "level": 7}, {"tests": ["yy"]})
    rewards = rewards_of([spec, spec.replace(":judge", ":picky")], {"tests", "level"})
    assert rewards.score(rows, GROUPS[:2]).tolist() == [[[1, 1], [2, 2]], [[70, 70], [30, 110]]]
    expected = {"prompts": ["prompt 1"] * 2 + ["prompt 2"] * 2, "completions": TEXTS[0] + TEXTS[1]}
    expected |= {"level": [7, 7, None, None], "tests": [["x"], ["x"], ["yy"], ["yy"]]}
    assert sys.modules["mine"].calls == [repr(expected)]
    assert rows[0].columns["tests"] == ["x"]


@pytest.mark.parametrize("name", ["mine.py", "json.py", "my reward.v2.py"])
def test_a_file_imports_its_siblings_and_displaces_no_library(write, name):
    write("WEIGHT = 2", "weights_beside.py")
    write("BONUS = 1", "imported_late.py")
    source = """
        from __future__ import annotations
        import dataclasses, json, pickle
        from weights_beside import WEIGHT
        @dataclasses.dataclass
        class Verdict:
            score: float
        def judge(completions):
            import imported_late
            verdict = pickle.loads(pickle.dumps(Verdict(json.loads("3"))))
            return [WEIGHT * verdict.score + imported_late.BONUS]
        """
    assert rewards_of([write(source, name)], []).score(ROWS[:1], finished(["a"])).item() == 7


def test_an_edit_that_keeps_the_size_and_the_time_is_not_missed(write, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    for score in (1, 2):
        spec = write(f"def judge(completions): return [{score}]")
        os.utime(tmp_path / "mine.py", (0, 0))
        assert rewards_of([spec], []).score(ROWS[:1], finished(["a"])).item() == score


def test_a_sibling_that_would_lose_to_another_module_is_refused(write):
    source = "import shared_words\ndef judge(completions): ..."
    write("", "a/shared_words.py"), write("", "b/shared_words.py")
    with pytest.raises(InputError, match=r"would not be .*b/shared_words.py.*a/shared_words.py\). Rename"):
        rewards_of([write(source, "a/mine.py"), write(source, "b/mine.py")], [])


def test_files_and_functions_of_one_name_stay_apart(write):
    source = "def judge(completions): return [1]\nother = judge"
    specs = [write(source, "a/mine.py"), write(source, "b/moved.py"), write(source.replace("1", "2"), "c/mine.py")]
    rewards = rewards_of([*specs, specs[0].replace(":judge", ":other")], [])
    assert rewards.names == ["judge_1", "judge_2", "judge_3", "other"]
    assert rewards.score(ROWS[:1], finished(["a"])).ravel().tolist() == [1, 1, 2, 1]


@pytest.mark.parametrize(
    "result",
    [
        "(True, 0)",
        "numpy.array([True, False])",
        "[numpy.True_, numpy.float32(0)]",
        "torch.tensor([1.0, 0.0], dtype=torch.bfloat16, requires_grad=True)",
        "[torch.tensor(1), decimal.Decimal(0)]",
    ],
)
def test_numbers_come_in_any_container(write, result):
    spec = write(f"import decimal, numpy, torch\ndef judge(completions): return {result}")
    assert rewards_of([spec], []).score(ROWS[:1], GROUPS[:1]).tolist() == [[[1, 0]]]


@pytest.mark.parametrize(
    ("value", "shown"),
    [("None", "None"), ("float('nan')", "nan"), ("-1e999", "-inf"), ("10**400", "inf"), ("'1'", "the text '1'")],
)
def test_a_value_that_is_no_finite_number_names_its_row(write, value, shown):
    spec = write(f"def judge(completions): return [0, 0, 0, {value}, 0, 0]")
    with pytest.raises(RunError) as caught:
        rewards_of([spec], []).score(ROWS, GROUPS)
    expected = f"rows.jsonl, line 2: the reward judge returned {shown} for the completion '{{0}} [/b] %s'."
    assert str(caught.value).startswith(expected)


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ("json.loads('{')", r"raised JSONDecodeError: .* \(.*mine.py, line 3\)"),
        ("sys.exit(0)", r"raised SystemExit: 0 \(.*mine.py, line 3\)"),
        ("return [1]", "returned 1 value for 2 completions"),
        ("return", "returned None for 2 completions"),
        ("return 'ab'", "returned the text 'ab' for 2 completions"),
    ],
)
def test_a_failed_call_is_traced_to_its_row(write, failure, message):
    spec = write(f"""
        import json, sys
        def fail():
            {failure}
        def judge(completions):
            return fail() if "ccc" in completions else [0] * len(completions)
        """)
    with pytest.raises(RunError, match=f"^rows.jsonl, line 2: the reward judge {message}"):
        rewards_of([spec], []).score(ROWS, GROUPS)


@pytest.mark.parametrize("alone", ["[0, 0]", "completions[5]"], ids=["passes", "fails otherwise"])
def test_a_failure_that_no_row_has_alone_says_so(write, alone):
    spec = write(f"def judge(completions): return 1 / 0 if len(completions) > 2 else {alone}")
    with pytest.raises(RunError, match=r"judge raised ZeroDivisionError.*\nNo row fails.*first is rows.jsonl, line 1"):
        rewards_of([spec], []).score(ROWS, GROUPS)


def test_ctrl_c_is_not_the_functions_failure(write):
    with pytest.raises(KeyboardInterrupt):
        rewards_of([write("def judge(completions): raise KeyboardInterrupt")], []).score(ROWS, GROUPS)
