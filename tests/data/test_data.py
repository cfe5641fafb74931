"""Files and rows: what is read, what is dropped and what is refused."""

import json

import pytest

from megatrain_cli.data.tokenizer.load import load_tokenizer
from megatrain_cli.errors import InputError
from megatrain_cli.events import Notice, Progress
from megatrain_cli.recipe.schema import DataSettings
from tests.support.data.chat_fixtures import (
    CHATML,
    chat,
    load_examples,
    trained_texts,
    write_jsonl,
    write_tiny_tokenizer,
)

VOCAB_SIZE = 320
CHAT = {"messages": chat("Hi", "Yes")}
TEXT = {"text": "Hello"}
TOKENS = {"input_ids": [1, 2, 3]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    assert write_tiny_tokenizer(folder) == VOCAB_SIZE
    return folder


@pytest.fixture
def events():
    return []


@pytest.fixture
def load(tmp_path, model, events):
    """Loads a file's bytes, or a list of rows in which a string is a line as it stands."""

    def load(content, name="rows.jsonl", folder=model, vocab_size=VOCAB_SIZE, **settings):
        if isinstance(content, list):
            content = "".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in content).encode()
        (tmp_path / name).write_bytes(content)
        return load_examples(DataSettings(path=tmp_path / name, **settings), folder, vocab_size, events.append)

    return load


def ids_of(examples):
    return [examples[index].input_ids.tolist() for index in range(len(examples))]


def notices(events):
    return [event.text for event in events if isinstance(event, Notice)]


def answered(**fields):
    return {"messages": [*chat("Hi"), {"role": "assistant", "content": "Yes", **fields}]}


def test_token_rows_are_kept_as_given_and_need_no_tokenizer(load, tmp_path, events):
    padded = {"input_ids": [7, 8, 0], "labels": [7, 8, -100], "attention_mask": [1, 1, 0]}
    examples = load([TOKENS, {"input_ids": [4, 5, 6], "labels": [-100, 9, -100]}, padded], folder=tmp_path)
    assert examples.input_ids.tolist() == [1, 2, 3, 4, 5, 6, 7, 8, 0]
    assert examples.labels.tolist() == [1, 2, 3, -100, 9, -100, 7, 8, -100]
    assert examples.offsets.tolist() == [0, 3, 6, 9]
    assert notices(events) == [
        "Reading rows.jsonl as `tokens` rows.",
        "3 rows read = 3 trained + 0 held out + 0 dropped.",
    ]


@pytest.mark.parametrize("row", [TEXT, CHAT])
def test_text_needs_a_tokenizer(load, tmp_path, row):
    (tmp_path / "config.json").write_text('{"model_type": "qwen2"}')
    with pytest.raises(InputError, match="holds no tokenizer"):
        load([row], folder=tmp_path, bad_rows="skip")


@pytest.mark.parametrize("adds", [(), ("bos",), ("bos", "eos")])
def test_a_document_has_its_special_tokens_once(load, tmp_path, adds):
    write_tiny_tokenizer(tmp_path, adds=adds, eos="</s>")
    examples = load([TEXT, {"text": "<s>Hello</s>"}], folder=tmp_path)
    assert load_tokenizer(tmp_path).decode(ids_of(examples)) == ["<s>" * bool(adds) + "Hello</s>", "<s>Hello</s>"]
    assert examples.labels.tolist() == examples.input_ids.tolist()


@pytest.mark.parametrize("too_long", ["truncate", "drop"])
@pytest.mark.parametrize(("max_length", "lengths"), [(13, [13]), (12, [11, 2]), (5, [5, 5, 3]), (3, [3, 3, 3, 2, 2])])
def test_a_long_document_is_split_and_loses_nothing(load, model, too_long, max_length, lengths):
    examples = load([{"text": "012345678901"}], max_length=max_length, too_long=too_long)
    assert examples.lengths.tolist() == lengths
    assert load_tokenizer(model).decode(examples.input_ids) == "012345678901<|im_end|>"
    assert examples.labels.tolist() == examples.input_ids.tolist()


