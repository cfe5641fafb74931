"""Preference rows: their forms, their masks, and what cutting and holding out do to a pair."""

import csv
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

from megatrain_cli.data.preview import json_lines
from megatrain_cli.errors import InputError
from megatrain_cli.recipe.objective_specs import OBJECTIVES, ObjectiveSpec
from tests.support.data import chat_fixtures
from tests.support.data.chat_fixtures import CHATML, EOS, chat, trained_texts, write_jsonl, write_tiny_tokenizer
from tests.support.data.data_loading import listed, load, notices

ROW = {"prompt": "What is the capital?", "chosen": "It is Paris.", "rejected": "It is two."}
QUESTION = chat(ROW["prompt"])
GOOD = [{"role": "assistant", "content": ROW["chosen"]}]
BAD = [{"role": "assistant", "content": ROW["rejected"]}]
ENDS = {"QWEN2": "<|im_end|>", "QWEN3": "<|im_end|>", "LLAMA3": "<|eot_id|>", "LLAMA2": EOS, "MISTRAL": EOS}


def sharegpt(turns):
    return [{"from": {"user": "human", "assistant": "gpt"}[m["role"]], "value": m["content"]} for m in turns]


def prompt_of(half):
    ids, labels = half
    return ids[: next(index for index, label in enumerate(labels) if label != -100)]


@pytest.fixture
def tokenizer(tmp_path):
    def tokenizer(template=CHATML, **options):
        write_tiny_tokenizer(tmp_path / "model", template, **options)
        return AutoTokenizer.from_pretrained(tmp_path / "model")

    return tokenizer


@pytest.fixture
def pairs(tmp_path):
    def pairs(rows, events=None, objective="dpo", **settings):
        if not (tmp_path / "model").exists():
            write_tiny_tokenizer(tmp_path / "model")
        path = write_jsonl(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        return load(path, tmp_path / "model", events, objective=objective, **settings).train

    return pairs


@pytest.mark.parametrize("family", ENDS)
def test_a_half_is_transformers_chat_with_only_the_last_answer_labelled(pairs, tokenizer, family):
    loaded = tokenizer(getattr(chat_fixtures, family), eos=EOS, adds=["bos"])
    asked = chat("Hello there.", "Yes", "Say hello again.", system="Be brief.")
    examples = pairs([{"prompt": asked, "chosen": GOOD, "rejected": BAD}])
    prompt = loaded.apply_chat_template(asked, add_generation_prompt=True, return_dict=False)
    for index, answer in enumerate([GOOD, BAD]):
        assert loaded.decode(examples[index].input_ids) == loaded.apply_chat_template(asked + answer, tokenize=False)
        assert prompt_of(listed(examples)[index]) == prompt
        (trained,) = trained_texts(loaded, examples[index])
        assert answer[0]["content"] in trained
        assert trained.endswith(ENDS[family]) and trained.count(ENDS[family]) == 1


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"prompt": QUESTION, "chosen": GOOD, "rejected": BAD}, {}),
        ({"prompt": QUESTION, "chosen": ROW["chosen"], "rejected": BAD[0]}, {}),
        ({"prompt": ROW["prompt"], "chosen": GOOD, "rejected": BAD}, {}),
        ({"chosen": QUESTION + GOOD, "rejected": QUESTION + BAD}, {}),
        ({"prompt": None, "chosen": QUESTION + GOOD, "rejected": ROW["rejected"]}, {}),
        ({"prompt": QUESTION, "chosen": QUESTION + GOOD, "rejected": QUESTION + BAD}, {}),
        (ROW | {"chosen": QUESTION + GOOD, "rejected": QUESTION + BAD, "messages": QUESTION + GOOD, "score": 8.5}, {}),
        ({"messages": QUESTION, "chosen": GOOD[0], "rejected": BAD[0]}, {}),
        ({"conversations": sharegpt(QUESTION), "chosen": sharegpt(GOOD)[0], "rejected": sharegpt(BAD)[0]}, {}),
        ({"chosen": sharegpt(QUESTION + GOOD), "rejected": sharegpt(QUESTION + BAD)}, {}),
        ({"chosen": json.dumps(QUESTION + GOOD), "rejected": json.dumps(QUESTION + BAD)}, {}),
        ({"instruction": ROW["prompt"], "input": "", "chosen": ROW["chosen"], "rejected": ROW["rejected"]}, {}),
        (ROW | {"chosen": ROW["chosen"] + "<|im_end|>\n", "system": ""}, {}),
        ({key.title(): value for key, value in ROW.items()}, {}),
        (dict(zip("qab", ROW.values(), strict=True)), dict(zip(ROW, "qab", strict=True))),
    ],
)
def test_every_form_gives_the_same_pair_with_no_warning(pairs, row, columns):
    events = []
    assert listed(pairs([row], events, columns=columns)) == listed(pairs([ROW]))
    assert not notices(events, only_warnings=True)


