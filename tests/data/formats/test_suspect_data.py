"""Data that looks like a mistake is read rightly, or refused until the recipe says what it means."""

import csv
import io
import json
import random

import pytest

from megatrain_cli.errors import InputError
from megatrain_cli.recipe.load import load_recipe
from megatrain_cli.recipe.sources import DataSource
from tests.support.data.chat_fixtures import chat, write_jsonl, write_tiny_tokenizer
from tests.support.data.data_loading import listed, load, notices, numbered_rows

QA = {"prompt": "Why?", "completion": "Because."}
CHAT = {"messages": chat("Why?", "Because.")}
ALPACA = {"instruction": "Why?", "output": "Because."}
PAIR = {"prompt": "Why?", "chosen": "Because.", "rejected": "No."}
WHOLE_PAIR = {"chosen": chat("Why?", "Because."), "rejected": chat("Why?", "No.")}
PROMPT = {"prompt": "Why?"}
RULES = {"role": "system", "content": "Be kind."}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_tiny_tokenizer(folder)
    return folder


@pytest.fixture
def trained(tmp_path, model):
    """The examples of some rows, or of a table's text."""

    def trained(content, objective="sft", name="rows.jsonl", **settings):
        if isinstance(content, str):
            (tmp_path / name).write_text(content)
        else:
            write_jsonl(tmp_path / name, content)
        return listed(load(tmp_path / name, model, objective=objective, **settings).train)

    return trained


@pytest.mark.parametrize("name", ["system_prompt", "System Message"])
@pytest.mark.parametrize(
    ("objective", "row"), [("sft", QA), ("sft", CHAT), ("sft", ALPACA), ("dpo", PAIR), ("grpo", PROMPT)]
)
def test_a_system_prompt_under_another_name_is_read(trained, objective, row, name):
    rows = [row | {name: "Be brief."}, row | {name: ""}]
    assert trained(rows, objective) == trained([row | {"system": "Be brief."}, row], objective)
    assert trained(rows, objective, ignore_columns=(name,)) == trained([row, row], objective)


@pytest.mark.parametrize("style", ["chat", "plain"])
@pytest.mark.parametrize("context", ["It rains.", "Because"])
def test_the_context_of_an_instruction_is_its_input(trained, style, context):
    expected = trained([ALPACA | {"input": context}], prompt_style=style)
    assert trained([ALPACA | {"context": context}], prompt_style=style) == expected


@pytest.mark.parametrize(
    ("objective", "row", "column", "settings"),
    [
        ("sft", QA, {"context": "It rains."}, {}),
        ("sft", CHAT, {"input": "It rains."}, {}),
        ("sft", ALPACA | {"input": "Here."}, {"Context": "It rains."}, {}),
        ("sft", QA, {"system_prompt": "Be brief."}, {"prompt_style": "plain"}),
        ("sft", QA | {"system": "Be kind."}, {"system_prompt": "Be brief."}, {}),
        ("sft", {"messages": [RULES, *CHAT["messages"]]}, {"system_prompt": "Be brief."}, {}),
        ("sft", QA, {"instruction": "Translate."}, {}),
        ("grpo", PROMPT, {"instruction": "Translate."}, {}),
        ("dpo", WHOLE_PAIR, {"messages": chat("How?", "Because.")}, {}),
        ("sft", QA, {"label": 0}, {}),
        ("sft", CHAT, {"label": "-1"}, {}),
        ("dpo", PAIR, {"context": "It rains."}, {}),
        ("dpo", WHOLE_PAIR, {"prompt": "How?"}, {}),
        ("grpo", PROMPT, {"input": "It rains."}, {}),
        ("grpo", PROMPT, {"messages": chat("How?")}, {}),
    ],
)
def test_an_unclear_column_is_refused_until_it_is_ignored(trained, objective, row, column, settings):
    (name,) = column
    rows = [row, row | column]
    for bad_rows in ("error", "skip"):
        with pytest.raises(InputError, match=rf"line 2: `{name}` .*add {name} to data\.ignore_columns"):
            trained(rows, objective, bad_rows=bad_rows, **settings)
    expected = trained([row, row], objective, **settings)
    assert trained(rows, objective, ignore_columns=(name.upper(),), **settings) == expected
    assert trained(rows, objective, allow=("unread_columns",), **settings) == expected


def test_messages_beside_a_pair_may_end_in_a_third_answer(trained):
    assert trained([WHOLE_PAIR | {"messages": chat("Why?", "Who knows.")}], "dpo") == trained([WHOLE_PAIR], "dpo")