def test_long_rows_are_truncated_or_dropped(load, events):
    rows = [TOKENS, {"input_ids": [4, 5, 6, 7]}, {"input_ids": [4, 5, 6, 7], "labels": [4, -100, -100, 7]}]
    assert ids_of(load(rows, max_length=3)) == [[1, 2, 3], [4, 5, 6]]
    assert notices(events)[1:] == [
        "3 rows read = 2 trained + 0 held out + 1 dropped.",
        "Dropped 1 row with nothing to train within data.max_length: line 3.",
        "Truncated 1 row to 3 tokens (data.max_length): line 2.",
    ]
    assert ids_of(load(rows, max_length=3, too_long="drop")) == [[1, 2, 3]]
    assert notices(events)[-1] == "Dropped 2 rows longer than data.max_length: lines 2, 3."


def test_a_truncated_answer_gets_no_terminator(load, model):
    rows = [{"messages": chat("Hi", "12345")}]
    example = load(rows, max_length=len(load(rows).input_ids) - 4)[0]
    assert trained_texts(load_tokenizer(model), example) == ["123"]


@pytest.mark.parametrize(
    ("good", "empty"),
    [
        (TOKENS, {"input_ids": []}),
        (TOKENS, {"input_ids": [1]}),
        (TOKENS, {"input_ids": [1, 2], "labels": [1, -100]}),
        (TEXT, {"text": " \n"}),
        (CHAT, {"messages": []}),
        (CHAT, {"messages": chat("Hi")}),
    ],
)
def test_a_row_with_nothing_to_train_is_dropped_and_named(load, events, good, empty):
    assert len(load([good, "", empty])) == 1
    assert notices(events)[1:] == [
        "2 rows read = 1 trained + 0 held out + 1 dropped.",
        "Dropped 1 row with nothing to train: line 3.",
    ]
    with pytest.raises(InputError, match=r"no row left to train on\.\n.*lines 1, .*, 10 and 2 more"):
        load([empty] * 12)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-le"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.encode("utf-32"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", "\n\ufeff").encode(),
        lambda text: ("\n" + text.replace("\n", "\n \t\n\n")).encode(),
        lambda text: text.removesuffix("\n").encode(),
    ],
)
def test_files_as_people_save_them(load, model, save):
    texts = ["café 🙂", "one\u2028two\x85three\u2029", " \r\n007 "]
    examples = load(save("".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)))
    assert load_tokenizer(model).decode(ids_of(examples)) == [f"{text}<|im_end|>" for text in texts]


