"""`megatrain init MODEL DATA`, and the warning about a run with very few steps."""

import math
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest

from megatrain_cli.commands import profile
from megatrain_cli.commands.init import choices
from megatrain_cli.commands.init.rows import find_layout, needs_chat_template
from megatrain_cli.errors import DoesNotFitError, InputError
from megatrain_cli.events import Notice
from megatrain_cli.recipe.load import load_recipe
from megatrain_cli.recipe.schema import DataSettings
from megatrain_cli.train.run import run_training
from tests.support.data.chat_fixtures import chat, write_jsonl
from tests.support.projects import init, measure_once, plan, write_project
from tests.support.tiny import read_metrics, save_model

CPU = "resources.device=cpu"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return write_project(tmp_path_factory.mktemp("project"))


@pytest.fixture
def project(written, tmp_path, monkeypatch):
    for name in ("models", "data"):
        (tmp_path / name).symlink_to(written / name)
    monkeypatch.chdir(tmp_path)
    measure_once(monkeypatch)


@pytest.mark.slow
@pytest.mark.usefixtures("project")
def test_a_base_model_and_a_table_train_as_written():
    rows = "".join(f"{n};Is bay {n} free?;Bay {n} is free.\n" for n in range(20))
    Path("our #1 ${faq}.csv").write_text(f"Id;Problem;Reply\n{rows}")
    result = init("models/llama-base", "our #1 ${faq}.csv", CPU)
    assert Path("our-1-faq.yaml").read_text() == result.stdout
    assert "Id, Problem, Reply" in result.stdout and "30 steps" in result.stdout
    assert result.stderr.endswith("megatrain train our-1-faq.yaml\n")
    recipe = load_recipe("our-1-faq.yaml", [])
    assert (recipe.data.columns, recipe.data.chat_template) == ({"prompt": "Problem", "completion": "Reply"}, "chatml")
    run_training(recipe, lambda _: None)
    steps = [line for line in read_metrics(recipe.output.dir) if "lr" in line]
    assert len(steps) == 30 and steps[1]["lr"] < steps[3]["lr"]
    assert (recipe.output.dir / "best" / "config.json").is_file()


@pytest.mark.slow
@pytest.mark.usefixtures("project")
def test_a_base_student_borrows_its_teachers_template():
    write_jsonl(Path("asks.jsonl"), [{"prompt": f"Is bay {n} free?"} for n in range(20)])
    init("models/llama-base", "asks.jsonl", CPU, "objective.name=distill", "objective.teacher=models/llama-chat")
    recipe = load_recipe("asks.yaml", [])
    assert (recipe.objective.rows, recipe.data.chat_template.name) == ("prompts", "llama-chat")


@pytest.mark.usefixtures("project")
def test_no_file_is_replaced_unasked():
    Path("alpaca.yaml").write_text("mine")
    Path("link.yaml").symlink_to("nowhere")
    for options in ([], ["-o", "link.yaml"]):
        with pytest.raises(InputError, match="exists already"):
            init("models/llama-chat", "data/alpaca.jsonl", *options)
    with pytest.raises(InputError, match="there is no file"):
        init("models/llama-chat", "data/alpaca.json", "--force")
    assert Path("alpaca.yaml").read_text() == "mine" and not Path("nowhere").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("project")
def test_the_rows_choose_the_objective_and_the_user_has_the_last_word():
    Path("pairs.yaml").write_text("old")
    late = ["data.format=preference", "train.patience=2"]  # valid only with what is chosen after them
    init(
        "models/llama-chat", "data/pairs.jsonl", CPU, "train.batch_size=2", "optimizer.warmup_steps=1", *late, "--force"
    )
    recipe = load_recipe("pairs.yaml", [])
    assert (recipe.objective.name, recipe.data.columns, recipe.optimizer.lr) == ("dpo", {"prompt": "question"}, 1e-6)
    assert (recipe.train.batch_size, recipe.optimizer.warmup_ratio, recipe.data.chat_template) == (2, 0, None)
    text = init("models/llama-chat", "data/sums.jsonl", CPU, "objective.max_new_tokens=4", "-o", "-").stdout
    assert "name: grpo" in text and "rewards: [final_number]" in text and not Path("sums.yaml").exists()
    Path("roots.jsonl").write_text(r'{"prompt": [{"role": "user", "content": "The root of 8?"}], "answer": "2\\sqrt2"}')
    assert (
        "rewards: [math]"
        in init(
            "models/llama-chat", "roots.jsonl", CPU, "objective.name=grpo", "objective.max_new_tokens=4", "-o", "-"
        ).stdout
    )


@pytest.mark.slow
@pytest.mark.usefixtures("project")
def test_long_examples_are_dropped_and_one_document_is_not_held_out():
    rows = [{"messages": chat("Hi", "Hello" * size)} for size in (1, 2, 3, 3000)]
    assert "too_long: drop" in init("models/llama-chat", write_jsonl("long.jsonl", rows), CPU).stdout
    Path("book.txt").write_text("".join(f"Line {n}. " for n in range(200)))
    result = init("models/llama-base", "book.txt", CPU, "data.max_length=64")
    assert "nothing is evaluated" in result.stderr
    assert "eval" not in result.stdout and "chat_template" not in result.stdout