def test_tables_give_the_same_pair(pairs, tmp_path):
    whole = {"chosen": QUESTION + GOOD, "rejected": QUESTION + BAD}
    pq.write_table(pa.Table.from_pylist([whole]), tmp_path / "rows.parquet")
    with (tmp_path / "rows.csv").open("w") as file:
        csv.writer(file, delimiter=";").writerows([ROW.keys(), ROW.values()])
    assert listed(pairs(tmp_path / "rows.parquet")) == listed(pairs(tmp_path / "rows.csv")) == listed(pairs([ROW]))


def test_system_and_tools_columns_reach_both_prompts(pairs, tokenizer):
    loaded = tokenizer("{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}" + CHATML)
    tools = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}]
    asked = chat(ROW["prompt"], system="Be brief.")
    prompt = loaded.apply_chat_template(asked, tools=tools, add_generation_prompt=True, return_dict=False)
    assert list(map(prompt_of, listed(pairs([ROW | {"system": "Be brief.", "tools": tools}])))) == [prompt] * 2


def test_plain_answers_end_in_one_eos(pairs, tokenizer):
    loaded = tokenizer(None, eos=EOS, adds=["bos", "eos"])
    examples = pairs([{"prompt": "One,", "chosen": " two" + EOS, "rejected": " three"}])
    assert [loaded.decode(ids) for ids, _ in listed(examples)] == ["<s>One, two</s>", "<s>One, three</s>"]
    assert [trained_texts(loaded, examples[index]) for index in (0, 1)] == [[" two</s>"], [" three</s>"]]


@pytest.mark.parametrize(
    ("prompt", "chosen", "rejected"),
    [
        ("The answer is", " three.", " two."),
        ("Question:\n", "Paris", "Parma"),
        ("\n\nHuman: Hi\n\nAssistant: Yes\n\nHuman: Again\n\nAssistant:", " It is Paris.", " It is two."),
        ("天空是", "蓝色的", "绿色的"),
    ],
)
def test_whole_texts_are_parted_where_they_differ_and_stay_plain(pairs, tokenizer, prompt, chosen, rejected):
    loaded = tokenizer()
    examples = pairs([{"chosen": prompt + chosen, "rejected": prompt + rejected}])
    assert [loaded.decode(prompt_of(half)) for half in listed(examples)] == [prompt] * 2
    assert [loaded.decode(ids) for ids, _ in listed(examples)] == [f"{prompt}{a}<|im_end|>" for a in (chosen, rejected)]


def test_the_json_that_is_shown_loads_as_the_same_pairs_with_no_tokenizer(pairs, tmp_path):
    examples = pairs([ROW, ROW | {"prompt": "Hi"}])
    path = write_jsonl(tmp_path / "tokens.jsonl", map(json.loads, json_lines(examples, 2, "pairs")))
    assert load(path, tmp_path, objective="dpo").train.summary.fingerprint == examples.summary.fingerprint


@pytest.mark.parametrize(
    "template",
    [
        CHATML,
        CHATML.replace("\\n' + m.content", "\\n\\n' + m.content").replace("assistant\\n", "assistant\\n\\n"),
        None,
    ],
)
def test_cutting_keeps_one_prompt_and_whole_pairs(pairs, tokenizer, template):
    loaded = tokenizer(template)
    rng = random.Random(0)
    words = ["\n", "\n", " ", "the", " the", "re", " is", "é", "."]

    def text():
        return "".join(rng.choices(words, k=rng.randrange(12)))

    rows = [{"prompt": f"{n}{text()}", "chosen": text(), "rejected": text()} for n in range(150)]
    allow = ("empty_answers",)
    whole = listed(pairs(rows, allow=allow))
    whole_pairs = list(zip(whole[::2], whole[1::2], strict=True))
    assert len(whole_pairs) == sum(row["chosen"] != row["rejected"] for row in rows)
    for chosen, rejected in whole_pairs:
        assert prompt_of(chosen) == prompt_of(rejected) != []
        assert chosen[1].count(loaded.eos_token_id) == rejected[1].count(loaded.eos_token_id) == 1
    for limit in rng.sample(range(14, 34), 5):
        cut = [[(ids[:limit], labels[:limit]) for ids, labels in pair] for pair in whole_pairs]
        kept = [half for a, b in cut if a != b and set(a[1]) != {-100} for half in (a, b)]
        assert listed(pairs(rows, max_length=limit, allow=allow)) == kept
        fitting = [half for pair in whole_pairs if max(len(ids) for ids, _ in pair) <= limit + 5 for half in pair]
        assert listed(pairs(rows, max_length=limit + 5, too_long="drop", allow=allow)) == fitting