@pytest.mark.parametrize(
    ("good", "bad", "complaint"),
    [
        (TEXT, '{"text": "Hel', "the JSON is cut off"),
        (TEXT, "{'text': 'Hello'}", "not valid JSON at column 2"),
        (TEXT, '{"text": "a"} {"text": "b"}', "not valid JSON at column 15"),
        (TEXT, '{"text": "a", "text": "b"}', "text: given twice"),
        (TEXT, '{"text": ' + "[" * 100_000, "this JSON is nested too deeply"),
        (TEXT, '{"text": "a", "b": ' + "[" * 100 + "]" * 100 + "}", "this JSON is nested too deeply. The limit is 100"),
        (TEXT, "7", "expected a JSON object, found 7"),
        (TEXT, {"text": 7}, "text: expected text in quotes, found 7"),
        (TEXT, {"text": None}, "text: expected text in quotes, found null"),
        (TEXT, {"text": "a\ud83d"}, "text: \\ud83d is half of a character"),
        (TEXT, CHAT, "this is a messages row, among text rows"),
        (CHAT, {"messages": "Hi"}, "messages: expected a list"),
        (CHAT, {"messages": ["Hi"]}, "messages[0]: expected an object"),
        (CHAT, answered(content=None), "messages[1].content: expected text in quotes, found null"),
        (CHAT, answered(content="\udc00"), "messages[1].content: \\udc00 is half"),
        (CHAT, answered(weight=2), "messages[1].weight: expected 0, 1"),
        (TOKENS, {"input_ids": "1 2"}, "input_ids: expected a list"),
        (TOKENS, {"input_ids": [1, 320]}, "input_ids[1]: 320 is outside the model's vocabulary"),
        (TOKENS, {"input_ids": [1, 2**32 + 1]}, "input_ids[1]: 4294967297 is outside"),
        (TOKENS, {"input_ids": [1, -100]}, "input_ids[1]: -100 is outside"),
        (TOKENS, {"input_ids": [1, True]}, "input_ids[1]: expected a whole number, found true"),
        (TOKENS, {"input_ids": [1, 2.0]}, "input_ids[1]: expected a whole number, found 2.0"),
        (TOKENS, {**TOKENS, "labels": [1, -1, 3]}, "labels[1]: -1 is outside"),
        (TOKENS, {**TOKENS, "labels": [2, 3]}, "labels: its length is 2 and that of input_ids is 3"),
        (TOKENS, {**TOKENS, "completion_mask": [0, 0, 1]}, "completion_mask: only `labels` says"),
        (TOKENS, {**TOKENS, "attention_mask": [1, 1, 0]}, "attention_mask: only padding at the end"),
        (TOKENS, {**TOKENS, "labels": [-100, 2, 3], "attention_mask": [0, 1, 1]}, "attention_mask: only padding"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_bad_row_is_named_and_may_be_skipped(load, events, good, bad, complaint):
    with pytest.raises(InputError) as refusal:
        load([good, "", bad, good])
    assert f"rows.jsonl, line 3: {complaint}" in str(refusal.value)
    assert ids_of(load([good, "", bad, good], bad_rows="skip")) == ids_of(load([good, good]))
    assert "3 rows read = 2 trained + 0 held out + 1 dropped." in notices(events)
    assert "Dropped 1 row skipped as bad (data.bad_rows): line 3." in notices(events)


def test_empty_extra_fields_change_nothing(load):
    exported = {**answered(tool_calls=[], name=None, weight=1), "tools": None, "text": None, "id": 7}
    assert ids_of(load([exported])) == ids_of(load([CHAT]))


def test_a_tokenizer_larger_than_the_model_is_caught(load):
    with pytest.raises(InputError, match=r"line 1: text: the tokenizer gives the id \d+, outside .* of 20\."):
        load([TEXT], vocab_size=20)


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}], "the preference format"),
        ("a.jsonl", [{"conversations": [], "chosen": {}, "rejected": {}}], "the preference format"),
        (
            "a.jsonl",
            [{"prompt": "a", "answer": "b"}],
            "the prompt format, which needs objective.name=grpo.*data.columns",
        ),
        ("a.json", [{"data": [TEXT]}], "the rows seem to be inside `data`"),
        ("a.jsonl", [{"question": "a"}], "this row has `question`. A row needs `messages`"),
        ("a.jsonl", '{"text": "café"}'.encode("cp1252"), "line 1: column 14 is not valid Unicode"),
        ("a.jsonl", '{"text": "a"}'.encode("utf-16")[:-1], "is not valid utf-16"),
        ("a.jsonl", b"", "holds no rows"),
        ("a.jsonl", b"\n \n", "holds no rows"),
    ],
)
@pytest.mark.parametrize("bad_rows", ["error", "skip"])
def test_what_cannot_be_read_is_refused(load, name, content, complaint, bad_rows):
    with pytest.raises(InputError, match=complaint):
        load(content, name, bad_rows=bad_rows)


def test_a_row_of_two_formats_needs_data_format(load):
    with pytest.raises(InputError, match=r"Set data\.format to text or tokens"):
        load([{**TEXT, **TOKENS}])
    with pytest.raises(InputError, match="alpaca and text"):
        load([{**TEXT, "instruction": "a", "output": "b"}])
    assert ids_of(load([{**TEXT, **TOKENS}], format="tokens")) == [[1, 2, 3]]
    with pytest.raises(InputError, match="line 1: messages: missing"):
        load([TEXT], format="messages")


