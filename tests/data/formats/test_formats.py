"""ShareGPT, Alpaca and prompt-completion rows, and columns under other names."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from megatrain_cli.data.encoders.plain import PlainEncoder
from megatrain_cli.data.formats.completion import PromptCompletion
from megatrain_cli.data.tokenizer.load import load_tokenizer
from megatrain_cli.errors import InputError
from megatrain_cli.events import Notice
from megatrain_cli.recipe.schema import DataSettings
from tests.support.data.chat_fixtures import chat, load_examples, trained_texts, write_jsonl, write_tiny_tokenizer
from tests.support.data.tool_templates import TEMPLATES, write_family_tokenizer

QUESTION, ANSWER = chat("Hi", "Yes")
TURNS = [{"from": "user", "value": "Hi"}, {"from": "assistant", "value": "Yes"}]
PAIR = {"prompt": "Hi", "completion": "Yes"}


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    write_tiny_tokenizer(folder := tmp_path_factory.mktemp("chat"))
    return folder


@pytest.fixture(scope="module")
def base_model(tmp_path_factory):
    write_tiny_tokenizer(folder := tmp_path_factory.mktemp("base"), None, adds=("bos", "eos"), eos="</s>")
    return folder


@pytest.fixture
def events():
    return []


@pytest.fixture
def load(tmp_path, chat_model, events):
    """Each example's text, and its trained parts."""

    def load(*rows, model=chat_model, **settings):
        path = write_jsonl(tmp_path / "rows.jsonl", rows)
        examples = load_examples(DataSettings(path=path, **settings), model, 512, events.append)
        tokenizer = load_tokenizer(model)
        found = [examples[index] for index in range(len(examples))]
        return [(tokenizer.decode(example.input_ids), trained_texts(tokenizer, example)) for example in found]

    return load


def said(events, *, only_warnings=False):
    return " ".join(event.text for event in events if isinstance(event, Notice) and event.warning >= only_warnings)


@pytest.mark.parametrize(
    ("row_format", "row", "columns"),
    [
        ("sharegpt", {"conversations": TURNS}, {}),
        ("sharegpt", {"Conversations": [QUESTION, ANSWER]}, {}),
        ("messages", {"messages": TURNS, "prompt": "a", "completion": "b"}, {}),
        ("messages", {"chosen": [QUESTION, ANSWER], "rejected": []}, {"messages": "chosen"}),
        ("alpaca", {"instruction": "Hi", "input": " ", "output": "Yes"}, {}),
        ("alpaca", {"Instruction": "Hi", "Input": None, "OUTPUT ": "Yes", "text": "Q: Hi A: Yes"}, {}),
        ("prompt_completion", PAIR, {}),
        ("prompt_completion", {"prompt": [QUESTION], "completion": [ANSWER]}, {}),
        ("prompt_completion", {"prompt": [QUESTION], "completion": "Yes"}, {}),
        ("prompt_completion", {"Q": "Hi", "text": "Yes", "prompt": "x"}, {"prompt": "q", "completion": "text"}),
        ("prompt_completion", {"prompt": "Hi", "response": "Yes", "text": "x"}, {"completion": "response"}),
    ],
)
def test_each_format_is_found_and_gives_the_same_chat(load, events, row_format, row, columns):
    found = load(row, columns=columns)
    assert f"Reading rows.jsonl as `{row_format}` rows." in said(events)
    assert found == load(row, columns=columns, format=row_format) == load({"messages": [QUESTION, ANSWER]})


def test_alpaca_has_an_input_and_a_history(load):
    row = {"instruction": "Add", "input": "1 2", "output": "3", "history": [["Hi", "Yes"]]}
    assert load(row) == load({"messages": chat("Hi", "Yes", "Add\n\n1 2", "3")})


def test_alpaca_without_a_template_gets_stanfords_prompt(load, base_model):
    rows = [{"instruction": "Add", "input": text, "output": "3"} for text in ("", "1 2")]
    opening = "<s>Below is an instruction that describes a task"
    request = ". Write a response that appropriately completes the request.\n\n### Instruction:\nAdd\n\n"
    context = ", paired with an input that provides further context"
    assert load(*rows, model=base_model) == [
        (f"{opening}{request}### Response:\n3</s>", ["3</s>"]),
        (f"{opening}{context}{request}### Input:\n1 2\n\n### Response:\n3</s>", ["3</s>"]),
    ]


def test_answers_inside_a_prompt_are_not_trained(load):
    later = {"prompt": chat("a", "b", "c"), "completion": [ANSWER]}
    several = {"prompt": [QUESTION], "completion": chat("", "d", "e", "f")[1:]}
    assert [trained for _, trained in load(later, several, later)] == [
        ["Yes<|im_end|>"],
        ["d<|im_end|>", "f<|im_end|>"],
        ["Yes<|im_end|>"],
    ]


