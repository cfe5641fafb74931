"""The judge of scripts/validate/check_templates.py passes right targets, and names each kind of wrong one."""

from datetime import date

import pytest
from transformers import AutoTokenizer

from scripts.validate.template_judge import Judge, Target
from tests.support.data.chat_targets import ON_BY_DEFAULT, answer, question, write_model_folder

THINKING = "<|ask|>Q<|tell|><think>"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_model_folder(folder, ON_BY_DEFAULT)
    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize(
    ("prompt", "trained", "fault"),
    [
        (THINKING, "R</think>A</s>", None),
        (THINKING, "R</think>A", "does not end in a stop"),
        (THINKING, "R</think>A</s></s>", "goes on past a stop"),
        (THINKING, "</think>A</s>", "lacks some of its text"),
        (THINKING, "R</think></think>A</s>", "has unbalanced think tags"),
        (THINKING, "R</think><|say|>A</s>", "is not what the template writes"),
        ("<|ask|>Q<|tell|>", "<think>R</think>A</s>", "follows a prompt that inference does not build"),
    ],
)
def test_each_fault_is_named(tokenizer, prompt, trained, fault):
    judge = Judge(tokenizer, ["</s>"], date(2025, 1, 1))
    found = judge.fault([question(), answer(reasoning="R")], None, [Target(prompt, trained)])
    assert found is None if fault is None else fault in found


def test_a_stop_that_closes_the_reasoning_is_named(tokenizer):
    judge = Judge(tokenizer, ["</s>", "</think>"], date(2025, 1, 1))
    assert judge.stop_in_reasoning([question(), answer(reasoning="R")]) == "</think>"
