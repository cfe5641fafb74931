"""Chats as text, with their trained tokens between ⟦ and ⟧."""

from itertools import groupby

from megatrain_cli.data.encoders.chat import ChatEncoder
from megatrain_cli.data.tokenizer.load import load_tokenizer
from megatrain_cli.recipe.schema import DataSettings
from tests.support.data.chat_fixtures import write_tiny_tokenizer

SPECIAL = ["<|ask|>", "<|tell|>", "<|say|>", "<|act|>", "<|part|>", "<|muse|>"]
TOOLS = [{"name": "tide", "description": "Tide table"}]
CALL = {"name": "tide", "arguments": {"port": "Wick"}}

# Thinking is off unless it is switched on, and only then is reasoning written.
OFF_BY_DEFAULT = (
    "{% for m in messages %}{% if m.role == 'user' %}<|ask|>{{ m.content }}<|tell|>"
    "{{ '<think>' if enable_thinking else '</think>' }}"
    "{% else %}{% if enable_thinking %}{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}</s>{% endif %}"
    "{% endfor %}"
)
# The prompt opens a block unless thinking is switched off, and an answer with no reasoning has only a closing tag.
ON_BY_DEFAULT = (
    "{% for m in messages %}{% if m.role == 'user' %}<|ask|>{{ m.content }}{% else %}<|tell|>"
    "{{ '<think>' + m.reasoning_content if m.reasoning_content }}</think>{{ m.content }}</s>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|tell|>{{ '</think>' if enable_thinking is false else '<think>' }}{% endif %}"
)
# ChatML, with reasoning and calls.
KEEPS_ALL = (
    "{{ tools | map(attribute='function.name') | join if tools }}{% for m in messages %}<|im_start|>{{ m.role }}:"
    "{% if m.reasoning_content is string %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content | trim }}"
    "{% for c in m.tool_calls %}<|act|>{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}</s>"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
)


def question(content="Q", **fields):
    return {"role": "user", "content": content, **fields}


def answer(content="A", **fields):
    return {"role": "assistant", "content": content, **fields}


def write_model_folder(folder, template, eos="</s>"):
    return write_tiny_tokenizer(folder, template, eos=eos, more_special=SPECIAL)


def encoder_for(folder, template, eos="</s>", **settings):
    write_model_folder(folder, template, eos)
    return ChatEncoder(load_tokenizer(folder), folder, DataSettings(path=folder, **settings))


def shown(tokenizer, example):
    pairs = zip(example.input_ids.tolist(), example.labels.tolist(), strict=True)
    runs = groupby(pairs, lambda pair: pair[1] != -100)
    texts = [(is_trained, tokenizer.decode([token for token, _ in run])) for is_trained, run in runs]
    return "".join(f"⟦{text}⟧" if is_trained else text for is_trained, text in texts)


def targets(folder, template, *messages, columns=None, **settings):
    """One text for each example."""
    encoder = encoder_for(folder, template, **settings)
    chats = encoder.prepare({"messages": list(messages), **(columns or {})})
    return [shown(load_tokenizer(folder), example) for example in encoder.encode(chats)]
