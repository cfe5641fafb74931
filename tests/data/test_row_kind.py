"""Whether distillation takes the rows for examples or for prompts."""

import json

import pytest

from megatrain_cli.data.row_kind import with_row_kind
from megatrain_cli.errors import InputError
from megatrain_cli.recipe.load import load_recipe

QUESTION = {"role": "user", "content": "Why?"}
CHAT = [QUESTION, {"role": "assistant", "content": "So."}]
PROMPT = {"prompt": "Why?"}
EXAMPLE = PROMPT | {"completion": "So."}


def kind_of(folder, files, *overrides):
    """Each file is a list of rows, or the text of a table."""
    paths = []
    for number, rows in enumerate(files):
        is_table = isinstance(rows, str)
        paths.append(folder / f"{number}.{'csv' if is_table else 'jsonl'}")
        paths[-1].write_text(rows if is_table else "".join(json.dumps(row) + "\n" for row in rows))
    recipe = load_recipe("demo-distill", [f"data.path={json.dumps(list(map(str, paths)))}", *overrides])
    events = []
    kind = with_row_kind(recipe, events.append).objective.spec.rows
    assert [f"objective.rows={kind}" in event.text for event in events] == [True]
    return kind


@pytest.mark.parametrize(
    ("rows", "overrides", "kind"),
    [
        ([PROMPT], [], "prompts"),
        ([{"prompt": [QUESTION], "answer": "3"}], [], "prompts"),
        ([{"question": "Why?"}], ["data.columns.prompt=question"], "prompts"),
        ([{"messages": [QUESTION]}], [], "prompts"),
        ([EXAMPLE], ["data.format=prompt"], "prompts"),
        ([EXAMPLE], ["objective.rows=prompts"], "prompts"),
        ([PROMPT | {"response": "So."}], ["data.ignore_columns=[response]"], "prompts"),
        ([PROMPT, {"promt": "How?"}, PROMPT], [], "prompts"),
        ("prompt,topic\nWhy?,a\n", [], "prompts"),
        ("prompt,completion\nWhy?,So.\n", [], "examples"),
        ([EXAMPLE], [], "examples"),
        ([PROMPT | {"response": "So."}], ["data.columns.completion=response"], "examples"),
        ([PROMPT | {"messages": CHAT}], [], "examples"),
        ([{"text": "So."}], [], "examples"),
        ([{"input_ids": [1, 2]}], [], "examples"),
    ],
)
def test_the_kind_is_found_and_said(tmp_path, rows, overrides, kind):
    assert kind_of(tmp_path, [rows], *overrides) == kind


@pytest.mark.parametrize(
    ("files", "said"),
    [
        ([[PROMPT | {"response": "So."}]], "line 1: `response`"),
        ([[PROMPT | {"answer": "Since it rained."}]], "line 1: `answer`"),
        ([[{"messages": [QUESTION], "output": "So."}]], "line 1: `output`"),
        (["Prompt,Reply\nWhy?,So.\n"], "`Reply`"),
        ([[PROMPT] * 60 + [EXAMPLE]], "line 61: `completion`"),
        ([[PROMPT], [PROMPT | {"messages": CHAT}]], "1.jsonl, line 1: `messages`"),
    ],
)
def test_no_answer_is_passed_over_unasked(tmp_path, files, said):
    with pytest.raises(InputError, match=f"{said} may be an answer.*objective.rows=prompts"):
        kind_of(tmp_path, files)


def test_a_format_of_the_other_kind_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"data\.eval_path has the format prompt.*objective\.rows to prompts"):
        held_out = f"data.eval_path={{path: {tmp_path / '0.jsonl'}, format: prompt}}"
        kind_of(tmp_path, [[EXAMPLE]], "data.eval_fraction=0", held_out)