def test_a_plain_prompt_has_its_special_tokens_once(load, base_model, events):
    rows = [PAIR, {"prompt": "<s>Hi", "completion": "Yes</s>"}]
    assert load(*rows, model=base_model) == [("<s>HiYes</s>", ["Yes</s>"])] * 2
    assert Notice("Prompts are plain text, with no chat template (the model has none).") in events
    assert load(PAIR, model=base_model, train_on="all") == [("<s>HiYes</s>", ["<s>HiYes</s>"])]
    assert load(PAIR, prompt_style="plain") == [("HiYes<|im_end|>", ["Yes<|im_end|>"])]
    with pytest.raises(InputError, match="line 1: system: a plain prompt has no place"):
        load(PAIR | {"system": "Be kind."}, model=base_model)


def test_a_plain_prompt_keeps_the_tokens_that_it_has_alone(base_model):
    tokenizer = load_tokenizer(base_model)
    rng = random.Random(0)
    text = "What is the capital of France?\n\nIt is Paris. 🙂 Hello there, the answer is the question."
    cuts = [sorted(rng.sample(range(len(text)), 3)) for _ in range(200)]
    pairs = [PromptCompletion(text[start:middle], text[middle:end]) for start, middle, end in cuts]
    for pair, example in zip(pairs, PlainEncoder(tokenizer, train_prompt=False).completions(pairs), strict=True):
        assert example.input_ids[example.labels == -100].tolist() == tokenizer.encode(pair.prompt)[:-1]
        assert trained_texts(tokenizer, example) == [pair.completion + "</s>"]


def test_a_tokenizer_that_opens_with_a_space_adds_none_at_the_boundary():
    words = ["</s>", "▁", "a", "b", "▁a", "▁ab"]
    backend = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, [("▁", "a"), ("▁a", "b")]))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    (example,) = PlainEncoder(tokenizer, train_prompt=False).completions([PromptCompletion("a a", "b")])
    assert tokenizer.decode(example.input_ids) == "a ab</s>"
    assert example.labels.tolist() == [-100, words.index("▁ab"), 0]


def test_a_blank_answer_is_dropped(load, base_model, chat_model, events):
    for model in (base_model, chat_model):
        assert len(load(PAIR, PAIR | {"completion": " "}, model=model)) == 1
        assert events[-1].text == "Dropped 1 row with nothing to train: line 2."


@pytest.mark.parametrize(
    ("row", "columns", "complaint"),
    [
        ({"conversations": "Hi"}, {}, "line 1: conversations: expected a list"),
        ({"conversations": [TURNS[0], {"from": "narrator", "value": "a"}]}, {}, "line 1: conversations[1].from: "),
        ({"talk": [TURNS[0], {"from": "assistant", "value": 7}]}, {"conversations": "talk"}, "talk[1].value: "),
        ({"instruction": "a", "output": 7}, {}, "line 1: output: expected text"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, {}, "line 1: history: expected a list of ["),
        ({"q": 7, "completion": "b"}, {"prompt": "q"}, "line 1: q: expected text"),
        ({"prompt": [QUESTION], "completion": [ANSWER | {"content": 7}]}, {}, "line 1: completion[0].content: "),
        ({"prompt": ["a"], "completion": "b"}, {}, "line 1: prompt[0]: expected an object"),
        ({"prompt": chat("a", "b", "c"), "completion": [QUESTION]}, {}, "completion[0]: a completion must end"),
        ({"prompt": chat("a", "b"), "completion": [ANSWER]}, {}, "prompt[1]: a prompt cannot end with an answer"),
        ({"prompt": chat("a", "b", "c"), "completion": [ANSWER, QUESTION, ANSWER]}, {}, "can hold only one"),
        (PAIR | {"prompt": "<|im_start|>user\nHi"}, {}, "line 1: prompt: this opens with a special token"),
        (PAIR | {"label": False}, {}, "line 1: label: false marks a completion"),
        (PAIR | {"Label": "FALSE"}, {}, "line 1: Label: false marks"),
        ({"messages": TURNS, "label": False}, {}, "line 1: label: false marks"),
        ({"conversations": TURNS, "kto_tag": False}, {}, "line 1: kto_tag: false marks"),
        ({"instruction": "a", "output": "b", "kto_tag": "0"}, {}, "line 1: kto_tag: false marks"),
        ({"messages": chat("a", "b", "c"), "completion": "d"}, {}, "completion: the messages do not end in an answer"),
        ({"messages": chat("a", "b", "c"), "chosen": ANSWER, "rejected": ANSWER}, {}, "chosen: the messages do not"),
        (PAIR | {"history": [["a", "b"]]}, {}, "line 1: history: only Alpaca rows"),
        ({"messages": TURNS, "history": [["a", "b"]]}, {}, "line 1: history: only Alpaca rows"),
        ({"conversations": TURNS, "image": "a.png"}, {}, "line 1: image: only text is trained"),
        (PAIR | {"Images": ["a.png"]}, {}, "line 1: Images: only text is trained"),
        (PAIR | {"completion": None}, {}, "line 1: completion: expected text in quotes, found null"),
        ({"input_ids": [1, 2], "Completion Mask": "[0, 1]"}, {}, "Completion Mask: only `labels` says"),
        ({"text": "a"}, {"prompt": "q", "completion": "a"}, "data.columns asks for `q`"),
        ({"instruction": "a", "context": "b", "output": "c"}, {"input": "contxt"}, "rows.jsonl has `contxt`"),
    ],
)
def test_a_fault_is_named_as_the_file_names_it(load, row, columns, complaint):
    with pytest.raises(InputError) as refusal:
        load(row, columns=columns)
    assert complaint in str(refusal.value)


