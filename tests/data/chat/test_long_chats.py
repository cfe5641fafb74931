"""A long chat costs no more than its length, where the template keeps history, and has the same targets."""

import random

import pytest

from megatrain_cli.data.chat import rendering
from megatrain_cli.data.chat.template import ChatTemplate
from tests.support.data.chat_fixtures import LLAMA2, QWEN2, QWEN3
from tests.support.data.chat_targets import (
    CALL,
    KEEPS_ALL,
    OFF_BY_DEFAULT,
    ON_BY_DEFAULT,
    answer,
    encoder_for,
    question,
)
from tests.support.data.tool_templates import TEMPLATES

NUMBERED = KEEPS_ALL.replace("{{ m.role }}:", "{{ 'Round %d ' % loop.index if m.role == 'user' }}{{ m.role }}:")
# History is kept for as far back as two turns show.
FORGETFUL = KEEPS_ALL.replace("m.content | trim", "m.content if loop.revindex < 8 else '...'")
CALLING = [answer("", tool_calls=[CALL], reasoning="Hm"), {"role": "tool", "content": "06:00"}]


def exchanges(count):
    return [message for turn in range(count) for message in (question(f"Tide {turn}?"), answer(f"At {turn}."))]


def calls(count):
    return [question(), *CALLING * count, answer()]


@pytest.mark.parametrize(
    ("template", "chat_of"),
    [(QWEN2, exchanges), (LLAMA2, exchanges), (NUMBERED, exchanges), (ON_BY_DEFAULT, exchanges), (KEEPS_ALL, calls)],
    ids=["chatml", "llama2", "numbered", "switched", "calls"],
)
def test_ten_times_the_turns_render_ten_times_the_text(tmp_path, monkeypatch, template, chat_of):
    encoder = encoder_for(tmp_path, template)
    encoder.prepare({"messages": chat_of(1)})
    render = ChatTemplate.render
    lengths = []

    def counting(*arguments, **options):
        lengths.append(len(text := render(*arguments, **options)))
        return text

    def cost(turns):
        lengths.clear()
        [rendered] = encoder.prepare({"messages": chat_of(turns)})
        assert len(rendered.answers) >= turns
        return sum(lengths)

    monkeypatch.setattr(ChatTemplate, "render", counting)
    assert cost(100) < 12 * cost(10)


@pytest.mark.parametrize(
    "template",
    [KEEPS_ALL, NUMBERED, FORGETFUL, QWEN3, OFF_BY_DEFAULT, ON_BY_DEFAULT, TEMPLATES["qwen3"]],
    ids=["kept", "numbered", "forgetful", "qwen3", "off", "on", "qwen3 with tools"],
)
def test_long_chats_are_as_if_each_answer_were_rendered_after_all_its_history(tmp_path, monkeypatch, template):
    rng = random.Random(0)
    rows = []
    for _ in range(6):
        messages = []
        for _ in range(rng.randint(8, 14)):
            messages.append(question(rng.choice(["7", "A</s>", "Tide 12?"])))
            messages += CALLING * rng.choice([0, 0, 3] if "tool_calls" in template and "..." not in template else [0])
            messages.append(answer(rng.choice(["7", "A"]), reasoning=rng.choice(["", "R"]), weight=rng.random() < 0.9))
        rows.append({"messages": messages})
    encoder = encoder_for(tmp_path, template)
    quick = list(map(encoder.prepare, rows))
    monkeypatch.setattr(rendering, "_FEW_ANSWERS", 1000)
    assert [[rendered[:2] for rendered in row] for row in quick] == [
        [rendered[:2] for rendered in encoder.prepare(row)] for row in rows
    ]
