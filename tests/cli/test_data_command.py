"""`megatrain data`, and the demo's data."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from megatrain_cli.cli.app import app
from megatrain_cli.data.preview import preview
from megatrain_cli.data.tokenizer.load import load_tokenizer
from megatrain_cli.recipe.schema import DataSettings
from tests.support import warm
from tests.support.data.chat_fixtures import chat, load_examples, write_jsonl, write_tiny_tokenizer
from tests.support.paths import CHECKOUT


@pytest.fixture
def command(tmp_path):
    """Writes rows beside a recipe and a model with no weights, and gives the command that shows them."""

    def command(rows, *arguments):
        (tmp_path / "model").mkdir(exist_ok=True)
        (tmp_path / "model/config.json").write_text('{"model_type": "llama", "vocab_size": 320}')
        (tmp_path / "recipe.yaml").write_text(f"model:\n  path: {tmp_path / 'model'}\ndata:\n  path: rows.jsonl\n")
        write_jsonl(tmp_path / "rows.jsonl", rows)
        return [sys.executable, "-m", "megatrain_cli", "data", str(tmp_path / "recipe.yaml"), *arguments]

    return command


def run(arguments):
    return warm.run(arguments, capture_output=True, text=True, check=False)


def previewed(folder, rows, tokenizer):
    settings = DataSettings(path=write_jsonl(folder / "rows.jsonl", rows))
    examples = load_examples(settings, folder, 400, lambda event: None)
    return "".join(text for text, _ in preview(examples, len(rows), tokenizer))


def test_json_is_a_line_an_example_and_nothing_else(command):
    result = run(command([{"input_ids": [1, 2, index]} for index in range(5)], "--json"))
    assert result.returncode == 0, result.stderr
    assert [json.loads(line) for line in result.stdout.splitlines()] == [
        {"input_ids": [1, 2, index], "labels": [1, 2, index]} for index in range(5)
    ]
    assert "5 rows read = 5 trained + 0 held out + 0 dropped" in result.stderr


def test_people_see_the_trained_tokens_marked_and_their_text_as_text(command, tmp_path):
    write_tiny_tokenizer(tmp_path / "model")
    result = run(command([{"messages": chat("[red]Hi\x1b[2J", "Yes 🙂")}] * 2, "--rows", "1"))
    assert result.returncode == 0, result.stderr
    assert "<|im_start|>assistant\n⟦Yes 🙂<|im_end|>⟧\n" in result.stdout
    assert result.stdout.count("[red]Hi") == 1
    assert "\x1b" not in result.stdout
    assert "[2J" in result.stdout
    assert "Examples        2\n" in result.stdout


def test_a_bad_row_exits_2_with_no_traceback(command):
    result = run(command([{"input_ids": [1, 2]}, {"input_ids": [1, 999]}], "--json"))
    assert (result.returncode, result.stdout) == (2, "")
    assert "rows.jsonl, line 2: input_ids[1]: 999 is outside" in result.stderr
    assert "Traceback" not in result.stderr


def test_a_closed_pipe_ends_it_quietly(command):
    arguments = command([{"input_ids": list(range(300))}] * 300, "--json")
    with warm.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert json.loads(process.stdout.readline())["input_ids"] == list(range(300))
        process.stdout.close()
        assert process.stderr.read().splitlines()[-1].endswith("300 rows read = 300 trained + 0 held out + 0 dropped.")


def test_without_a_tokenizer_ids_are_shown(tmp_path):
    rows = [{"input_ids": [5, 6, 7, 8, 9], "labels": [5, -100, 7, 1, -100]}, {"input_ids": [1, 2, 3]}]
    assert previewed(tmp_path, rows, None).splitlines()[2:] == [
        "--- Example 1 of 2: 5 tokens, 2 trained ---",
        "5 6 ⟦7 8->1⟧ 9",
        "",
        "--- Example 2 of 2: 3 tokens, 2 trained ---",
        "1 ⟦2 3⟧",
        "",
        "Examples        2",
        "Tokens          8",
        "Trained tokens  4 (50.0%)",
        "Lengths         shortest 3, median 4, longest 5",
    ]


def test_a_character_that_spans_a_mark_stays_whole(tmp_path):
    write_tiny_tokenizer(tmp_path)
    assert "\n⟦🙂 yes<|im_end|>⟧\n" in previewed(tmp_path, [{"text": "🙂 yes"}], load_tokenizer(tmp_path))


def test_ids_that_the_tokenizer_lacks_are_not_hidden(tmp_path):
    write_tiny_tokenizer(tmp_path)
    assert "\n1 ⟦399⟧\n" in previewed(tmp_path, [{"input_ids": [1, 399]}], load_tokenizer(tmp_path))


def test_the_demo_does_not_train_on_the_question_it_asks():
    lines = (CHECKOUT / "recipes/data/demo.jsonl").read_text().splitlines()
    questions = {json.loads(line)["messages"][0]["content"].lower() for line in lines}
    assert len(questions) == 48
    assert "what is megatrain?" not in questions


def test_held_out_rows_are_shown_only_when_asked_for(command):
    rows = [{"input_ids": [1, index], "labels": [1, index]} for index in range(5)]
    arguments = command(rows, "data.eval_fraction=0.4", "--json")[3:]
    trained, held = (
        list(map(json.loads, CliRunner().invoke(app, arguments + more).stdout.splitlines()))
        for more in ([], ["--held-out"])
    )
    assert len(held) == 2
    assert trained == [row for row in rows if row not in held]
    assert "holds nothing out" in str(CliRunner().invoke(app, command(rows, "--held-out")[3:]).exception)


def test_rows_counts_pairs_which_are_shown_side_by_side(command, tmp_path):
    write_tiny_tokenizer(tmp_path / "model")
    rows = [{"prompt": "Hi", "chosen": "Yes, hello", "rejected": "No"}] * 3
    arguments = command(rows, "objective.name=dpo", "--rows", "2")[3:]
    shown = CliRunner().invoke(app, arguments).stdout
    assert "--- Pair 2 of 3, rejected: " in shown and "Pair 3" not in shown
    assert shown.count("⟦No<|im_end|>⟧") == 2
    assert "Pairs           3\n" in shown and "Chosen longer   100.0% of pairs\n" in shown
    first, second = map(json.loads, CliRunner().invoke(app, [*arguments, "--json"]).stdout.splitlines())
    assert first == second
    assert {side: list(half) for side, half in first.items()} == {
        side: ["input_ids", "labels"] for side in ("chosen", "rejected")
    }


def test_a_prompt_is_shown_with_what_the_rewards_get(command):
    arguments = command([{"input_ids": [1, 2], "answer": "3"}], "objective.name=grpo", "objective.rewards=exact_match")
    shown = CliRunner().invoke(app, arguments[3:]).stdout
    assert shown.startswith(
        '--- Prompt 1 of 1 (rows.jsonl, line 1): 2 tokens ---\n1 2\n--- For the rewards: answer="3"'
    )
    assert "Prompts         1\n" in shown and "Columns         answer\n" in shown
    as_json = CliRunner().invoke(app, [*arguments[3:], "--json"]).stdout
    assert json.loads(as_json) == {"input_ids": [1, 2], "labels": [-100, -100]}