@pytest.mark.slow
@pytest.mark.usefixtures("project")
def test_what_does_not_fit_gets_lora_and_never_compact_state(monkeypatch):
    save_model(Path("wide"), hidden_size=512, intermediate_size=2048, num_hidden_layers=2)
    write_jsonl("ids.jsonl", [{"input_ids": [5, 6, 7 + n]} for n in range(20)])
    budgets_of = profile.budgets_of
    monkeypatch.setattr(
        profile, "budgets_of", lambda *args, **how: replace(budgets_of(*args, **how), host_bytes_in_use=0)
    )
    init("wide", "ids.jsonl", CPU, "-o", "roomy.yaml")
    assert load_recipe("roomy.yaml", []).lora.rank is None
    limit = f"resources.host_memory={plan('roomy.yaml').plan.host_bytes - 25_000_000}B"
    measure = mock.Mock(wraps=profile._measure_machine)
    monkeypatch.setattr(profile, "_measure_machine", measure)
    result = init("wide", "ids.jsonl", CPU, limit)
    assert measure.call_count == 1
    recipe = load_recipe("ids.yaml", [])
    assert (recipe.lora.rank, recipe.optimizer.state, recipe.resources.disk_dir) == (32, "full", None)
    assert "trains LoRA adapters" in result.stderr and "optimizer.state=compact" in result.stderr
    for settings in ([limit, "lora.rank=null"], ["resources.host_memory=1MB"]):
        with pytest.raises(DoesNotFitError, match="No recipe was written"):
            init("wide", "ids.jsonl", CPU, *settings, "-o", "none.yaml")
    assert not Path("none.yaml").exists()


@pytest.mark.parametrize(
    ("row", "kind", "columns", "needs_template"),
    [
        ({"question": "Q", "answer": "4"}, "examples", {}, True),
        ({"prompt": "Q", "answer": "Yes"}, "examples", {"completion": "answer"}, True),
        ({"prompt": "Once", "completion": " upon"}, "examples", {}, False),
        ({"Input": "Q", "Output": "A"}, "examples", {"prompt": "Input", "completion": "Output"}, True),
        (
            {"instruction": "Q", "context": "C", "response": "A"},
            "examples",
            {"input": "context", "output": "response"},
            True,
        ),
        (
            {"question": "Q", "context": "C", "answer": "A"},
            "examples",
            {"instruction": "question", "input": "context", "output": "answer"},
            True,
        ),
        ({"dialog": chat("Q", "A")}, "examples", {"messages": "dialog"}, True),
        ({"title": "T", "content": "Words"}, "examples", {"text": "content"}, False),
        ({"prompt": "Q", "good": "A", "bad": "B"}, "pairs", {"chosen": "good", "rejected": "bad"}, False),
        ({"messages": chat("Q", "A"), "rejected_response": "B"}, "pairs", {}, True),
        ({"prompt": "Q", "answer": "So #### 4"}, "prompts", {}, False),
        ({"messages": chat("Q"), "answer": "Paris"}, "prompts", {}, True),
    ],
)
def test_columns_are_found_by_their_names(row, kind, columns, needs_template, tmp_path):
    layout = find_layout(DataSettings(path=write_jsonl(tmp_path / "rows.jsonl", [row])), None)
    assert (layout.kind, layout.columns, layout.found) == (kind, columns, list(row))
    assert needs_chat_template(layout, "sft" if kind == "examples" else "dpo") == needs_template


@pytest.mark.parametrize("header", ["english,french", "question,answer,choices", "problem,solution,reply"])
def test_columns_in_doubt_are_not_guessed(header, tmp_path):
    (tmp_path / "rows.csv").write_text(f"{header}\n{header.upper().replace(',', ' x,')} y\n")
    with pytest.raises(InputError, match=rf"(?s){header.split(',')[1]}.*data\.columns\.prompt=NAME"):
        find_layout(DataSettings(path=tmp_path / "rows.csv"), None)


@pytest.mark.parametrize(
    ("items", "batch_size", "epochs"), [(3, 3, 15), (11, 4, 10), (899, 16, 3), (20_000, 128, 2), (10**6, 128, 1)]
)
def test_the_batch_leaves_enough_steps(items, batch_size, epochs):
    assert choices.choose_duration(items, "sft", None, None) == (batch_size, epochs)
    assert epochs * math.ceil(items / batch_size) >= min(100, 2 * items)


@pytest.mark.slow
@pytest.mark.usefixtures("project")
def test_very_few_steps_get_a_warning_with_a_batch_that_mends_it():
    write_jsonl("ids.jsonl", [{"input_ids": [5 + n % 90, 5 + n // 90, 7, 8]} for n in range(999)])
    Path("few.yaml").write_text("{model: {path: models/llama-chat}, data: {path: ids.jsonl}}")

    def warnings(*overrides):
        events = []
        plan("few.yaml", *overrides, events=events)
        return [event.text for event in events if isinstance(event, Notice) and event.warning]

    (warning,) = warnings("train.batch_tokens=1024")
    assert "only 4 steps" in warning and "train.batch_tokens=39 would make about 100" in warning
    assert "train.batch_size=9 " in warnings("train.batch_size=256")[0]
    assert not warnings("train.batch_size=9") and not warnings("train.max_steps=2")
