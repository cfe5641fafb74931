"""Prompts, for GRPO and for `megatrain generate`."""

import gzip
import json
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoTokenizer

from megatrain_cli.data.examples import PromptRow
from megatrain_cli.data.load import encode_prompt, load_prompts, prompt_config
from megatrain_cli.data.pipeline import batches, workers
from megatrain_cli.data.preview import json_lines
from megatrain_cli.errors import InputError
from tests.support.data import chat_fixtures
from tests.support.data.chat_fixtures import EOS, chat, write_jsonl, write_tiny_tokenizer
from tests.support.data.data_loading import listed, load, notices

ASKED = chat("Hello there.", "Yes", "Say hello again.", system="Be brief.")


@pytest.fixture
def model(tmp_path):
    write_tiny_tokenizer(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture
def prompts(tmp_path, model):
    def prompts(rows, events=None, **settings):
        path = write_jsonl(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        return load(path, model, events, objective="grpo", **settings).train

    return prompts


def ids_of(examples):
    return [ids for ids, _ in listed(examples)]


def rows_of(examples):
    return [examples.prompt_row(index) for index in range(len(examples))]


def templated(model, messages):
    tokenizer = AutoTokenizer.from_pretrained(model)
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def one(text, model, *, raw=False, events=None):
    report = ([] if events is None else events).append
    return encode_prompt(text, prompt_config(model, 320, raw=raw, trust_remote_code=False), report).tolist()


def many(path, model, *, raw=False, events=None):
    report = ([] if events is None else events).append
    return load_prompts(path, prompt_config(model, 320, raw=raw, trust_remote_code=False), report)


@pytest.mark.parametrize("family", ["QWEN2", "QWEN3", "LLAMA3", "LLAMA2", "MISTRAL"])
def test_prompts_are_transformers_generation_prompts(prompts, model, tmp_path, family):
    write_tiny_tokenizer(model, getattr(chat_fixtures, family), eos=EOS, adds=["bos"])
    rows = [{"prompt": " Hi é\n"}, {"prompt": ASKED}, {"messages": ASKED}, {"prompt": "Hi", "system": "Be brief."}]
    expected = [templated(model, each) for each in (chat(" Hi é\n"), ASKED, ASKED, chat("Hi", system="Be brief."))]
    examples = prompts(rows)
    assert ids_of(examples) == ids_of(many(tmp_path / "rows.jsonl", model)) == expected
    assert one(" Hi é\n", model) == expected[0]
    assert set(examples.labels.tolist()) == {-100}
    assert [row.prompt for row in rows_of(examples)] == [" Hi é\n", "Say hello again.", "Say hello again.", "Hi"]


def test_a_plain_prompt_has_one_bos_and_no_eos(prompts, model):
    write_tiny_tokenizer(model, eos=EOS, adds=["bos", "eos"])
    examples = prompts([{"prompt": "One, two"}, {"prompt": "<s>One, two"}], prompt_style="plain")
    assert AutoTokenizer.from_pretrained(model).batch_decode(ids_of(examples)) == ["<s>One, two"] * 2


def test_token_rows_need_no_tokenizer(tmp_path):
    path = write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": [7], "answer": "8", "attention_mask": [1]}])
    examples = load(path, tmp_path, objective="grpo").train
    assert listed(examples) == listed(many(path, tmp_path)) == [([7], [-100])]
    assert rows_of(examples) == [PromptRow("rows.jsonl, line 1", "", {"answer": "8"})]
    write_jsonl(path, map(json.loads, json_lines(examples, 1, "prompts")))
    assert listed(load(path, tmp_path, objective="grpo", format="tokens").train) == [([7], [-100])]


def test_other_columns_are_kept_as_they_are_under_our_names(prompts):
    others = {"Text": "[a", "history": "[1]", "tests": [{"in": 1.5, "out": None}], "label": False}
    rows = [{"Q": "a", "A": 4} | others, {"Q": "b"}]
    examples = prompts(rows, columns={"prompt": "q", "answer": "a"}, ignore_columns=("history",))
    assert [row.columns for row in rows_of(examples)] == [{"answer": 4} | others, {}]
    assert examples.summary.column_names == {"answer", *others}


def test_parquet_types_that_json_lacks_become_text(prompts, tmp_path):
    row = {"prompt": "a", "day": date(2020, 1, 2), "answer": Decimal("1.50"), "raw": b"ab"}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "rows.parquet")
    columns = {"day": "2020-01-02", "answer": "1.50", "raw": "ab"}
    assert rows_of(prompts(tmp_path / "rows.parquet")) == [PromptRow("rows.parquet, row 1", "a", columns)]


def test_rows_stay_with_their_prompts_through_workers_the_cache_and_holding_out(model, tmp_path, monkeypatch):
    monkeypatch.setenv("MEGATRAIN_DATA_WORKERS", "1")
    monkeypatch.setattr(workers, "_CHARACTERS_BEFORE_WORKERS", 0)
    monkeypatch.setattr(batches, "_BATCH_CHARACTERS", 500)
    rows = [{"prompt": f"{n} é" * (30 if n % 7 == 0 else 1), "answer": n} for n in range(1, 43)]
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    first, cached = (load(path, model, objective="grpo", eval_fraction=0.25, max_length=30) for _ in range(2))
    assert (len(first.train), len(first.held_out)) == (27, 9)
    for part, again in [(first.train, cached.train), (first.held_out, cached.held_out)]:
        assert rows_of(part) == rows_of(again)
        assert again.summary.column_names == {"answer"}
        for ids, (place, prompt, columns, _) in zip(ids_of(part), rows_of(part), strict=True):
            assert (place, prompt) == (f"rows.jsonl, line {columns['answer']}", f"{columns['answer']} é")
            assert ids == templated(model, chat(prompt))


def test_the_fingerprint_covers_prompt_and_columns_but_not_place(prompts, model, tmp_path):
    write_tiny_tokenizer(model, chat_fixtures.LLAMA3)  # which trims, so that only the text differs below
    row = {"prompt": "a", "answer": 1, "level": 2}
    (tmp_path / "moved.jsonl").write_text("\n\n" + json.dumps(dict(reversed(row.items()))))
    assert prompts(tmp_path / "moved.jsonl").summary.fingerprint == prompts([row]).summary.fingerprint
    changed = [row, row | {"answer": 2}, row | {"prompt": "a "}]
    assert len({prompts([each]).summary.fingerprint for each in changed}) == 3


def test_a_long_or_empty_prompt_is_dropped_and_counted(prompts):
    events = []
    rows = [{"input_ids": [1] * length} for length in (4, 5, 0)] + [{"prompt": " "}]
    assert ids_of(prompts(rows, events, max_length=4)) == [[1] * 4]
    assert notices(events, only_warnings=True) == [
        "Dropped 1 row longer than data.max_length: line 2.",
        "Dropped 2 rows with an empty prompt: lines 3, 4.",
    ]


@pytest.mark.parametrize(
    ("row", "said"),
    [
        ({"text": "a"}, "objective.name=grpo .*, a row needs `prompt`"),
        ({"instruction": "a", "output": "b"}, "objective.name=grpo"),
        ({"chosen": "a b", "rejected": "a c"}, "needs objective.name=dpo"),
        ({"messages": chat("a", "b")}, r"messages\[1\]: the messages end with an answer.*set objective.name"),
        ({"input_ids": [1, 2], "labels": [-100, 2]}, "labels: .*objective.name"),
        ({"input_ids": [1, 0], "labels": [-100, -100], "attention_mask": [1, 0]}, "padding"),
        ({"prompt": None}, "prompt: expected text"),
        ({"prompt": [{"content": "a"}]}, r"prompt\[0\].role: missing"),
        ({"prompt": "<|im_start|>user"}, "through a chat template already"),
        ({"prompt": "a", "image": "a.png"}, "image: only text"),
    ],
)
def test_a_bad_prompt_is_named(prompts, row, said):
    with pytest.raises(InputError, match=f"rows.jsonl, line 2: .*{said}"):
        prompts([{"prompt": "a"}, row])


@pytest.mark.parametrize("adds", [(), ("bos",), ("bos", "eos")])
def test_raw_text_or_a_model_with_no_template_gives_the_tokenizers_own_ids(model, adds):
    write_tiny_tokenizer(model, adds=adds)
    expected = AutoTokenizer.from_pretrained(model)("<s>One, two ")["input_ids"]
    events = []
    assert one("<s>One, two ", model, raw=True, events=events) == expected
    assert not events
    (model / "chat_template.jinja").unlink()
    assert one("<s>One, two ", model, events=events) == expected
    assert notices(events) == ["Prompts are plain text, with no chat template (the model has none)."]


def test_generate_takes_any_text_that_has_tokens(model):
    write_tiny_tokenizer(model, "{{ strftime_now('%Y-%m-%d') }}" + chat_fixtures.CHATML)
    for text in ("", "<|im_start|>", json.dumps(chat("a")), "long " * 3000):
        assert one(text, model) == templated(model, chat(text))
    with pytest.raises(InputError, match=r"^--prompt: this prompt has no tokens"):
        one("", model, raw=True)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", b"\xef\xbb\xbfHi, you\r\n\r\n  \r\nTwo\r\n"),
        ("a.txt.gz", gzip.compress(b"Hi, you\nTwo")),
        ("a.csv", b"Prompt\nHi, you\nTwo\n"),
        ("a.tsv", b"id\tprompt\n1\tHi, you\n2\tTwo\n"),
        ("a.json", b'[{"prompt": "Hi, you"}, {"prompt": "Two"}]'),
    ],
)
def test_a_file_of_prompts_may_be_of_any_kind(prompts, model, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    examples = many(tmp_path / name, model)
    assert [row.prompt for row in rows_of(examples)] == ["Hi, you", "Two"]
    assert ids_of(examples) == [templated(model, chat(text)) for text in ("Hi, you", "Two")]
    assert ids_of(prompts(tmp_path / name, format="prompt")) == ids_of(examples)


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": ""}', r"line 2: this prompt has no tokens.* Give it some text\.$"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt', "a.jsonl, line 2: "),
        ("a.jsonl", '{"question": "a"}', r"line 1: this row has `question`. .* needs `prompt`.*`input_ids`\.$"),
        ("a.jsonl", '{"input_ids": []}', "line 1: this prompt has no tokens"),
        ("a.jsonl", json.dumps({"messages": chat("a")}), "line 1: messages: .*--raw skips"),
        ("a.jsonl", json.dumps({"messages": chat("a", "b")}), r"Remove the answer\.$"),
        ("a.jsonl", '{"prompt": "a", "system": "b"}', r"line 1: system: .* Remove it\.$"),
        ("a.jsonl", '{"prompt": "a", "image": "b.png"}', r"line 1: image: .* Remove the column\.$"),
        ("a.jsonl", '{"Prompt": "a", "PROMPT": "b"}', r"could be meant\. Remove one\.$"),
        ("a.csv", "question\na", "no header"),
        ("a.txt", "\n", "^--prompts: .* holds no rows"),
        ("missing.txt", None, "^--prompts: there is no file"),
    ],
)
def test_a_fault_in_a_file_of_prompts_names_no_recipe_key(model, tmp_path, name, content, said):
    if content is not None:
        (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=said) as caught:
        many(tmp_path / name, model, raw=True)
    assert "data." not in str(caught.value) and "objective." not in str(caught.value)


def test_a_blank_prompt_in_a_file_is_answered_with_a_warning(model, tmp_path):
    events = []
    assert len(many(write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a"}, {"prompt": ""}]), model, events=events)) == 2
    (warning,) = notices(events, only_warnings=True)
    assert "line 2: `prompt` is blank" in warning
    assert not any("data." in notice for notice in notices(events))