def test_a_label_may_be_the_answer_or_a_mark_to_avoid_it(trained):
    assert trained([QA | {"completion": "0", "label": 0}]) == trained([QA | {"completion": "0"}])
    rows = [QA | {"label": 1}, QA | {"completion": "No.", "label": 0}, QA | {"completion": "Go.", "label": -1}]
    assert trained(rows, columns={"kto_tag": "label"}, bad_rows="skip") == trained([QA])


def test_ignored_columns_are_not_read_but_reach_the_rewards(trained, tmp_path, model):
    extra = {"input": "Here.", "image": "cat.png", "text": "Other."}
    assert trained([ALPACA | extra], ignore_columns=tuple(extra)) == trained([ALPACA])
    path = write_jsonl(tmp_path / "prompts.jsonl", [PROMPT | extra])
    events = []
    data = load(path, model, events, objective="grpo", ignore_columns=("input", "image", "imgae"))
    assert data.train.prompt_row(0).columns == extra
    assert notices(events, only_warnings=True) == ["No row has `imgae` (data.ignore_columns)."]
    with pytest.raises(InputError, match="both name `question`"):
        trained([QA], columns={"prompt": "question"}, ignore_columns=("question",))


@pytest.mark.parametrize(
    ("objective", "sound", "row", "kind"),
    [
        ("sft", CHAT, {"messages": chat("Why?", " ")}, "empty_answers"),
        ("dpo", PAIR, PAIR | {"chosen": ""}, "empty_answers"),
        ("sft", QA, QA | {"prompt": ""}, "empty_prompts"),
        ("sft", ALPACA, ALPACA | {"instruction": " ", "input": ""}, "empty_prompts"),
        ("sft", CHAT, {"messages": chat("", "Because.")}, "empty_prompts"),
        ("grpo", {"prompt": chat("Why?")}, {"prompt": chat(" ")}, "empty_prompts"),
        ("dpo", WHOLE_PAIR, {"chosen": chat("", "Because."), "rejected": chat("", "No.")}, "empty_prompts"),
    ],
)
def test_an_empty_answer_or_prompt_is_a_bad_row_unless_allowed(trained, objective, sound, row, kind):
    with pytest.raises(InputError, match=rf"(?s)line 2: .*add {kind} to data\.allow.*data\.bad_rows=skip"):
        trained([sound, row], objective)
    expected = trained([sound], objective)
    assert trained([sound, row], objective, bad_rows="skip") == expected
    assert len(trained([sound, row], objective, allow=(kind,))) == 2 * len(expected)


@pytest.mark.parametrize(
    ("objective", "row", "kind"),
    [
        ("dpo", {"prompt": "Why?", "chosen": "Why? Because.", "rejected": "Why? No."}, "repeated_prompts"),
        ("sft", {"text": json.dumps(CHAT["messages"])}, "json_text"),
    ],
)
def test_text_that_seems_to_be_something_else_is_refused_unless_allowed(trained, objective, row, kind):
    with pytest.raises(InputError, match=rf"line 1: .*add {kind} to data\.allow"):
        trained([row], objective)
    assert trained([row], objective, allow=(kind,))


@pytest.mark.parametrize(("name", "separator"), [("rows.tsv", "\t"), ("rows.csv", ","), ("rows.csv", ";")])
def test_a_stray_quote_merges_no_rows(trained, name, separator):
    cells = [("Quote it", '"To be'), ("Why?", "Because."), ("How long?", '12"')]
    table = "".join(separator.join(row) + "\n" for row in [("prompt", "completion"), *cells])
    with pytest.raises(InputError, match=r"line 2: .* line 4.*data\.quoted_cells=false.*multiline_cells"):
        trained(table, name=name, bad_rows="skip")
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in cells]
    assert trained(table, name=name, quoted_cells=False) == trained(rows)
    assert len(trained(table, name=name, allow=("multiline_cells",))) == 1


@pytest.mark.parametrize("seed", range(10))
def test_prose_of_several_lines_in_a_csv_is_not_doubted(trained, tmp_path, seed):
    rng = random.Random(seed)
    lines = ["Yes.", "Well, no.", "It is 1,000.", 'Say "a,b".', ""]
    rows = [QA | {"completion": "\n".join(["So:", *rng.choices(lines, k=rng.randint(1, 2))])} for _ in range(3)]
    with (tmp_path / "written.csv").open("w", newline="") as file:
        csv.writer(file).writerows([QA.keys(), *(row.values() for row in rows)])
    assert trained((tmp_path / "written.csv").read_text(), name="rows.csv") == trained(rows)


