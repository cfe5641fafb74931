"""The keys by which other trainers leave a message or a part untrained, and reasoning that is given in parts."""

import json
import random
import re

import pytest

from megatrain_cli.data.records import BadRowError
from megatrain_cli.data.tokenizer.load import load_tokenizer
from megatrain_cli.errors import InputError
from tests.support.data.chat_fixtures import QWEN3, write_jsonl
from tests.support.data.chat_targets import (
    CALL,
    KEEPS_ALL,
    answer,
    encoder_for,
    question,
    shown,
    targets,
    write_model_folder,
)
from tests.support.data.data_loading import load

AGAINST = [
    *({key: 0} for key in ("weight", "loss_scale", "loss_mask")),
    *({key: False} for key in ("train", "training", "loss")),
    *({"loss_weight": 0.0}, {"masked": True}, {"mask": True}, {"train": "false"}),
]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    encoder = encoder_for(folder, KEEPS_ALL)
    tokenizer = load_tokenizer(folder)

    def stretches(*messages):
        [example] = encoder.encode(encoder.prepare({"messages": list(messages)}))
        return re.findall("(?s)⟦(.*?)⟧", shown(tokenizer, example))

    return stretches


def part(text, **fields):
    return {"type": "text", "text": text, **fields}


def between(start, last, train):
    return {"begin_offset": start, "end_offset": last, "train": train}


@pytest.mark.parametrize("mask", AGAINST, ids=json.dumps)
def test_a_masked_message_or_part_is_untrained(trained, mask):
    assert trained(question(**mask), answer("WRONG", **mask), question(), answer()) == ["A</s>"]
    assert trained(question(), answer([part(" 1"), part("WRONG", **mask), part("2 ")])) == ["1", "2</s>"]
    assert trained(question(), answer([part("WRONG", **mask)]), question(), answer()) == ["A</s>"]


@pytest.mark.parametrize("mask", [{"weight": 1}, {"loss_weight": 1.0}, {"masked": False}, {"weight": float("nan")}])
def test_a_loss_mask_that_changes_nothing(trained, mask):
    assert trained(question(masked=False), answer([part("A", **mask)], **mask)) == ["A</s>"]


def test_a_masked_answer_stays_in_the_history(tmp_path):
    [text] = targets(tmp_path, KEEPS_ALL, question(), answer("WRONG", weight=0), question(), answer())
    assert "assistant:WRONG</s>" in text
    assert targets(tmp_path, KEEPS_ALL, question(), answer(), question(), answer(weight=0), train_on="last") == []


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        (answer("123456", train_detail=[between(0, 1, False), between(2, 3, True)]), ["34", "</s>"]),
        (answer([part("1", train=False), part("1")]), ["1</s>"]),
        (answer([part("<think>1</think>", train=False), part("1")]), ["1</s>"]),
        (answer(reasoning=[part("1"), part("2", weight=0)]), ["<think>1", "</think>A</s>"]),
        (answer([part("7", train=False)], tool_calls=[CALL]), ['<|act|>tide{"port": "Wick"}</s>']),
    ],
    ids=["ranges", "repeated", "think block", "reasoning", "beside a call"],
)
def test_parts_are_found_where_the_template_writes_them(trained, said, expected):
    assert trained(question(), said) == expected


def test_random_parts(trained):
    rng = random.Random(0)
    for _ in range(50):
        pieces = [(rng.choice(["1", "12", "3 4"]), rng.random() < 0.5) for _ in range(rng.randint(1, 6))] + [
            ("5", True)
        ]
        said = answer([part(text, train=trains) for text, trains in pieces])
        assert "".join(trained(question("12"), said)) == "".join(text for text, trains in pieces if trains) + "</s>"


def test_ms_swifts_answers_in_a_row_are_parts_of_one(trained):
    assert trained(question(), answer("<think>1</think>", loss_scale=1), answer("2")) == ["<think>1</think>2</s>"]
    assert trained(question(), answer("1", loss=None), answer("2", loss=False), answer("3")) == ["1", "3</s>"]
    assert trained(question(), answer("1"), answer("2")) == ["1</s>", "2</s>"]


def test_white_space_in_a_masked_think_block_is_untrained(tmp_path):
    said = answer([part("<think>\n1\n</think>\n\n", train=False), part("2")])
    assert targets(tmp_path, QWEN3, question(), said)[0].endswith("\n<think>\n1\n</think>\n\n⟦2<|im_end|>⟧\n")