def test_a_setting_that_does_not_apply_is_pointed_out(load, events):
    load([TOKENS], train_on="last")
    assert Notice("data.train_on applies to chats, and changes nothing here.", warning=True) in events


def test_a_file_of_many_batches_keeps_its_order_and_reports_progress(tmp_path, events):
    rows = [{"input_ids": [index % 300, index // 300], "note": "x" * 1000} for index in range(1500)]
    path = write_jsonl(tmp_path / "rows.jsonl", rows)
    examples = load_examples(DataSettings(path=path), tmp_path, VOCAB_SIZE, events.append)
    assert ids_of(examples) == [row["input_ids"] for row in rows]
    done = [event.done for event in events if isinstance(event, Progress)]
    assert len(done) > 3
    assert done == sorted(set(done))
    assert done[-1] == path.stat().st_size


@pytest.mark.parametrize(("row", "key"), [(TEXT, "text"), ({"prompt": "Hi"}, "completion")])
def test_an_eos_before_a_last_line_break_is_not_doubled(load, row, key):
    rows = [row | {key: text} for text in ("Yes", "Yes<|im_end|>\n", "Yes\n")]
    bare, closed, broken = ids_of(load(rows, prompt_style="plain"))
    assert bare == closed != broken


def test_a_stray_first_row_does_not_cost_the_file_its_other_rows(load, events):
    assert ids_of(load([TEXT, TOKENS, TOKENS], bad_rows="skip")) == [[1, 2, 3]] * 2
    assert "line 1: this is a text row, among tokens rows" in notices(events)[-1]


@pytest.mark.parametrize("key", ["input", "system", "history"])
def test_the_nan_that_pandas_writes_is_nothing(load, key):
    row = {"instruction": "Hi", "output": "Yes"}
    assert ids_of(load([row | {key: float("nan")}])) == ids_of(load([row]))


@pytest.mark.parametrize(
    ("train_on", "lines"), [("assistant", "lines 2, 3"), ("all", "lines 2, 3"), ("last", "line 2")]
)
def test_an_empty_answer_is_pointed_out(load, events, train_on, lines):
    load(
        [CHAT, {"messages": chat("Hi", " ")}, {"messages": chat("Hi", "", "So?", "Yes")}],
        train_on=train_on,
        allow=("empty_answers",),
    )
    assert events[-1].warning
    assert f"teaches the model to say nothing: {lines}." in events[-1].text


def test_a_terminator_that_is_plain_text_gets_an_eos_and_one_notice(load, events, tmp_path):
    (tmp_path / "mine.jinja").write_text(CHATML.replace("<|im_end|>", "[end]"))
    load([CHAT, CHAT], chat_template=tmp_path / "mine.jinja")
    added = [event.text for event in events if isinstance(event, Notice) and "is added" in event.text]
    assert added == ["The chat template ends answers with no token to stop at, so <|im_end|> is added to each."]


@pytest.mark.parametrize(
    ("text", "settings"),
    [
        ('{"debug": true}\n\nThat is the whole file of settings.', {}),
        ('{"text": "a"} is a row.', {}),
        ('{\n  "a": 1\n}\nSo it goes.', {}),
        ('{"debug": true}', {"format": "text"}),
    ],
)
@pytest.mark.parametrize("line_end", ["\n", "\r"])
def test_a_document_may_open_with_json(load, text, settings, line_end):
    assert ids_of(load(text.replace("\n", line_end).encode(), "notes.txt", **settings)) == ids_of(
        load([{"text": text}])
    )


def test_rows_that_were_saved_as_txt_stay_rows(load):
    assert ids_of(load([TEXT, TEXT], "rows.txt", format="text")) == ids_of(load([TEXT, TEXT]))
    with pytest.raises(InputError, match="line 2"):
        load([TEXT, "oops", TEXT], "rows.txt")