@pytest.mark.parametrize(
    "table",
    [
        'Sing.,"La\nla"\nQuote it,"To be\nWhy?,Because.\nHow long?,12"\n',
        'Sing.,La\nSing.,La\nQuote it,"To be\n50 + 50,100\nHow long?,12"\n',
    ],
    ids=["after a real cell", "around what looks like thousands"],
)
def test_a_stray_quote_is_found_anywhere(trained, table):
    with pytest.raises(InputError, match=r"line 4: a quoted cell runs on to line 6"):
        trained(f"prompt,completion\n{table}", name="rows.csv")


@pytest.mark.parametrize(
    ("separator", "cells"),
    [
        (",", [("Dear Ann,\n\nThanks", "You are welcome")]),
        (";", [("int a;\nint b", "Fine")]),
        ("\t", [("Code it", "def f():\n\treturn 1")]),
        (",", [("Code it", "def f():\n  return (1,2)"), ("Sing.", "La\nla"), ("Hum.", "Hm\nhm")]),
    ],
)
def test_letters_and_code_from_a_spreadsheet_are_not_doubted(trained, separator, cells):
    table = io.StringIO()
    csv.writer(table, delimiter=separator).writerows([QA.keys(), *cells])
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in cells]
    assert trained(table.getvalue(), name="rows.csv") == trained(rows)


def test_a_set_in_two_formats_is_refused_whatever_the_names(tmp_path):
    (folder := tmp_path / "set").mkdir()
    files = (write_jsonl(folder / "train-00000-of-00001.jsonl", numbered_rows(12)), folder / "alpaca.json")
    files[1].write_text(json.dumps(numbered_rows(12)))
    with pytest.raises(InputError, match=r"same rows.*alpaca\.json.*train-00000.*add mixed_files to data\.allow"):
        load(folder, tmp_path)
    assert len(load(folder, tmp_path, allow=("mixed_files",)).train) == 24
    assert len(load(tuple(map(DataSource, files)), tmp_path).train) == 24
    files[1].write_text(json.dumps(numbered_rows(24)[::2]))
    assert len(load(folder, tmp_path).train) == 24


def write_files(folder, names):
    for name, row in zip(names, numbered_rows(len(names)), strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_jsonl(folder / name, [row])
    return folder


@pytest.mark.parametrize(
    ("names", "pattern"),
    [
        (["rows.jsonl", "rows.json"], ""),
        (["rows.jsonl", "rows.json"], "*"),
        (["json/rows.json", "jsonl/rows.jsonl"], ""),
        (["rows.json", "rows-00000-of-00001.jsonl"], ""),
        (["train_sft.jsonl", "train_gen.jsonl"], ""),
        (["train.jsonl", "test.jsonl"], "*.jsonl"),
    ],
)
def test_files_that_seem_to_be_alternatives_are_refused(tmp_path, names, pattern):
    folder = write_files(tmp_path / "set", names)
    with pytest.raises(InputError, match=r"by name.*as a list.*add mixed_files to data\.allow"):
        load(folder / pattern, tmp_path)
    assert len(load(folder / pattern, tmp_path, allow=("mixed_files",)).train) == 2
    assert len(load(tuple(DataSource(folder / name) for name in names), tmp_path).train) == 2


@pytest.mark.parametrize(
    ("names", "pattern"),
    [
        (["train-00000-of-00002.jsonl", "train-00001-of-00002.jsonl"], ""),
        (["train/faq.jsonl", "train/logs.json", "test/faq.jsonl"], ""),
        (["train_en.jsonl", "train_fr.jsonl"], "train_*.jsonl"),
    ],
)
def test_the_parts_of_one_training_set_are_read_together(tmp_path, names, pattern):
    assert len(load(write_files(tmp_path / "set", names) / pattern, tmp_path).train) == 2


def test_entries_overlap_only_on_purpose(tmp_path):
    folder = write_files(tmp_path / "set", ["a.jsonl", "b.jsonl"])
    with pytest.raises(InputError, match=r"more than once: .*a\.jsonl.*mixed_files"):
        load((DataSource(folder), DataSource(folder / "a.jsonl")), tmp_path)
    assert len(load((DataSource(folder), DataSource(folder)), tmp_path).train) == 4


def test_a_recipe_gives_one_name_or_a_list(tmp_path, model):
    (model / "config.json").write_text("{}")
    write_jsonl(tmp_path / "rows.jsonl", [QA])
    (path := tmp_path / "recipe.yaml").write_text(f"model: {{path: {model}}}\ndata: {{path: rows.jsonl}}\n")
    data = load_recipe(str(path), ["data.ignore_columns=label", "data.allow=[json_text, empty_answers]"]).data
    assert (data.ignore_columns, data.allow) == (("label",), ("empty_answers", "json_text"))
    with pytest.raises(InputError, match=r"data\.allow must be empty_answers, "):
        load_recipe(str(path), ["data.allow=everything"])