@pytest.mark.parametrize("mask", [{"loss_mask": [0, 1]}, {"loss_weight": 0.0}], ids=json.dumps)
def test_a_loss_mask_beside_the_messages_is_a_bad_row(tmp_path, mask):
    size = write_model_folder(tmp_path / "model", KEEPS_ALL)
    path = write_jsonl(tmp_path / "rows.jsonl", [{"messages": [question(), answer()]} | mask])
    with pytest.raises(InputError, match="only marks on a message or a part are honoured"):
        load(path, tmp_path / "model", vocab_size=size)
    assert len(load(path, tmp_path / "model", vocab_size=size, ignore_columns=tuple(mask)).train) == 1


def test_a_completion_with_call_result_and_answer_counts_as_two_answers(tmp_path):
    """After a prompt that holds answers, only the last is trained, so the call would be lost."""
    size = write_model_folder(tmp_path / "model", KEEPS_ALL)
    said = answer(tool_calls=[CALL], tool_responses=[{"name": "tide", "response": "06:00"}])
    path = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": [question(), answer(), question()], "completion": [said]}])
    with pytest.raises(InputError, match="a completion can hold only one"):
        load(path, tmp_path / "model", vocab_size=size)


def test_text_that_is_masked_before_a_call_message(trained):
    calling = {"role": "tool_call", "content": json.dumps(CALL)}
    assert trained(question(), answer("WRONG", loss=False), calling) == ['<|act|>tide{"port": "Wick"}</s>']


@pytest.mark.parametrize(
    ("messages", "complaint"),
    [
        ([question(), answer(loss_scale=2)], "[1].loss_scale: expected 0, 1, true or false"),
        ([question(), answer([part("A", weight=0.5)])], "[1].content[0].weight: expected 0, 1"),
        ([question(train=True), answer()], "[0]: a mark such as `weight` asks to train a user message"),
        ([question(), answer(train_detail=[between(3, 4, True)])], "[1].train_detail[0]: 3 to 4 is no range"),
        ([question(), answer("", tool_calls=[CALL | {"weight": 0}])], "[1].tool_calls[0]: a call cannot"),
        ([question(), answer(), answer("", tool_calls=[CALL], loss=False)], "[2]: this call is one turn with"),
        ([question(), answer([part("Wick", train=False)], tool_calls=[CALL])], "[1]: an untrained part cannot"),
        ([question(), answer(reasoning=[{"type": "image"}])], "[1].reasoning[0]: only text is trained"),
    ],
)
def test_a_loss_mask_that_cannot_be_honoured_is_a_bad_row(trained, messages, complaint):
    with pytest.raises(BadRowError, match=re.escape(f"messages{complaint}")):
        trained(*messages)


def test_a_loss_mask_is_refused_where_every_token_is_trained(tmp_path):
    with pytest.raises(BadRowError, match=r"messages\[0\]: .*data\.train_on=all"):
        targets(tmp_path, KEEPS_ALL, question(masked=True), answer(), train_on="all")


@pytest.mark.parametrize("said", [answer("B", masked=True), answer([part("1", train=False), part("2")])])
def test_a_pair_with_a_masked_answer_is_a_bad_row(tmp_path, said):
    size = write_model_folder(tmp_path / "model", KEEPS_ALL)
    row = {"prompt": [question()], "chosen": [answer()], "rejected": [said]}
    with pytest.raises(InputError, match="rejected: this answer has a mark against training"):
        load(write_jsonl(tmp_path / "rows.jsonl", [row]), tmp_path / "model", vocab_size=size, objective="dpo")


@pytest.mark.parametrize(
    "said",
    [
        answer(reasoning_content=[part("1"), part("2")]),
        answer(thinking=["1", "2"]),
        answer(reasoning={"type": "reasoning_text", "text": "12"}),
        answer(reasoning_details=[{"type": "reasoning.text", "text": "12"}, {"type": "reasoning.encrypted"}]),
        answer(reasoning_details=[{"type": "reasoning.summary", "summary": "12"}]),
        answer(thinking_blocks=[{"type": "thinking", "thinking": "12", "signature": "x"}]),
        answer([{"text": "12", "thought": True}, {"text": "A"}]),
        answer([{"type": "thinking", "thinking": [part("12")]}, part("A")]),
        answer([{"type": "reasoning", "value": "12"}, {"type": "text", "value": "A"}]),
        answer([{"type": "text", "content": "A"}], reasoning="12", reasoning_content="12"),
    ],
)
def test_reasoning_in_parts_is_trained(trained, said):
    assert trained(question(), said) == ["<think>12</think>A</s>"]