def test_what_is_dropped_or_doubted_is_counted_by_the_pair(pairs):
    long = "One, two, three. " * 20
    rows = [
        ROW,
        ROW | {"rejected": ROW["chosen"]},
        ROW | {"chosen": long + "a", "rejected": long + "b"},
        ROW | {"prompt": long},
        ROW | {"chosen": long},
        ROW | {"rejected": ""},
        ROW | {"rejected": None},
    ]
    events = []
    assert len(pairs(rows, events, max_length=40, bad_rows="skip", allow=("empty_answers",))) == 6
    for expected in [
        "7 rows read = 3 trained + 0 held out + 4 dropped",
        "the same answer chosen and rejected: line 2",
        "differ only past data.max_length: line 3",
        "nothing to train within data.max_length: line 4",
        "Truncated 1 row to 40 tokens (data.max_length): line 5",
        "scored by its terminator alone: line 6",
        "line 7: rejected: expected text",
    ]:
        assert expected in "\n".join(notices(events))


def test_held_out_pairs_stay_whole(pairs, tmp_path):
    def as_pairs(examples):
        return list(zip(listed(examples)[::2], listed(examples)[1::2], strict=True))

    whole = as_pairs(pairs([ROW | {"prompt": str(number)} for number in range(20)]))
    data = load(tmp_path / "rows.jsonl", tmp_path / "model", objective="dpo", eval_fraction=0.25)
    assert len(data.held_out) == 10
    assert sorted(as_pairs(data.train) + as_pairs(data.held_out)) == sorted(whole)


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"messages": QUESTION + GOOD}, "objective.name=dpo, a row needs `chosen` and `rejected`"),
        ({"prompt": "a"}, "needs objective.name=grpo"),
        ({"chosen": "Yes", "rejected": "No"}, "do not open alike"),
        ({"question": "Why?", "chosen": "It is so", "rejected": "It is not"}, "question: .*data.columns.prompt"),
        (ROW | {"prompt": " "}, "prompt: empty"),
        ({"chosen": GOOD, "rejected": BAD}, "answers and no prompt"),
        ({"chosen": chat("a", "b"), "rejected": chat("c", "d")}, "rejected: this differs from chosen before"),
        ({"chosen": chat("a", "b"), "rejected": chat("a", "c", "d")}, r"rejected\[2\]: this must end with"),
        (ROW | {"chosen": []}, "chosen: this must end with"),
        (ROW | {"prompt": chat("a", "b")}, r"prompt\[1\]: a prompt cannot end with an answer"),
        ({"prompt": chat("x"), "chosen": chat("a", "b"), "rejected": chat("a", "c")}, "does not open with the row's"),
        (ROW | {"chosen": [{"role": "critic", "content": "a"}]}, r"chosen\[0\].role: expected"),
        (ROW | {"images": ["a.png"]}, "images: only text"),
        ({"chosen": {"input_ids": [1, 2]}, "rejected": "a"}, "chosen: expected `input_ids` and `labels`"),
        (
            {key: {"input_ids": [first, 2], "labels": [-100, 2]} for key, first in [("chosen", 1), ("rejected", 3)]},
            "rejected: the tokens before the first label differ",
        ),
    ],
)
def test_a_bad_pair_is_named(pairs, row, said):
    with pytest.raises(InputError, match=f"rows.jsonl, line 2: .*{said}"):
        pairs([ROW, row])


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"prompt": "x", "chosen": chat("a", "b"), "rejected": chat("a", "c")}, "`prompt` is not read"),
        ({"prompt": "The sky", "chosen": "The sky is", "rejected": "The sky was"}, "sees it twice"),
        (ROW | {"context": "France"}, "`context` is not read"),
    ],
)
def test_a_column_that_may_be_misread_gets_a_warning_where_it_is_allowed(pairs, row, said):
    events = []
    pairs([row], events, allow=("repeated_prompts", "unread_columns"))
    assert said in notices(events, only_warnings=True)[0]


@pytest.mark.parametrize(
    "row",
    [
        ROW,
        {"messages": QUESTION, "chosen": GOOD, "rejected": BAD},
        {"prompt": "a"},
        {"messages": QUESTION},
        {"messages": QUESTION, "answer": "Paris"},
    ],
)
def test_sft_names_the_objective_for_rows_that_are_not_its_own(pairs, row):
    with pytest.raises(InputError, match=r"objective\.name"):
        pairs([row], objective="sft")


def test_a_new_objective_in_the_table_reads_its_kind_of_row_and_is_named_in_advice(pairs, monkeypatch):
    monkeypatch.setitem(OBJECTIVES, "toy", ObjectiveSpec(rows="pairs"))
    assert listed(pairs([ROW], objective="toy")) == listed(pairs([ROW]))
    with pytest.raises(InputError, match=r"needs objective\.name=dpo or toy"):
        pairs([ROW], objective="sft")


def test_a_fault_in_a_turn_is_named_in_the_rows_own_keys(pairs):
    with pytest.raises(InputError, match=r"line 1: chosen\[0\]\.value: expected text"):
        pairs([ROW | {"chosen": [{"from": "gpt", "value": 5}]}])