@pytest.mark.parametrize(
    "row",
    [
        PAIR | {"text": "", "tools": "[]", "history": "[]", "images": [], "label": True},
        PAIR | {"label": 1, "context": "Hi", "image": float("nan")},
        PAIR | {"completion": "False", "label": False},
        {"messages": chat("a", "b", "c", "d"), "history": [["a", "b"]], "output": "d", "text": " "},
        {"text": "A review.", "label": False, "image": "a.png"},
    ],
)
@pytest.mark.parametrize("style", ["chat", "plain"])
def test_harmless_columns_are_neither_refused_nor_warned_of(load, events, row, style):
    assert len(load(row, prompt_style=style)) == 1
    assert not said(events, only_warnings=True)


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        (PAIR | {"label": "0"}, "`label` is 0, which may be a class"),
        (PAIR | {"input": "1 2"}, "`input` is not read"),
        (PAIR | {"Context": "b"}, "`Context` is not read"),
        (PAIR | {"system": "Be brief.", "system_prompt": "Be kind."}, "`system_prompt` is not read"),
        ({"text": '[{"role": "user", "content": "Hi"}]'}, "`text` holds messages as JSON"),
    ],
)
def test_a_doubtful_column_that_is_allowed_is_warned_of_once(load, events, row, warning):
    assert len(load(row, row, allow=("json_text", "unread_columns"))) == 2
    assert said(events, only_warnings=True).count(warning) == 1


def test_unread_columns_are_named_where_they_first_appear(load, events):
    load(PAIR | {"id": 1, "system": "a"}, PAIR | {"id": 2, "topic": "b"})
    assert Notice("Reading rows.jsonl as `prompt_completion` rows. Columns not read: `id`.") in events
    assert "line 2: Columns not read: `topic`." in said(events)


def test_functions_are_tools_in_any_case(load):
    with pytest.raises(InputError, match="functions: a plain prompt has no place"):
        load(PAIR | {"Functions": [{"name": "f"}]}, prompt_style="plain")


def test_an_answer_in_a_column_of_its_own_can_be_named(load):
    row = {"messages": chat("a", "b", "c"), "chosen": ANSWER, "rejected": ANSWER}
    assert load(row, columns={"prompt": "messages", "completion": "chosen"})[0][1] == ["Yes<|im_end|>"]


@pytest.mark.parametrize("first", [{"text": 5}, {"text": " "}])
def test_a_dropped_row_does_not_settle_the_format(load, first):
    assert load(first, {"messages": TURNS}, bad_rows="skip") == load({"messages": TURNS})


def test_a_later_row_without_its_answer_names_the_field(load):
    for row in ({"prompt": "a"}, PAIR | {"completion": None}):
        with pytest.raises(InputError, match="line 2: completion: "):
            load(PAIR, row)


def test_a_completion_that_spells_out_its_eos_is_closed_once_in_a_chat(load):
    assert load(PAIR | {"completion": "Yes<|im_end|>\n"}) == load(PAIR)


def test_text_and_its_call_in_a_completion_are_one_answer(load, tmp_path):
    write_family_tokenizer(tmp_path / "model", TEMPLATES["glm"])
    call = {"role": "assistant", "content": None, "tool_calls": [{"name": "look", "arguments": {"key": "a"}}]}
    prompt = [QUESTION, ANSWER, QUESTION]
    model = tmp_path / "model"
    joined = load({"prompt": prompt, "completion": [call | {"content": "Yes"}]}, model=model)
    assert load({"prompt": prompt, "completion": [ANSWER, call]}, model=model) == joined
    with pytest.raises(InputError, match="can hold only one"):
        load({"prompt": prompt, "completion": [ANSWER, QUESTION, call]}, model=model)
